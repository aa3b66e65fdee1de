#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/pipe/endpoint.h"

namespace tensorwire::detail {

/// How often heartbeats go to a peer that has this time-out: at least four times, so that two in a
/// row may come late. Powers of two fall together, so that many time-outs cause few wake-ups.
inline Duration heartbeat_interval(Duration timeout) noexcept {
  return Duration(std::bit_floor(static_cast<std::uint64_t>((timeout / 4).count())));
}

/// Decides when a peer has been silent for too long: for the time-out, counted from when its next
/// heartbeat was due. A pause of this end's own is not held against the peer.
class PeerTimeout {
 public:
  /// Gives when the first check is due. A `timeout` of zero means never.
  TimePoint start(Duration timeout) noexcept {
    timeout_ = timeout;
    interval_ = timeout / checks_per_timeout;
    left_ = allowed_ = timeout + heartbeat_interval(timeout);
    return timeout != Duration::zero() ? schedule(Clock::now()) : never;
  }

  [[nodiscard]] Duration timeout() const noexcept { return timeout_; }

  /// `signs` is any number that changes whenever something comes from the peer.
  bool has_lost(TimerScan& scan, std::uint64_t signs) noexcept {
    // Signs are taken only at a check, or to overrule its verdict.
    if (scan.passed(next_) || left_ < Duration::zero()) {
      // A check that comes much too late means that this process was suspended, perhaps with the
      // whole job.
      const TimePoint now = Clock::now();
      const Duration watched = std::min(now - last_, 2 * interval_);
      left_ = std::exchange(signs_, signs) == signs ? left_ - watched : allowed_;
      scan.passed(schedule(now));
    }
    return left_ < Duration::zero();
  }

 private:
  static constexpr int checks_per_timeout = 10;

  TimePoint schedule(TimePoint now) noexcept {
    last_ = now;
    // All pipes are checked together, so that a thousand idle ones cost one wake-up.
    return next_ = std::min(next_multiple(now, interval_), now + left_ + Duration(1));
  }

  Duration timeout_{};
  Duration interval_{};
  Duration allowed_{};
  /// How much more silence the peer is allowed.
  Duration left_{};
  TimePoint last_{};
  TimePoint next_ = never;
  std::uint64_t signs_ = 0;
};

}  // namespace tensorwire::detail
