#pragma once

#include <cstdint>

#include "core/base/bytes.h"
#include "tensorwire/tensor.h"

// A tensor's record in a descriptor: its length, a byte of field bits, and those fields.

namespace tensorwire::detail {

/// The optional fields, in their order.
enum Field : std::uint8_t {
  has_name = 1U << 0,
  has_dtype = 1U << 1,
  has_shape = 1U << 2,
  has_source = 1U << 3,
  has_target = 1U << 4,
  all_fields = (1U << 5) - 1,
};

inline constexpr std::size_t min_record_bytes = 9;

inline std::uint8_t fields_of(const Tensor& tensor) noexcept {
  return static_cast<std::uint8_t>((tensor.name.empty() ? 0 : has_name) |
                                   (tensor.dtype ? has_dtype : 0) | (tensor.shape ? has_shape : 0) |
                                   (tensor.device == Device{} ? 0 : has_source) |
                                   (tensor.target ? has_target : 0));
}

/// Writes to memory that is known to be large enough.
struct ByteCursor {
  std::byte* next;

  void append(Bytes bytes) noexcept {
    copy_bytes(next, bytes.data(), bytes.size());
    next += bytes.size();
  }
  template <Plain T>
  void put(const T& value) noexcept {
    std::memcpy(next, &value, sizeof value);
    next += sizeof value;
  }
};

struct ByteCounter {
  std::size_t size = 0;

  void append(Bytes bytes) noexcept { size += bytes.size(); }
  template <Plain T>
  void put(const T& /*value*/) noexcept {
    size += sizeof(T);
  }
};

template <typename Sink>
void put_fields(const Tensor& tensor, Sink& to) {
  const auto put_device = [&to](Device device) {
    to.put(device.type);
    to.put(device.index);
  };
  if (!tensor.name.empty()) {
    to.put(static_cast<std::uint16_t>(tensor.name.size()));
    to.append(tensor.name);
  }
  if (tensor.dtype) {
    to.put(*tensor.dtype);
  }
  if (tensor.shape) {
    to.put(static_cast<std::uint8_t>(tensor.shape->size()));
    to.append({tensor.shape->data(), tensor.shape->size_bytes()});
  }
  if (tensor.device != Device{}) {
    put_device(tensor.device);
  }
  if (tensor.target) {
    put_device(*tensor.target);
  }
}

/// For a `Tensor` or a `Buffer`.
template <typename View>
bool is_plain_host_memory(const View& view) noexcept {
  return view.device == Device{} && view.stream == nullptr &&
         (view.data != nullptr || view.length == 0);
}

}  // namespace tensorwire::detail
