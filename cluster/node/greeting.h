#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cluster/base/keys.h"
#include "tensorwire/pipe.h"

// The first message each way on a pipe between nodes. docs/wire-format.md has the layout.

namespace tensorwire::cluster {

inline constexpr std::size_t max_name_bytes = 255;
inline constexpr std::size_t max_address_bytes = 512;
/// Of a sentence that one node tells another.
inline constexpr std::size_t max_reason_bytes = 8192;

struct Greeting {
  /// Which of the node's services it is for.
  Key service{};
  Key proof{};
  /// For a group, the dialler's rank.
  int rank = 0;
  std::string name{};
  std::string address{};
  /// The service's own.
  std::string detail{};

  [[nodiscard]] std::string encode() const;
  static std::optional<Greeting> decode(const Descriptor& message);
};

struct Answer {
  enum class Verdict : std::uint8_t {
    welcome,
    /// The service is not there yet, or the listener's own dial is to be the pipe.
    later,
    refused,
  };

  Verdict verdict = Verdict::welcome;
  Key proof{};
  /// Why it was refused; or else the service's own.
  std::string detail{};

  [[nodiscard]] std::string encode() const;
  static std::optional<Answer> decode(const Descriptor& message);
  /// A pipe that is then dropped still delivers it.
  void send(const Pipe& pipe) const { pipe.write({.metadata = encode()}, nullptr); }
};

}  // namespace tensorwire::cluster
