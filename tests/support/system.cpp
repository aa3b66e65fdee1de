#include "support/system.h"

#include <malloc.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <utility>

namespace tensorwire::test {
namespace {

std::size_t status_bytes(std::string_view field) {
  std::ifstream file("/proc/self/status");
  std::string word;
  while (file >> word && word != field) {
  }
  std::size_t kibibytes = 0;
  file >> kibibytes;
  return kibibytes << 10;
}

}  // namespace

int checked(int result, const char* call) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), call);
  }
  return result;
}

double core_share(const std::function<void()>& idle) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  const std::clock_t cpu_start = std::clock();
  idle();
  const double cpu_seconds = static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC;
  return cpu_seconds / std::chrono::duration<double>(Clock::now() - start).count();
}

std::size_t open_descriptors() {
  const auto entries = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  // One of them is the folder itself.
  return static_cast<std::size_t>(entries - 1);
}

std::size_t open_sockets() {
  std::size_t count = 0;
  for (int fd = 0; fd < 1024; ++fd) {
    struct stat info {};
    count += ::fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) ? 1 : 0;
  }
  return count;
}

std::size_t resident_bytes() { return status_bytes("VmRSS:"); }

std::size_t peak_resident_bytes() { return status_bytes("VmHWM:"); }

std::size_t heap_bytes() { return ::mallinfo2().uordblks + ::mallinfo2().hblkhd; }

File::File(File&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}

File& File::operator=(File&& other) noexcept {
  const File old(std::exchange(fd_, std::exchange(other.fd_, -1)));
  return *this;
}

File::~File() {
  if (fd_ >= 0) {
    ::close(fd_);
  }
}

TemporaryFolder::TemporaryFolder()
    : path_(std::filesystem::temp_directory_path() / "tensorwire-XXXXXX") {
  checked(::mkdtemp(path_.data()) == nullptr ? -1 : 0, "mkdtemp");
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string TemporaryFolder::path(std::string_view name) const {
  return path_ + '/' + std::string(name);
}

}  // namespace tensorwire::test
