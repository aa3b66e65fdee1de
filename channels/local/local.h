#pragma once

#include "core/path/path.h"

namespace tensorwire::detail {

/// One copy, between two contexts of one process.
std::unique_ptr<PathInstance> make_local_channel(PathHost& host);

}  // namespace tensorwire::detail
