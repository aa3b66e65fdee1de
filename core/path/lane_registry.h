#pragma once

#include <functional>
#include <map>

#include "core/wire/wire.h"
#include "platform/fd.h"

namespace tensorwire::detail {

/// Where a connection that opens as a lane finds the pipe that invited it. One for each context.
struct LaneRegistry {
  /// By ticket. Each gives whether it took the socket as its lane of that number.
  std::map<Token, std::function<bool(std::uint64_t lane, Fd socket)>> hosts;
};

}  // namespace tensorwire::detail
