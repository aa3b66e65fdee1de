#pragma once

#include "core/path/path.h"

namespace tensorwire::detail {

/// One copy by the receiver, out of a region of the sender's that it maps read-only.
std::unique_ptr<PathInstance> make_mapped_channel(PathHost& host);

}  // namespace tensorwire::detail
