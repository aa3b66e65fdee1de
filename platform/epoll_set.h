#pragma once

#include <sys/epoll.h>

#include <span>

#include "platform/clock.h"
#include "platform/fd.h"
#include "tensorwire/status.h"

namespace tensorwire::detail {

/// An epoll set with an alarm in it. Its descriptor is readable while a member is ready, or the
/// alarm's time has passed. The alarm keeps to its time even if the process is stopped meanwhile,
/// which a wait for a duration does not.
class EpollSet {
 public:
  Status open();
  [[nodiscard]] const Fd& fd() const noexcept { return set_; }

  Status add(int fd, std::uint32_t events, void* tag = nullptr) const;
  void change(int fd, std::uint32_t events, void* tag) const noexcept;
  void remove(int fd) const noexcept;
  /// It never waits. The alarm's tag is null.
  [[nodiscard]] std::span<epoll_event> take_events(std::span<epoll_event> room) const noexcept;
  /// Gives the tag of one member that is ready. It may return early, with null.
  [[nodiscard]] void* wait_for_one() const noexcept;

  /// Replaces the time set before, also if that has passed.
  void set_alarm(TimePoint time) noexcept;
  [[nodiscard]] TimePoint alarm() const noexcept { return time_; }

 private:
  Fd set_;
  Fd alarm_;
  TimePoint time_ = never;
};

}  // namespace tensorwire::detail
