#pragma once

#include <string_view>

#include "core/session/call.h"

namespace tensorwire::detail {

/// An operation has reached a state.
struct TracePoint {
  static constexpr std::string_view ended = "ended";

  OpKind kind = OpKind::write;
  Code code = Code::ok;
  /// Among its pipe's operations, from 1; or 0 for a call that ended at once.
  std::uint64_t number = 0;
  /// Its message's, or `Batch::no_message`.
  std::uint64_t message = 0;
  std::uint64_t bytes = 0;
  /// It is in static storage.
  std::string_view state{};
};

}  // namespace tensorwire::detail
