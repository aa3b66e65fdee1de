#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tensorwire/export.h"

namespace tensorwire {

/// Numbered as DLPack's `DLDeviceType`.
enum class DeviceType : std::uint8_t { cpu = 1, cuda = 2 };

/// Where memory lives. The index counts in the process that owns the memory; the host's is 0.
struct Device {
  DeviceType type = DeviceType::cpu;
  std::int32_t index = 0;

  friend bool operator==(Device, Device) = default;
};

/// "cpu", or "cuda:N".
TENSORWIRE_API std::string to_string(Device device);

/// An element type, with the fields and numbering of DLPack's `DLDataType`.
struct DType {
  std::uint8_t code = 0;
  std::uint8_t bits = 0;
  std::uint16_t lanes = 1;

  friend bool operator==(DType, DType) = default;
};

/// The common element types. Every type of DLPack 1.1 is accepted.
namespace dtypes {
inline constexpr DType int8{0, 8}, int16{0, 16}, int32{0, 32}, int64{0, 64};
inline constexpr DType uint8{1, 8}, uint16{1, 16}, uint32{1, 32}, uint64{1, 64};
inline constexpr DType float16{2, 16}, float32{2, 32}, float64{2, 64};
inline constexpr DType bfloat16{4, 16};
inline constexpr DType complex64{5, 64}, complex128{5, 128};
inline constexpr DType boolean{6, 8};
inline constexpr DType float8_e4m3fn{10, 8}, float8_e5m2{12, 8};
}  // namespace dtypes

/// Extents, outermost first. Empty for a scalar.
using Shape = std::span<const std::int64_t>;

/// A view of contiguous memory to send. Only `data` and `length` are needed.
struct Tensor {
  const void* data = nullptr;
  /// In bytes. With a dtype it is a whole number of elements; with a shape, exactly that many.
  std::size_t length = 0;
  std::string_view name{};
  std::optional<DType> dtype{};
  /// Needs a dtype. A scalar's is `Shape{}`; a bare `{}` means that no shape is given.
  std::optional<Shape> shape{};
  /// Where `data` lives.
  Device device{};
  /// On a GPU, the stream whose work, up to the call, produces the data: a `cudaStream_t`, with
  /// null for the legacy default stream. Null on the host.
  void* stream = nullptr;
  /// The receiver's device that the tensor is meant for. If the receiver lacks it, the write
  /// fails with `invalid_device`, and the receiver never sees the message.
  std::optional<Device> target{};
  /// The first tensor of the message that is the very same memory. If the receiver gives both one
  /// buffer, the bytes cross once.
  std::optional<std::uint32_t> tied_to{};
};

/// What a receiver learns of a tensor before it reads it. All of it has been validated, but
/// `name` is whatever bytes the peer chose.
struct TensorInfo {
  std::size_t length = 0;
  std::string_view name{};
  std::optional<DType> dtype{};
  std::optional<Shape> shape{};
  /// Where the tensor lives at the sender.
  Device source{};
  /// The device of this process that the sender means it for.
  std::optional<Device> target{};
  /// An earlier tensor that is the same memory at the sender, and may have the same buffer here.
  std::optional<std::uint32_t> tied_to{};
};

/// A view of contiguous memory to receive one tensor into.
struct Buffer {
  void* data = nullptr;
  /// In bytes: exactly the tensor's length.
  std::size_t length = 0;
  Device device{};
  /// On a GPU, a stream. Its work up to the call ends before the buffer is written, and work that
  /// it is given once the read has ended sees the data. Null on the host.
  void* stream = nullptr;
};

}  // namespace tensorwire
