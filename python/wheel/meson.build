# What a wheel holds beside the package: the command, and the libraries that it and the module need.
# Those are copies of the shared ones, since Debian's static libuv cannot go into a shared object.

package_dir = python.get_install_dir() / 'tensorwire'

executable(
  'tensorwire-command',
  objects: tensorwire_command.extract_all_objects(recursive: false),
  dependencies: [command_dep, cli11_dep],
  link_args: ['-Wl,-rpath,$ORIGIN/../lib'],
  install: true,
  install_dir: package_dir / 'bin',
  install_tag: 'python-runtime',
)

foreach name, module : {'fmt': module_deps[0], 'sodium': sodium_dep, 'uv': uv_dep} + (is_manylinux ? {'ssl': openssl_dep} : {})
  link = module.get_variable(pkgconfig: 'libdir') / 'lib' + name + '.so'
  # The file under its soname, and its licence. Neither, where the library is a static one. For
  # manylinux, auditwheel adds the files.
  job = is_manylinux ? 'licence' : 'library'
  found = run_command(python, locate, job, link, check: true).stdout().strip()
  foreach line : found == '' ? [] : found.split('\n')
    custom_target(
      input: line.split('\t')[0],
      output: line.split('\t')[1],
      command: ['cp', '--dereference', '@INPUT@', '@OUTPUT@'],
      install: true,
      install_dir: package_dir / 'lib',
      install_tag: 'python-runtime',
    )
  endforeach
endforeach
