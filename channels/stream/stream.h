#pragma once

#include "core/path/path.h"

namespace tensorwire::detail {

/// Chunks in the pipe's own frames, sent when the receiver asks for them. It always works.
std::unique_ptr<PathInstance> make_stream_channel(PathHost& host);

}  // namespace tensorwire::detail
