# The releases come from git history, so ./dev builds them. The tests that need no device are run by
# pytest: `./dev test released`.
if not tensorwire_command.found()
  subdir_done()
endif

released_peer = executable(
  'peer',
  'peer.cpp',
  dependencies: tensorwire_dep,
  override_options: test_options,
)
released_wire_test = executable(
  'wire_test',
  'wire_test.cpp',
  '../examples/program.cpp',
  cpp_args: [
    '-DBUILD_FOLDER="@0@"'.format(meson.project_build_root()),
    '-DEXAMPLES_FOLDER="@0@"'.format(meson.project_build_root() / 'examples'),
  ],
  dependencies: test_support_dep,
  override_options: test_options,
)
released_programs = [tensorwire_command, released_peer]

if have_cuda
  test(
    'cuda-released',
    released_wire_test,
    args: '--gtest_filter=Gpu*',
    env: standin_test_env,
    depends: [released_programs, standin_lib],
    suite: 'cuda',
    kwargs: test_kwargs,
  )
endif

if have_verbs
  test(
    'rdma_released',
    released_wire_test,
    args: '--gtest_filter=Rdma*-*gpudirect*',
    depends: released_programs,
    suite: 'rdma',
    kwargs: test_kwargs,
  )
endif

if have_cuda and have_verbs
  test(
    'rdma_released_gpudirect',
    released_wire_test,
    args: '--gtest_filter=Rdma*gpudirect*',
    env: standin_test_env + {'LD_PRELOAD': standin_verbs_shim.full_path()},
    depends: [released_programs, standin_lib, standin_verbs_shim],
    suite: 'rdma',
    kwargs: test_kwargs,
  )
endif
