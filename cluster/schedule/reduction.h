#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "tensorwire/group.h"

namespace tensorwire::cluster {

/// One operation on one element type. Memory need not be aligned. The result does not depend on the
/// instruction set, or on the thread's floating-point mode, but for which NaN it is.
class Reduction {
 public:
  enum class Instructions : std::uint8_t { best, portable };

  /// Does nothing.
  Reduction() noexcept = default;
  static std::optional<Reduction> find(DType dtype, ReduceOp op,
                                       Instructions which = Instructions::best) noexcept;

  /// `to` may be either of the others.
  void combine(std::byte* to, const std::byte* first, const std::byte* second,
               std::size_t bytes) const noexcept;
  /// For what has been combined over this many ranks: divides it, if this is an average.
  void complete(std::byte* data, std::size_t bytes, int ranks) const noexcept;

  using Combine = void (*)(std::byte*, const std::byte*, const std::byte*, std::size_t);
  using Divide = void (*)(std::byte*, std::size_t, int);
  Reduction(Combine combine, Divide divide) noexcept : combine_(combine), divide_(divide) {}

 private:
  Combine combine_ = nullptr;
  Divide divide_ = nullptr;
};

std::string_view name_of(ReduceOp op) noexcept;
/// As NumPy and PyTorch name it.
std::string name_of(DType dtype);

}  // namespace tensorwire::cluster
