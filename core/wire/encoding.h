#pragma once

#include <cstdint>
#include <string_view>

#include "core/base/bytes.h"
#include "core/wire/wire.h"
#include "tensorwire/status.h"

// How a caller's message becomes a frame's head: the metadata, and for each tensor a *record* of
// its length, a byte of field bits, and those fields. None of this needs the loop.

namespace tensorwire::detail {

/// A record's optional fields, in their order.
enum Field : std::uint8_t {
  has_name = 1U << 0,
  has_dtype = 1U << 1,
  has_shape = 1U << 2,
  has_source = 1U << 3,
  has_target = 1U << 4,
  all_fields = (1U << 5) - 1,
};

inline constexpr std::size_t min_record_bytes = 9;

/// For a `Tensor`, a `Buffer` or a piece.
template <typename View>
bool is_plain_host_memory(const View& view) noexcept {
  return view.device == Device{} && view.stream == nullptr &&
         (view.data != nullptr || view.length == 0);
}

/// Checks that a caller's memory, which is not plain host memory, is well formed.
Status check_memory(const Buffer& memory, std::string_view noun, std::size_t index) noexcept;

/// A caller's message, checked and measured. It refers to the message.
class Outline {
 public:
  explicit Outline(const Message& of) noexcept
      : message(of), head_bytes(sizeof(std::uint32_t) + of.metadata.size()) {
    if (of.tensors.size() > limits::max_tensors ||
        of.metadata.size() > limits::max_metadata_bytes ||
        (of.metadata.data() == nullptr && !of.metadata.empty())) [[unlikely]] {
      refuse_whole();
      return;
    }
    for (const Tensor& tensor : of.tensors) {
      head_bytes += min_record_bytes;
      if ((has_fields_ || !is_plain_host_memory(tensor) || !tensor.name.empty() || tensor.dtype ||
           tensor.shape || tensor.target || tensor.length > max_message_bytes - tensor_bytes) &&
          !measure_fields(tensor)) {
        return;
      }
      tensor_bytes += tensor.length;
    }
  }

  /// Writes the head to memory that has room for `head_bytes`, and gives its end.
  std::byte* encode(std::byte* to) const noexcept {
    ByteCursor head{to};
    head.put(static_cast<std::uint32_t>(message.metadata.size()));
    head.append(message.metadata);
    for (const Tensor& tensor : message.tensors) {
      head.put(std::uint64_t{tensor.length});
      if (has_fields_) {
        head.next = encode_fields(tensor, head.next);
      } else {
        head.put(std::uint8_t{0});
      }
    }
    return head.next;
  }

  const Message& message;
  /// What is wrong with it, if anything. The rest is then of no use.
  Status status;
  std::size_t head_bytes;
  std::uint64_t tensor_bytes = 0;
  /// A tensor lies on a GPU, or targets one.
  bool uses_devices = false;

 private:
  void refuse_whole() noexcept;
  bool measure_fields(const Tensor& tensor) noexcept;
  static std::byte* encode_fields(const Tensor& tensor, std::byte* to) noexcept;

  bool has_fields_ = false;
};

}  // namespace tensorwire::detail
