#pragma once

#include <optional>

#include "core/path/path.h"
#include "core/path/pipe_io.h"

namespace tensorwire::detail {

/// Has a path's `work` called in about a millisecond, for what no descriptor announces.
class PollTimer {
 public:
  explicit PollTimer(PathHost& host) noexcept : host_(host) {}

  void set() {
    if (!timer_) {
      timer_.emplace(host_.io().loop().reactor(), [this] {
        pending_ = false;
        host_.wake();
      });
    }
    if (!std::exchange(pending_, true)) {
      timer_->set(Clock::now());
    }
  }

 private:
  PathHost& host_;
  std::optional<Timer> timer_;
  bool pending_ = false;
};

}  // namespace tensorwire::detail
