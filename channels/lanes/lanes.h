#pragma once

#include "core/path/path.h"

namespace tensorwire::detail {

/// Stripes tensors over several TCP connections to the pipe's own port.
std::unique_ptr<PathInstance> make_lanes_channel(PathHost& host);

}  // namespace tensorwire::detail
