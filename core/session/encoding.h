#pragma once

#include <span>
#include <string_view>

#include "core/path/request.h"

// How a caller's message or buffers become a request.

namespace tensorwire::detail {

/// Checks a caller's message, and fills in a write: room for the frame's header, the metadata and
/// the records in `head`, and `pieces`. It needs no pipe, so any thread may call it.
Status encode_message(const Message& message, Request& write);

/// The part of that which concerns one tensor's optional fields.
Status check_fields(const Tensor& tensor, std::size_t index);

/// Checks that a caller's memory, which is not plain host memory, is well formed.
Status check_memory(const Piece& piece, std::string_view noun, std::size_t index);

/// Checks what can be checked of a caller's buffers without the descriptor, and fills in a read.
Status encode_buffers(std::span<const Buffer> buffers, Request& read);

}  // namespace tensorwire::detail
