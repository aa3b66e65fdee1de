#pragma once

#include <memory>
#include <new>

#include "core/pipe/context_core.h"
#include "platform/thread.h"

// How a public call becomes an operation.

namespace tensorwire::detail {

/// A call's attempt to take the loop. It must end in a `leave`, or in a `Submission`.
class Entry {
 public:
  Entry(Endpoint& owner, bool blocking) noexcept
      : driver_(owner.context().driver()), hold_(driver_.enter(blocking)) {}

  [[nodiscard]] bool allows_shortcut(const CallOptions& options) const noexcept {
    // Once GPUs are in use, every pointer is checked against its device, and that is the long way.
    return hold_ != Driver::Hold::none && !gpu::in_use() && !options.stop.stop_requested() &&
           (options.deadline.never() || Clock::now() < options.deadline.time());
  }
  void catch_up(bool thorough) const noexcept { driver_.catch_up(hold_, thorough); }
  void leave() const noexcept { driver_.leave(hold_); }
  void leave_unblocked(bool tend) const noexcept { driver_.leave_unblocked(hold_, tend); }

 private:
  friend class Submission;
  Driver& driver_;
  Driver::Hold hold_;
};

/// One call's passage onto the loop. Fill in `operation()`, then `send` or `wait`.
class Submission {
 public:
  /// Throws `std::bad_alloc` if there is no memory even to report that.
  Submission(Endpoint& owner, Entry entry, OpKind kind, const CallOptions& options)
      : driver_(entry.driver_), hold_(entry.hold_) {
    try {
      OperationPool& pool = owner.context().operations();
      operation_ = hold_ != Driver::Hold::none ? &pool.take() : &pool.take_for_mail();
    } catch (...) {
      driver_.leave(hold_);
      throw;
    }
    operation_->owner = &owner;
    operation_->kind = kind;
    operation_->deadline = options.deadline.time();
    if (options.stop.stop_possible()) {
      operation_->stop = options.stop;
    }
  }

  [[nodiscard]] Operation& operation() const noexcept { return *operation_; }

  /// Fails the operation with what `encode()` gives, if that is an error.
  template <typename Encode>
  void check(Encode encode) noexcept {
    try {
      if (Status status = encode(); !status) [[unlikely]] {
        operation_->status = std::move(status);
      }
    } catch (const std::bad_alloc&) {
      operation_->status = out_of_memory();
    }
  }

  void send() noexcept {
    start();
    driver_.leave(hold_);
  }

  void wait(Outcome& outcome) noexcept {
    operation_->outcome = &outcome;
    start();
    driver_.wait(outcome, hold_);
  }

  Status wait() noexcept {
    Outcome outcome;
    wait(outcome);
    return std::move(outcome.status);
  }

 private:
  void start() noexcept {
    if (hold_ == Driver::Hold::none) {
      driver_.mail(*operation_);
    } else {
      operation_->owner->start(*operation_);
    }
  }

  Driver& driver_;
  const Driver::Hold hold_;
  Operation* operation_ = nullptr;
};

/// Whether a handle is neither empty nor inherited.
template <typename Handle>
bool is_usable(const Handle& handle) noexcept {
  return handle != nullptr && !handle->core().context().inherited();
}

inline Status empty_handle(std::string_view type) {
  return error(Code::invalid_argument,
               "this {} is empty: it was default-constructed, moved from, or inherited by fork",
               type);
}

inline Status blocked_in_callback(std::string_view call) {
  return error(Code::invalid_argument,
               "a blocking {} inside a callback would stop the loop; give it a callback", call);
}

/// Answers a call on an empty handle, which has no loop to do so.
template <typename Argument>
[[gnu::noinline]] void fail_elsewhere(Callback<Argument> callback, std::string_view type) {
  if (!callback) {
    return;
  }
  const auto fire = [shared = std::make_shared<Callback<Argument>>(std::move(callback)),
                     status = empty_handle(type)] {
    try {
      (*shared)(Argument(status));
    } catch (...) {
      return;  // There is no pipe to fail, and no log.
    }
  };
  if (!start_detached("tensorwire", fire)) {
    fire();
  }
}

}  // namespace tensorwire::detail
