# These reach past the public API, so they link the library's objects and not the library.
test(
  'core',
  executable(
    'core_test',
    'copying_test.cpp',
    'lying_peer_test.cpp',
    'lying_rank_test.cpp',
    'recorded_test.cpp',
    'reduction_test.cpp',
    'ring_test.cpp',
    'schedule_test.cpp',
    'simulated_end.cpp',
    'simulated_paths.cpp',
    'simulator_test.cpp',
    have_verbs ? 'topology_test.cpp' : [],
    objects: tensorwire_lib.extract_all_objects(recursive: false),
    include_directories: private_includes,
    dependencies: [gtest_main_dep, threads_dep, dl_dep, module_deps],
  ),
  protocol: 'gtest',
  suite: 'core',
  timeout: 300,
)
