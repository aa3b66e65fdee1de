#pragma once

#include <sched.h>

#include <atomic>
#include <mutex>

#include "core/base/list.h"
#include "core/loop/loop.h"
#include "platform/wait.h"

namespace tensorwire::detail {

/// The bits of the word by which threads hand a loop to each other. `Driver` explains the terms.
struct LoopState {
  enum : std::uint32_t {
    held = 1U << 0,
    led = 1U << 1,
    has_mail = 1U << 2,
    has_sleeping_followers = 1U << 3,
    /// The context's thread is on its way, and nobody else may lead.
    summoned = 1U << 4,
    /// It sleeps on the reactor.
    watching = 1U << 5,
    /// It sleeps with no time limit, since one leader has been waiting for long.
    dormant = 1U << 6,
    /// It naps on the reactor, or is about to.
    guarding = 1U << 7,
    /// The user's loop sleeps on `poll_fd_`, in the place of the context's thread.
    embedded = 1U << 8,
    /// The context has begun to close, so no holder may simply leave.
    ending = 1U << 9,
  };

  static bool has_leader(std::uint32_t state) noexcept { return (state & (led | summoned)) != 0; }
};

/// A thread that is blocked in a call.
class Waiter : public ListHook<> {
 public:
  [[nodiscard]] bool done() const noexcept {
    return state_.load(std::memory_order_acquire) == finished;
  }

 private:
  friend class Driver;
  friend class Followers;
  enum : std::uint32_t { awake, asleep, finished };

  /// It may be gone before this returns.
  void finish() noexcept {
    if (auto* word = &state_; word->exchange(finished) == asleep) {
      futex_wake(word);
    }
  }
  [[nodiscard]] bool poll_is_over(const Loop& loop) const noexcept {
    return polling_ && (until_ == TimePoint() || loop.callbacks_run() != callbacks_before_ ||
                        (until_ != never && Clock::now() >= until_));
  }

  std::atomic<std::uint32_t> state_ = awake;
  /// For `poll`: any callback ends the wait, and so does this time.
  bool polling_ = false;
  /// A socket may be why it was called.
  bool checks_sockets_ = false;
  TimePoint until_ = never;
  std::size_t callbacks_before_ = 0;
};

/// The blocked threads that wait while another leads, until their calls end or the lead is free.
class Followers : private LoopState {
 public:
  Followers(const Loop& loop, std::atomic<std::uint32_t>& state) noexcept
      : loop_(loop), state_(state) {}

  [[nodiscard]] bool any() const noexcept {
    return spinning_.load(std::memory_order_relaxed) != 0 ||
           (state_.load(std::memory_order_relaxed) & has_sleeping_followers) != 0;
  }

  /// Gives whether the wait is over.
  bool spin(const Waiter& waiter) noexcept {
    spinning_.fetch_add(1, std::memory_order_relaxed);
    const TimePoint until = Clock::now() + spin_time;
    bool over = false;
    while (!over && Clock::now() < until) {
      ::sched_yield();
      over = waiter.done() || !has_leader(state_.load(std::memory_order_relaxed));
    }
    spinning_.fetch_sub(1, std::memory_order_relaxed);
    return over;
  }

  void sleep(Waiter& waiter) noexcept {
    std::unique_lock lock(mutex_);
    std::uint32_t expected = Waiter::awake;
    if (!waiter.state_.compare_exchange_strong(expected, Waiter::asleep)) {
      return;
    }
    sleeping_.push(waiter);
    const std::uint32_t state = state_.fetch_or(has_sleeping_followers);
    lock.unlock();
    if (has_leader(state) && !waiter.poll_is_over(loop_)) {
      futex_wait(waiter.state_, Waiter::asleep, waiter.until_);
    }
    lock.lock();
    expected = Waiter::asleep;
    waiter.state_.compare_exchange_strong(expected, Waiter::awake);
    List<Waiter>::remove(waiter);
    if (sleeping_.empty()) {
      state_.fetch_and(~has_sleeping_followers);
    }
  }

  /// So that it may lead. If the first is awake already, it will lead, or wake the next.
  void wake_one() noexcept {
    const std::lock_guard lock(mutex_);
    std::uint32_t expected = Waiter::asleep;
    if (Waiter* waiter = sleeping_.first();
        waiter != nullptr && waiter->state_.compare_exchange_strong(expected, Waiter::awake)) {
      futex_wake(&waiter->state_);
    }
  }

  /// For the loop's holder: ends the waits of `poll`, if a callback has run since the last time.
  [[gnu::noinline]] void end_polls() noexcept {
    if (std::exchange(callbacks_seen_, loop_.callbacks_run()) != loop_.callbacks_run()) {
      const std::lock_guard lock(mutex_);
      for (Waiter& waiter : sleeping_) {
        if (waiter.polling_) {
          waiter.finish();
        }
      }
    }
  }

 private:
  /// A follower needs a core beside the leader's, so it spins for less time than a wake-up takes.
  static constexpr Duration spin_time = std::chrono::microseconds(20);

  const Loop& loop_;
  std::atomic<std::uint32_t>& state_;
  std::atomic<std::uint32_t> spinning_ = 0;
  std::size_t callbacks_seen_ = 0;
  std::mutex mutex_;
  List<Waiter> sleeping_;
};

}  // namespace tensorwire::detail
