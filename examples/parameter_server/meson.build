# A library, so that the tests link the same objects as the program.
parameter_server_dep = declare_dependency(
  link_with: static_library(
    'parameter_server',
    'model.cpp',
    'server.cpp',
    dependencies: tensorwire_dep,
    kwargs: example_kwargs,
  ),
  include_directories: include_directories('.'),
  dependencies: tensorwire_dep,
)

example_programs += executable(
  'parameter_server',
  'main.cpp',
  dependencies: parameter_server_dep,
  kwargs: example_kwargs,
)
