// How the loop changes hands. driver_waiter.cpp and driver_thread.cpp have what each holder does.

#include "core/loop/driver.h"

#include "platform/error.h"
#include "platform/thread.h"

namespace tensorwire::detail {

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
  }
  return status;
}

void Driver::on_retired() noexcept {
  retired_ = true;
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
  for (;;) {
    loop_.end_round();
    std::uint32_t state = state_.load(std::memory_order_relaxed);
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
      wake_a_follower();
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

}  // namespace tensorwire::detail
