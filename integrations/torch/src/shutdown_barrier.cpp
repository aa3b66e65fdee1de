#include "shutdown_barrier.h"

#include <algorithm>

namespace tensorwire_torch {
namespace {

using std::chrono::milliseconds;

/// PyTorch's own barriers are led by the first name too, so its links are there already.
const Member& first_by_name(const Group& group) {
  return *std::min_element(
      group.members.begin(), group.members.end(),
      [](const Member& one, const Member& other) { return one.info.name_ < other.info.name_; });
}

}  // namespace

ShutdownBarrier::ShutdownBarrier(std::shared_ptr<const Group> group, std::shared_ptr<Caller> caller)
    : group_(std::move(group)), caller_(std::move(caller)), chair_(first_by_name(*group_)) {}

void ShutdownBarrier::hold(Clock::time_point deadline) {
  std::optional<std::uint64_t> calls_before;
  for (bool again = true; again;) {
    const std::optional<std::uint64_t> calls = caller_->await_rest(deadline);
    TORCH_CHECK(calls, "timed out waiting for the calls of ", group_->self().info.name_, " to end");
    const bool was_busy = std::exchange(calls_before, calls) != calls;
    again = &chair_ == &group_->self() ? count_votes(was_busy, deadline)
                                       : cast_vote(was_busy, deadline);
  }
}

void ShutdownBarrier::take_vote(bool was_busy, const FuturePtr& verdict) {
  const std::lock_guard lock(mutex_);
  if (failure_ != nullptr) {
    verdict->setError(failure_);
  } else {
    votes_.push_back(verdict);
    any_busy_ = any_busy_ || was_busy;
    changed_.notify_all();
  }
}

bool ShutdownBarrier::cast_vote(bool was_busy, Clock::time_point deadline) {
  const milliseconds timeout =
      deadline == never
          ? milliseconds::zero()
          : std::max(std::chrono::ceil<milliseconds>(deadline - Clock::now()), milliseconds(1));
  const FuturePtr verdict =
      caller_->call(chair_, control::message(control::vote, was_busy), timeout, {});
  verdict->waitAndThrow();
  return control::flag_of(*verdict->constValue().toCustomClass<rpc::Message>());
}

bool ShutdownBarrier::count_votes(bool was_busy, Clock::time_point deadline) {
  std::call_once(watching_, [this] { watch_chair(); });
  std::unique_lock lock(mutex_);
  if (!changed_.wait_until(lock, deadline, [this] {
        return failure_ != nullptr || votes_.size() + 1 >= group_->members.size();
      })) {
    lock.unlock();
    abandon("timed out waiting for the other workers' calls to end");
    lock.lock();
  }
  if (failure_ != nullptr) {
    std::rethrow_exception(failure_);
  }
  const bool again = std::exchange(any_busy_, false) || was_busy;
  const std::vector<FuturePtr> verdicts = std::exchange(votes_, {});
  lock.unlock();
  for (const FuturePtr& verdict : verdicts) {
    verdict->markCompleted(control::message(control::answer, again));
  }
  return again;
}

void ShutdownBarrier::watch_chair() {
  for (const Member& member : group_->members) {
    if (&member != &chair_) {
      caller_->call(member, control::message(control::liveness), {}, {})
          ->addCallback([self = shared_from_this()](rpc::JitFuture& ended) {
            self->abandon(ended.hasError() ? ended.tryRetrieveErrorMessage()
                                           : "a liveness call ended");
          });
    }
  }
}

void ShutdownBarrier::abandon(const std::string& reason) {
  std::unique_lock lock(mutex_);
  if (failure_ != nullptr) {
    return;
  }
  const std::exception_ptr failure =
      std::make_exception_ptr(std::runtime_error("cannot shut down gracefully: " + reason));
  // Under the lock, so that the voters are told before the chair can go on to close its links.
  for (const FuturePtr& verdict : std::exchange(votes_, {})) {
    verdict->setError(failure);
  }
  failure_ = failure;
  changed_.notify_all();
}

}  // namespace tensorwire_torch
