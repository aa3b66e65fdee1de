#pragma once

#include <cstdint>
#include <stop_token>
#include <vector>

#include "core/base/bytes.h"
#include "core/base/task.h"
#include "core/wire/token.h"
#include "core/wire/wire.h"
#include "platform/clock.h"
#include "platform/copy.h"
#include "platform/gpu.h"
#include "tensorwire/gpu.h"
#include "tensorwire/status.h"

namespace tensorwire::detail {

class Fault;
struct RegionEntry;
struct Transfer;
class Request;

/// One range of the caller's memory.
struct Piece {
  std::byte* data = nullptr;
  std::size_t length = 0;
  Device device{};
  void* stream = nullptr;
  /// The region that holds it, if any.
  RegionEntry* region = nullptr;
  bool managed = false;
};

class FetchOwner {
 public:
  /// The channel has finished with the transfer's memory, for good. With `Code::unreachable`, the
  /// bytes may still come by another channel; so too with `Code::discarded`, which is no failure.
  virtual void fetched(Transfer& transfer, const Status& status) = 0;

 protected:
  ~FetchOwner() = default;
};

/// A piece that moves by a channel: what the sender offers, or what the receiver fetches into.
struct Transfer : Piece {
  Request* request = nullptr;
  /// The tensor's place in its message.
  std::uint32_t index = 0;
  PathId channel = PathId::none;
  /// The channels that have failed it.
  PathMask tried = 0;

  // For a fetch: `length` bytes, from `offset` into what `offer` describes.
  Bytes offer{};
  std::uint64_t offset = 0;
  FetchOwner* owner = nullptr;

  // For the channel's own use.
  std::uint64_t handle = 0;
  std::size_t moved = 0;
  Transfer* next = nullptr;

  /// For a standing offer: the peer may store to it. For a fetch: it is a store, and the bytes go
  /// the other way.
  bool writable = false;

  /// Whether nothing more may be written to its memory. The channel must still see it to its end.
  [[nodiscard]] bool abandoned() const noexcept;
  /// Whether its call moves so much that caching the bytes would only slow it.
  [[nodiscard]] bool passes_cache() const noexcept;
};

enum class OpKind : std::uint8_t {
  write,
  read_descriptor,
  read,
  discard,
  wait_connected,
  close,
  accept,
  select,
  set_device_map,
  expose,
  revoke,
  get,
  put,
};

/// Whether a request must wait for the caller's streams, or for the list of the peer's GPUs.
enum class DeviceWait : std::uint8_t { none, due, begun };

std::string_view name_of(OpKind kind) noexcept;

/// Stands between a request and its caller, or is its caller.
class RequestKeeper {
 public:
  virtual void request_ended(Request& request) noexcept = 0;

 protected:
  ~RequestKeeper() = default;
};

/// The part of a request that concerns an exposure.
struct RmaState {
  enum class Stage : std::uint8_t { waiting, moving, confirming, sent, ended };

  TokenFields token;
  bool writable = false;
  Stage stage = Stage::waiting;
  /// One for each piece.
  std::vector<std::uint64_t> offsets;
  /// The number of the `sync` frame that it waits for, or 0.
  std::uint64_t sync = 0;
  std::uint64_t notices_due = 0;
  PathMask tried = 0;
  /// Whether the channel that was tried last failed; and the last such failure.
  bool failed = false;
  PathId setback_channel = PathId::none;
  Status setback;
};

/// One call, as the state machine sees it.
class Request : public Task {
 public:
  OpKind kind = OpKind::write;
  /// Some piece is not on the cpu.
  bool on_device = false;
  DeviceWait wait = DeviceWait::none;
  /// Whether a `done` frame ends the message.
  bool acknowledged = false;
  /// Its exposure was revoked while it was under way.
  bool abandoned = false;
  /// If set, it is told of the end in place of the session's host.
  RequestKeeper* keeper = nullptr;
  /// For the landing of a put: the credit that it holds until it ends.
  std::uint64_t credit = 0;
  /// For a write: how many of the pipe's puts came before it.
  std::uint64_t puts_before = 0;
  /// What must end before it can.
  std::size_t holds = 0;
  Status status;
  TimePoint deadline = never;
  std::stop_token stop;

  /// The message's number, counted from 0 in each direction.
  std::uint64_t id = 0;
  /// For a write: its frame up to the inline bytes. For a read: those that are bound for a GPU.
  ByteBuffer head;
  /// One for each tensor.
  std::vector<Piece> pieces;
  /// One for each tensor that is not inline, in order.
  std::vector<Transfer> transfers;
  /// Offers that replaced those of the descriptor.
  std::vector<ByteBuffer> late_offers;
  /// Of all tensors, and for a write of the metadata too.
  std::uint64_t bytes = 0;
  std::uint64_t inline_bytes = 0;
  Descriptor descriptor;

  /// Where the caller's streams stood at the call.
  std::vector<gpu::Event> gates;
  /// Each GPU of the peer that it names, and where it first does.
  std::vector<std::pair<std::size_t, Device>> targets;
  /// For a read: the inline tensors that are bound for a GPU.
  std::vector<Transfer> device_copies;
  std::vector<DeviceMapping> device_map;
  RmaState rma;

  void note_target(std::size_t index, Device target);
  /// The transfer of the tensor at `index`, or null.
  Transfer* find_transfer(std::uint32_t index) noexcept;
};

inline bool Transfer::passes_cache() const noexcept {
  return request != nullptr && outgrows_cache(request->bytes);
}

inline bool Transfer::abandoned() const noexcept {
  return request != nullptr && request->abandoned;
}

/// One pass over pending requests, for those whose deadline or stop request has come.
class ExpiryScan {
 public:
  explicit ExpiryScan(TimePoint now) noexcept : now_(now) {}

  /// `timed_out`, `cancelled`, or `ok` if it may go on.
  Code judge(const Request& request) noexcept {
    if (request.stop.stop_requested()) {
      return Code::cancelled;
    }
    return passed(request.deadline) ? Code::timed_out : Code::ok;
  }
  bool passed(TimePoint time) noexcept {
    if (time > now_ && time < next_) {
      next_ = time;
    }
    return time <= now_;
  }
  /// The earliest time seen that is still to come.
  [[nodiscard]] TimePoint next() const noexcept { return next_; }

 private:
  TimePoint now_;
  TimePoint next_ = never;
};

/// "write timed out", and the like, with `detail` after it.
Status expiry_of(OpKind kind, Code code, std::string_view detail = {}) noexcept;
/// The same, for a call on a pipe.
Status expiry_of(const Fault& pipe, OpKind kind, Code code, std::string_view detail = {}) noexcept;
/// Gives a transfer that is under way its expiry. It cannot end alone, so the pipe ends too.
void interrupt(Request& request, Code code, Fault& pipe) noexcept;

}  // namespace tensorwire::detail
