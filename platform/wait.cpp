#include "platform/wait.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace tensorwire::detail {
namespace {

/// The time left as the kernel takes it: null for no limit.
const timespec* time_left(TimePoint until, timespec& storage) {
  if (until == never) {
    return nullptr;
  }
  storage = to_timespec(std::max(until - Clock::now(), Duration::zero()));
  return &storage;
}

}  // namespace

void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t value, TimePoint until) noexcept {
  timespec storage{};
  ::syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, time_left(until, storage), nullptr, 0);
}

void futex_wake(std::atomic<std::uint32_t>* word) noexcept {
  ::syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
}

int Bell::open() noexcept {
  fd_ = Fd(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  return fd_ ? 0 : errno;
}

void Bell::ring() const noexcept { ::eventfd_write(fd_.get(), 1); }

void Bell::clear() const noexcept {
  eventfd_t rings = 0;
  ::eventfd_read(fd_.get(), &rings);
}

bool Bell::wait(TimePoint until, int other) const noexcept {
  std::array<pollfd, 2> watched{{{fd_.get(), POLLIN, 0}, {other, POLLIN, 0}}};
  timespec storage{};
  if (::ppoll(watched.data(), watched.size(), time_left(until, storage), nullptr) > 0 &&
      watched[0].revents != 0) {
    clear();
  }
  return watched[1].revents != 0;
}

}  // namespace tensorwire::detail
