#include "core/wire/descriptor_codec.h"

#include "core/wire/layout.h"
#include "platform/error.h"

namespace tensorwire::detail {
namespace {

Device get_device(ByteReader& reader) {
  const auto type = reader.get<DeviceType>();
  return {type, reader.get<std::int32_t>()};
}

std::string get_fields(std::uint8_t fields, ByteReader& reader, DescriptorData& message,
                       TensorInfo& tensor) {
  if ((fields & ~all_fields) != 0) {
    return "it has unknown fields";
  }
  if ((fields & has_name) != 0) {
    tensor.name = reader.take(reader.get<std::uint16_t>()).text();
    if (tensor.name.size() > limits::max_name_bytes) {
      return "its name is too long";
    }
  }
  if ((fields & has_dtype) != 0) {
    tensor.dtype = reader.get<DType>();
  }
  if ((fields & has_shape) != 0) {
    const std::size_t rank = reader.get<std::uint8_t>();
    if (rank > limits::max_dimensions) {
      return "it has too many dimensions";
    }
    // Room for every extent that the rest could hold, so that earlier shapes never move.
    std::vector<std::int64_t>& extents = message.extents;
    if (extents.empty()) {
      extents.reserve(reader.left() / sizeof(std::int64_t) + limits::max_dimensions);
    }
    for (std::size_t axis = 0; axis < rank; ++axis) {
      extents.push_back(reader.get<std::int64_t>());
    }
    tensor.shape = Shape(extents).last(rank);
  }
  if ((fields & has_source) != 0) {
    tensor.source = get_device(reader);
    if (!is_well_formed(tensor.source)) {
      return fmt::format("its source, {}, is not a device", to_string(tensor.source));
    }
  }
  if ((fields & has_target) != 0) {
    tensor.target = get_device(reader);
    message.has_device_target = message.has_device_target || *tensor.target != Device{};
  }
  return reader.ok() ? find_layout_fault(tensor.length, tensor.dtype, tensor.shape)
                     : "its record is cut short";
}

bool get_ties(ByteReader& reader, std::span<TensorInfo> tensors) {
  std::uint32_t last = 0;
  for (auto count = reader.get<std::uint32_t>(); count != 0; --count) {
    const auto [tensor, first] = reader.get<Tie>();
    if (tensor <= std::exchange(last, tensor) || tensor >= tensors.size() || first >= tensor ||
        tensors[first].tied_to || tensors[first].length != tensors[tensor].length) {
      return false;
    }
    tensors[tensor].tied_to = first;
  }
  return true;
}

std::string get_routes(ByteReader& reader, DescriptorData& message, std::uint64_t& inline_bytes) {
  message.routes.reserve(message.tensors.size());
  inline_bytes = 0;
  for (const TensorInfo& tensor : message.tensors) {
    const Route& route = message.routes.emplace_back(read_route(reader));
    if (route.channel == PathId::inlined) {
      inline_bytes += tensor.length;
    } else if (tensor.length == 0) {
      return "an empty tensor is not inline";
    } else if (route.channel == PathId::tied && (!tensor.tied_to || !route.offer.empty())) {
      return "a tensor that has no tie is routed by one";
    }
  }
  return message.acknowledged ? "" : "it has routes but waits for no answer";
}

}  // namespace

Route read_route(ByteReader& reader) noexcept {
  Route route{.channel = reader.get<PathId>()};
  if (route.channel != PathId::inlined) {
    route.offer = reader.take(reader.get<std::uint8_t>());
  }
  return route;
}

std::string decode_message(const FrameHeader& header, DescriptorData& message) {
  const std::size_t count = tensor_count_of(header);
  message.routes.clear();
  message.has_device_target = false;
  message.acknowledged = (header.flags & message_flag::acknowledged) != 0;
  message.inline_bytes = header.length - head_bytes_of(header);
  message.tensor_count = count;
  message.cost = cost_of(header.length, count);
  message.tensors.clear();
  message.extents.clear();
  message.tensors.reserve(count);

  ByteReader reader(message.head.view());
  message.metadata = reader.take(reader.get<std::uint32_t>());
  if (message.metadata.size() > limits::max_metadata_bytes) [[unlikely]] {
    return "its metadata is too long";
  }
  std::uint64_t total = 0;
  for (std::size_t index = 0; index < count; ++index) {
    TensorInfo& tensor = message.tensors.emplace_back();
    tensor.length = reader.get<std::uint64_t>();
    if (tensor.length > max_message_bytes - total) [[unlikely]] {
      return fmt::format("tensor {} claims {} bytes", index, tensor.length);
    }
    total += tensor.length;
    if (const auto fields = reader.get<std::uint8_t>(); fields != 0) {
      if (const std::string fault = get_fields(fields, reader, message, tensor); !fault.empty()) {
        return fmt::format("tensor {}: {}", index, fault);
      }
    }
  }
  if ((header.flags & message_flag::tied) != 0 &&
      ((header.flags & message_flag::put) != 0 || !get_ties(reader, message.tensors))) {
    return "its ties are malformed";
  }
  if ((header.flags & message_flag::routed) != 0) {
    if (message.head.size() - reader.left() > limits::max_descriptor_bytes) {
      return "its descriptor is too long";
    }
    if (std::string fault = get_routes(reader, message, total); !fault.empty()) {
      return fault;
    }
  }
  if (!reader.finished()) [[unlikely]] {
    return "its descriptor does not have the length that its header gives";
  }
  if (total != message.inline_bytes) [[unlikely]] {
    return fmt::format("its inline tensors have {} bytes, but its frame has {}", total,
                       message.inline_bytes);
  }
  if ((message.has_device_target || (header.flags & message_flag::put) != 0) &&
      !message.acknowledged) [[unlikely]] {
    return "it targets a device, or is a put, but waits for no answer";
  }
  message.repeatable = header.flags == no_flags ? header : FrameHeader{};
  return {};
}

}  // namespace tensorwire::detail
