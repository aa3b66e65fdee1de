#pragma once

#include <string>

#include "core/wire/encoding.h"
#include "core/wire/incoming.h"

namespace tensorwire::detail {

/// Whether a message frame's header is within the limits, so that its head may be received.
inline bool is_admissible(const FrameHeader& header) noexcept {
  const std::size_t head = head_bytes_of(header);
  const std::size_t tensors = tensor_count_of(header);
  const std::size_t routes = (header.flags & message_flag::routed) != 0 ? tensors : 0;
  return header.flags <= message_flag::all && tensors <= limits::max_tensors &&
         head >= sizeof(std::uint32_t) + tensors * min_record_bytes &&
         head <= limits::max_descriptor_bytes + routes * max_route_bytes && head <= header.length &&
         header.length - head <= limits::max_inline_message_bytes;
}

/// Parses and checks `message.head`, a private copy, and fills in the rest. Offers are left to
/// their channels, and whether a device exists to the caller. Gives what is wrong; empty if
/// nothing.
std::string decode_message(const FrameHeader& header, DescriptorData& message);

/// Spares all that for a frame whose header is `message.repeatable`, if its records are the same
/// too. `head` is where it lies in the transport, and only its metadata is copied. Gives false,
/// having done nothing, if they differ.
inline bool decode_repeat(Bytes head, DescriptorData& message) noexcept {
  constexpr std::size_t start = sizeof(std::uint32_t);
  const std::size_t records = start + message.metadata.size();
  std::byte* own = message.head.data();
  if (head.size() < message.head.size() || std::memcmp(head.data(), own, start) != 0 ||
      !same_bytes(head.data() + records, own + records, message.head.size() - records)) {
    return false;
  }
  copy_bytes(own + start, head.data() + start, message.metadata.size());
  return true;
}

Route read_route(ByteReader& reader) noexcept;

}  // namespace tensorwire::detail
