#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <stop_token>

#include "tensorwire/executor.h"

namespace tensorwire::cluster {

using Clock = Deadline::Clock;
using TimePoint = Clock::time_point;
inline constexpr TimePoint never = TimePoint::max();

/// Something on an executor that has deadlines and stop requests to look after. It has one timer,
/// for the earliest of them, so a call that ends in time costs no timer. Unless marked, its
/// functions and those of its subclasses are for the executor's tasks.
class Timed : public std::enable_shared_from_this<Timed> {
 public:
  /// For a `std::stop_callback`.
  struct ScanSoon {
    std::weak_ptr<Timed> owner;
    void operator()() const noexcept;
  };

  explicit Timed(Executor executor) : executor_(std::move(executor)) {}
  Timed(const Timed&) = delete;
  Timed& operator=(const Timed&) = delete;
  virtual ~Timed() { timers_.request_stop(); }

  /// From any thread.
  [[nodiscard]] const Executor& executor() const noexcept { return executor_; }
  /// From any thread.
  void scan_soon();
  void scan_at(TimePoint time) {
    if (time < next_scan_) {
      set_timer(time);
    }
  }
  /// For `scan`: whether the time has come. If not, there will be another scan then.
  bool is_due(TimePoint time) noexcept;

 protected:
  /// Does what has become due, and shows every other time that matters to `is_due`.
  virtual void scan() = 0;
  /// In place of a scan, if there will be no more of them.
  virtual void on_context_closed() = 0;

 private:
  void set_timer(TimePoint time);
  void on_timer(const Status& status);

  const Executor executor_;
  std::stop_source timers_;
  std::atomic<bool> scan_queued_ = false;
  TimePoint next_scan_ = never;
  TimePoint now_{};
  TimePoint earliest_ = never;
};

/// The calls that wait for one event, each until its own deadline or stop request.
class Waiters {
 public:
  void add(Timed& owner, Completion completion, const CallOptions& options);
  /// For the owner's `scan`. `what` is such as "the wait for a peer".
  void scan(Timed& owner, std::string_view what);
  void finish(const Status& status) noexcept;
  /// The same for those that have no deadline.
  void finish_unbounded(const Status& status) noexcept;
  [[nodiscard]] bool empty() const noexcept { return waiters_.empty(); }

 private:
  struct Waiter {
    Completion completion;
    CallOptions options;
    std::optional<std::stop_callback<Timed::ScanSoon>> on_stop;
  };

  std::list<Waiter> waiters_;
};

}  // namespace tensorwire::cluster
