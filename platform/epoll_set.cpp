#include "platform/epoll_set.h"

#include <sys/timerfd.h>

#include <algorithm>
#include <cerrno>

#include "platform/error.h"

namespace tensorwire::detail {

Status EpollSet::open() {
  set_ = Fd(::epoll_create1(EPOLL_CLOEXEC));
  alarm_ = set_ ? Fd(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)) : Fd();
  return alarm_ ? add(alarm_.get(), EPOLLIN)
                : os_error(Code::resource_exhausted, "cannot make an event loop", errno);
}

Status EpollSet::add(int fd, std::uint32_t events, void* tag) const {
  epoll_event event{.events = events, .data = {.ptr = tag}};
  return ::epoll_ctl(set_.get(), EPOLL_CTL_ADD, fd, &event) == 0
             ? Status()
             : os_error(Code::resource_exhausted, "cannot watch a descriptor", errno);
}

void EpollSet::change(int fd, std::uint32_t events, void* tag) const noexcept {
  epoll_event event{.events = events, .data = {.ptr = tag}};
  ::epoll_ctl(set_.get(), EPOLL_CTL_MOD, fd, &event);
}

void* EpollSet::wait_for_one() const noexcept {
  epoll_event event{};
  return ::epoll_wait(set_.get(), &event, 1, -1) == 1 ? event.data.ptr : nullptr;
}

void EpollSet::remove(int fd) const noexcept {
  ::epoll_ctl(set_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

std::span<epoll_event> EpollSet::take_events(std::span<epoll_event> room) const noexcept {
  const int count = ::epoll_wait(set_.get(), room.data(), static_cast<int>(room.size()), 0);
  return room.first(std::max(count, 0));
}

void EpollSet::set_alarm(TimePoint time) noexcept {
  time_ = time;
  // Zero turns it off.
  const itimerspec setting{
      .it_interval = {},
      .it_value = to_timespec(time != never ? time.time_since_epoch() : Duration())};
  ::timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

}  // namespace tensorwire::detail
