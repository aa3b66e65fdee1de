#pragma once

#include <unordered_map>

#include "core/session/sender.h"

namespace tensorwire::detail {

/// The gets and puts of one pipe, and what it knows of the peer's exposures.
///
/// A call *waits* for the pipe, its streams and news of its token. Then it *moves* by the peer's
/// standing offers, taking the next if one fails; a put that none can store is *sent* as a message.
/// A get that may have raced with a revocation *confirms*, by waiting for any notice on its way.
class RemoteAccess final : private FetchOwner {
 public:
  RemoteAccess(Connection& connection, Sender& sender) noexcept
      : connection_(connection), sender_(sender) {}

  void start(OneSided& call);
  void give_up(OneSided& call, bool again);
  void on_exposed(const FrameHeader& header, Bytes body);
  void on_revoked(std::uint64_t serial);

  [[nodiscard]] bool wants_turn() const noexcept { return !polled_.empty(); }
  /// After the pipe's end, this fails every call that no channel has, and does not throw.
  void poll();
  void tick() noexcept;
  /// These two are of gets alone, since the sender has the list of puts.
  [[nodiscard]] bool idle() const noexcept { return gets_.live.empty(); }
  [[nodiscard]] bool empty() const noexcept { return gets_.empty(); }
  /// Whether a channel has any call.
  [[nodiscard]] bool is_moving() const noexcept { return moving_ != 0; }

 private:
  using Users = List<OneSided, UsingExposure>;

  struct Known {
    TokenFields token;
    bool writable = false;
    bool revoked = false;
    /// The calls that are moving by its offers, or confirming.
    Users users;
    ByteBuffer routes;
  };

  OperationList& list_of(const OneSided& call) noexcept {
    return call.kind == OpKind::get ? gets_ : sender_.puts();
  }
  void fetched(Transfer& transfer, const Status& status) noexcept override;
  void advance(OneSided& call);
  void begin(OneSided& call);
  bool move(OneSided& call, Known& known);
  void release_if_unused(const Known& known);
  void fail(OneSided& call, Code code, std::string_view why);

  Connection& connection_;
  Sender& sender_;
  OperationList gets_{connection_};
  /// Those that wait for something that only `poll` notices.
  OperationQueue polled_;
  std::size_t moving_ = 0;
  /// By serial.
  std::unordered_map<std::uint64_t, Known> known_;
  TokenFields newest_revoked_;
};

}  // namespace tensorwire::detail
