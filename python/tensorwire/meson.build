package_files = [
  '__init__.py',
  '__main__.py',
  '_arguments.py',
  '_awaiting.py',
  '_background.py',
  '_broadcast.py',
  '_context.py',
  '_copies.py',
  '_core.pyi',
  '_errors.py',
  '_group.py',
  '_log.py',
  '_node.py',
  '_pipe.py',
  '_process.py',
  '_receiving.py',
  '_selector.py',
  '_tree.py',
  '_work.py',
  'prometheus.py',
  'py.typed',
  'ray.py',
]

# A RUNPATH would hide the RPATH of a conda interpreter. An older libstdc++ would then be
# loaded, and a later `import torch` would fail.
module_link_args = ['-Wl,--disable-new-dtags']
if is_wheel
  module_link_args += ['-Wl,--exclude-libs,ALL', '-Wl,-rpath,$ORIGIN/lib']
endif

python_sources = files(
  '../src/array.cpp',
  '../src/batch.cpp',
  '../src/blocking.cpp',
  '../src/borrow.cpp',
  '../src/dtype.cpp',
  '../src/group.cpp',
  '../src/inbox.cpp',
  '../src/inbox_steps.cpp',
  '../src/layouts.cpp',
  '../src/message.cpp',
  '../src/module.cpp',
  '../src/node.cpp',
  '../src/operation.cpp',
  '../src/pieces.cpp',
  '../src/pipe_end.cpp',
  '../src/pytorch.cpp',
  '../src/selector.cpp',
)
module_options = {
  'include_directories': private_includes,
  'dependencies': [tensorwire_dep, nanobind_dep],
  'link_with': nanobind_lib,
  'link_args': module_link_args,
  'gnu_symbol_visibility': 'hidden',
  'build_by_default': is_wheel,
  'install': is_wheel,
  'install_tag': 'python-runtime',
}
if is_manylinux
  shared_module(
    '_core',
    python_sources,
    name_prefix: '',
    name_suffix: 'abi3.so',
    install_dir: python.get_install_dir() / 'tensorwire',
    kwargs: module_options,
  )
else
  python_module = python.extension_module(
    '_core',
    python_sources,
    subdir: 'tensorwire',
    kwargs: module_options,
  )
endif

if is_wheel
  python.install_sources(package_files, subdir: 'tensorwire')
else
  # Beside the module, so that the build's python/ folder serves as PYTHONPATH.
  package_copies = []
  foreach file : package_files
    package_copies += custom_target(input: file, output: file, command: ['cp', '@INPUT@', '@OUTPUT@'])
  endforeach
  alias_target('python-package', python_module, package_copies)
endif
