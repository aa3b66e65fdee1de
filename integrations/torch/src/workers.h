#pragma once

#include <array>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "tensorwire/context.h"

namespace tensorwire_torch {

using Clock = std::chrono::steady_clock;
inline constexpr Clock::time_point never = Clock::time_point::max();

class CleanThreadState;

/// The threads that poll a context and run the tasks that its callbacks post.
///
/// Handing a task to another thread costs more than most calls, and two threads in Python are
/// slower than one. So the thread that holds the *baton* polls, and runs what it finds. The baton
/// moves on only when a task might keep the context waiting: before one of a kind that has lately
/// been slow, when the task says so, or when the *watch* sees that it has run for a millisecond.
///
/// If every thread is held by a task and no more can be started, the watch *stands in*: it polls,
/// and runs the tasks. Those that might wait for a message must then fail, by `check_may_block`.
///
/// Each task starts with a clean thread state.
class Workers : public std::enable_shared_from_this<Workers> {
 public:
  /// Each kind has its own queue and its own share of the threads, so none can starve another.
  enum Kind : std::uint8_t { request, reply, failure, chore };
  using Task = std::function<void()>;

  /// `share` tasks of each kind may run at once. Threads are started when they are first needed.
  Workers(std::shared_ptr<tensorwire::Context> context, std::size_t share)
      : context_(std::move(context)), share_(share) {
    std::fegetenv(&floating_point_);
  }

  /// `on_alarm` is posted as a chore once a time given to `set_alarm` has come. Throws if the
  /// first threads cannot be started.
  void start(Task on_alarm);
  /// Drops the task if `finish` has returned.
  void post(Kind kind, Task task);
  /// Does nothing if an earlier alarm is set.
  void set_alarm(Clock::time_point time);
  /// For a task that is likely to wait for a message.
  void expect_to_block();
  /// Whether this thread is the watch, standing in. Nothing would poll if its task waited.
  [[nodiscard]] bool standing_in() const noexcept { return current == &stand_in_; }
  /// Throws if it is.
  void check_may_block();

  /// Comes before the context is closed. From now on, each task is given a thread at once.
  void stop_polling();
  /// Waits for every task but the caller's, and ends the threads. Past the deadline, it leaves
  /// them.
  void finish(Clock::time_point deadline);

  [[nodiscard]] std::size_t share() const noexcept { return share_; }
  [[nodiscard]] std::size_t running(Kind kind);

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Worker {
    std::condition_variable wake;
    bool parked = false;
    std::thread thread;
    /// Lives on that thread's stack.
    const CleanThreadState* clean = nullptr;
  };

  struct Lane {
    std::deque<Task> tasks;
    std::size_t running = 0;
    /// A moving average of the time that each task adds.
    Clock::duration pace{};
    Clock::time_point last_end{};

    void note(Clock::duration added) { pace += (added - pace) / 4; }
  };

  void work(Worker& self);
  void run(Lock& lock, Worker& self, Lane& lane);
  void watch();
  void ring_alarm();
  void cover_shortage(Lock& lock);
  Lane* next_lane();
  bool rouse();
  bool wake_worker();
  bool start_worker();
  [[nodiscard]] std::string describe_shortage() const;
  void pass_baton();
  [[nodiscard]] bool holder_looks_soon() const { return polling_ && !holder_sleeps_; }

  static thread_local Worker* current;

  const std::shared_ptr<tensorwire::Context> context_;
  const std::size_t share_;
  std::fenv_t floating_point_{};

  std::mutex mutex_;
  std::array<Lane, chore + 1> lanes_;
  std::size_t last_lane_ = 0;
  std::deque<Worker> workers_;
  /// The most recent last, since its stack is still in the cache.
  std::vector<Worker*> parked_;
  bool polling_ = true;
  bool finished_ = false;
  std::condition_variable drained_;

  Worker* holder_ = nullptr;
  bool holder_sleeps_ = false;
  /// Of the task that the holder is in, if any; and when it last began one.
  Lane* holder_lane_ = nullptr;
  Clock::time_point holder_began_{};

  std::thread watch_;
  std::condition_variable watch_wake_;
  bool watch_dormant_ = false;
  Clock::time_point alarm_ = never;
  Task on_alarm_;

  /// When a thread failed to start, if none has started or ended a task since; and why.
  Clock::time_point short_since_ = never;
  std::error_code shortage_;
  Worker stand_in_;
};

}  // namespace tensorwire_torch
