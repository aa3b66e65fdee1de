#pragma once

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

  /// For the loop's holder, as it leaves the loop with nobody to turn it.
  void arm() noexcept {
    if (!loop_.prepare_sleep()) {
      return bell_.ring();
    }
    const Reactor& reactor = loop_.reactor();
    if (std::exchange(changes_seen_, reactor.changes()) != reactor.changes() ||
        events_.alarm() <= Clock::now()) {
      events_.set_alarm(reactor.next_timer());
    }
  }

 private:
  Loop& loop_;
  const Bell& bell_;
  EpollSet events_;
  std::uint64_t changes_seen_ = 0;
};

}  // namespace tensorwire::detail
