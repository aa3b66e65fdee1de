#include "cluster/base/timed.h"

#include "cluster/base/errors.h"

namespace tensorwire::cluster {

void Timed::ScanSoon::operator()() const noexcept try {
  if (const std::shared_ptr<Timed> self = owner.lock()) {
    self->scan_soon();
  }
} catch (const std::bad_alloc&) {
  return;  // The next scan finds the request.
}

void Timed::scan_soon() {
  if (!scan_queued_.exchange(true)) {
    try {
      executor_.post([self = shared_from_this()](const Status& status) {
        // Not a plain store, which the scan's loads could pass on Arm.
        self->scan_queued_.exchange(false);
        self->on_timer(status);
      });
    } catch (...) {
      scan_queued_ = false;
      throw;
    }
  }
}

bool Timed::is_due(TimePoint time) noexcept {
  earliest_ = time > now_ ? std::min(earliest_, time) : earliest_;
  return time <= now_;
}

void Timed::set_timer(TimePoint time) {
  executor_.post(
      [owner = weak_from_this(), time](const Status& status) {
        if (const std::shared_ptr<Timed> self = owner.lock()) {
          self->next_scan_ = self->next_scan_ == time ? never : self->next_scan_;
          self->on_timer(status);
        }
      },
      {time, timers_.get_token()});
  next_scan_ = time;
}

void Timed::on_timer(const Status& status) {
  if (status.code() == Code::closed) {
    return on_context_closed();
  }
  now_ = Clock::now();
  earliest_ = never;
  scan();
  scan_at(earliest_);
}

void Waiters::add(Timed& owner, Completion completion, const CallOptions& options) {
  Waiter& waiter = waiters_.emplace_back();
  waiter.completion = std::move(completion);
  waiter.options = options;
  if (options.stop.stop_possible()) {
    waiter.on_stop.emplace(options.stop, Timed::ScanSoon{owner.weak_from_this()});
  }
  owner.scan_at(options.deadline.time());
}

void Waiters::scan(Timed& owner, std::string_view what) {
  waiters_.remove_if([&](Waiter& waiter) {
    if (waiter.options.stop.stop_requested()) {
      waiter.completion.finish(failure(Code::cancelled, "{} was cancelled", what));
    } else if (owner.is_due(waiter.options.deadline.time())) {
      waiter.completion.finish(failure(Code::timed_out, "{} timed out", what));
    } else {
      return false;
    }
    return true;
  });
}

void Waiters::finish(const Status& status) noexcept {
  for (Waiter& waiter : waiters_) {
    waiter.completion.finish(status);
  }
  waiters_.clear();
}

void Waiters::finish_unbounded(const Status& status) noexcept {
  waiters_.remove_if([&](Waiter& waiter) {
    if (waiter.options.deadline.never()) {
      waiter.completion.finish(status);
    }
    return waiter.options.deadline.never();
  });
}

}  // namespace tensorwire::cluster
