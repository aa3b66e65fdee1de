#pragma once

#include <algorithm>

#include "core/pipe/request.h"

namespace tensorwire::detail {

/// How often a pipe with calls under way brings its counters up to date, and looks for a stall.
inline constexpr Duration tick_interval = std::chrono::milliseconds(100);

/// Finds the calls that have waited for long while nothing moved their way, once for each kind. It
/// counts ticks, so that a pause of this end's own is no stall.
class StallWatch {
 public:
  static constexpr std::chrono::seconds stall_time{5};

  /// Each number changes whenever bytes move that way. Gives whether to ask about each call.
  bool tick(std::uint64_t motion_out, std::uint64_t motion_in) noexcept {
    quiet_out_ = std::exchange(motion_out_, motion_out) == motion_out ? quiet_out_ + 1 : 0;
    quiet_in_ = std::exchange(motion_in_, motion_in) == motion_in ? quiet_in_ + 1 : 0;
    return std::max(quiet_out_, quiet_in_) >= stall_ticks && ++ticks_ % ticks_per_search == 0;
  }

  bool is_new_stall(const Request& call, std::int64_t now) noexcept {
    const OpKind kind = call.kind == OpKind::read_into ? OpKind::read : call.kind;
    const bool sends = kind == OpKind::write || kind == OpKind::put;
    const bool receives = kind == OpKind::read || kind == OpKind::get;
    const std::int64_t quiet = sends      ? quiet_out_
                               : receives ? quiet_in_
                                          : std::min(quiet_out_, quiet_in_);
    const bool is_idle = receives || sends ? List<Call>::is_listed(call)
                                           : kind != OpKind::revoke && kind != OpKind::close;
    const unsigned bit = 1U << static_cast<unsigned>(kind);
    return !is_idle && quiet >= stall_ticks && Duration(now - call.since) >= stall_time &&
           (std::exchange(reported_, reported_ | bit) & bit) == 0;
  }

  static std::string_view what_it_awaits(OpKind kind, OpState state) noexcept {
    switch (state) {
      case OpState::connecting:
        return "the connection";
      case OpState::awaiting_puts:
        return "an earlier put to end";
      case OpState::awaiting_device:
      case OpState::stopping:
      case OpState::revoking:
        return "a GPU stream or a device";
      case OpState::closing:
        return "the peer to take what was written";
      default:
        return kind == OpKind::write ? "the peer to read it. Two peers that both write first must "
                                       "use the form of write that takes a callback"
               : kind == OpKind::put ? "the peer to take its bytes"
                                     : "the peer to send its bytes";
    }
  }

 private:
  static constexpr std::int64_t stall_ticks = stall_time / tick_interval - 1;
  /// A search looks at every pending call.
  static constexpr std::int64_t ticks_per_search = 4;

  std::uint64_t motion_out_ = 0;
  std::uint64_t motion_in_ = 0;
  std::int64_t quiet_out_ = 0;
  std::int64_t quiet_in_ = 0;
  std::int64_t ticks_ = 0;
  unsigned reported_ = 0;
};

}  // namespace tensorwire::detail
