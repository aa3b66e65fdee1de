#pragma once

#include <cstddef>
#include <utility>

#include "histogram.h"
#include "workload.h"

namespace tensorwire::perf {

/// Times a stream of calls by the batch, since a call can cost less than reading the clock.
class BatchTimer {
 public:
  explicit BatchTimer(std::size_t batch) : batch_(batch), left_(batch) {}

  void start(Clock::duration duration) {
    start_ = Clock::now();
    batch_start_ = start_;
    end_ = start_ + duration;
  }

  /// Counts one call that has ended.
  void count() {
    if (--left_ == 0) [[unlikely]] {
      end_batch();
    }
  }

  void end_batch() {
    const Clock::time_point now = Clock::now();
    timing_.samples.record(Histogram::Duration(now - batch_start_) / batch_);
    left_ = batch_;
    batch_start_ = now;
    expired_ = now >= end_;
  }

  /// Whether a batch has ended after the duration.
  [[nodiscard]] bool expired() const noexcept { return expired_; }

  void stop() { timing_.elapsed = Clock::now() - start_; }
  Timing timing() && { return std::move(timing_); }

 private:
  std::size_t batch_;
  std::size_t left_;
  Timing timing_;
  Clock::time_point start_;
  Clock::time_point batch_start_;
  Clock::time_point end_;
  bool expired_ = false;
};

}  // namespace tensorwire::perf
