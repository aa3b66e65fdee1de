#include "cluster/base/keys.h"

#include <fmt/ranges.h>
#include <sodium.h>
#include <unistd.h>

#include "cluster/base/errors.h"

namespace tensorwire::cluster {

Result<Key> random_key() {
  Key key{};
  if (::getentropy(key.data(), key.size()) != 0) {
    return Status(Code::resource_exhausted, "the kernel gave no random bytes");
  }
  return key;
}

Key derive(const Key& key, std::string_view purpose) noexcept {
  [[maybe_unused]] static const int initialised = ::sodium_init();
  Key derived{};
  ::crypto_generichash_blake2b(derived.data(), derived.size(),
                               reinterpret_cast<const unsigned char*>(purpose.data()),
                               purpose.size(), key.data(), key.size());
  return derived;
}

bool keys_match(const Key& one, const Key& other) noexcept {
  return ::sodium_memcmp(one.data(), other.data(), one.size()) == 0;
}

std::string to_hex(const Key& key) { return fmt::format("{:02x}", fmt::join(key, "")); }

std::optional<Key> from_hex(std::string_view text) noexcept {
  Key key{};
  const bool parsed = text.size() == 2 * key.size() &&
                      ::sodium_hex2bin(key.data(), key.size(), text.data(), text.size(), nullptr,
                                       nullptr, nullptr) == 0;
  return parsed ? std::optional(key) : std::nullopt;
}

}  // namespace tensorwire::cluster
