#include "core/wire/encoding.h"

#include "core/wire/layout.h"
#include "platform/error.h"

namespace tensorwire::detail {
namespace {

Status past_limit(std::string_view what, std::size_t count, std::size_t limit) noexcept {
  return error(Code::resource_exhausted, "{} is {}, past the limit of {}", what, count, limit);
}

struct ByteCounter {
  std::size_t& size;

  void append(Bytes bytes) const noexcept { size += bytes.size(); }
  template <Plain T>
  void put(const T& /*value*/) const noexcept {
    size += sizeof(T);
  }
};

/// Gives their bits.
template <typename Sink>
std::uint8_t put_fields(const Tensor& tensor, Sink&& to) noexcept {
  std::uint8_t fields = 0;
  const auto put_device = [&](Field field, Device device) {
    fields |= field;
    to.put(device.type);
    to.put(device.index);
  };
  if (!tensor.name.empty()) {
    fields |= has_name;
    to.put(static_cast<std::uint16_t>(tensor.name.size()));
    to.append(tensor.name);
  }
  if (tensor.dtype) {
    fields |= has_dtype;
    to.put(*tensor.dtype);
  }
  if (tensor.shape) {
    fields |= has_shape;
    to.put(static_cast<std::uint8_t>(tensor.shape->size()));
    to.append({tensor.shape->data(), tensor.shape->size_bytes()});
  }
  if (tensor.device != Device{}) {
    put_device(has_source, tensor.device);
  }
  if (tensor.target) {
    put_device(has_target, *tensor.target);
  }
  return fields;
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

Status measure(Outline& outline, std::size_t first) {
  const auto& [metadata, tensors] = outline.message;
  if (tensors.size() > limits::max_tensors) {
    return past_limit("the number of tensors", tensors.size(), limits::max_tensors);
  }
  if (metadata.size() > limits::max_metadata_bytes) {
    return past_limit("the metadata's length", metadata.size(), limits::max_metadata_bytes);
  }
  if (metadata.data() == nullptr && !metadata.empty()) {
    return error(Code::invalid_argument, "the metadata has a length but null data");
  }
  for (std::size_t index = first; index < tensors.size(); ++index) {
    const Tensor& tensor = tensors[index];
    if (Status fault = check_memory(
            {const_cast<void*>(tensor.data), tensor.length, tensor.device, tensor.stream}, "tensor",
            index);
        !fault) {
      return fault;
    }
    if (tensor.length > max_message_bytes - outline.tensor_bytes) {
      return error(Code::invalid_argument, "tensor {} claims {} bytes, more than memory can hold",
                   index, tensor.length);
    }
    if (Status fault = check_fields(tensor, index); !fault) {
      return fault;
    }
    if (const std::optional<std::uint32_t> to = tensor.tied_to) {
      if (*to >= index || tensors[*to].tied_to || tensors[*to].data != tensor.data ||
          tensors[*to].length != tensor.length || tensors[*to].device != tensor.device) {
        return error(Code::invalid_argument,
                     "tensor {} is tied to tensor {}, which is not the first of the same memory",
                     index, *to);
      }
      outline.has_ties = true;
    }
    outline.uses_devices |=
        tensor.device != Device{} || tensor.target.value_or(Device{}) != Device{};
    outline.tensor_bytes += tensor.length;
    outline.head_bytes += min_record_bytes;
    put_fields(tensor, ByteCounter{outline.head_bytes});
    if (outline.head_bytes > limits::max_descriptor_bytes) {
      return past_limit(fmt::format("the descriptor's length up to tensor {}", index),
                        outline.head_bytes, limits::max_descriptor_bytes);
    }
  }
  return {};
}

}  // namespace

Status check_memory(const Buffer& memory, std::string_view noun, std::size_t index) {
  if (!is_well_formed(memory.device)) {
    return error(Code::invalid_device, "{} {} is on {}, which is not a device", noun, index,
                 to_string(memory.device));
  }
  if (memory.data == nullptr && memory.length != 0) {
    return error(Code::invalid_argument, "{} {} has {} bytes but null data", noun, index,
                 memory.length);
  }
  if (memory.device.type == DeviceType::cpu && memory.stream != nullptr) {
    return error(Code::invalid_argument, "{} {} has a stream, but its device is cpu", noun, index);
  }
  return {};
}

void Outline::measure_rest(std::size_t first, Status* fault) noexcept {
  const Status status = unless_out_of_memory([&] { return measure(*this, first); });
  legal = status.ok();
  has_fields = true;
  if (fault != nullptr) {
    *fault = status;
  }
}

std::byte* Outline::encode_fields(const Tensor& tensor, std::byte* to) noexcept {
  ByteCursor rest{to + 1};
  *to = std::byte{put_fields(tensor, rest)};
  return rest.next;
}

}  // namespace tensorwire::detail
