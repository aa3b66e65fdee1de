#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>

#include "core/loop/followers.h"
#include "core/loop/poll_fd.h"
#include "core/loop/spinner.h"
#include "platform/wait.h"

namespace tensorwire::detail {

/// Decides which thread holds a loop. Waking a thread costs hundreds of times as much as a hop
/// over shared memory, so whoever is awake does the work:
///
/// - The *leader* turns the loop: the context's thread, or a thread blocked in a call. It holds
///   the loop except while it sleeps. In thread mode, a blocked leader gives way to the context's
///   thread as soon as there is an ordinary callback to run.
/// - A *visitor* finds the loop free, starts one operation, and leaves.
/// - A thread that finds the loop held mails its operation to the holder. If it then has to wait,
///   it *follows*: it sleeps until its operation ends or the lead falls free.
///
/// Between blocking calls nobody leads. The context's thread *naps* through such gaps. If other
/// pipes owe callbacks, it *guards* them meanwhile, by napping on the reactor. When all is quiet it
/// *watches* the reactor.
class Driver : private LoopState {
 public:
  enum class Hold : std::uint8_t { none, inside, visitor, leader };

  explicit Driver(Loop& loop) noexcept : loop_(loop) {}
  ~Driver();
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;

  /// A thread of the driver keeps `owner` alive. After a failure, callbacks still fire.
  Status start(bool threaded, const std::shared_ptr<void>& owner);

  /// Takes the loop if it is free. Everything mailed before has run when this succeeds.
  Hold enter(bool to_lead) noexcept {
    if (!to_lead && Loop::in_callback() == &loop_ &&
        (state_.load(std::memory_order_relaxed) & has_mail) == 0) {
      return Hold::inside;
    }
    std::uint32_t unused = 0;
    return state_.compare_exchange_strong(unused, to_lead ? held | led : held,
                                          std::memory_order_acquire, std::memory_order_relaxed)
               ? (to_lead ? Hold::leader : Hold::visitor)
               : enter_among_others(to_lead);
  }
  void leave(Hold hold) noexcept {
    std::uint32_t alone = hold == Hold::leader ? held | led : held;
    if (hold >= Hold::visitor &&
        !(loop_.round_is_over() && !loop_.has_eager() &&
          (!threaded_ || !(loop_.has_ordinary_callbacks() || loop_.owes_callbacks())) &&
          state_.compare_exchange_strong(alone, 0, std::memory_order_release,
                                         std::memory_order_relaxed))) {
      release(hold == Hold::leader);
    }
  }
  /// For a blocking call that did not have to wait. With `tend`, it first turns a neglected loop.
  void leave_unblocked(Hold hold, bool tend) noexcept {
    if (hold != Hold::leader) [[unlikely]] {
      return release(false);
    }
    leads_.store(leads_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    if (tend && loop_.neglected()) {
      return lead_once();
    }
    leave(Hold::leader);
  }
  /// For the loop's holder: whether the peer is likely to be running on another core.
  [[nodiscard]] bool may_spin() const noexcept { return !spinner_.wary(); }

  /// Runs a task on the loop, here and now if the loop is free.
  void submit(Task& task) noexcept;
  void submit(std::unique_ptr<Task> task) noexcept { submit(*task.release()); }
  /// The same for a caller to whom `enter` gave `Hold::none`.
  void mail(Task& task) noexcept;
  /// Runs a task on the loop, but never inside this call.
  void post(Task& task) noexcept;

  /// Blocks until `finish(waiter)`, and gives up `hold`.
  void wait(Waiter& waiter, Hold hold) noexcept;
  /// On the loop. The waiter may be gone when this returns.
  void finish(Waiter& waiter) noexcept;
  /// Drives the loop until a callback has run or `until`, and gives how many ran.
  std::size_t poll(TimePoint until) noexcept;
  /// Takes in what has arrived, if `hold` is the caller's own. It runs no ordinary callback. Unless
  /// it is `thorough`, it leaves the sockets alone if they have just been checked.
  void catch_up(Hold hold, bool thorough) noexcept;
  /// For poll mode. From now on, the descriptor is readable whenever `poll` has something to do.
  Result<int> open_poll_fd();

  /// On the loop. No `poll` waits from now on.
  void end_polls() noexcept { polls_ended_ = true; }

  /// On the loop. While it is draining, whoever runs its callbacks does not leave it.
  void set_draining(bool draining) noexcept {
    draining_ = draining;
    state_.fetch_or(ending);
  }
  /// Ends the context's thread once the loop has drained. Later callbacks each get a brief one.
  void retire(bool join) noexcept;

 private:
  std::uint32_t push_mail(Task& task) noexcept;
  [[gnu::noinline]] Hold enter_among_others(bool to_lead) noexcept;
  [[gnu::noinline]] void read_mail() noexcept;
  bool turn(bool run_callbacks) noexcept;
  [[gnu::noinline]] bool should_sleep() noexcept;
  [[gnu::noinline]] void release(bool leading) noexcept;
  bool needs_thread(std::uint32_t state) noexcept;
  void restart_thread() noexcept;
  void on_retired() noexcept;

  void lead(Waiter& waiter) noexcept;
  [[gnu::noinline]] void follow(Waiter& waiter) noexcept;
  [[gnu::noinline]] void lead_once() noexcept;
  [[gnu::noinline]] void sleep_as_leader(TimePoint until) noexcept;

  void run_thread() noexcept;
  void guard() noexcept;
  bool serve(Duration& slept) noexcept;
  bool try_release(std::uint32_t cleared, std::uint32_t set) noexcept;

  Loop& loop_;
  alignas(64) std::atomic<std::uint32_t> state_ = 0;
  /// The newest task first.
  std::atomic<Task*> mail_ = nullptr;
  /// Counts blocking calls that led. While it moves, the context's thread keeps out of the way.
  std::atomic<std::uint32_t> leads_ = 0;

  // These belong to the loop's holder.
  alignas(64) Spinner spinner_;
  Waiter* leader_ = nullptr;
  std::uint64_t changes_seen_by_leader_ = 0;
  std::uint64_t changes_seen_by_thread_ = 0;
  bool threaded_ = false;
  bool thread_runs_ = false;
  bool draining_ = false;
  bool retired_ = false;
  bool polls_ended_ = false;

  Followers followers_{loop_, state_};
  Bell leader_bell_;
  Bell thread_bell_;
  std::mutex poll_fd_mutex_;
  PollFd poll_fd_{loop_, thread_bell_};
  std::weak_ptr<void> owner_;
  std::thread thread_;
  MemberTask<Driver, &Driver::on_retired> retire_task_{*this};
};

}  // namespace tensorwire::detail
