#pragma once

#include "core/path/path.h"

namespace tensorwire::detail {

/// Two rings in a sealed memfd, which the dialling end makes and passes to the other.
std::unique_ptr<PathInstance> make_shm_transport(PathHost& host);

}  // namespace tensorwire::detail
