library_sources += files(
  'address.cpp',
  'background_worker.cpp',
  'copy.cpp',
  'device_pool.cpp',
  'epoll_set.cpp',
  'error.cpp',
  'fork.cpp',
  'heartbeat.cpp',
  'host_memory.cpp',
  'interfaces.cpp',
  'mapping.cpp',
  'own_memory.cpp',
  'pci.cpp',
  'shared_library.cpp',
  'socket.cpp',
  'text.cpp',
  'thread.cpp',
  'token.cpp',
  'wait.cpp',
  'workers.cpp',
  openssl_dep.found() ? 'tls_openssl.cpp' : 'tls_absent.cpp',
)
if have_verbs
  library_sources += files(
    'verbs_library.cpp',
  )
endif
if have_cuda
  library_sources += files(
    'cuda_driver.cpp',
    'cuda_memory.cpp',
    'cuda_pointers.cpp',
    'cuda_sharing.cpp',
    'cuda_streams.cpp',
  )
else
  library_sources += files('cuda_absent.cpp')
endif
