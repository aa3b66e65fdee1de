#pragma once

#include <memory>
#include <new>

#include "core/pipe/context_core.h"
#include "platform/thread.h"

// How a public call gets onto the loop.

namespace tensorwire::detail {

/// A call's attempt to take the loop. It must end in `leave`, `leave_unblocked` or in a
/// `Submission`.
class Entry {
 public:
  Entry(Endpoint& owner, bool blocking) noexcept
      : driver_(owner.context().driver()), hold_(driver_.enter(blocking)) {}

  [[nodiscard]] bool may_end_at_once(const CallOptions& options) const noexcept {
    // Once GPUs are in use, every pointer is checked against its device, in an operation.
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

/// One request's passage onto the loop. Fill it in, and then call one of the last three.
class Submission {
 public:
  /// Throws `std::bad_alloc` if there is no memory even to report that.
  Submission(Endpoint& owner, Entry entry, OpKind kind)
      : driver_(entry.driver_), hold_(entry.hold_) {
    try {
      request_ = &owner.context().requests().take(is_mailed());
    } catch (...) {
      driver_.leave(hold_);
      throw;
    }
    request_->owner = &owner;
    request_->kind = kind;
  }

  [[nodiscard]] Request& request() const noexcept { return *request_; }
  void bound(const CallOptions& options) const noexcept {
    request_->deadline = options.deadline.time();
    if (options.stop.stop_possible()) {
      request_->stop = options.stop;
    }
  }
  /// Gives the request an operation.
  template <typename T>
  T& make(Pool<T> Resources::*pool) {
    T& operation = (request_->owner->context().resources().*pool).take(is_mailed());
    request_->operation = &operation;
    return operation;
  }

  void end_at_once() noexcept {
    request_->owner->end_at_once(*request_);
    driver_.leave(hold_);
  }
  void send() noexcept {
    start();
    driver_.leave(hold_);
  }
  void wait(Outcome& outcome) noexcept {
    request_->outcome = &outcome;
    start();
    driver_.wait(outcome, hold_);
  }

 private:
  [[nodiscard]] bool is_mailed() const noexcept { return hold_ == Driver::Hold::none; }
  void start() noexcept {
    is_mailed() ? driver_.mail(*request_) : request_->owner->start(*request_);
  }

  Driver& driver_;
  const Driver::Hold hold_;
  Request* request_ = nullptr;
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
[[gnu::noinline]] void fail_elsewhere(Callback<Argument>& callback, std::string_view type) {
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
