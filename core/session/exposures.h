#pragma once

#include <deque>
#include <map>
#include <vector>

#include "core/path/path_set.h"

namespace tensorwire::detail {

/// What one end has exposed to the other.
///
/// Each channel that can makes a standing offer of an exposure, from which the peer's gets are
/// fetched. A put that the peer cannot store by itself comes as a message, and *lands* by a read
/// that is made here. A revocation withdraws the offers, abandons the landings, and waits only for
/// this host's own devices.
class Exposures final : private RequestKeeper {
 public:
  Exposures(SessionHost& host, PathSet& paths, Output& output, Fault& fault)
      : host_(host), paths_(paths), output_(output), fault_(fault) {}

  /// The pipe has connected.
  void open();
  void expose(Request& request);
  void revoke(Request& request);
  void on_released(std::uint64_t serial);
  /// Checks a put, and gives the read that lands it; or null, and why it is refused.
  Request* accept_put(const DescriptorData& put, Status& refusal);

  [[nodiscard]] bool wants_turn() const noexcept {
    return !revokes_.empty() || !released_.empty() || landed_ != 0 || paths_.wants_reshare();
  }
  /// Gives whether it did anything.
  bool advance();
  void expire(ExpiryScan& scan);
  [[nodiscard]] bool empty() const noexcept { return exposures_.empty() && revokes_.empty(); }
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

  struct Landing final : Request {
    void run() noexcept override {}
  };

  void request_ended(Request& /*landing*/) noexcept override { ++landed_; }
  void share(Exposure& exposure);
  void reshare(Exposure& exposure, PathMask channels);
  void announce(const Exposure& exposure);
  void withdraw(Exposure& exposure);
  bool is_quiet(const Exposure& exposure);
  void erase(std::uint64_t serial) noexcept;

  SessionHost& host_;
  PathSet& paths_;
  Output& output_;
  Fault& fault_;
  bool open_ = false;
  /// By serial. A revoked one stays until the peer has let go of it.
  std::map<std::uint64_t, Exposure> exposures_;
  TokenFields newest_;
  std::uint64_t notices_ = 0;
  Queue<Request> revokes_;
  std::vector<std::uint64_t> released_;
  /// They end in order, and the first `landed_` have.
  std::deque<Landing> landings_;
  std::size_t landed_ = 0;
};

}  // namespace tensorwire::detail
