#include "platform/heartbeat.h"

#include <poll.h>

#include <algorithm>
#include <array>

#include "platform/thread.h"

namespace tensorwire::detail {

Heartbeat::~Heartbeat() {
  if (thread_.joinable()) {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      events_.set_alarm(Clock::now());
    }
    thread_.join();
  }
}

Status Heartbeat::add(Target& target, const Fd& socket, Duration interval, bool gives_receipts) {
  if (!thread_.joinable()) {
    thread_ = start_thread("tensorwire-beat", [this] { run(); });
    if (!thread_.joinable()) {
      return no_thread("to send heartbeats");
    }
  }
  const TimePoint next = interval != Duration() ? next_multiple(Clock::now(), interval) : never;
  const std::unique_lock lock = lock_ahead_of_beats();
  targets_[&target] = {interval, next, socket.get()};
  if (next < events_.alarm()) {
    events_.set_alarm(next);
  }
  return gives_receipts ? events_.add(socket.get(), EPOLLRDHUP | EPOLLONESHOT, &target) : Status();
}

void Heartbeat::remove(Target& target) noexcept {
  const std::unique_lock lock = lock_ahead_of_beats();
  if (const auto entry = targets_.extract(&target)) {
    events_.remove(entry.mapped().socket);
  }
}

void Heartbeat::run() noexcept {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    send_receipts();
    if (events_.alarm() <= Clock::now()) {
      send_beats(lock);
    }
    // Events are taken only under the lock, so that none names a target that has gone.
    lock.unlock();
    pollfd any{events_.fd().get(), POLLIN, 0};
    ::poll(&any, 1, -1);
    lock.lock();
  }
}

void Heartbeat::send_receipts() noexcept {
  std::array<epoll_event, 64> events{};
  for (const epoll_event& event : events_.take_events(events)) {
    if (auto* target = static_cast<Target*>(event.data.ptr)) {
      target->on_input_end();
    }
  }
}

std::unique_lock<std::mutex> Heartbeat::lock_ahead_of_beats() noexcept {
  ++waiting_;
  std::unique_lock lock(mutex_);
  --waiting_;
  return lock;
}

void Heartbeat::send_beats(std::unique_lock<std::mutex>& lock) noexcept {
  const TimePoint now = Clock::now();
  TimePoint soonest = never;
  events_.set_alarm(never);
  for (auto entry = targets_.begin(); entry != targets_.end();) {
    Target* const target = entry->first;
    if (Schedule& schedule = entry->second; schedule.next <= now) {
      target->beat();
      schedule.next = next_multiple(now, schedule.interval);
    }
    soonest = std::min(soonest, (entry++)->second.next);
    // Thousands of beats take milliseconds, for which a loop must not wait.
    if (waiting_ != 0) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
      entry = targets_.upper_bound(target);
    }
  }
  events_.set_alarm(std::min(soonest, events_.alarm()));
}

}  // namespace tensorwire::detail
