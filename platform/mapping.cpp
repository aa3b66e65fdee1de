#include "platform/mapping.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include <cerrno>

#include "platform/error.h"

// Linux 5.1 has it, but the headers of glibc 2.28 do not.
#ifndef F_SEAL_FUTURE_WRITE
#define F_SEAL_FUTURE_WRITE 0x0010
#endif

namespace tensorwire::detail {
namespace {

Result<Mapping> map(const Fd& fd, std::size_t size, int protection) {
  void* data = ::mmap(nullptr, size, protection, MAP_SHARED, fd.get(), 0);
  if (data == MAP_FAILED) {
    const int number = errno;
    return os_error(Code::resource_exhausted, fmt::format("cannot map {} bytes", size), number);
  }
  return Mapping(data, size);
}

}  // namespace

std::size_t physical_memory() noexcept {
  return static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
}

Result<Mapping> map_private_memory(std::size_t size) {
  void* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    return error(Code::unreachable, "cannot map {} bytes", size);
  }
  ::madvise(data, size, MADV_DONTFORK);
  return Mapping(data, size);
}

int numa_node_of(const void* data) noexcept {
  int node = -1;
  return ::syscall(SYS_get_mempolicy, &node, nullptr, 0, data, MPOL_F_NODE | MPOL_F_ADDR) == 0
             ? node
             : -1;
}

Mapping::~Mapping() {
  if (data_ != nullptr) {
    ::munmap(data_, size_);
  }
}

Result<SharedMemory> create_shared_memory(const char* name, std::size_t size, PeerAccess access) {
  // Growing a file past this limit raises SIGXFSZ.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
    return error(Code::resource_exhausted,
                 "{} bytes of shared memory exceed the file size limit of {} (`ulimit -f`)", size,
                 limit.rlim_cur);
  }
  Fd fd(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd) {
    return os_error(Code::resource_exhausted, "memfd_create", errno);
  }
  if (::ftruncate(fd.get(), static_cast<off_t>(size)) != 0) {
    const int number = errno;
    return os_error(Code::resource_exhausted, fmt::format("cannot reserve {} bytes", size), number);
  }
  Result<Mapping> mapping = map(fd, size, PROT_READ | PROT_WRITE);
  if (!mapping) {
    return mapping.status();
  }
  const int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL |
                    (access == PeerAccess::read ? F_SEAL_FUTURE_WRITE : 0);
  if (::fcntl(fd.get(), F_ADD_SEALS, seals) != 0) {
    if (access != PeerAccess::read) {
      return os_error(Code::resource_exhausted, "cannot seal shared memory", errno);
    }
    fd = Fd();
  }
  return SharedMemory{std::move(fd), std::move(*mapping)};
}

Result<Mapping> map_shared_memory(const Fd& fd, PeerAccess access) {
  const int seals = ::fcntl(fd.get(), F_GET_SEALS);
  struct stat file {};
  struct statfs system {};
  // A file of huge pages can be sealed too, but faults when their pool is empty.
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(fd.get(), &file) != 0 ||
      file.st_size <= 0 || ::fstatfs(fd.get(), &system) != 0 || system.f_type != TMPFS_MAGIC) {
    return error(Code::protocol_error, "its shared memory is not a memfd sealed against shrinking");
  }
  if (static_cast<std::size_t>(file.st_size) > physical_memory()) {
    return error(Code::resource_exhausted, "{} bytes are more than this host's memory",
                 file.st_size);
  }
  return map(fd, static_cast<std::size_t>(file.st_size),
             access == PeerAccess::read ? PROT_READ : PROT_READ | PROT_WRITE);
}

}  // namespace tensorwire::detail
