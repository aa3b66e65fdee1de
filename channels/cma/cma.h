#pragma once

#include "core/path/path.h"

namespace tensorwire::detail {

/// One copy by the receiver, out of the sender's memory, with `process_vm_readv`.
std::unique_ptr<PathInstance> make_cma_channel(PathHost& host);

}  // namespace tensorwire::detail
