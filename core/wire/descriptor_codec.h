#pragma once

#include <string>

#include "core/wire/incoming.h"
#include "core/wire/record.h"

namespace tensorwire::detail {

/// Whether a message frame's header is within the limits, so that its head may be received.
inline bool is_admissible(const FrameHeader& header) noexcept {
  const std::size_t head = head_bytes_of(header);
  const std::size_t tensors = tensor_count_of(header);
  const std::size_t routes = (header.flags & message_flag::routed) != 0 ? tensors : 0;
  return header.flags <= (message_flag::routed | message_flag::acknowledged | message_flag::put) &&
         tensors <= limits::max_tensors &&
         head >= sizeof(std::uint32_t) + tensors * min_record_bytes &&
         head <= limits::max_descriptor_bytes + routes * max_route_bytes && head <= header.length &&
         header.length - head <= limits::max_inline_message_bytes;
}

/// Parses and checks `message.head`, a private copy, and fills in the rest. Offers are left to
/// their channels, and whether a device exists to the caller. Gives what is wrong; empty if
/// nothing.
std::string decode_message(const FrameHeader& header, DescriptorData& message);

inline void begin_decoding(const FrameHeader& header, DescriptorData& message) noexcept {
  message.routes.clear();
  message.has_device_target = false;
  message.acknowledged = (header.flags & message_flag::acknowledged) != 0;
  message.inline_bytes = header.length - head_bytes_of(header);
}

/// The same, quickly, for an admissible frame with no flags whose records have no fields. Gives
/// false for any other, good or bad.
inline bool decode_plain_message(const FrameHeader& header, DescriptorData& message) {
  const std::size_t count = tensor_count_of(header);
  ByteReader reader(message.head.view());
  message.metadata = reader.take(reader.get<std::uint32_t>());
  if (!reader.ok() || reader.left() != count * min_record_bytes ||
      message.metadata.size() > limits::max_metadata_bytes) {
    return false;
  }
  begin_decoding(header, message);
  message.tensors.resize(count);
  std::uint64_t total = 0;
  for (TensorInfo& tensor : message.tensors) {
    tensor = {.length = reader.get<std::uint64_t>()};
    if (reader.get<std::uint8_t>() != 0 || tensor.length > message.inline_bytes) {
      return false;
    }
    total += tensor.length;
  }
  return total == message.inline_bytes;
}

Route read_route(ByteReader& reader) noexcept;

}  // namespace tensorwire::detail
