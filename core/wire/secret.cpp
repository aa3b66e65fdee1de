#include "core/wire/secret.h"

#include <sodium.h>

#include <initializer_list>

namespace tensorwire::detail {
namespace {

/// BLAKE2b-256 of the parts, under a key unless that is empty.
std::array<std::uint8_t, 32> hash(Bytes key, std::initializer_list<Bytes> parts) noexcept {
  [[maybe_unused]] static const int initialised = ::sodium_init();
  const auto raw = [](Bytes bytes) { return reinterpret_cast<const unsigned char*>(bytes.data()); };
  std::array<std::uint8_t, 32> digest{};
  crypto_generichash_blake2b_state state;
  ::crypto_generichash_blake2b_init(&state, raw(key), key.size(), digest.size());
  for (const Bytes part : parts) {
    ::crypto_generichash_blake2b_update(&state, raw(part), part.size());
  }
  ::crypto_generichash_blake2b_final(&state, digest.data(), digest.size());
  ::sodium_memzero(&state, sizeof state);
  return digest;
}

}  // namespace

SecretKey::SecretKey(std::string_view secret) noexcept {
  constexpr std::string_view label = "tensorwire secret";
  keys_[spellings_++] = hash({}, {label, secret});
  const std::string_view line = secret.substr(0, secret.find_last_not_of("\r\n") + 1);
  for (const std::string_view ending : {"", "\n", "\r\n"}) {
    if (!line.empty() && ending != secret.substr(line.size())) {
      keys_[spellings_++] = hash({}, {label, line, ending});
    }
  }
}

SecretKey::~SecretKey() { ::sodium_memzero(keys_.data(), sizeof keys_); }

Proof SecretKey::prove(KeyUse use, Bytes dialler_hello, Bytes listener_hello,
                       std::size_t spelling) const noexcept {
  // Each hello states its own length, so the parts cannot be cut another way.
  return hash(keys_[spelling], {Bytes(&use, 1), dialler_hello, listener_hello});
}

bool SecretKey::matches(const Proof& expected, Bytes given) noexcept {
  return given.size() == expected.size() &&
         ::sodium_memcmp(expected.data(), given.data(), expected.size()) == 0;
}

}  // namespace tensorwire::detail
