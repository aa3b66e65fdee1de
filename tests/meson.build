tests_option = get_option('tests').disable_auto_if(meson.is_subproject())
gtest_dep = dependency('gtest', required: tests_option, include_type: 'system')
gmock_dep = dependency('gmock', required: tests_option, include_type: 'system')
gmock_main_dep = dependency('gmock_main', required: tests_option, include_type: 'system')
if not (gtest_dep.found() and gmock_dep.found() and gmock_main_dep.found())
  subdir_done()
endif

gtest_main_dep = declare_dependency(dependencies: [gmock_main_dep, gmock_dep, gtest_dep])

test_includes = include_directories('.')
# Optimising test code multiplies its compile time, and the time goes in the library anyway.
test_options = ['optimization=0']
# Each wait has its own deadline. These time-outs only catch a hang, so they allow for sanitizers.
test_kwargs = {'protocol': 'gtest', 'timeout': 600}
# Suites whose names start with `Slow` take gigabytes or many seconds, and run one at a time.
quick_test_kwargs = test_kwargs + {'args': ['--gtest_filter=-Slow*']}
slow_test_kwargs = test_kwargs + {
  'args': ['--gtest_filter=Slow*'],
  'suite': 'slow',
  'is_parallel': false,
  'timeout': 1800,
}

# The suite `rdma` needs a device and `cuda` is long, so they run only where `--suite` names them.
if not meson.is_subproject()
  add_test_setup('default', exclude_suites: ['cuda', 'rdma'], is_default: true)
endif

subdir('support')
subdir('conformance')
subdir('scenarios')
subdir('api')
subdir('cluster')
subdir('soak')

fs = import('fs')
subdir('rdma')
if have_cuda
  subdir('cuda')
endif
subdir('hosts')
subdir('released')
foreach folder : ['core', 'cli', 'examples']
  if fs.exists(folder / 'meson.build')
    subdir(folder)
  endif
endforeach
