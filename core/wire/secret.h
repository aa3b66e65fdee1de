#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "tensorwire/message.h"

namespace tensorwire::detail {

using Nonce = std::array<std::uint8_t, 32>;
using Proof = std::array<std::uint8_t, 32>;

/// What a keyed hash of the hellos is for, so that one is useless as another.
enum class KeyUse : char { diallers_proof = 'D', listeners_proof = 'L', tls = 'T' };

/// What is kept of a shared secret: a hash of it, with which each end signs both hellos.
///
/// A secret that is read from a file often keeps its line's end on one host and not on another. So
/// it has several *spellings*: first as given, and then with each end of line or none.
class SecretKey {
 public:
  explicit SecretKey(std::string_view secret) noexcept;
  SecretKey(const SecretKey&) noexcept = default;
  SecretKey& operator=(const SecretKey&) noexcept = default;
  ~SecretKey();

  [[nodiscard]] std::size_t spellings() const noexcept { return spellings_; }
  [[nodiscard]] Proof prove(KeyUse use, Bytes dialler_hello, Bytes listener_hello,
                            std::size_t spelling = 0) const noexcept;
  /// Takes the same time wherever the two differ.
  static bool matches(const Proof& expected, Bytes given) noexcept;

 private:
  std::array<std::array<std::uint8_t, 32>, 4> keys_{};
  std::size_t spellings_ = 0;
};

}  // namespace tensorwire::detail
