python = import('python').find_installation(get_option('python-program'), pure: false)
is_manylinux = get_option('python') == 'manylinux'
is_wheel = get_option('python') == 'wheel' or is_manylinux
locate = files('locate.py')

# pip unpacks nanobind somewhere new each time. Through a link, a compiler cache still hits.
nanobind_dir = meson.current_build_dir() / 'nanobind'
run_command(python, locate, 'nanobind', nanobind_dir, check: true)
nanobind_dep = declare_dependency(
  compile_args: [
    '-isystem' + nanobind_dir / 'include',
    '-isystem' + nanobind_dir / 'ext/robin_map/include',
    '-DNDEBUG',
    '-DNB_COMPACT_ASSERTIONS',
    '-fno-strict-aliasing',
  ] + (is_manylinux ? ['-DPy_LIMITED_API=0x030c0000'] : []),
  dependencies: python.dependency().as_system(),
)
nanobind_lib = static_library(
  'nanobind',
  configure_file(
    output: 'nanobind_unit.cpp',
    command: ['echo', '#include <../src/nb_combined.cpp>'],
    capture: true,
  ),
  dependencies: nanobind_dep,
  gnu_symbol_visibility: 'hidden',
  override_options: ['unity=off'],
  build_by_default: false,
)

subdir('tensorwire')
if is_wheel
  subdir('wheel')
endif
