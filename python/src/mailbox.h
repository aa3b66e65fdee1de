#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "errors.h"

namespace tensorwire::python {

/// How the library's threads reach Python without the GIL: a queue, and a descriptor that is
/// readable while it holds anything.
class Mailbox {
 public:
  /// An operation's id, or a log level and a line.
  using Letter = std::pair<std::uint64_t, std::string>;
  using Letters = std::list<Letter>;

  Mailbox() : fd_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (fd_ < 0) {
      fail(Code::resource_exhausted, "cannot make an eventfd; raise `ulimit -n`");
    }
  }
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox() { ::close(fd_); }

  [[nodiscard]] int fd() const noexcept { return fd_; }

  /// Takes the letters out of the list, which needs no memory. Drops them if `capacity` are waiting
  /// already.
  void post(Letters&& letters, std::size_t capacity = SIZE_MAX) {
    const std::lock_guard lock(mutex_);
    if (letters_.empty()) {
      ::eventfd_write(fd_, 1);
    }
    if (letters_.size() < capacity) {
      letters_.splice(letters_.end(), letters);
    }
  }

  Letters take() {
    const std::lock_guard lock(mutex_);
    eventfd_t count = 0;
    ::eventfd_read(fd_, &count);
    return std::exchange(letters_, {});
  }

 private:
  const int fd_;
  std::mutex mutex_;
  Letters letters_;
};

/// Python's `Mailbox`. A pointer that nanobind shared would take the GIL when the last copy went.
struct MailboxHandle {
  std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>();
};

}  // namespace tensorwire::python
