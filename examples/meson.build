example_programs = []
if get_option('examples').disable_auto_if(meson.is_subproject()).disabled()
  subdir_done()
endif
# Otherwise each is built only when it is named, or when a test needs it.
example_kwargs = {'build_by_default': get_option('examples').enabled()}

foreach name : ['client', 'server', 'kv_cache', 'receive_files', 'send_files']
  example_programs += executable(name, name + '.cpp', dependencies: tensorwire_dep, kwargs: example_kwargs)
endforeach
example_programs += executable(
  'libuv_server',
  'libuv_server.cpp',
  dependencies: [tensorwire_dep, uv_dep],
  kwargs: example_kwargs,
)
subdir('parameter_server')

# The kernels need an nvcc that knows C++20. CUDA's runtime does not start under sanitizers.
nvcc = find_program('nvcc', required: false)
if not have_cuda or not nvcc.found() or get_option('b_sanitize') != 'none'
  subdir_done()
endif
toolkit = import('fs').parent(nvcc.full_path()) / '..'
cudart_dep = cpp.find_library('cudart_static', dirs: toolkit / 'lib64', required: false)
if not (cudart_dep.found() and run_command(nvcc, '--help', check: false).stdout().contains('c++20'))
  subdir_done()
endif

# Meson's own CUDA support knows only the toolkits that came before it.
gpu_kernels_object = custom_target(
  input: 'gpu_kernels.cu',
  output: 'gpu_kernels.o',
  depfile: 'gpu_kernels.d',
  command: [
    nvcc,
    ['-std=c++20', '-Xcompiler=-fPIC', '-I' + meson.project_source_root() / 'include'],
    ['-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  ],
)
gpu_example = executable(
  'gpu_kernels',
  gpu_kernels_object,
  dependencies: [tensorwire_dep, cudart_dep, dl_dep, cpp.find_library('rt', required: false)],
  link_language: 'cpp',
  kwargs: example_kwargs,
)
