test_support_lib = static_library(
  'test_support',
  'checks.cpp',
  'child.cpp',
  'loopback.cpp',
  'memory.cpp',
  'peer.cpp',
  'ranks.cpp',
  'route.cpp',
  'scale.cpp',
  'side.cpp',
  'system.cpp',
  include_directories: test_includes,
  dependencies: [tensorwire_dep, gtest_dep],
  override_options: test_options,
)

test_support_dep = declare_dependency(
  link_with: test_support_lib,
  include_directories: test_includes,
  dependencies: [tensorwire_dep, gtest_main_dep],
)
