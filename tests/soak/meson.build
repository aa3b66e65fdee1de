soak = executable(
  'soak',
  'loans.cpp',
  'supervisor.cpp',
  'worker.cpp',
  include_directories: test_includes,
  dependencies: tensorwire_dep,
  override_options: test_options,
)
# Alone, because it counts a healthy peer that is starved for seconds as wrongly lost.
test('soak', soak, args: ['--seconds', '2', '--seed', '1'], is_parallel: false, timeout: 120)
if openssl_dep.found()
  test(
    'soak_encrypted',
    soak,
    args: ['--seconds', '2', '--seed', '2'],
    env: {'TENSORWIRE_ENCRYPT': '1', 'TENSORWIRE_WORKERS': '2'},
    is_parallel: false,
    timeout: 120,
  )
endif

# A benchmark, for `./dev scale`.
executable('scale', 'scale.cpp', dependencies: tensorwire_dep, build_by_default: false)
