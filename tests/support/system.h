#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

namespace tensorwire::test {

/// Throws `std::system_error` if the result of a system call is negative, and otherwise gives it.
int checked(int result, const char* call);

/// The share of one core that all threads of this process use while `idle` runs.
double core_share(const std::function<void()>& idle);

/// How many file descriptors this process has open.
std::size_t open_descriptors();
/// How many of the first 1,024 are sockets. It allocates nothing, so a forked child may call it.
std::size_t open_sockets();
/// This process's resident memory: now, and the most since it started.
std::size_t resident_bytes();
std::size_t peak_resident_bytes();
/// What `malloc` has given out. Zero under a sanitizer, which has a heap of its own.
std::size_t heap_bytes();

/// Owns a file descriptor.
class File {
 public:
  explicit File(int fd = -1) noexcept : fd_(fd) {}
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  [[nodiscard]] int fd() const noexcept { return fd_; }

 private:
  int fd_;
};

/// A new folder, removed with the files in it.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] std::string path(std::string_view name) const;

 private:
  std::string path_;
};

}  // namespace tensorwire::test
