#include "cluster/schedule/reduction.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace tensorwire::cluster {
namespace {

using Instructions = Reduction::Instructions;

/// In place, one byte off any alignment, and over three ranks if it is an average.
template <typename T>
std::vector<T> reduced(DType dtype, ReduceOp op, std::vector<T> first, const std::vector<T>& second,
                       Instructions which = Instructions::best) {
  const std::size_t bytes = first.size() * sizeof(T);
  std::vector<std::byte> memory(2 * bytes + 1);
  std::memcpy(&memory[1], first.data(), bytes);
  std::memcpy(&memory[1 + bytes], second.data(), bytes);
  const Reduction reduction = Reduction::find(dtype, op, which).value();
  reduction.combine(&memory[1], &memory[1], &memory[1 + bytes], bytes);
  reduction.complete(&memory[1], bytes, 3);
  std::memcpy(first.data(), &memory[1], bytes);
  return first;
}

template <typename T>
void check_integers(DType dtype) {
  std::mt19937_64 random(dtype.bits);
  std::vector<T> first(133);
  std::vector<T> second(first.size());
  for (std::size_t index = 0; index < first.size(); ++index) {
    first[index] = static_cast<T>(random());
    second[index] = static_cast<T>(random());
  }
  for (const Instructions which : {Instructions::best, Instructions::portable}) {
    for (int number = 0; number < 8; ++number) {
      const std::vector<T> found =
          reduced(dtype, static_cast<ReduceOp>(number), first, second, which);
      for (std::size_t index = 0; index < first.size(); ++index) {
        const T one = first[index];
        const T other = second[index];
        T sum{};
        T product{};
        __builtin_add_overflow(one, other, &sum);
        __builtin_mul_overflow(one, other, &product);
        const std::array<T, 8> wanted{
            sum,        product,        std::min(one, other), std::max(one, other),
            T(sum / 3), T(one & other), T(one | other),       T(one ^ other)};
        ASSERT_EQ(found[index], wanted.at(number)) << name_of(dtype) << ", operation " << number;
      }
    }
  }
}

TEST(Reductions, IntegersWrapRoundAndKeepTheirSign) {
  check_integers<std::int8_t>(dtypes::int8);
  check_integers<std::int16_t>(dtypes::int16);
  check_integers<std::int32_t>(dtypes::int32);
  check_integers<std::int64_t>(dtypes::int64);
  check_integers<std::uint8_t>(dtypes::uint8);
  check_integers<std::uint16_t>(dtypes::uint16);
  check_integers<std::uint32_t>(dtypes::uint32);
  check_integers<std::uint64_t>(dtypes::uint64);
}

/// A 16-bit float's value, by the definition of its format.
double value_of_bits(std::uint16_t bits, int fraction_bits) {
  const int top = (1 << (15 - fraction_bits)) - 1;
  const int exponent = (bits & 0x7fff) >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const double magnitude = exponent == top
                               ? (fraction != 0 ? NAN : INFINITY)
                               : std::ldexp(fraction + (exponent != 0 ? 1 << fraction_bits : 0),
                                            std::max(exponent, 1) - top / 2 - fraction_bits);
  return bits >= 0x8000 ? -magnitude : magnitude;
}

double rounded_to(double value, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  if (!std::isfinite(value) || value == 0) {
    return value;
  }
  const double unit = std::ldexp(1, std::max(std::ilogb(value), 1 - bias) - fraction_bits);
  const double nearest = std::nearbyint(value / unit) * unit;
  return std::abs(nearest) >= std::ldexp(1, bias + 1) ? std::copysign(INFINITY, value) : nearest;
}

TEST(Reductions, EveryHalfIsRoundedToTheNearestEven) {
  std::vector<std::uint16_t> first(65536 + 5);
  std::iota(first.begin(), first.end(), 0);
  std::vector<std::uint16_t> second = first;
  std::shuffle(second.begin(), second.end(), std::mt19937(1));
  for (std::size_t index = 0; index < first.size(); index += 2) {
    second[index] = first[index] ^ (second[index] & 0x8fff);  // Near enough to round.
  }
  for (const auto& [dtype, places] : {std::pair(dtypes::float16, 10), {dtypes::bfloat16, 7}}) {
    for (const Instructions which : {Instructions::best, Instructions::portable}) {
      for (int number = 0; number < 5; ++number) {
        const auto found = reduced(dtype, static_cast<ReduceOp>(number), first, second, which);
        for (std::size_t index = 0; index < first.size(); ++index) {
          const auto one = static_cast<float>(value_of_bits(first[index], places));
          const auto other = static_cast<float>(value_of_bits(second[index], places));
          const float nan = std::isunordered(one, other) ? NAN : 0;
          const std::array<float, 5> exact{one + other, one * other, std::min(one, other) + nan,
                                           std::max(one, other) + nan,
                                           static_cast<float>(rounded_to(one + other, places)) / 3};
          const double wanted = rounded_to(exact.at(number), places);
          const double value = value_of_bits(found[index], places);
          ASSERT_TRUE(value == wanted || (std::isnan(value) && std::isnan(wanted)))
              << name_of(dtype) << " " << number << ": " << one << " and " << other << " gave "
              << value;
        }
      }
    }
  }
}

TEST(Reductions, MinAndMaxKeepANanFromEitherSide) {
  for (const ReduceOp op : {ReduceOp::min, ReduceOp::max}) {
    const std::vector<float> nans(37, NAN);
    const std::vector<float> ones(37, 1);
    for (const auto& found :
         {reduced(dtypes::float32, op, nans, ones), reduced(dtypes::float32, op, ones, nans)}) {
      EXPECT_TRUE(
          std::all_of(found.begin(), found.end(), [](float one) { return std::isnan(one); }));
    }
  }
  EXPECT_EQ(reduced<double>(dtypes::float64, ReduceOp::min, {1, -2}, {3, -4}),
            (std::vector<double>{1, -4}));
}

TEST(Reductions, BooleansStayZeroOrOne) {
  using Bits = std::vector<std::uint8_t>;
  const auto with = [](ReduceOp op) {
    return reduced<std::uint8_t>(dtypes::boolean, op, {0, 0, 1, 1}, {0, 1, 0, 1});
  };
  EXPECT_EQ(with(ReduceOp::sum), (Bits{0, 1, 1, 1}));
  EXPECT_EQ(with(ReduceOp::max), (Bits{0, 1, 1, 1}));
  EXPECT_EQ(with(ReduceOp::product), (Bits{0, 0, 0, 1}));
  EXPECT_EQ(with(ReduceOp::min), (Bits{0, 0, 0, 1}));
  EXPECT_EQ(with(ReduceOp::bit_xor), (Bits{0, 1, 1, 0}));
}

TEST(Reductions, WhatHasNoMeaningIsNotFound) {
  EXPECT_FALSE(Reduction::find(dtypes::float32, ReduceOp::bit_and));
  EXPECT_FALSE(Reduction::find(dtypes::boolean, ReduceOp::average));
  EXPECT_FALSE(Reduction::find(dtypes::complex64, ReduceOp::max));
  EXPECT_FALSE(Reduction::find(dtypes::float8_e5m2, ReduceOp::sum));
  EXPECT_FALSE(Reduction::find(dtypes::int32, static_cast<ReduceOp>(8)));
  EXPECT_EQ(reduced<float>(dtypes::complex64, ReduceOp::average, {1, 2}, {2, 4}),
            (std::vector<float>{1, 2}));
}

#if defined(__x86_64__)
TEST(Reductions, AThreadThatFlushesSubnormalsGetsTheSameBits) {
  const unsigned before = _mm_getcsr();
  const unsigned flushing = before | 0x8040;
  _mm_setcsr(flushing);
  const auto found = reduced<std::uint32_t>(dtypes::float32, ReduceOp::sum, {1}, {2});
  const unsigned after = _mm_getcsr();
  _mm_setcsr(before);
  EXPECT_EQ(found[0], 3U);
  EXPECT_EQ(after, flushing);
}
#endif

}  // namespace
}  // namespace tensorwire::cluster
