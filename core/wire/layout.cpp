#include "core/wire/layout.h"

#include <fmt/core.h>

#include <array>
#include <bit>

namespace tensorwire::detail {
namespace {

/// Whether DLPack 1.1 has such a type.
bool is_known(DType dtype) {
  // For each code, the widths that are powers of two, as a set of bits.
  constexpr std::uint8_t any = 0xff;
  constexpr std::array<std::uint8_t, 18> widths{any,
                                                any,
                                                16 | 32 | 64 | 128,
                                                8 | 16 | 32 | 64 | 128,
                                                16,
                                                32 | 64 | 128,
                                                1 | 8,
                                                8,
                                                8,
                                                8,
                                                8,
                                                8,
                                                8,
                                                8,
                                                8,
                                                0,
                                                0,
                                                4};
  constexpr std::uint8_t float6_e2m3 = 15;
  constexpr std::uint8_t float6_e3m2 = 16;
  if (dtype.lanes == 0 || dtype.code >= widths.size()) {
    return false;
  }
  if (dtype.code == float6_e2m3 || dtype.code == float6_e3m2) {
    return dtype.bits == 6;
  }
  return std::has_single_bit(dtype.bits) && (widths[dtype.code] & dtype.bits) != 0;
}

std::string text_of(Shape shape) {
  std::string text;
  for (const std::int64_t extent : shape) {
    text += fmt::format("{}{}", text.empty() ? "" : ", ", extent);
  }
  return "[" + text + "]";
}

}  // namespace

std::string describe_gpus(std::size_t count, std::string_view why_none) {
  if (count == 0) {
    return fmt::format("has no GPU: {}", why_none);
  }
  return count == 1 ? "has 1 GPU, cuda:0"
                    : fmt::format("has {} GPUs, cuda:0 to cuda:{}", count, count - 1);
}

std::string find_layout_fault(std::uint64_t length, const std::optional<DType>& dtype,
                              const std::optional<Shape>& shape) {
  if (!dtype) {
    return shape ? "it has a shape but no dtype" : "";
  }
  if (!is_known(*dtype)) {
    return fmt::format("its dtype (code {}, {} bits, {} lanes) is not one of DLPack's", dtype->code,
                       dtype->bits, dtype->lanes);
  }
  const std::int64_t element_bits = std::int64_t{dtype->bits} * dtype->lanes;
  if (!shape) {
    if (element_bits % 8 == 0 && length % static_cast<std::uint64_t>(element_bits / 8) != 0) {
      return fmt::format("its length of {} bytes is not a whole number of {}-byte elements", length,
                         element_bits / 8);
    }
    return {};
  }
  // An extent of 0 does not excuse the others: a receiver may compute strides from them.
  std::int64_t bits = element_bits;
  bool empty = false;
  for (const std::int64_t extent : *shape) {
    if (extent < 0) {
      return fmt::format("its shape {} has a negative extent", text_of(*shape));
    }
    empty = empty || extent == 0;
    if (extent != 0 && __builtin_mul_overflow(bits, extent, &bits)) {
      return fmt::format("its shape {} overflows", text_of(*shape));
    }
  }
  const std::uint64_t needed = empty ? 0 : (static_cast<std::uint64_t>(bits) + 7) / 8;
  if (needed != length) {
    return fmt::format("its shape {} of {}-bit elements takes {} bytes, but its length is {}",
                       text_of(*shape), element_bits, needed, length);
  }
  return {};
}

}  // namespace tensorwire::detail
