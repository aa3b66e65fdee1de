# The programs of `./dev compare`. No other build makes them, or looks for the peers.
compare_driver = static_library(
  'compare-driver',
  files('buffers.cpp', 'case.cpp', 'driver.cpp', 'team.cpp', 'worker.cpp'),
  build_by_default: false,
)

contestants = {
  'bare': openssl_dep,
  'tensorpipe': cpp.find_library('tensorpipe', has_headers: 'tensorpipe/core/error.h'),
  'tensorwire': tensorwire_dep,
  'ucx': dependency('ucx', include_type: 'system'),
}
foreach name, library : contestants
  executable(
    'compare-' + name,
    name + '.cpp',
    link_with: compare_driver,
    dependencies: [library, threads_dep],
    build_by_default: false,
  )
endforeach

executable(
  'compare-all-reduce-tensorwire',
  'all_reduce_tensorwire.cpp',
  '../ranks.cpp',
  include_directories: private_includes,
  link_with: compare_driver,
  dependencies: tensorwire_dep,
  build_by_default: false,
)

mpi_prefix = get_option('compare-mpi')
if mpi_prefix != ''
  executable(
    'compare-all-reduce-mpi',
    'all_reduce_mpi.cpp',
    cpp_args: ['-isystem' + mpi_prefix / 'include', '-DOMPI_SKIP_MPICXX'],
    link_args: [mpi_prefix / 'lib/libmpi.so', '-Wl,-rpath,' + mpi_prefix / 'lib'],
    link_with: compare_driver,
    build_by_default: false,
  )
endif
