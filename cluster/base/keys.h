#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "tensorwire/status.h"

namespace tensorwire::cluster {

/// 128 bits that are random, or derived from such.
using Key = std::array<std::uint8_t, 16>;

Result<Key> random_key();
/// BLAKE2b of `purpose` under the key. It tells nothing of the key.
Key derive(const Key& key, std::string_view purpose) noexcept;
/// In constant time.
bool keys_match(const Key& one, const Key& other) noexcept;

std::string to_hex(const Key& key);
std::optional<Key> from_hex(std::string_view text) noexcept;

}  // namespace tensorwire::cluster
