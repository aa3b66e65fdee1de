scenarios_test = executable(
  'scenarios_test',
  'closing_test.cpp',
  'container_test.cpp',
  'dialling_test.cpp',
  'ended_test.cpp',
  'footprint_test.cpp',
  'fork_test.cpp',
  'idle_test.cpp',
  'killed_test.cpp',
  'liveness_test.cpp',
  'load_test.cpp',
  'progress_test.cpp',
  'strangers_test.cpp',
  'training_test.cpp',
  'volume_test.cpp',
  dependencies: test_support_dep,
  override_options: test_options,
)
foreach shard : ['0', '1']
  test(
    'scenarios_' + shard,
    scenarios_test,
    env: {'GTEST_TOTAL_SHARDS': '2', 'GTEST_SHARD_INDEX': shard},
    suite: 'scenarios',
    kwargs: quick_test_kwargs,
  )
endforeach
test('scenarios_slow', scenarios_test, kwargs: slow_test_kwargs)

# A program of its own, because it replaces malloc.
allocation_test = executable(
  'allocation_test',
  'allocation_test.cpp',
  dependencies: test_support_dep,
  override_options: test_options,
)
test('allocation', allocation_test, suite: 'scenarios', kwargs: test_kwargs)

# And this one replaces operator new and pthread_create.
exhaustion_test = executable(
  'exhaustion_test',
  'exhaustion_test.cpp',
  dependencies: [test_support_dep, dl_dep],
  override_options: test_options,
)
test('exhaustion', exhaustion_test, suite: 'scenarios', kwargs: test_kwargs)
