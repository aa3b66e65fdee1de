# Without routes: a program links it whole, and instantiates the suites.
conformance_lib = static_library(
  'conformance',
  'callbacks_test.cpp',
  'delivery_test.cpp',
  'ending_test.cpp',
  'flow_test.cpp',
  'one_sided_test.cpp',
  'revocation_test.cpp',
  'withdrawal_test.cpp',
  dependencies: test_support_dep.partial_dependency(compile_args: true, includes: true),
  override_options: test_options,
)

conformance_test = executable(
  'conformance_test',
  'routes.cpp',
  link_whole: conformance_lib,
  dependencies: test_support_dep,
  override_options: test_options,
)

# Shards let Meson spread the suite over the cores.
shards = 4
foreach shard : range(shards)
  test(
    'conformance_@0@'.format(shard),
    conformance_test,
    env: {'GTEST_TOTAL_SHARDS': shards.to_string(), 'GTEST_SHARD_INDEX': shard.to_string()},
    suite: 'conformance',
    kwargs: test_kwargs,
  )
endforeach

# The routes on TCP again, with workers, and encrypted if that can be.
test(
  'conformance_workers',
  conformance_test,
  args: ['--gtest_filter=*/tcp_lanes_*:*/tcp_stream_*'],
  env: {
    'TENSORWIRE_ENCRYPT': openssl_dep.found() ? '1' : '0',
    'TENSORWIRE_SECRET': 'for the tests',
    'TENSORWIRE_WORKERS': '2',
  },
  suite: 'conformance',
  kwargs: test_kwargs,
)
