cli11_dep = dependency(
  'CLI11',
  required: get_option('command'),
  disabler: true,
  include_type: 'system',
)
json_dep = dependency(
  'nlohmann_json',
  required: get_option('command'),
  disabler: true,
  include_type: 'system',
)

# Under a sanitizer its speed means nothing, so it is compiled the quickest way.
command_options = []
if get_option('b_sanitize') != 'none'
  command_options = ['optimization=0', 'unity_size=32']
endif

# All but the command line, so that tests can link it.
command_lib = static_library(
  'tensorwire-command',
  files(
    'affinity.cpp',
    'arguments.cpp',
    'bandwidth.cpp',
    'check.cpp',
    'client.cpp',
    'collective_buffers.cpp',
    'collectives.cpp',
    have_cuda ? 'gpu_queue_cuda.cpp' : 'gpu_queue_absent.cpp',
    'gpus.cpp',
    'histogram.cpp',
    'host.cpp',
    'info.cpp',
    'latency.cpp',
    'metrics_server.cpp',
    'numbers.cpp',
    'one_sided.cpp',
    'output.cpp',
    'paths.cpp',
    'pattern.cpp',
    'payload.cpp',
    'peer.cpp',
    'perf.cpp',
    'protocol.cpp',
    'rails.cpp',
    'ranks.cpp',
    'serve.cpp',
    'session.cpp',
    'table.cpp',
    'words.cpp',
  ),
  dependencies: [tensorwire_dep, fmt_dep, json_dep, dl_dep, have_cuda ? cuda_headers_dep : []],
  override_options: command_options,
)
command_dep = declare_dependency(
  link_with: command_lib,
  include_directories: include_directories('.'),
  dependencies: [tensorwire_dep, fmt_dep, json_dep],
)

# The way from bindir to libdir, so that an installed tree works wherever it is moved.
bin_parts = (get_option('prefix') / get_option('bindir')).split('/')
lib_parts = (get_option('prefix') / get_option('libdir')).split('/')
shared_parts = 0
foreach part : bin_parts
  if shared_parts == lib_parts.length() or part != lib_parts[shared_parts]
    break
  endif
  shared_parts += 1
endforeach
command_rpath = '$ORIGIN'
foreach i : range(shared_parts, bin_parts.length())
  command_rpath += '/..'
endforeach
foreach i : range(shared_parts, lib_parts.length())
  command_rpath += '/' + lib_parts[i]
endforeach

tensorwire_command = executable(
  'tensorwire',
  'main.cpp',
  dependencies: [command_dep, cli11_dep],
  override_options: command_options,
  install: true,
  install_rpath: command_rpath,
)

subdir('budgets')
