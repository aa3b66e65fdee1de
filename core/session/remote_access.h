#pragma once

#include <unordered_map>
#include <vector>

#include "core/session/sender.h"

namespace tensorwire::detail {

/// The gets and puts of one pipe, and what it knows of the peer's exposures.
///
/// A call *waits* for the pipe, its streams and news of its token. Then it *moves* by the peer's
/// standing offers, taking the next if one fails; a put that none can store is *sent* as a message.
/// A get that may have raced with a revocation *confirms*, by waiting for any notice on its way.
class RemoteAccess final : private FetchOwner, private RequestKeeper {
 public:
  RemoteAccess(SessionHost& host, PathSet& paths, Sender& sender, Output& output,
               Fault& fault) noexcept
      : host_(host), paths_(paths), sender_(sender), output_(output), fault_(fault) {}

  void open() noexcept { open_ = true; }
  void start(Request& call);
  void on_exposed(const FrameHeader& header, Bytes body);
  void on_revoked(std::uint64_t serial);
  void on_synced();

  [[nodiscard]] bool wants_turn() const noexcept { return !pending_.empty(); }
  /// Gives whether it did anything.
  bool advance();
  void expire(ExpiryScan& scan);
  [[nodiscard]] bool idle() const noexcept { return gets_.empty() && puts_.empty(); }
  /// The channels have been stopped. Follows the end, and each step after it.
  void wind_down() noexcept;

 private:
  struct Known {
    TokenFields token;
    bool writable = false;
    bool revoked = false;
    /// The calls that are moving by its offers, or confirming.
    std::size_t users = 0;
    ByteBuffer routes{};
  };

  void fetched(Transfer& transfer, const Status& status) override;
  void request_ended(Request& put) noexcept override { finish(put); }

  // Each of these gives false if the call must wait.
  bool step(Request& call);
  bool begin(Request& call);
  bool is_synced(Request& call);
  bool judge(Request& call);

  bool move(Request& call, const Known& known);
  void send(Request& put);
  void leave(Request& call);
  void release_if_unused(const Known& known);
  void fail(Request& call, Code code, std::string_view why);
  void finish(Request& call) noexcept;

  SessionHost& host_;
  PathSet& paths_;
  Sender& sender_;
  Output& output_;
  Fault& fault_;
  bool open_ = false;
  /// By serial.
  std::unordered_map<std::uint64_t, Known> known_;
  TokenFields newest_revoked_;
  std::uint64_t notices_ = 0;
  std::uint64_t syncs_sent_ = 0;
  std::uint64_t syncs_answered_ = 0;
  /// Every call that has not been reported, in order.
  Ring<Request*> gets_;
  Ring<Request*> puts_;
  /// Those for which neither a channel nor the sender is at work.
  Queue<Request> pending_;
};

}  // namespace tensorwire::detail
