#pragma once

#include <bit>
#include <cstdint>

#include "tensorwire/exposure.h"

namespace tensorwire::detail {

/// What an `ExposureToken` holds.
struct TokenFields {
  /// Random, and the same for all that one end of one pipe exposes.
  std::uint64_t issuer = 0;
  /// Counts that end's exposures, from 1.
  std::uint64_t serial = 0;
  /// Random.
  std::uint64_t secret = 0;
  std::uint64_t size = 0;

  static TokenFields of(const ExposureToken& token) noexcept {
    return std::bit_cast<TokenFields>(token);
  }
  [[nodiscard]] bool covers(std::uint64_t offset, std::uint64_t length) const noexcept {
    return offset <= size && length <= size - offset;
  }
  /// Whether `newest` came from the same end, and no earlier.
  [[nodiscard]] bool is_no_later_than(const TokenFields& newest) const noexcept {
    return issuer == newest.issuer && serial != 0 && serial <= newest.serial;
  }
  friend bool operator==(const TokenFields&, const TokenFields&) = default;
};

// Both ends refuse in the same words.
inline constexpr const char* token_was_revoked = "the token was revoked by its owner";
inline constexpr const char* token_is_unknown =
    "the token is not one that the peer gave on this pipe: it is forged, or is for another pipe, "
    "or "
    "its owner has restarted";
inline constexpr const char* token_is_read_only = "the exposure is read-only";

}  // namespace tensorwire::detail
