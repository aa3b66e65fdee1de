#pragma once

#include <atomic>

#include "core/path/path.h"
#include "core/path/region_table.h"
#include "core/path/transfer.h"
#include "core/wire/output.h"

// What a channel implements. docs/design.md has a worked example.

namespace tensorwire::detail {

/// How well a channel suits a piece. The best is tried first, and of two alike, that with the lower
/// id.
enum class Fit : std::uint8_t {
  unable,
  last_resort,
  /// Both ends copy, as on `stream`.
  copied,
  striped,
  /// From here up, the sender does no work.
  fetched,
  mapped,
  shared_process,
};

struct ChannelTraits {
  /// Its sources are on GPUs. Only such a channel is asked to fetch into one.
  bool for_devices = false;
  /// The receiver fetches with no help from the sender, which may then sleep.
  bool spares_sender = false;
  /// It is `Revocable`, and can take a message's source back with no help from the peer.
  bool withdraws_messages = false;
  /// `fetch` takes `writable` targets in host memory.
  bool can_store = false;
  /// A shorter get is better left to the next channel, if there is one.
  std::uint64_t least_get_bytes = 0;
};

/// Moves the bytes of tensors that are not inline. The sender offers, and the receiver fetches.
class Channel : public PathInstance {
 public:
  explicit Channel(PathHost& host, ChannelTraits own = {}) noexcept
      : PathInstance(host), traits(own) {}

  // The sender's side.

  [[nodiscard]] virtual Fit fit(const Piece& source) const noexcept = 0;
  /// Opens the source to the peer, and appends at most `max_offer_bytes` that tell it how to fetch.
  /// Gives false, having done nothing, if it cannot just now.
  virtual bool offer(Transfer& source, ByteBuffer& to) = 0;
  /// The peer has finished with the source.
  virtual void release(Transfer& /*source*/) {}
  /// No offer will name this region again.
  virtual void forget(const RegionMemory& /*region*/) {}

  // The receiver's side.

  /// Whether a peer's offer of `length` bytes is well formed.
  [[nodiscard]] virtual bool check(Bytes offer, std::uint64_t length) const noexcept = 0;
  /// Fills each target from its checked offer, and then tells its owner, never inside this call.
  virtual void fetch(std::span<Transfer> targets) noexcept = 0;

  const ChannelTraits traits;
};

/// What comes of taking a message's source back.
enum class Withdrawal : std::uint8_t {
  /// All its bytes have left, and will arrive.
  too_late,
  /// The peer may have fetched it whole.
  unsure,
  /// The peer cannot.
  certain,
};

/// A second base for a channel whose offers can be taken back, and so can serve gets. Each
/// revocation or withdrawal has a *notice*: a frame, of which the pipe counts from 1.
class Revocable {
 public:
  /// As `Channel::offer`, for a *standing* offer: the peer fetches from it any number of times. It
  /// opens no more than it can take back. After `PathHost::offers_changed` it is called again, with
  /// `source.channel` set, to bring the offer up to date.
  virtual bool share(Transfer& source, ByteBuffer& to) = 0;
  /// Fetches that come later must still end: with none of the source's bytes, or with
  /// `notices_due` telling of this notice. `release` follows once the peer has heard.
  virtual Withdrawal withdraw(Transfer& source, std::uint64_t notice) = 0;
  /// Whether a device, or the peer, may still touch a source that has been withdrawn. For an
  /// exposure, the pipe must then be polled when that may have changed, whatever the peer does.
  virtual bool still_touches(const Transfer& /*source*/) { return false; }
  /// Asked once a batch has been fetched: it is good only if none of the peer's first so many
  /// notices concerns it. Past all that there are, the peer has to be asked.
  virtual std::uint64_t notices_due(const Batch& /*batch*/) { return 0; }

 protected:
  ~Revocable() = default;
};

/// Where an end whose peer fetches unseen tells it of notices, in memory that both can reach.
struct NoticeBoard {
  /// The last notice that concerned such a channel.
  std::atomic<std::uint64_t> notices = 0;
  /// This end has judged its copies of none of the peer's messages from this one on.
  std::atomic<std::uint64_t> unjudged = 0;
  /// Not 0 while this end is copying.
  std::atomic<std::uint64_t> copying = 0;
};

/// A second base for the one channel whose bytes travel in the pipe's own `bulk` frames.
class InBand {
 public:
  /// Adds frames to the output, and gives whether it did.
  virtual bool produce(Output& output) = 0;
  /// Those have left.
  virtual void produced() = 0;
  /// The target that a frame's body is for, from its first `moved` bytes on. Null if the peer had
  /// no right to send it.
  virtual Transfer* bulk_target(const FrameHeader& header) = 0;
  virtual void bulk_arrived(const FrameHeader& header) = 0;

  /// Set by the channel. `produce` is then called whenever there is room, until it gives false.
  bool has_output = false;

 protected:
  ~InBand() = default;
};

/// A second base for the path that does what a pipe needs of GPUs, whichever channel it uses.
class DeviceLink {
 public:
  /// Whether the batch's streams have caught up and its targets are known to exist, or it has been
  /// given an error. If not, the pipe will be polled when that may have changed.
  virtual bool is_ready(Batch& batch) = 0;
  /// As `Channel::fetch`, into a GPU, by the targets' host channel. For `PathId::inlined`, the
  /// offer is the bytes themselves, and this works even after the pipe has ended.
  virtual void land(std::span<Transfer> targets) noexcept = 0;

 protected:
  ~DeviceLink() = default;
};

}  // namespace tensorwire::detail
