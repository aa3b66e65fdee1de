#pragma once

#include <memory_resource>
#include <span>

#include "core/base/pool.h"
#include "core/path/region_table.h"
#include "core/path/transfer.h"
#include "core/session/call.h"
#include "core/wire/encoding.h"
#include "core/wire/incoming.h"

// The calls that move tensors, while they are under way. Any thread may fill one in.

namespace tensorwire::detail {

/// What a call is doing or waiting for. docs/design.md shows how each kind goes through them.
enum class OpState : std::uint8_t {
  connecting,
  queued,
  awaiting_credit,
  awaiting_puts,
  awaiting_device,
  sending,
  awaiting_peer,
  withdrawing,
  awaiting_message,
  awaiting_token,
  moving,
  confirming,
  awaiting_turn,
  stopping,
  /// Its call has ended, and the channels or the peer have yet to finish with it.
  draining,
  revoking,
  closing,
};

std::string_view name_of(OpState state) noexcept;

struct InOrder;
struct InQueue;
struct Resources;

/// It is in one `OperationList`, and perhaps in a queue of the part that advances it.
struct Operation : Batch, ListHook<InOrder>, ListHook<InQueue> {
  virtual ~Operation() = default;
  /// Makes it as good as new, and gives it back to its pool.
  virtual void recycle(Resources& resources) noexcept = 0;

  OpKind kind = OpKind::write;
  OpState state = OpState::queued;
  bool mailed = false;
  /// Some piece has pinned a region.
  bool pinned = false;
  /// Null once that has ended, and for a put that lands here.
  Call* call = nullptr;
  /// Counts the pipe's operations, in the order of their calls.
  std::uint64_t number = 0;
  /// How many things that it has begun have yet to end.
  std::size_t holds = 0;
  std::uint64_t inline_bytes = 0;
  Operation* next = nullptr;

  /// The transfer of the tensor at `index`, or null.
  Transfer* find_transfer(std::uint32_t index) noexcept;
  /// The sum of its transfers' `moved`.
  [[nodiscard]] std::uint64_t moved() const noexcept;

 protected:
  void reset() noexcept;
};

using OperationQueue = List<Operation, InQueue>;

/// A message that goes out: a write, or a put that no channel can store. A device map is one with
/// nothing to send.
struct Write final : Operation {
  void fill(const Outline& outline);
  void note_target(std::size_t index, Device target);
  void recycle(Resources& resources) noexcept override;

  /// Its frame, up to the inline bytes.
  ByteBuffer head;
  std::vector<Tie> ties;
  /// The credit that it has taken.
  std::uint64_t cost = 0;
  std::uint64_t moved_at_peer = 0;
  /// It is a put that a channel has failed, and so may have landed in part.
  bool resumed = false;
  /// Its sources have been taken back.
  bool withdrawn = false;
  /// Its call has succeeded ahead of its end, so a close must wait for it.
  bool promised = false;
};

/// A wait for the notices that a fetch may have raced with.
struct Confirmation {
  std::uint64_t notices_due = 0;
  /// The number of the `sync` frame that asks for them, or 0.
  std::uint64_t sync = 0;
};

/// A message that comes in: into a caller's buffers, or into an exposure as the *landing* of a put.
struct Read final : Operation {
  Status fill(std::span<const Buffer> buffers);
  void recycle(Resources& resources) noexcept override;

  /// Whether a `done` frame ends the message.
  bool acknowledged = false;
  /// Keeps the offers, which lie in the message's head.
  Descriptor offers;
  /// Those that replaced them.
  std::vector<ByteBuffer> late_offers;
  Confirmation confirmation;
  /// The inline tensors that are bound for a GPU, and where they lie meanwhile.
  std::vector<Transfer> device_copies;
  ByteBuffer staging;
  /// For a landing: the serial of its exposure, and the credit that it holds.
  std::uint64_t exposure = 0;
  std::uint64_t cost = 0;
};

struct UsingExposure;

/// A get or a put, by the peer's standing offers.
struct OneSided final : Operation, ListHook<UsingExposure> {
  void recycle(Resources& resources) noexcept override;

  TokenFields token;
  /// One for each piece.
  std::vector<std::uint64_t> offsets;
  /// A copy of the offer in use, since the peer may replace that.
  ByteBuffer offer;
  Confirmation confirmation;
  PathMask tried = 0;
  /// Whether the channel that was tried last failed; and the last such failure.
  bool failed = false;
  PathId setback_channel = PathId::none;
  Status setback;
};

/// The memory that the sessions of one context share.
struct Resources {
  /// As for `RegionTable`.
  explicit Resources(std::function<void()> on_region_end = [] {})
      : regions(std::move(on_region_end)) {}

  /// Frees what the pools keep.
  void trim() noexcept {
    incoming.clear();
    writes.clear();
    reads.clear();
    one_sided.clear();
  }

  IncomingPool incoming;
  Pool<Write> writes;
  Pool<Read> reads;
  Pool<OneSided> one_sided;
  RegionTable regions;
  /// For the nodes of maps.
  std::pmr::unsynchronized_pool_resource nodes;
};

}  // namespace tensorwire::detail
