#include "core/path/heartbeat.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <span>

#include "platform/error.h"
#include "platform/thread.h"

namespace tensorwire::detail {

Heartbeat::~Heartbeat() {
  if (thread_.joinable()) {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      wake_at(Clock::now());
    }
    thread_.join();
  }
}

Status Heartbeat::open() {
  events_ = Fd(::epoll_create1(EPOLL_CLOEXEC));
  alarm_ = events_ ? Fd(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)) : Fd();
  epoll_event event{.events = EPOLLIN, .data = {.ptr = nullptr}};
  return alarm_ && ::epoll_ctl(events_.get(), EPOLL_CTL_ADD, alarm_.get(), &event) == 0
             ? Status()
             : os_error(Code::resource_exhausted, "cannot make an event loop", errno);
}

/// It also silences an alarm that has gone off.
void Heartbeat::wake_at(TimePoint time) noexcept {
  wake_at_ = time;
  const itimerspec setting{
      .it_interval = {},
      .it_value = to_timespec(time != never ? time.time_since_epoch() : Duration())};
  ::timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

Status Heartbeat::add(Target& target, const Fd& socket, Duration interval, bool gives_receipts) {
  if (!thread_.joinable()) {
    thread_ = start_thread("tensorwire-beat", [this] { run(); });
    if (!thread_.joinable()) {
      return no_thread("to send heartbeats");
    }
  }
  const TimePoint next = interval != Duration() ? next_multiple(Clock::now(), interval) : never;
  const std::lock_guard lock(mutex_);
  targets_[&target] = {interval, next, socket.get()};
  if (next < wake_at_) {
    wake_at(next);
  }
  epoll_event event{.events = EPOLLRDHUP | EPOLLONESHOT, .data = {.ptr = &target}};
  return !gives_receipts || ::epoll_ctl(events_.get(), EPOLL_CTL_ADD, socket.get(), &event) == 0
             ? Status()
             : os_error(Code::resource_exhausted, "cannot watch a socket", errno);
}

void Heartbeat::remove(Target& target) noexcept {
  const std::lock_guard lock(mutex_);
  if (const auto entry = targets_.extract(&target)) {
    ::epoll_ctl(events_.get(), EPOLL_CTL_DEL, entry.mapped().socket, nullptr);
  }
}

void Heartbeat::run() noexcept {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    send_receipts();
    if (wake_at_ <= Clock::now()) {
      send_beats();
    }
    // Events are taken only under the lock, so that none names a target that has gone.
    lock.unlock();
    pollfd any{events_.get(), POLLIN, 0};
    ::poll(&any, 1, -1);
    lock.lock();
  }
}

void Heartbeat::send_receipts() noexcept {
  std::array<epoll_event, 64> events{};
  const int count = ::epoll_wait(events_.get(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    if (auto* target = static_cast<Target*>(event.data.ptr)) {
      target->send_receipt();
    }
  }
}

void Heartbeat::send_beats() noexcept {
  const TimePoint now = Clock::now();
  TimePoint soonest = never;
  for (auto& [target, schedule] : targets_) {
    if (schedule.next <= now) {
      target->beat();
      schedule.next = next_multiple(now, schedule.interval);
    }
    soonest = std::min(soonest, schedule.next);
  }
  wake_at(soonest);
}

}  // namespace tensorwire::detail
