#pragma once

#include <optional>

#include "core/loop/loop.h"
#include "platform/epoll_set.h"
#include "platform/wait.h"

namespace tensorwire::detail {

/// Lets the user's own event loop sleep on a loop in poll mode. Its descriptor is readable when a
/// socket is ready, a timer is due, or the bell has rung for work that the kernel cannot see.
class PollFd {
 public:
  PollFd(Loop& loop, const Bell& bell) noexcept : loop_(loop), bell_(bell) {}

  Status open() {
    Status status = events_.open();
    for (const int member : {loop_.reactor().fd(), bell_.fd()}) {
      status = status ? events_.add(member, EPOLLIN) : status;
    }
    return status;
  }
  [[nodiscard]] int get() const noexcept { return events_.fd().get(); }

  /// For the loop's holder, as it leaves the loop with nobody to turn it. If this gives false,
  /// there is work, and the bell must ring once the loop is free: a `poll` before that would clear
  /// it.
  [[nodiscard]] bool arm() noexcept {
    if (!loop_.prepare_sleep()) {
      return false;
    }
    const Reactor& reactor = loop_.reactor();
    if (std::exchange(changes_seen_, reactor.changes()) != reactor.changes() ||
        events_.alarm() <= Clock::now()) {
      events_.set_alarm(reactor.next_timer());
    }
    return true;
  }
  /// For the loop's holder, while a blocked thread keeps the timers.
  void stop_alarm() noexcept {
    if (std::exchange(changes_seen_, std::nullopt)) {
      events_.set_alarm(never);
    }
  }

 private:
  Loop& loop_;
  const Bell& bell_;
  EpollSet events_;
  /// Empty while the alarm is off.
  std::optional<std::uint64_t> changes_seen_;
};

}  // namespace tensorwire::detail
