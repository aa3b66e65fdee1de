#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/wire/output.h"
#include "core/wire/secret.h"

namespace tensorwire::detail {

/// `unknown` is that of a release before encryption.
enum class Encryption : std::uint8_t { unknown, not_built, possible, required };

/// What each end tells the other before any frame.
struct Hello {
  std::string name{};
  /// How much credit the other end starts with.
  std::uint64_t window = limits::eager_allowance_bytes;
  PathMask paths = 0;
  /// After this much silence the sender gives up on the other end; zero for never.
  std::chrono::milliseconds peer_timeout{};
  /// Present if the sender has a secret.
  std::optional<Nonce> nonce{};
  Features features = 0;
  Encryption encryption = Encryption::unknown;
  /// From a dialling end that is being traced: what both ends' traces call the pipe.
  std::uint64_t trace_id = 0;
};

inline constexpr std::size_t max_context_name_bytes = 255;

/// The exchange of hellos, and of proofs if there is a secret. The end that dialled goes first in
/// both, so a stranger is told nothing, and gets no proof on which to try guesses.
class Handshake {
 public:
  /// `key` is null if there is no secret.
  Handshake(bool connecting, const Hello& own, const SecretKey* key, Link& link, Output& output,
            Fault& fault);

  /// Reads what it can, and gives whether the peer's hello is complete and acceptable.
  bool read();
  /// Whether this end dialled, and has heard nothing.
  [[nodiscard]] bool unanswered() const noexcept { return connecting_ && received_.empty(); }
  [[nodiscard]] const Hello& peer() const noexcept { return peer_; }
  /// What came in place of a hello, if it was the whole opening of a lane.
  [[nodiscard]] const std::optional<LaneOpening>& lane() const noexcept { return lane_; }
  /// Takes the one frame that follows the hellos, given a secret. Gives whether it is a good proof.
  bool check_proof(const FrameHeader& header, Bytes body);
  /// Once that has passed: the key for TLS, if either end has asked for that.
  [[nodiscard]] std::optional<Proof> tls_key() const noexcept;

 private:
  bool gather(std::size_t total);
  void answer();
  bool parse(Bytes fields);
  bool check_encryption();
  bool begin_proofs();
  [[nodiscard]] Proof proof_of(KeyUse use, std::size_t spelling) const noexcept;

  const bool connecting_;
  const SecretKey* const key_;
  const Encryption encryption_;
  /// That of the secret, which the peer has proved.
  std::size_t spelling_ = 0;
  Link& link_;
  Output& output_;
  Fault& fault_;
  bool answered_ = false;
  ByteBuffer own_;
  ByteBuffer received_;
  Hello peer_{.window = 0};
  std::optional<LaneOpening> lane_;
};

}  // namespace tensorwire::detail
