// What a thread does while it is blocked in a call: it leads, or it follows.

#include <sched.h>

#include "core/loop/driver.h"

namespace tensorwire::detail {
namespace {

/// A follower needs a core beside the leader's, so it spins for less time than a wake-up takes.
constexpr Duration follower_spin = std::chrono::microseconds(20);

}  // namespace

void Driver::wait(Waiter& waiter, Hold hold) noexcept {
  bool spun = false;
  bool slept = false;
  for (;;) {
    if (hold == Hold::leader) {
      lead(waiter);
    }
    leave(hold);
    if (waiter.done() || poll_is_over(waiter)) {
      break;
    }
    if ((state_.load() & (led | summoned)) == 0) {
      ::sched_yield();  // Only a visitor is in the way, if anyone.
    } else if (std::exchange(spun, true) || !spin_as_follower(waiter)) {
      sleep_as_follower(waiter);
      slept = true;
    }
    if (waiter.done()) {
      break;
    }
    hold = (state_.load() & (led | summoned)) == 0 ? enter(true) : Hold::none;
  }
  // This thread may have been woken to lead. If so, another must.
  if (slept && (state_.load() & (led | summoned)) == 0) {
    wake_a_follower();
  }
}

std::size_t Driver::poll(TimePoint until) noexcept {
  Waiter waiter;
  waiter.polling_ = true;
  waiter.until_ = until;
  waiter.callbacks_before_ = loop_.callbacks_run();
  if ((state_.load(std::memory_order_relaxed) & embedded) != 0) {
    thread_bell_.clear();
    waiter.checks_sockets_ = true;
  }
  wait(waiter, enter(true));
  return loop_.callbacks_run() - waiter.callbacks_before_;
}

bool Driver::poll_is_over(const Waiter& waiter) const noexcept {
  return waiter.polling_ && (loop_.callbacks_run() != waiter.callbacks_before_ ||
                             (waiter.until_ != never && Clock::now() >= waiter.until_));
}

void Driver::finish(Waiter& waiter) noexcept {
  if (&waiter == leader_) {
    waiter.state_.store(Waiter::finished, std::memory_order_release);
  } else if (auto* word = &waiter.state_; word->exchange(Waiter::finished) == Waiter::asleep) {
    futex_wake(word);
  }
}

void Driver::lead(Waiter& waiter) noexcept {
  leader_ = &waiter;
  leads_.store(leads_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  const bool runs_callbacks = !threaded_;
  loop_.end_round();
  if (waiter.checks_sockets_) {
    loop_.check_sockets(Clock::now());
  } else if (waiter.polling_) {
    loop_.check_sockets_if_due(Clock::now());
  } else if (loop_.neglected()) {
    // A run of calls that each end at once must not starve the other pipes.
    loop_.check_sockets(Clock::now());
    turn(runs_callbacks);
  }
  spinner_.found_work();
  while (!waiter.done() || (draining_ && runs_callbacks)) {
    if (!runs_callbacks && loop_.has_callbacks()) {
      break;
    }
    const bool worked = turn(runs_callbacks);
    if (poll_is_over(waiter) || (waiter.polling_ && polls_ended_)) {
      finish(waiter);
    }
    if (runs_callbacks && (state_.load(std::memory_order_relaxed) & has_sleeping_followers) != 0) {
      wake_polling_followers();
    }
    if (!worked && (!waiter.done() || draining_) && should_sleep()) {
      sleep_as_leader(draining_ ? never : waiter.until_);
    }
  }
  leader_ = nullptr;
  threaded_ = threaded_ || retired_;
}

void Driver::catch_up(Hold hold, bool thorough) noexcept {
  if (hold == Hold::visitor || hold == Hold::leader) {
    thorough ? loop_.check_sockets(Clock::now()) : loop_.check_sockets_if_due(Clock::now());
    loop_.turn(false);
  }
}

void Driver::lead_once() noexcept {
  Waiter finished;
  finished.state_.store(Waiter::finished, std::memory_order_relaxed);
  wait(finished, Hold::leader);
}

void Driver::sleep_as_leader(TimePoint until) noexcept {
  until = std::min(until, loop_.take_waking_time());
  changes_seen_by_leader_ = loop_.reactor().changes();
  if (!try_release(held, 0)) {
    return;
  }
  const TimePoint start = Clock::now();
  leader_bell_.wait(until, loop_.reactor().fd());
  while ((state_.fetch_or(held, std::memory_order_acquire) & held) != 0) {
    ::sched_yield();
  }
  const TimePoint now = Clock::now();
  spinner_.woke_after(now - start);
  loop_.check_sockets(now);
}

bool Driver::spin_as_follower(const Waiter& waiter) noexcept {
  spinning_followers_.fetch_add(1, std::memory_order_relaxed);
  const TimePoint until = Clock::now() + follower_spin;
  bool changed = false;
  while (!changed && Clock::now() < until) {
    ::sched_yield();
    changed = waiter.done() || (state_.load(std::memory_order_relaxed) & (led | summoned)) == 0;
  }
  spinning_followers_.fetch_sub(1, std::memory_order_relaxed);
  return changed;
}

void Driver::sleep_as_follower(Waiter& waiter) noexcept {
  std::unique_lock lock(followers_mutex_);
  std::uint32_t expected = Waiter::awake;
  if (!waiter.state_.compare_exchange_strong(expected, Waiter::asleep)) {
    return;
  }
  followers_.push(waiter);
  const std::uint32_t state = state_.fetch_or(has_sleeping_followers);
  lock.unlock();
  if ((state & (led | summoned)) != 0 && !poll_is_over(waiter)) {
    futex_wait(waiter.state_, Waiter::asleep, waiter.until_);
  }
  lock.lock();
  expected = Waiter::asleep;
  waiter.state_.compare_exchange_strong(expected, Waiter::awake);
  followers_.extract([&](const Waiter& other) { return &other == &waiter; });
  if (followers_.empty()) {
    state_.fetch_and(~has_sleeping_followers);
  }
}

void Driver::wake_polling_followers() noexcept {
  if (std::exchange(callbacks_announced_, loop_.callbacks_run()) == loop_.callbacks_run()) {
    return;
  }
  const std::lock_guard lock(followers_mutex_);
  for (Waiter* waiter = followers_.first(); waiter != nullptr; waiter = waiter->next) {
    if (waiter->polling_) {
      finish(*waiter);
    }
  }
}

void Driver::wake_a_follower() noexcept {
  const std::lock_guard lock(followers_mutex_);
  // If the first is awake already, it will lead, or wake the next.
  if (Waiter* waiter = followers_.first()) {
    std::uint32_t expected = Waiter::asleep;
    if (waiter->state_.compare_exchange_strong(expected, Waiter::awake)) {
      futex_wake(&waiter->state_);
    }
  }
}

}  // namespace tensorwire::detail
