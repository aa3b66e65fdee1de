#pragma once

#include <bit>
#include <cstdint>

// The 16-bit floating-point types. They are reduced as `float`, and rounded to the nearest even.

namespace tensorwire::cluster {

struct Bfloat16 {
  [[gnu::always_inline]] static float widen(std::uint16_t bits) noexcept {
    return std::bit_cast<float>(std::uint32_t{bits} << 16);
  }
  [[gnu::always_inline]] static std::uint16_t narrow(float value) noexcept {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return static_cast<std::uint16_t>((is_nan ? bits | 0x400000 : rounded) >> 16);
  }
};

/// IEEE 754's binary16.
struct Float16 {
  /// The difference of the two exponents' biases, where a float has its exponent.
  static constexpr std::uint32_t rebias = (127 - 15) << 23;

  [[gnu::always_inline]] static float widen(std::uint16_t bits) noexcept {
    const std::uint32_t magnitude = bits & 0x7fffU;
    const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    const std::uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * rebias : rebias);
    return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000U) << 16);
  }
  [[gnu::always_inline]] static std::uint16_t narrow(float value) noexcept {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7fffffff;
    // Beside 0.5, a float's last place is a subnormal's, so the addition does the rounding.
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
        std::bit_cast<std::uint32_t>(0.5F);
    const std::uint32_t normal = (magnitude - rebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const std::uint32_t half = magnitude > 0x7f800000    ? 0x7e00
                               : magnitude >= 0x47800000 ? 0x7c00
                               : magnitude < 0x38800000  ? subnormal
                                                         : normal;
    return static_cast<std::uint16_t>(half | (bits >> 16 & 0x8000));
  }
};

}  // namespace tensorwire::cluster
