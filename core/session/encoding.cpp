#include "core/session/encoding.h"

#include "core/wire/layout.h"
#include "core/wire/record.h"
#include "platform/error.h"

namespace tensorwire::detail {
namespace {

Status past_limit(std::string_view what, std::size_t count, std::size_t limit) {
  return error(Code::resource_exhausted, "{} is {}, past the limit of {}", what, count, limit);
}

}  // namespace

Status check_memory(const Piece& piece, std::string_view noun, std::size_t index) {
  if (!is_well_formed(piece.device)) {
    return error(Code::invalid_device, "{} {} is on {}, which is not a device", noun, index,
                 to_string(piece.device));
  }
  if (piece.data == nullptr && piece.length != 0) {
    return error(Code::invalid_argument, "{} {} has {} bytes but null data", noun, index,
                 piece.length);
  }
  if (piece.device.type == DeviceType::cpu && piece.stream != nullptr) {
    return error(Code::invalid_argument, "{} {} has a stream, but its device is cpu", noun, index);
  }
  return {};
}

Status check_fields(const Tensor& tensor, std::size_t index) {
  if (tensor.name.size() > limits::max_name_bytes) {
    return past_limit(fmt::format("the length of tensor {}'s name", index), tensor.name.size(),
                      limits::max_name_bytes);
  }
  if (tensor.shape && tensor.shape->size() > limits::max_dimensions) {
    return past_limit(fmt::format("the number of tensor {}'s dimensions", index),
                      tensor.shape->size(), limits::max_dimensions);
  }
  if (const std::string fault = find_layout_fault(tensor.length, tensor.dtype, tensor.shape);
      !fault.empty()) {
    return error(Code::invalid_argument, "tensor {}{}: {}", index,
                 tensor.name.empty() ? "" : " (\"" + escape(tensor.name) + "\")", fault);
  }
  if (tensor.target && !is_well_formed(*tensor.target)) {
    return error(Code::invalid_device, "tensor {} targets {}, which is not a device", index,
                 to_string(*tensor.target));
  }
  return {};
}

Status encode_message(const Message& message, Request& write) {
  if (message.tensors.size() > limits::max_tensors) [[unlikely]] {
    return past_limit("the number of tensors", message.tensors.size(), limits::max_tensors);
  }
  if (message.metadata.size() > limits::max_metadata_bytes) [[unlikely]] {
    return past_limit("the metadata's length", message.metadata.size(), limits::max_metadata_bytes);
  }
  if (message.metadata.data() == nullptr && !message.metadata.empty()) [[unlikely]] {
    return error(Code::invalid_argument, "the metadata has a length but null data");
  }
  ByteBuffer& head = write.head;
  head.room(sizeof(FrameHeader));
  head.commit(sizeof(FrameHeader));
  head.put(static_cast<std::uint32_t>(message.metadata.size()));
  head.append(message.metadata);
  write.pieces.reserve(message.tensors.size());
  std::uint64_t total = 0;
  for (const Tensor& tensor : message.tensors) {
    const std::size_t index = write.pieces.size();
    const Piece piece{static_cast<std::byte*>(const_cast<void*>(tensor.data)), tensor.length,
                      tensor.device, tensor.stream};
    if (!is_plain_host_memory(tensor)) [[unlikely]] {
      if (Status status = check_memory(piece, "tensor", index); !status) {
        return status;
      }
      write.on_device = true;
    }
    if (tensor.length > max_message_bytes - total) [[unlikely]] {
      return error(Code::invalid_argument, "tensor {} claims {} bytes, more than memory can hold",
                   index, tensor.length);
    }
    total += tensor.length;
    const std::uint8_t fields = fields_of(tensor);
    head.put(std::uint64_t{tensor.length});
    head.put(fields);
    if (fields != 0) {
      if (Status status = check_fields(tensor, index); !status) {
        return status;
      }
      put_fields(tensor, head);
      if (tensor.target) {
        write.note_target(index, *tensor.target);
      }
    }
    if (head.size() - sizeof(FrameHeader) > limits::max_descriptor_bytes) [[unlikely]] {
      return past_limit(fmt::format("the descriptor's length up to tensor {}", index),
                        head.size() - sizeof(FrameHeader), limits::max_descriptor_bytes);
    }
    write.pieces.push_back(piece);
  }
  write.bytes = total + message.metadata.size();
  return {};
}

Status encode_buffers(std::span<const Buffer> buffers, Request& read) {
  if (buffers.size() > limits::max_tensors) [[unlikely]] {
    return error(Code::invalid_argument, "{} buffers are more than any message has tensors",
                 buffers.size());
  }
  read.pieces.reserve(buffers.size());
  for (const Buffer& buffer : buffers) {
    const Piece piece{static_cast<std::byte*>(buffer.data), buffer.length, buffer.device,
                      buffer.stream};
    if (!is_plain_host_memory(buffer)) [[unlikely]] {
      if (Status status = check_memory(piece, "buffer", read.pieces.size()); !status) {
        return status;
      }
      read.on_device = true;
    }
    read.bytes += buffer.length;
    read.pieces.push_back(piece);
  }
  return {};
}

}  // namespace tensorwire::detail
