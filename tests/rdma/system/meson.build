if not tensorwire_command.found()
  subdir_done()
endif

rdma_system_test = executable(
  'rdma_system_test',
  'command_test.cpp',
  '../../cli/command.cpp',
  cpp_args: '-DTENSORWIRE_COMMAND="@0@"'.format(tensorwire_command.full_path()),
  include_directories: include_directories('../../cli'),
  dependencies: [command_dep, test_support_dep],
  override_options: test_options,
)

test(
  'rdma_command',
  rdma_system_test,
  args: '--gtest_filter=OneHost*',
  depends: tensorwire_command,
  kwargs: rdma_test_kwargs,
)
# The suite `two-hosts` needs `tensorwire serve` on another host, at $TENSORWIRE_TEST_SERVER.
test(
  'rdma_two_hosts',
  rdma_system_test,
  args: '--gtest_filter=TwoHosts*',
  depends: tensorwire_command,
  kwargs: rdma_test_kwargs + {'suite': ['rdma', 'two-hosts']},
)
