torch_python = import('python').find_installation(get_option('torch-python'), pure: false)
torch_flags = run_command(torch_python, files('flags.py'), check: true).stdout().strip().split('\n\n')

torch_python.extension_module(
  '_core',
  'src/agent.cpp',
  'src/c10d/backend.cpp',
  'src/c10d/builder.cpp',
  'src/c10d/collectives.cpp',
  'src/c10d/staging.cpp',
  'src/c10d/work.cpp',
  'src/callee.cpp',
  'src/caller.cpp',
  'src/link.cpp',
  'src/module.cpp',
  'src/packed_message.cpp',
  'src/sendable.cpp',
  'src/shutdown_barrier.cpp',
  'src/tensor_codec.cpp',
  'src/thread_state.cpp',
  'src/workers.cpp',
  cpp_args: torch_flags[0].split('\n'),
  dependencies: [
    tensorwire_dep,
    torch_python.dependency().as_system(),
    declare_dependency(link_args: torch_flags[1].split('\n')),
  ],
  link_args: ['-Wl,--exclude-libs,ALL', '-Wl,--disable-new-dtags'],
  gnu_symbol_visibility: 'hidden',
  # PyTorch's headers take most of the compiler's time, and -O3 would only lengthen the rest.
  override_options: ['optimization=2'],
  build_by_default: false,
)
