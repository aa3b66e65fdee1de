#include "core/runtime/pulse.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <span>

#include "platform/error.h"
#include "platform/thread.h"

namespace tensorwire::detail {

Pulse::~Pulse() {
  if (thread_.joinable()) {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.ring();
    thread_.join();
  }
}

Status Pulse::open() {
  input_ends_ = Fd(::epoll_create1(EPOLL_CLOEXEC));
  const int number = input_ends_ ? changed_.open() : errno;
  return number == 0 ? Status()
                     : os_error(Code::resource_exhausted, "cannot make an event loop", number);
}

Status Pulse::add(Heart& heart, const Fd& socket, Duration interval) {
  if (!thread_.joinable()) {
    thread_ = start_thread("tensorwire-beat", [this] { run(); });
    if (!thread_.joinable()) {
      return no_thread("to send heartbeats");
    }
  }
  const TimePoint next = interval != Duration() ? next_multiple(Clock::now(), interval) : never;
  const std::lock_guard lock(mutex_);
  hearts_[&heart] = {interval, next};
  if (next < wake_at_) {
    changed_.ring();
  }
  epoll_event event{.events = EPOLLRDHUP | EPOLLONESHOT, .data = {.ptr = &heart}};
  return ::epoll_ctl(input_ends_.get(), EPOLL_CTL_ADD, socket.get(), &event) == 0
             ? Status()
             : os_error(Code::resource_exhausted, "cannot watch a socket", errno);
}

void Pulse::remove(Heart& heart, const Fd& socket) noexcept {
  const std::lock_guard lock(mutex_);
  if (hearts_.erase(&heart) != 0) {
    ::epoll_ctl(input_ends_.get(), EPOLL_CTL_DEL, socket.get(), nullptr);
  }
}

void Pulse::run() noexcept {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    send_beats();
    const TimePoint until = wake_at_;
    lock.unlock();
    const bool ended = changed_.wait(until, input_ends_.get());
    lock.lock();
    if (ended) {
      send_receipts();
    }
  }
}

void Pulse::send_receipts() noexcept {
  std::array<epoll_event, 64> events{};
  const int count = ::epoll_wait(input_ends_.get(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    static_cast<Heart*>(event.data.ptr)->send_receipt();
  }
}

void Pulse::send_beats() noexcept {
  const TimePoint now = Clock::now();
  wake_at_ = never;
  for (auto& [heart, rhythm] : hearts_) {
    if (rhythm.next <= now) {
      heart->beat();
      rhythm.next = next_multiple(now, rhythm.interval);
    }
    wake_at_ = std::min(wake_at_, rhythm.next);
  }
}

}  // namespace tensorwire::detail
