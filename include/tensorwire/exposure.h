#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "tensorwire/export.h"
#include "tensorwire/message.h"
#include "tensorwire/status.h"
#include "tensorwire/tensor.h"

namespace tensorwire {

/// What `Pipe::expose` opens of a region. By default all of it, for reading.
struct ExposeOptions {
  std::size_t offset = 0;
  /// By default, the rest of the region.
  std::optional<std::size_t> length{};
  bool writable = false;
};

/// Names one exposure, to the far end of the pipe that made it and to nobody else. It is a plain
/// value: send `bytes()` in any message, and `parse` them at the other end.
class ExposureToken {
 public:
  static constexpr std::size_t encoded_size = 32;

  ExposureToken() noexcept = default;
  /// Checks only the count of bytes. `get` and `put` find out whether the token is genuine.
  TENSORWIRE_API static Result<ExposureToken> parse(Bytes bytes);

  /// Valid as long as this object.
  [[nodiscard]] Bytes bytes() const noexcept { return {words_.data(), encoded_size}; }
  /// How many bytes are exposed.
  [[nodiscard]] std::uint64_t length() const noexcept { return words_.back(); }

  friend bool operator==(const ExposureToken&, const ExposureToken&) = default;

 private:
  std::array<std::uint64_t, encoded_size / sizeof(std::uint64_t)> words_{};
};

/// `length` bytes to bring from `offset` into the exposure. The rest is as in `Buffer`.
struct GetPiece {
  std::uint64_t offset = 0;
  void* data = nullptr;
  std::size_t length = 0;
  Device device{};
  void* stream = nullptr;
};

/// `length` bytes to place at `offset` into the exposure. The rest is as in `Tensor`.
struct PutPiece {
  std::uint64_t offset = 0;
  const void* data = nullptr;
  std::size_t length = 0;
  Device device{};
  void* stream = nullptr;
};

}  // namespace tensorwire
