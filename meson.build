project(
  'tensorwire',
  'cpp',
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>=1.0.0',
  default_options: ['cpp_std=c++20', 'buildtype=release', 'warning_level=2'],
)

threads_dep = dependency('threads')
fmt_dep = dependency('fmt', version: '>=8.1', include_type: 'system')
uv_dep = dependency('libuv', version: '>=1.43', include_type: 'system')
is_for_torch = get_option('torch-python') != ''
sodium_dep = dependency('libsodium', version: '>=1.0.18', include_type: 'system', static: is_for_torch)
# What a program that links the static library must find through pkg-config.
module_deps = [fmt_dep, uv_dep, sodium_dep]
openssl_dep = dependency('openssl', version: '>=3.0', include_type: 'system', required: get_option('openssl'))
if openssl_dep.found()
  module_deps += openssl_dep
endif

# At -O3, g++ reports an overflow in fmt 9's parser that cannot happen.
if meson.get_compiler('cpp').get_id() == 'gcc' and fmt_dep.version().version_compare('<10')
  add_project_arguments('-Wno-stringop-overflow', language: 'cpp')
endif

# These go where the system's fmt, or the libstdc++ that it needs, may not be.
if is_for_torch or get_option('python') == 'manylinux'
  fmt_dep = declare_dependency(
    compile_args: '-DFMT_HEADER_ONLY',
    dependencies: fmt_dep.partial_dependency(compile_args: true, includes: true),
  )
endif

# The RDMA libraries are loaded at run time, so only their headers are needed.
cpp = meson.get_compiler('cpp')
have_verbs = (
  cpp.has_header_symbol('infiniband/verbs.h', '_ibv_query_gid_table', required: get_option('verbs'))
  and cpp.has_header('rdma/rdma_cma.h', required: get_option('verbs'))
)

# So is the CUDA driver.
have_cuda = false
cuda_headers_dep = declare_dependency()
foreach folder : [get_option('cuda-headers'), '/usr/local/cuda/include', '/opt/cuda/include', '']
  flags = folder == '' ? [] : ['-isystem', folder]
  if not have_cuda and get_option('cuda').allowed() and cpp.has_header_symbol(
    'cudaTypedefs.h',
    'PFN_cuGetProcAddress_v12000',
    args: flags,
  )
    have_cuda = true
    cuda_headers_dep = declare_dependency(compile_args: flags)
  endif
endforeach
get_option('cuda').require(have_cuda, error_message: 'no cuda.h of CUDA 12 or later; set cuda-headers')

dl_dep = cpp.find_library('dl', required: false)

# Structs gain fields, so a binary suits one minor release.
version_parts = meson.project_version().split('.')
soversion = version_parts[0] + '.' + version_parts[1]

public_includes = include_directories('include')
private_includes = include_directories('.', 'include')

# g++ takes the end of a long chain of checks for cold, and then copies there by slow instructions.
speed_args = []
if cpp.get_id() == 'gcc'
  speed_args = cpp.get_supported_arguments(
    '-mstringop-strategy=libcall',
    '--param=hot-bb-frequency-fraction=1000000',
  )
endif

library_sources = []
subdir('platform')
subdir('core')
subdir('transport')
subdir('channels')
subdir('cluster')

# Meson 1.0 asks for one object too many from a library whose sources fill their last unit exactly.
unity_size = get_option('unity_size')
if library_sources.length() % unity_size == 0
  unity_size += 1
endif

exports = meson.current_source_dir() / 'packaging' / 'exports.map'
tensorwire_lib = library(
  'tensorwire',
  library_sources,
  include_directories: private_includes,
  dependencies: [threads_dep, dl_dep, cuda_headers_dep, fmt_dep, uv_dep, sodium_dep, openssl_dep],
  cpp_args: ['-DTENSORWIRE_VERSION="@0@"'.format(meson.project_version()), speed_args],
  gnu_symbol_visibility: 'inlineshidden',
  link_args: ['-Wl,--version-script=' + exports],
  link_depends: exports,
  override_options: ['unity_size=@0@'.format(unity_size)],
  version: meson.project_version(),
  soversion: soversion,
  install: true,
)

tensorwire_dep = declare_dependency(
  link_with: tensorwire_lib,
  include_directories: public_includes,
  dependencies: threads_dep,
)
meson.override_dependency('tensorwire', tensorwire_dep)

subdir('packaging')
if get_option('command').disable_auto_if(meson.is_subproject()).allowed()
  subdir('perf')
else
  tensorwire_command = disabler()
endif
if get_option('compare').enabled()
  subdir('perf/compare')
endif
if get_option('python') != 'disabled'
  subdir('python')
endif
if get_option('torch-python') != ''
  subdir('integrations/torch')
endif
subdir('examples')
subdir('tests')
