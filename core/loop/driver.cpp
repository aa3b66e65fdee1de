#include "core/loop/driver.h"

#include <sched.h>

#include "platform/error.h"
#include "platform/thread.h"

namespace tensorwire::detail {
namespace {

/// How long work that nobody waits for, such as a handshake, may lie between blocking calls.
constexpr Duration nap = std::chrono::milliseconds(2);

}  // namespace

Driver::~Driver() {
  for (Task* task = mail_.exchange(nullptr); task != nullptr;) {
    std::exchange(task, task->next)->abandon();
  }
}

Status Driver::start(bool threaded, const std::shared_ptr<void>& owner) {
  owner_ = owner;
  Status status = unless_out_of_memory([this] { return loop_.reactor().open(); });
  for (Bell* bell : {&leader_bell_, &thread_bell_}) {
    if (const int number = status ? bell->open() : 0; number != 0) {
      status = os_error(Code::resource_exhausted, "cannot make an event loop", number);
    }
  }
  threaded_ = threaded;
  if (status && threaded) {
    thread_runs_ = true;
    thread_ = start_thread("tensorwire", [this, owner] { run_thread(); });
    if (!thread_.joinable()) {
      thread_runs_ = false;
      status = no_thread("for the context");
    }
  }
  if (!status) {
    retired_ = threaded;
    state_.fetch_or(ending);
  }
  return status;
}

void Driver::on_retired() noexcept {
  retired_ = true;
  state_.fetch_or(ending);
  // A poll-mode loop that retires inside a callback is drained by the thread that is in it.
  threaded_ = threaded_ || leader_ == nullptr;
}

void Driver::retire(bool join) noexcept {
  submit(retire_task_);
  if (thread_.joinable()) {
    if (join) {
      thread_.join();
    } else {
      thread_.detach();
    }
  }
}

Result<int> Driver::open_poll_fd() {
  const std::lock_guard lock(poll_fd_mutex_);
  if ((state_.load() & embedded) == 0) {
    if (Status status = poll_fd_.open(); !status) {
      return status;
    }
    state_.fetch_or(embedded);
    // Until the first poll, the loop is not armed.
    thread_bell_.ring();
  }
  return poll_fd_.get();
}

Driver::Hold Driver::enter_among_others(bool to_lead) noexcept {
  std::uint32_t state = state_.load(std::memory_order_relaxed);
  Hold hold = Hold::inside;
  while ((state & held) == 0) {
    const bool leads = to_lead && !has_leader(state);
    if (state_.compare_exchange_weak(state, state | held | (leads ? led : 0U),
                                     std::memory_order_acquire, std::memory_order_relaxed)) {
      hold = leads ? Hold::leader : Hold::visitor;
      break;
    }
  }
  if (hold == Hold::inside && Loop::in_callback() != &loop_) {
    return Hold::none;
  }
  if ((state & has_mail) != 0) {
    read_mail();
  }
  return hold;
}

void Driver::submit(Task& task) noexcept {
  const Hold hold = enter(false);
  if (hold == Hold::none) {
    mail(task);
  } else {
    task.run();
    leave(hold);
  }
}

std::uint32_t Driver::push_mail(Task& task) noexcept {
  task.next = mail_.load(std::memory_order_relaxed);
  while (!mail_.compare_exchange_weak(task.next, &task, std::memory_order_release,
                                      std::memory_order_relaxed)) {
  }
  return state_.fetch_or(has_mail);
}

void Driver::mail(Task& task) noexcept {
  // A holder cannot leave mail behind. If it had already left, the sender delivers.
  if ((push_mail(task) & held) == 0) {
    leave(enter(false));
  }
}

void Driver::post(Task& task) noexcept {
  if (const std::uint32_t state = push_mail(task); (state & held) == 0) {
    ((state & led) != 0 ? leader_bell_ : thread_bell_).ring();
  }
}

void Driver::read_mail() noexcept {
  state_.fetch_and(~has_mail);
  Queue<Task> in_order;
  for (Task* task = mail_.exchange(nullptr, std::memory_order_acquire); task != nullptr;) {
    in_order.push_front(*std::exchange(task, task->next));
  }
  while (Task* task = in_order.pop()) {
    task->run();
  }
}

void Driver::release(bool leading) noexcept {
  // Those that are left after this go to the next leader, so that a visit stays short.
  if (loop_.has_eager()) {
    loop_.run_eager();
  }
  for (;;) {
    loop_.end_round();
    std::uint32_t state = state_.load(std::memory_order_acquire);
    if ((state & has_mail) != 0) {
      read_mail();
      continue;
    }
    std::uint32_t next = state & ~(held | (leading ? led : 0U));
    const Bell* bell = nullptr;
    bool restart = false;
    if ((next & led) != 0) {
      if ((state & embedded) != 0) {
        poll_fd_.stop_alarm();
      }
      // The leader sleeps, on what it knew when it last held the loop.
      if (leader_->done() || loop_.has_callbacks() || !loop_.arm_all() ||
          loop_.reactor().changes() != changes_seen_by_leader_) {
        bell = &leader_bell_;
      }
    } else if ((state & embedded) != 0 && !threaded_) {
      bell = poll_fd_.arm() ? nullptr : &thread_bell_;
    } else if (threaded_ && (state & summoned) == 0) {
      if (!thread_runs_) {
        restart = loop_.has_callbacks();
        next |= restart ? summoned : 0U;
      } else if (leading && loop_.owes_callbacks() && !loop_.has_callbacks() && !draining_ &&
                 !retired_ && loop_.arm_awaited()) {
        next = (next | guarding) & ~(watching | dormant);
        bell = (state & guarding) == 0 ? &thread_bell_ : nullptr;
      } else if (needs_thread(state)) {
        next = (next | summoned) & ~(watching | dormant | guarding);
        bell = &thread_bell_;
      } else if (!loop_.owes_callbacks() && (state & (watching | dormant)) != 0) {
        // Pollers stay disarmed for the next blocking call, so the thread must nap instead.
        next &= ~(watching | dormant);
        bell = &thread_bell_;
      }
    }
    if (!state_.compare_exchange_strong(state, next, std::memory_order_acq_rel)) {
      continue;
    }
    if (bell != nullptr) {
      bell->ring();
    }
    if (restart) {
      restart_thread();
    }
    if (leading && (next & (has_sleeping_followers | summoned)) == has_sleeping_followers) {
      followers_.wake_one();
    }
    return;
  }
}

bool Driver::needs_thread(std::uint32_t state) noexcept {
  if (loop_.has_callbacks() || draining_ || retired_) {
    return true;
  }
  return loop_.owes_callbacks() && ((state & watching) == 0 || !loop_.arm_all() ||
                                    loop_.reactor().changes() != changes_seen_by_thread_);
}

void Driver::restart_thread() noexcept {
  if (!start_detached("tensorwire", [this, owner = owner_.lock()] { run_thread(); })) {
    run_thread();  // A callback inside its own call is better than one that never fires.
  }
}

bool Driver::try_release(std::uint32_t cleared, std::uint32_t set) noexcept {
  std::uint32_t state = state_.load(std::memory_order_relaxed);
  return (state & has_mail) == 0 &&
         state_.compare_exchange_strong(state, (state & ~cleared) | set, std::memory_order_acq_rel);
}

bool Driver::turn(bool run_callbacks) noexcept {
  const bool mailed = (state_.load(std::memory_order_relaxed) & has_mail) != 0;
  if (mailed) {
    read_mail();
  }
  if (loop_.turn(run_callbacks) || mailed) {
    spinner_.found_work();
    return true;
  }
  return false;
}

bool Driver::should_sleep() noexcept {
  if (spinner_.was_working() && loop_.prepare_nap()) {
    return true;
  }
  switch (spinner_.found_nothing()) {
    case Spinner::Advice::spin:
      return false;
    case Spinner::Advice::check_sockets:
      loop_.check_sockets(Clock::now());
      return false;
    case Spinner::Advice::sleep:
      return loop_.prepare_sleep();
  }
  return false;
}

// A thread that is blocked in a call.

void Driver::wait(Waiter& waiter, Hold hold) noexcept {
  if (hold == Hold::leader) {
    lead(waiter);
  }
  leave(hold);
  if (!waiter.done()) {
    follow(waiter);
  }
}

void Driver::follow(Waiter& waiter) noexcept {
  bool spun = false;
  bool slept = false;
  while (!waiter.done() && !waiter.poll_is_over(loop_)) {
    if (!has_leader(state_.load())) {
      ::sched_yield();  // Only a visitor is in the way, if anyone.
    } else if (std::exchange(spun, true) || !followers_.spin(waiter)) {
      followers_.sleep(waiter);
      slept = true;
    }
    const Hold hold = waiter.done() || has_leader(state_.load()) ? Hold::none : enter(true);
    if (hold == Hold::leader) {
      lead(waiter);
    }
    leave(hold);
  }
  // This thread may have been woken to lead. If so, another must.
  if (slept && !has_leader(state_.load())) {
    followers_.wake_one();
  }
}

[[gnu::flatten]] std::size_t Driver::poll(TimePoint until) noexcept {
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

void Driver::finish(Waiter& waiter) noexcept {
  if (&waiter == leader_) {
    waiter.state_.store(Waiter::finished, std::memory_order_release);
  } else {
    waiter.finish();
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
  } else if (loop_.has_eager()) {
    loop_.run_eager();  // An executor's task, whose first message should leave before any poll.
  }
  spinner_.found_work();
  while (!waiter.done() || (draining_ && runs_callbacks)) {
    if (!runs_callbacks && loop_.has_ordinary_callbacks()) {
      break;
    }
    const bool worked = turn(runs_callbacks);
    if (waiter.poll_is_over(loop_) || (waiter.polling_ && polls_ended_)) {
      finish(waiter);
    }
    if (runs_callbacks && (state_.load(std::memory_order_relaxed) & has_sleeping_followers) != 0) {
      followers_.end_polls();
    }
    if (!worked && (!waiter.done() || draining_) && should_sleep()) {
      // Either this sees the follower, or the follower sees the count of callbacks.
      if (runs_callbacks && (state_.fetch_or(0) & has_sleeping_followers) != 0) {
        followers_.end_polls();
      }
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

// The context's own thread.

void Driver::run_thread() noexcept {
  std::uint32_t leads_seen = leads_.load(std::memory_order_relaxed);
  Duration slept{};
  for (;;) {
    std::uint32_t state = state_.load();
    if ((state & guarding) != 0) {
      guard();
      continue;
    }
    const std::uint32_t leads = leads_.load(std::memory_order_relaxed);
    const bool others_lead = std::exchange(leads_seen, leads) != leads;
    const bool needed = (state & (summoned | has_mail)) != 0 || loop_.owes_callbacks();
    if (others_lead && ((state & led) != 0 || !needed)) {
      thread_bell_.wait(Clock::now() + nap);
    } else if ((state & led) != 0) {
      if (state_.compare_exchange_strong(state, state | dormant)) {
        thread_bell_.wait(never);
        state_.fetch_and(~dormant);
        --leads_seen;  // Its next call is likely to come at once.
      }
    } else if ((state & held) != 0) {
      ::sched_yield();
    } else if (state_.compare_exchange_strong(state, (state | held | led) & ~summoned)) {
      if (!serve(slept)) {
        return;
      }
    }
  }
}

/// One nap on the reactor. The guard ends unless blocking calls go on, and nothing else happens.
void Driver::guard() noexcept {
  const std::uint32_t leads = leads_.load(std::memory_order_relaxed);
  const TimePoint until = Clock::now() + nap;
  if ((state_.load() & (summoned | has_mail)) != 0 ||
      thread_bell_.wait(until, loop_.reactor().fd()) ||
      (leads == leads_.load(std::memory_order_relaxed) && Clock::now() >= until)) {
    state_.fetch_and(~guarding);
  }
}

/// Leads until a blocked thread can do as well, or there is nothing to do; then sleeps once, and
/// notes for how long. Gives false when the thread is to end.
bool Driver::serve(Duration& slept) noexcept {
  thread_runs_ = true;
  if (slept != Duration::zero()) {
    spinner_.woke_after(std::exchange(slept, Duration::zero()));
  }
  loop_.check_sockets(Clock::now());
  for (;;) {
    const bool worked = turn(true);
    if (!draining_ && !loop_.has_callbacks()) {
      if (retired_) {
        thread_runs_ = false;
        release(true);
        return false;
      }
      if (followers_.any() && !loop_.owes_callbacks() && try_release(held | led, 0)) {
        followers_.wake_one();
        thread_bell_.wait(Clock::now() + nap);
        return true;
      }
    }
    if (worked || !should_sleep()) {
      continue;
    }
    const TimePoint until = loop_.take_waking_time();
    changes_seen_by_thread_ = loop_.reactor().changes();
    if (try_release(held | led, watching)) {
      const TimePoint start = Clock::now();
      thread_bell_.wait(until, loop_.reactor().fd());
      slept = Clock::now() - start;
      state_.fetch_and(~watching);
      return true;
    }
  }
}

}  // namespace tensorwire::detail
