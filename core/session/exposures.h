#pragma once

#include <deque>
#include <map>
#include <vector>

#include "core/session/reads.h"

namespace tensorwire::detail {

/// What one end has exposed to the other.
///
/// Each channel that can makes a standing offer of an exposure, from which the peer's gets are
/// fetched. A put that the peer cannot store by itself comes as a message, and *lands* by a read.
/// A revocation withdraws the offers, abandons the landings, and waits only for
/// this host's own devices.
class Exposures {
 public:
  Exposures(Connection& connection, Reads& reads) : connection_(connection), reads_(reads) {}

  /// The pipe has connected.
  void open();
  void expose(const TokenFields& token, const Piece& memory, bool writable);
  void revoke(Call& call);
  void on_released(std::uint64_t serial);
  /// Checks a put, and fills in the read that lands it. Gives why it is refused, if so.
  Status accept_put(const DescriptorData& put, Read& landing);

  [[nodiscard]] bool wants_turn() const noexcept {
    return has_calls() || !released_.empty() || connection_.paths.has_changed_offers();
  }
  void poll();
  [[nodiscard]] bool has_calls() const noexcept { return !revokes_.empty(); }
  [[nodiscard]] bool empty() const noexcept { return exposures_.empty() && !has_calls(); }
  /// The pipe has ended, and nothing touches any exposure.
  void end() noexcept;

 private:
  struct Exposure {
    TokenFields token;
    Piece memory;
    bool writable = false;
    bool revoked = false;
    bool released = false;
    /// Best first. Channels keep pointers to them.
    std::deque<Transfer> shares{};
    std::vector<ByteBuffer> offers{};
  };

  void share(Exposure& exposure);
  void reshare(Exposure& exposure, PathMask channels);
  void announce(const Exposure& exposure);
  void withdraw(Exposure& exposure);
  bool is_quiet(const Exposure& exposure);
  void erase(std::uint64_t serial) noexcept;

  Connection& connection_;
  Reads& reads_;
  /// By serial. A revoked one stays until the peer has let go of it.
  std::map<std::uint64_t, Exposure> exposures_;
  TokenFields newest_;
  List<Call> revokes_;
  std::vector<std::uint64_t> released_;
};

}  // namespace tensorwire::detail
