install_subdir(
  '../include/tensorwire',
  install_dir: get_option('includedir'),
  install_tag: 'devel',
)

import('pkgconfig').generate(
  tensorwire_lib,
  description: 'Moves messages of tensors between processes (needs C++20)',
)

is_static = get_option('default_library') == 'static'
library_file = is_static ? 'libtensorwire.a' : 'libtensorwire.so.' + meson.project_version()
private_modules = []
foreach module : module_deps
  private_modules += module.name()
endforeach

cmake_dir = get_option('libdir') / 'cmake' / 'tensorwire'
import('cmake').configure_package_config_file(
  name: 'tensorwire',
  input: 'tensorwireConfig.cmake.in',
  configuration: {
    'INCLUDE_DIR': '${PACKAGE_PREFIX_DIR}' / get_option('includedir'),
    'LIBRARY': '${PACKAGE_PREFIX_DIR}' / get_option('libdir') / library_file,
    'LIBRARY_TYPE': is_static ? 'STATIC' : 'SHARED',
    'PRIVATE_MODULES': ' '.join(private_modules),
    'SOVERSION': soversion,
  },
  install_dir: cmake_dir,
)

# Meson's own writer of this file needs CMake to be installed.
configure_file(
  input: 'tensorwireConfigVersion.cmake.in',
  output: '@BASENAME@',
  configuration: {'VERSION': meson.project_version()},
  install_dir: cmake_dir,
  install_tag: 'devel',
)
