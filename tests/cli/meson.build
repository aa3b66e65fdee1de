if not tensorwire_command.found()
  subdir_done()
endif

cli_tests = executable(
  'cli_tests',
  'collectives_test.cpp',
  'command.cpp',
  'one_sided_test.cpp',
  'parts_test.cpp',
  'perf_test.cpp',
  'serve_test.cpp',
  'shortage_test.cpp',
  cpp_args: '-DTENSORWIRE_COMMAND="@0@"'.format(tensorwire_command.full_path()),
  dependencies: [command_dep, test_support_dep],
  override_options: test_options,
)

test(
  'cli',
  cli_tests,
  args: '--gtest_filter=-Slow*',
  depends: tensorwire_command,
  protocol: 'gtest',
  timeout: 180,
)
test(
  'cli-large',
  cli_tests,
  args: '--gtest_filter=Slow*',
  depends: tensorwire_command,
  protocol: 'gtest',
  suite: 'slow',
  timeout: 600,
)

if have_cuda
  gpu_cli_tests = executable(
    'gpu_cli_tests',
    'gpu_test.cpp',
    'command.cpp',
    cpp_args: [
      '-DSTANDIN_FOLDER="@0@"'.format(standin_dir),
      '-DTENSORWIRE_COMMAND="@0@"'.format(tensorwire_command.full_path()),
    ],
    dependencies: [json_dep, test_support_dep],
    override_options: test_options,
  )
  test(
    'cuda-cli',
    gpu_cli_tests,
    args: '--gtest_filter=-Gpudirect.*',
    depends: [tensorwire_command, standin_lib],
    suite: 'cuda',
    kwargs: test_kwargs,
  )
  if have_verbs
    test(
      'rdma_gpudirect_command',
      gpu_cli_tests,
      args: '--gtest_filter=Gpudirect.*',
      env: verbs_shim_env,
      depends: [tensorwire_command, standin_lib, standin_verbs_shim],
      suite: 'rdma',
      kwargs: test_kwargs,
    )
  endif
endif
