#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/base/queue.h"
#include "core/base/task.h"
#include "core/loop/reactor.h"

namespace tensorwire::detail {

/// Something that the loop asks for work on every turn while it is active. An armed poller is out
/// of the polled set, and has arranged for a `Watcher` to activate it again.
class Poller {
 public:
  /// Does a bounded amount of work, and gives whether there was any.
  virtual bool poll() noexcept = 0;
  /// How long it can go unpolled and unarmed, since it expects only news that can wait.
  virtual Duration nap() noexcept { return {}; }
  /// Gives false, and stays disarmed, if there is work after all.
  virtual bool arm() noexcept = 0;
  virtual void disarm() noexcept = 0;
  /// Whether any call on it is pending. If not, nobody needs to hear of its input soon.
  [[nodiscard]] virtual bool is_awaited() const noexcept { return true; }
  /// Keeps its input from waking the reactor, for as long as it stays active.
  virtual void mute() noexcept {}
  /// Sends what it has held back for batching.
  virtual void flush() noexcept = 0;

 protected:
  ~Poller() = default;

 private:
  friend class Loop;
  friend class Queue<Poller>;
  Poller* next = nullptr;  // NOLINT(readability-identifier-naming)
  bool enrolled_ = false;
  bool worked_ = false;
  /// These two are also set while it is not enrolled, so that the loop then ignores it.
  bool active_ = true;
  bool flush_due_ = true;
};

/// A context's event loop. All of it, and all that it drives, belongs to the one thread that holds
/// it; `Driver` decides which that is.
class Loop {
 public:
  Loop() = default;
  ~Loop();
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  /// The loop whose callback this thread is inside, or null. Any thread may ask.
  static Loop* in_callback() noexcept { return calling_loop; }

  Reactor& reactor() noexcept { return reactor_; }

  /// Makes room for one more poller, so that the calls below cannot fail.
  void enrol(Poller& poller);
  void withdraw(Poller& poller) noexcept;
  [[nodiscard]] bool has_pollers() const noexcept { return enrolled_ != 0; }
  void activate(Poller& poller) noexcept {
    poller.worked_ = true;
    if (!poller.active_) [[unlikely]] {
      add_to_polled(poller);
    }
  }
  /// Flushes the poller when this round ends. Gives false if that was already due.
  bool flush_soon(Poller& poller) noexcept {
    if (poller.flush_due_) {
      return false;
    }
    poller.flush_due_ = true;
    unflushed_.push(poller);
    return true;
  }
  /// Whether a poller should try its socket. Past a few, one call to the reactor serves them all.
  bool may_poll_socket() noexcept {
    reactor_due_ = polled_.size() > max_polled_sockets;
    return !reactor_due_;
  }

  /// Queues a task that calls the user's code.
  void call(Task& task) noexcept { callbacks_.push(task); }
  /// The same for an executor's code, which any thread that drives the loop runs.
  void call_eagerly(Task& task) noexcept { eager_.push(task); }
  /// Of either kind.
  [[nodiscard]] bool has_callbacks() const noexcept { return !callbacks_.empty() || has_eager(); }
  [[nodiscard]] bool has_ordinary_callbacks() const noexcept { return !callbacks_.empty(); }
  [[nodiscard]] bool has_eager() const noexcept { return !eager_.empty(); }
  /// Runs a bounded number of them.
  void run_eager() noexcept { dispatch(eager_); }
  /// Any thread may read it.
  [[nodiscard]] std::size_t callbacks_run() const noexcept {
    return callbacks_run_.load(std::memory_order_acquire);
  }
  void count_callback() noexcept {
    callbacks_run_.store(callbacks_run() + 1, std::memory_order_release);
  }
  /// Runs a task when this round ends: after the flush, and with no poller on the stack.
  void defer(Task& task) noexcept { deferred_.push(task); }

  /// Counts the callbacks that pipes still owe. While there are any, the loop must not be left
  /// unattended. Any thread may read it.
  [[nodiscard]] bool owes_callbacks() const noexcept {
    return owed_.load(std::memory_order_relaxed) != 0;
  }
  void owe(std::ptrdiff_t callbacks) noexcept {
    owed_.store(owed_.load(std::memory_order_relaxed) + callbacks, std::memory_order_relaxed);
  }

  /// Polls, runs eager callbacks, and the others if allowed, and ends the round. Gives whether
  /// there was work.
  bool turn(bool run_callbacks) noexcept;
  [[nodiscard]] bool round_is_over() const noexcept {
    return unflushed_.empty() && deferred_.empty();
  }
  void end_round() noexcept {
    if (!round_is_over()) {
      run_round_end();
    }
  }
  [[gnu::noinline]] void check_sockets(TimePoint now) noexcept;
  void check_sockets_if_due(TimePoint now) noexcept {
    if (reactor_due_ || now >= next_check_) {
      check_sockets(now);
    }
  }
  /// Whether the sockets have gone unchecked for milliseconds. Cheap enough to ask on every call.
  [[nodiscard]] bool neglected() const noexcept { return coarse_tick() != checked_tick_; }
  /// Gives false if a poller has work.
  bool arm_all() noexcept;
  /// Arms the pollers that are awaited, and mutes the rest. Gives false if one has work, or if
  /// there is no other.
  bool arm_awaited() noexcept;
  /// Gives whether it is safe to sleep on the reactor.
  bool prepare_sleep() noexcept;
  /// The same, for a short sleep that the only active poller has asked for.
  bool prepare_nap() noexcept {
    const Duration nap = polled_.size() == 1 ? polled_.front()->nap() : Duration();
    return nap != Duration() && begin_nap(nap);
  }
  /// When the sleep that has been prepared must end.
  TimePoint take_waking_time() noexcept {
    return std::min(reactor_.next_timer(), std::exchange(nap_until_, never));
  }

 private:
  /// A read of each of this many sockets costs about as much as a run of the reactor and a read.
  static constexpr std::size_t max_polled_sockets = 4;

  [[nodiscard]] bool queues_are_empty() const noexcept {
    return round_is_over() && !has_callbacks();
  }
  bool begin_nap(Duration nap) noexcept;
  void dispatch(Queue<Task>& queue) noexcept;
  [[gnu::noinline]] void add_to_polled(Poller& poller) noexcept {
    poller.active_ = true;
    polled_.push_back(&poller);
    poller.disarm();
  }
  [[gnu::noinline]] void run_round_end() noexcept;
  template <typename Predicate>
  bool arm_if(Predicate chosen) noexcept;

  // Every call reads it, and the default model costs a shared library a function call.
  [[gnu::tls_model("initial-exec")]] static constinit thread_local Loop* calling_loop;

  Reactor reactor_;
  std::vector<Poller*> polled_;
  Queue<Poller> unflushed_;
  std::size_t enrolled_ = 0;
  Queue<Task> callbacks_;
  Queue<Task> eager_;
  Queue<Task> deferred_;
  std::atomic<std::ptrdiff_t> owed_ = 0;
  std::atomic<std::size_t> callbacks_run_ = 0;
  std::uint32_t turns_ = 0;
  bool reactor_due_ = false;
  std::int64_t checked_tick_ = 0;
  TimePoint nap_until_ = never;
  TimePoint next_check_{};
  TimePoint next_pruning_{};
};

}  // namespace tensorwire::detail
