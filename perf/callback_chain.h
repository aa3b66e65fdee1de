#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>

#include "endpoint.h"
#include "failure.h"

namespace tensorwire::perf {

/// Work done wholly in callbacks, which never overlap, so its state needs no lock. A step must not
/// throw, and so must not allocate: `run` would wait for ever.
class CallbackChain {
 public:
  explicit CallbackChain(const Endpoint& endpoint) : endpoint_(endpoint) {}

  [[nodiscard]] const Pipe& pipe() const noexcept { return endpoint_.pipe; }

  /// Runs `first` as a callback. Returns, or throws the first error, when no callback is pending.
  template <typename Step>
  void run(Step first) {
    pipe().wait_connected(then(first));
    if (endpoint_.mode == Mode::poll) {
      while (pending_ != 0 && endpoint_.context->poll(Deadline()).ok()) {
      }
    }
    std::unique_lock lock(mutex_);
    finished_signal_.wait(lock, [this] { return finished_; });
    require(error_);
  }

  /// The callback for a write, read, get or put: takes `step` if that succeeded.
  template <typename Step>
  auto then(Step step) {
    ++pending_;
    return [this, step](const Status& status) {
      if (proceed(status)) {
        step();
      }
      settle();
    };
  }

  /// The callback for `read_descriptor`.
  template <typename Step>
  auto then_with_descriptor(Step step) {
    ++pending_;
    return [this, step](const Result<Descriptor>& descriptor) {
      if (proceed(descriptor.status())) {
        step(*descriptor);
      }
      settle();
    };
  }

 private:
  bool proceed(const Status& status) {
    if (!status.ok() && error_.ok()) [[unlikely]] {
      error_ = status;
      pipe().abort();  // Ends the other pending operations.
    }
    return error_.ok();
  }

  void settle() {
    if (--pending_ == 0) [[unlikely]] {
      // Signalled under the lock, since the waiter destroys this object as soon as it wakes.
      const std::lock_guard lock(mutex_);
      finished_ = true;
      finished_signal_.notify_one();
    }
  }

  const Endpoint& endpoint_;
  std::size_t pending_ = 0;
  Status error_;
  std::mutex mutex_;
  std::condition_variable finished_signal_;
  bool finished_ = false;
};

}  // namespace tensorwire::perf
