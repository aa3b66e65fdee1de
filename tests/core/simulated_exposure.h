#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "core/path/region_table.h"
#include "core/wire/token.h"

namespace tensorwire::detail::testing {

using Memory = std::vector<std::byte>;

/// What a caller puts in a buffer, or in exposed memory, once it is the caller's again.
inline constexpr std::byte reused{0xee};

/// Exposed memory, as both simulated callers know it.
///
/// Each byte has a first value, and another that every put gives it. Neither is `reused`. So calls
/// may overlap in any order, and a byte that is misplaced or comes too late still shows.
class SimulatedExposure {
 public:
  static constexpr std::size_t max_size = std::size_t{600} << 10;

  SimulatedExposure(const TokenFields& fields, bool may_write)
      : token(fields), writable(may_write), memory_(fields.size) {
    std::memcpy(memory_.data(), values(false, 0), memory_.size());
  }

  Piece piece() { return {.data = memory_.data(), .length = memory_.size(), .region = &region}; }
  /// What a put must send to this offset.
  [[nodiscard]] const std::byte* to_put(std::size_t offset) const { return values(true, offset); }

  /// The owner has it back, and uses it for something else.
  void refill() {
    if (!refilled()) {
      last_ = memory_;
      std::memset(memory_.data(), static_cast<int>(reused), memory_.size());
    }
  }
  [[nodiscard]] bool refilled() const { return !last_.empty(); }
  [[nodiscard]] bool holds_only_refill() const {
    return memory_[0] == reused &&
           std::memcmp(memory_.data(), memory_.data() + 1, memory_.size() - 1) == 0;
  }

  /// What it holds, or held until it was refilled.
  [[nodiscard]] const std::byte* content() const { return (refilled() ? last_ : memory_).data(); }
  [[nodiscard]] bool was_put(std::size_t offset, std::size_t length) const {
    return std::memcmp(content() + offset, to_put(offset), length) == 0;
  }
  [[nodiscard]] bool is_sound() const {
    return writable ? lies_between(values(false, 0), content(), to_put(0), token.size)
                    : std::memcmp(content(), values(false, 0), token.size) == 0;
  }

  /// Whether each byte is as it was before, or as it is after.
  static bool lies_between(const std::byte* before, const std::byte* bytes, const std::byte* after,
                           std::size_t length) {
    std::size_t at = std::memcmp(bytes, before, length) == 0 ? length : 0;
    while (at < length && (bytes[at] == before[at] || bytes[at] == after[at])) {
      ++at;
    }
    return at == length;
  }

  const TokenFields token;
  const bool writable;
  RegionEntry region;
  bool revoke_called = false;
  /// That was before the pipe had connected, so the peer never hears of it.
  bool unannounced = false;

 private:
  [[nodiscard]] const std::byte* values(bool put, std::size_t offset) const {
    constexpr std::size_t shifts = 4096;
    static const std::array<Memory, 2> tables = [] {
      std::array<Memory, 2> both;
      for (std::uint64_t word = 1; both[0].size() < max_size + shifts;) {
        word = word * 6364136223846793005 + 1;
        both[0].push_back(static_cast<std::byte>(word >> 58));
        both[1].push_back(both[0].back() | std::byte{0x40});
      }
      return both;
    }();
    return tables[put].data() + token.secret % shifts + offset;
  }

  Memory memory_;
  Memory last_;
};

}  // namespace tensorwire::detail::testing
