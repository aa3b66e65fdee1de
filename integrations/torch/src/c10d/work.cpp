#include "work.h"

namespace tensorwire_torch {
namespace {

thread_local const GroupWork* being_completed = nullptr;

}  // namespace

void check_status(const tensorwire::Status& status) {
  TORCH_CHECK_WITH(DistBackendError, status.ok(), "tensorwire: ", status.message());
}

GroupWork::GroupWork(Runtime& runtime, const tensorwire::Group& group, c10d::OpType type,
                     const char* title, const std::vector<at::Tensor>& inputs,
                     std::vector<at::Tensor> results)
    : c10d::Work(group.rank(), type, title, inputs),
      runtime_(runtime),
      group_(group),
      origin_(&group),
      results_(std::move(results)) {}

const GroupWork* GroupWork::completing() noexcept { return being_completed; }

/// A call goes on though nobody holds its work. Freeing a tensor may need the GIL, for which the
/// library's thread must not wait.
GroupWork::~GroupWork() {
  if (parts_are_done() || runtime_.inherited()) {
    return;
  }
  try {
    parts_.back().wait(
        [&pool = runtime_.completers(), group = group_,
         staging = std::make_shared<Staging>(staging_)](const tensorwire::Status&) mutable {
          pool.run([staging = std::move(staging)] {});
        });
  } catch (const std::exception&) {
    abort();
    static_cast<void>(parts_.back().wait());
  }
}

void GroupWork::launch(std::uint64_t number, bool overlaps) {
  number_ = number;
  if (staging_.has_copies() || epilogue_) {
    state_.emplace();
  }
  if (overlaps || state_ || recordFunctionEndCallback_) {
    const std::lock_guard lock(settling_);
    settle_in_background();
  }
}

void GroupWork::settle_in_background() {
  if (std::exchange(watched_, true)) {
    return;
  }
  auto self = c10::intrusive_ptr<GroupWork>::unsafe_reclaim_from_nonowning(this);
  const auto hand_over = [&pool = runtime_.completers()](c10::intrusive_ptr<GroupWork> work) {
    pool.run([work = std::move(work)] {
      being_completed = work.get();
      work->settle();
      being_completed = nullptr;
    });
  };
  if (parts_are_done()) {
    return hand_over(std::move(self));
  }
  parts_.back().wait([self = std::move(self), hand_over](const tensorwire::Status&) mutable {
    hand_over(std::move(self));
  });
}

void GroupWork::settle() {
  std::unique_lock lock(settling_);
  if (std::exchange(claimed_, true)) {
    return;
  }
  lock.unlock();
  try {
    for (const tensorwire::Work& part : parts_) {
      check_status(part.wait());
    }
    if (state_) {
      const at::ThreadLocalStateGuard as_caller(*state_);
      const at::NoGradGuard no_grad;
      staging_.copy_back();
      if (epilogue_) {
        epilogue_();
      }
    }
    finish();
  } catch (const std::exception&) {
    finish(std::current_exception());
  }
  lock.lock();
  settled_ = true;
  const c10::intrusive_ptr<c10::ivalue::Future> future = future_;
  lock.unlock();
  if (future) {
    complete(*future);
  }
}

void GroupWork::complete(c10::ivalue::Future& future) const {
  const std::exception_ptr failure = c10d::Work::exception();
  failure ? future.setError(failure) : future.markCompleted(c10::IValue(results_));
}

bool GroupWork::isCompleted() {
  if (parts_are_done()) {
    settle();
  }
  return c10d::Work::isCompleted();
}

bool GroupWork::isSuccess() const { return exception() == nullptr; }

std::exception_ptr GroupWork::exception() const {
  const_cast<GroupWork*>(this)->isCompleted();
  return c10d::Work::exception();
}

bool GroupWork::wait(std::chrono::milliseconds timeout) {
  if (!parts_are_done()) {
    runtime_.refuse_if_inherited();
    const std::chrono::milliseconds limit = timeout != kNoTimeout ? timeout : patience_;
    const tensorwire::Status status =
        parts_.back().wait({limit == kNoTimeout ? tensorwire::Deadline() : limit});
    if (!parts_are_done() && timeout == kNoTimeout) {
      abort();
      if (parts_.back().wait().code() == tensorwire::Code::cancelled) {
        check_status(status);
      }
    } else if (!parts_are_done()) {
      check_status(status);
    }
  }
  settle();
  return c10d::Work::wait();
}

void GroupWork::abort() {
  for (const tensorwire::Work& part : parts_) {
    part.cancel();
  }
}

int GroupWork::sourceRank() const {
  TORCH_CHECK(opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE,
              "only the work of a recv has a source rank");
  return parts_.back().source();
}

std::vector<at::Tensor> GroupWork::result() {
  TORCH_CHECK(isCompleted(), "the work has not completed: call wait() before result()");
  return results_;
}

c10::intrusive_ptr<c10::ivalue::Future> GroupWork::getFuture() {
  std::unique_lock lock(settling_);
  if (!future_) {
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    if (settled_) {
      lock.unlock();
      complete(*future_);
    } else {
      settle_in_background();
    }
  }
  return future_;
}

}  // namespace tensorwire_torch
