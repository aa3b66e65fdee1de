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

/// Checks that a caller's memory is well formed.
Status check_memory(const Buffer& memory, std::string_view noun, std::size_t index);

/// A caller's message, checked and measured. It refers to the message.
class Outline {
 public:
  /// If the message is not `legal`, `fault` is told why, and the rest is of no use.
  explicit Outline(const Message& of, Status* fault = nullptr) noexcept
      : message(of), head_bytes(sizeof(std::uint32_t) + of.metadata.size()) {
    if (of.tensors.size() > limits::max_tensors ||
        of.metadata.size() > limits::max_metadata_bytes ||
        (!of.metadata.empty() && of.metadata.data() == nullptr)) [[unlikely]] {
      measure_rest(0, fault);
      return;
    }
    for (const Tensor& tensor : of.tensors) {
      if (!is_plain_host_memory(tensor) || !tensor.name.empty() || tensor.dtype || tensor.shape ||
          tensor.target || tensor.tied_to || tensor.length > max_message_bytes - tensor_bytes) {
        measure_rest(static_cast<std::size_t>(&tensor - of.tensors.data()), fault);
        return;
      }
      head_bytes += min_record_bytes;
      tensor_bytes += tensor.length;
    }
  }

  /// Writes the head to memory that has room for `head_bytes`.
  void encode(std::byte* to) const noexcept {
    ByteCursor head{to};
    head.put(static_cast<std::uint32_t>(message.metadata.size()));
    head.append(message.metadata);
    for (const Tensor& tensor : message.tensors) {
      head.put(std::uint64_t{tensor.length});
      if (has_fields) {
        head.next = encode_fields(tensor, head.next);
      } else {
        head.put(std::uint8_t{0});
      }
    }
  }

  const Message& message;
  std::size_t head_bytes;
  std::uint64_t tensor_bytes = 0;
  bool legal = true;
  bool has_fields = false;
  /// A tensor lies on a GPU, or targets one.
  bool uses_devices = false;
  bool has_ties = false;

 private:
  /// Goes on from the first tensor that has fields, or a fault.
  [[gnu::noinline]] void measure_rest(std::size_t first, Status* fault) noexcept;
  [[gnu::noinline]] static std::byte* encode_fields(const Tensor& tensor, std::byte* to) noexcept;
};

}  // namespace tensorwire::detail
