#include "cluster/schedule/reduction.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "cluster/schedule/half.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// Each loop is written once, for the compiler to vectorise, and compiled for each instruction set.

namespace tensorwire::cluster {
namespace {

/// An element as it is stored, and as it is computed with.
template <typename T>
struct Element {
  using Stored = T;
  [[gnu::always_inline]] static T widen(T value) noexcept { return value; }
  [[gnu::always_inline]] static T narrow(T value) noexcept { return value; }
};
template <>
struct Element<Float16> : Float16 {
  using Stored = std::uint16_t;
};
template <>
struct Element<Bfloat16> : Bfloat16 {
  using Stored = std::uint16_t;
};

template <typename T>
[[gnu::always_inline]] inline auto load_element(const std::byte* from) noexcept {
  typename Element<T>::Stored stored;
  std::memcpy(&stored, from, sizeof stored);
  return Element<T>::widen(stored);
}

template <typename T, typename Value>
[[gnu::always_inline]] inline void store_element(std::byte* to, Value value) noexcept {
  const typename Element<T>::Stored stored = Element<T>::narrow(value);
  std::memcpy(to, &stored, sizeof stored);
}

template <ReduceOp Op, typename T>
[[gnu::always_inline]] inline T apply_op(T first, T second) noexcept {
  if constexpr (Op == ReduceOp::min || Op == ReduceOp::max) {
    const bool is_nan = first != first;  // NOLINT(misc-redundant-expression)
    return (is_nan | (Op == ReduceOp::min ? first < second : first > second)) ? first : second;
  } else if constexpr (std::is_floating_point_v<T>) {
    return Op == ReduceOp::sum ? first + second : first * second;
  } else {
    // Unsigned, so that an overflow wraps round.
    using Wide = std::common_type_t<std::make_unsigned_t<T>, unsigned>;
    const auto one = static_cast<Wide>(static_cast<std::make_unsigned_t<T>>(first));
    const auto other = static_cast<Wide>(static_cast<std::make_unsigned_t<T>>(second));
    return static_cast<T>(Op == ReduceOp::sum       ? one + other
                          : Op == ReduceOp::product ? one * other
                          : Op == ReduceOp::bit_and ? one & other
                          : Op == ReduceOp::bit_or  ? one | other
                                                    : one ^ other);
  }
}

template <typename T, ReduceOp Op>
[[gnu::always_inline]] inline void combine_loop(std::byte* to, const std::byte* first,
                                                const std::byte* second,
                                                std::size_t bytes) noexcept {
  constexpr std::size_t size = sizeof(typename Element<T>::Stored);
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#pragma GCC unroll 4
#endif
  for (std::size_t index = 0; index < bytes / size; ++index) {
    store_element<T>(to + index * size, apply_op<Op>(load_element<T>(first + index * size),
                                                     load_element<T>(second + index * size)));
  }
}

template <typename T>
[[gnu::always_inline]] inline void divide_loop(std::byte* data, std::size_t bytes,
                                               int ranks) noexcept {
  constexpr std::size_t size = sizeof(typename Element<T>::Stored);
  using Value = decltype(load_element<T>(data));
  const auto divisor = static_cast<std::common_type_t<Value, int>>(ranks);
  for (std::size_t index = 0; index < bytes / size; ++index) {
    store_element<T>(data + index * size,
                     static_cast<Value>(load_element<T>(data + index * size) / divisor));
  }
}

struct PortableKernels {
  template <typename T, ReduceOp Op>
  static void combine(std::byte* to, const std::byte* first, const std::byte* second,
                      std::size_t bytes) noexcept {
    combine_loop<T, Op>(to, first, second, bytes);
  }
  template <typename T>
  static void divide(std::byte* data, std::size_t bytes, int ranks) noexcept {
    divide_loop<T>(data, bytes, ranks);
  }
};

#if defined(__x86_64__)
/// Every processor with AVX2 has F16C, whose conversions the compiler does not find by itself.
struct Avx2Kernels {
  static constexpr std::size_t halves = 8;

  [[gnu::target("avx2,f16c"), gnu::always_inline]] static inline __m256 load_halves(
      const std::byte* from) noexcept {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  [[gnu::target("avx2,f16c"), gnu::always_inline]] static inline void store_halves(
      std::byte* to, __m256 values) noexcept {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  template <typename T, ReduceOp Op>
  [[gnu::target("avx2,f16c")]] static void combine(std::byte* to, const std::byte* first,
                                                   const std::byte* second,
                                                   std::size_t bytes) noexcept {
    std::size_t done = 0;
    if constexpr (std::is_same_v<T, Float16>) {
      for (; done + 2 * halves <= bytes; done += 2 * halves) {
        const __m256 one = load_halves(first + done);
        const __m256 other = load_halves(second + done);
        if constexpr (Op == ReduceOp::sum || Op == ReduceOp::product) {
          store_halves(to + done, Op == ReduceOp::sum ? one + other : one * other);
        } else {
          const __m256 best =
              Op == ReduceOp::min ? _mm256_min_ps(one, other) : _mm256_max_ps(one, other);
          store_halves(to + done,
                       _mm256_blendv_ps(best, one, _mm256_cmp_ps(one, one, _CMP_UNORD_Q)));
        }
      }
    }
    combine_loop<T, Op>(to + done, first + done, second + done, bytes - done);
  }
  template <typename T>
  [[gnu::target("avx2,f16c")]] static void divide(std::byte* data, std::size_t bytes,
                                                  int ranks) noexcept {
    std::size_t done = 0;
    for (; std::is_same_v<T, Float16> && done + 2 * halves <= bytes; done += 2 * halves) {
      store_halves(data + done, load_halves(data + done) / static_cast<float>(ranks));
    }
    divide_loop<T>(data + done, bytes - done, ranks);
  }
};

/// Any thread may run a reduction, and a program may have one of them flush subnormals to zero.
class StandardFloatMode {
 public:
  StandardFloatMode() noexcept {
    if (is_unusual()) [[unlikely]] {
      _mm_setcsr(standard);
    }
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() {
    if (is_unusual()) [[unlikely]] {
      _mm_setcsr(before_);
    }
  }

 private:
  static constexpr unsigned standard = 0x1f80;
  static constexpr unsigned exception_flags = 0x3f;
  [[nodiscard]] bool is_unusual() const noexcept {
    return (before_ & ~exception_flags) != standard;
  }

  const unsigned before_ = _mm_getcsr();
};
#else
struct StandardFloatMode {};
#endif

template <typename Kernels, typename T>
std::optional<Reduction> kernels_for(ReduceOp op) noexcept {
  using enum ReduceOp;
  // Signed integers differ from unsigned ones only in their order and their division.
  using Bits = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                           std::type_identity<T>>::type;
  if constexpr (std::is_integral_v<T>) {
    if (op == bit_and) {
      return Reduction(&Kernels::template combine<std::uint8_t, bit_and>, nullptr);
    }
    if (op == bit_or) {
      return Reduction(&Kernels::template combine<std::uint8_t, bit_or>, nullptr);
    }
    if (op == bit_xor) {
      return Reduction(&Kernels::template combine<std::uint8_t, bit_xor>, nullptr);
    }
  }
  switch (op) {
    case sum:
      return Reduction(&Kernels::template combine<Bits, sum>, nullptr);
    case average:
      return Reduction(&Kernels::template combine<Bits, sum>, &Kernels::template divide<T>);
    case product:
      return Reduction(&Kernels::template combine<Bits, product>, nullptr);
    case min:
      return Reduction(&Kernels::template combine<T, min>, nullptr);
    case max:
      return Reduction(&Kernels::template combine<T, max>, nullptr);
    default:
      return std::nullopt;
  }
}

template <typename Kernels>
std::optional<Reduction> kernels_in(DType dtype, ReduceOp op) noexcept {
  using enum ReduceOp;
  if (dtype == dtypes::boolean && op != average && op <= bit_xor) {
    const bool is_and = op == product || op == min || op == bit_and;
    return kernels_for<Kernels, std::uint8_t>(is_and ? bit_and : op == bit_xor ? bit_xor : bit_or);
  }
  if ((dtype == dtypes::complex64 || dtype == dtypes::complex128) && (op == sum || op == average)) {
    dtype = dtype == dtypes::complex64 ? dtypes::float32 : dtypes::float64;
  }
  using Find = std::optional<Reduction> (*)(ReduceOp) noexcept;
  static constexpr std::array<std::pair<DType, Find>, 12> table{{
      {dtypes::float32, kernels_for<Kernels, float>},
      {dtypes::bfloat16, kernels_for<Kernels, Bfloat16>},
      {dtypes::float16, kernels_for<Kernels, Float16>},
      {dtypes::float64, kernels_for<Kernels, double>},
      {dtypes::int64, kernels_for<Kernels, std::int64_t>},
      {dtypes::int32, kernels_for<Kernels, std::int32_t>},
      {dtypes::int16, kernels_for<Kernels, std::int16_t>},
      {dtypes::int8, kernels_for<Kernels, std::int8_t>},
      {dtypes::uint64, kernels_for<Kernels, std::uint64_t>},
      {dtypes::uint32, kernels_for<Kernels, std::uint32_t>},
      {dtypes::uint16, kernels_for<Kernels, std::uint16_t>},
      {dtypes::uint8, kernels_for<Kernels, std::uint8_t>},
  }};
  for (const auto& [type, find] : table) {
    if (type == dtype) {
      return find(op);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Reduction> Reduction::find(DType dtype, ReduceOp op,
                                         [[maybe_unused]] Instructions which) noexcept {
#if defined(__x86_64__)
  if (which == Instructions::best && __builtin_cpu_supports("avx2")) {
    return kernels_in<Avx2Kernels>(dtype, op);
  }
#endif
  return kernels_in<PortableKernels>(dtype, op);
}

void Reduction::combine(std::byte* to, const std::byte* first, const std::byte* second,
                        std::size_t bytes) const noexcept {
  [[maybe_unused]] const StandardFloatMode mode;
  combine_(to, first, second, bytes);
}

void Reduction::complete(std::byte* data, std::size_t bytes, int ranks) const noexcept {
  if (divide_ != nullptr) {
    [[maybe_unused]] const StandardFloatMode mode;
    divide_(data, bytes, ranks);
  }
}

std::string_view name_of(ReduceOp op) noexcept {
  constexpr std::array<std::string_view, 8> names{"sum",     "product", "min",    "max",
                                                  "average", "bit_and", "bit_or", "bit_xor"};
  const auto index = static_cast<std::size_t>(op);
  return index < names.size() ? names[index] : "an unknown operation";
}

std::string name_of(DType dtype) {
  constexpr std::array<std::string_view, 6> families{"int", "uint",   "float",
                                                     "",    "bfloat", "complex"};
  const std::string lanes = dtype.lanes != 1 ? fmt::format("_x{}", dtype.lanes) : "";
  if (dtype.code < families.size() && !families[dtype.code].empty()) {
    return fmt::format("{}{}{}", families[dtype.code], dtype.bits, lanes);
  }
  return dtype == dtypes::boolean
             ? "bool"
             : fmt::format("DLPack's type {} of {} bits{}", dtype.code, dtype.bits, lanes);
}

}  // namespace tensorwire::cluster
