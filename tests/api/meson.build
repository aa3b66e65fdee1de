api_test = executable(
  'api_test',
  'connect_test.cpp',
  'context_test.cpp',
  'driving_test.cpp',
  'exposure_test.cpp',
  'input_test.cpp',
  'message_test.cpp',
  'pending_test.cpp',
  'poll_fd_test.cpp',
  'rdma_test.cpp',
  'read_into_test.cpp',
  'region_test.cpp',
  'selector_test.cpp',
  'values_test.cpp',
  dependencies: test_support_dep,
  override_options: test_options,
)
test('api', api_test, suite: 'api', kwargs: quick_test_kwargs)
test('api_slow', api_test, kwargs: slow_test_kwargs)
