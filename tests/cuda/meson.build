assert(
  cpp.has_header_symbol('cudaTypedefs.h', 'PFN_cuMemcpyBatchAsync_v13000', dependencies: cuda_headers_dep),
  'the tests need the headers of CUDA 13; set cuda-headers, or -Dcuda=disabled',
)
subdir('standin')

# It loads whichever driver it finds. The tests below select the stand-in, unless
# TENSORWIRE_TEST_REAL_GPU is set when they run.
cuda_test = executable(
  'cuda_test',
  'device_test.cpp',
  'driver.cpp',
  'driver_test.cpp',
  'failure_test.cpp',
  'fixture.cpp',
  'group_test.cpp',
  'mappable_test.cpp',
  'memory_test.cpp',
  'stream_test.cpp',
  have_verbs ? ['gpudirect_test.cpp', '../rdma/guest.cpp', '../rdma/shim.cpp'] : [],
  export_dynamic: true,
  link_whole: conformance_lib,
  dependencies: [test_support_dep, cuda_headers_dep, dl_dep],
  override_options: test_options,
)

# For `./dev budgets cuda`.
executable(
  'budgets-cuda',
  'budgets.cpp',
  link_with: standin_lib,
  dependencies: [tensorwire_dep, cuda_headers_dep],
  override_options: test_options,
  build_by_default: false,
)

gpudirect_cases = '*gpudirect*:Gpudirect*'

cuda_shards = 4
foreach shard : range(cuda_shards)
  test(
    'cuda_@0@'.format(shard),
    cuda_test,
    args: ['--gtest_filter=-' + gpudirect_cases],
    env: standin_test_env + {
      'GTEST_TOTAL_SHARDS': cuda_shards.to_string(),
      'GTEST_SHARD_INDEX': shard.to_string(),
    },
    depends: standin_lib,
    suite: 'cuda',
    kwargs: test_kwargs,
  )
endforeach

if have_verbs
  # For `./dev budgets rdma`.
  executable(
    'budgets-rdma',
    '../rdma/budgets.cpp',
    '../rdma/shim.cpp',
    include_directories: '..',
    link_with: standin_lib,
    dependencies: [tensorwire_dep, cuda_headers_dep, dl_dep],
    export_dynamic: true,
    override_options: test_options,
    build_by_default: false,
  )

  # One for each of the guest's cores. They break no link, so they may run side by side.
  gpudirect_shards = 2
  foreach shard : range(gpudirect_shards)
    gpudirect_env = environment(
      standin_test_env + {
        'LD_PRELOAD': standin_verbs_shim.full_path(),
        'GTEST_TOTAL_SHARDS': gpudirect_shards.to_string(),
        'GTEST_SHARD_INDEX': shard.to_string(),
      },
    )
    # AddressSanitizer otherwise refuses to start behind a preloaded library.
    gpudirect_env.append('ASAN_OPTIONS', 'verify_asan_link_order=0', separator: ':')
    test(
      'rdma_gpudirect_@0@'.format(shard),
      cuda_test,
      args: ['--gtest_filter=' + gpudirect_cases],
      env: gpudirect_env,
      depends: [standin_lib, standin_verbs_shim],
      suite: 'rdma',
      kwargs: test_kwargs,
    )
  endforeach
endif
