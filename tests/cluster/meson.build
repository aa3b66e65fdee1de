cluster_test = executable(
  'cluster_test',
  'collectives_test.cpp',
  'executor_test.cpp',
  'faults_test.cpp',
  'joining_test.cpp',
  'node_test.cpp',
  'point_to_point_test.cpp',
  'processes_test.cpp',
  'tickets_test.cpp',
  dependencies: test_support_dep,
  override_options: test_options,
)
test('cluster', cluster_test, suite: 'cluster', kwargs: quick_test_kwargs)
test('cluster_slow', cluster_test, kwargs: slow_test_kwargs)
