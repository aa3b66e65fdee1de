#pragma once

#include <span>

#include "core/base/queue.h"
#include "core/path/channel.h"

namespace tensorwire::detail {

/// A channel whose receiver copies the bytes itself, on the loop, a slice at a time. The sender
/// cannot see that happen, so it takes an offer back by posting the notice on its board, at which
/// the receiver looks after the copy.
class CopyChannel : public Channel, public Revocable {
 public:
  explicit CopyChannel(PathHost& host)
      : Channel(host, {.spares_sender = true, .withdraws_messages = true}) {}

  void fetch(std::span<Transfer> targets) noexcept final;
  Turn work() final;
  void stop() noexcept override;

  bool share(Transfer& source, ByteBuffer& to) override { return offer(source, to); }
  Withdrawal withdraw(Transfer& source, std::uint64_t notice) override;
  bool still_touches(const Transfer& source) override;
  std::uint64_t notices_due(const Batch& batch) override;

 protected:
  /// Part of a fetch: `length` bytes, from `offset` into what `offer` describes.
  struct Slice {
    Bytes offer;
    std::uint64_t offset;
    std::byte* to;
    std::size_t length;
    bool passes_cache;
  };
  static constexpr std::size_t max_slices = 64;

  /// Copies slices from the first on, and gives how many are whole and good. If that is none, it
  /// has called `note_peer_ended`, raised the fault, or set `failure` to why another channel should
  /// try.
  virtual std::size_t copy(std::span<const Slice> slices, std::string& failure) = 0;
  /// The board of the end that dialled, or of the other.
  [[nodiscard]] virtual NoticeBoard& board(bool connecting) const noexcept = 0;
  /// The peer has ended the pipe or died. Its last frames tell which, so the fetches wait for them.
  void note_peer_ended() noexcept { peer_ended_ = true; }

 private:
  Queue<Transfer> targets_;
  bool peer_ended_ = false;
};

}  // namespace tensorwire::detail
