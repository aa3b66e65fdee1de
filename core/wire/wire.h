#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "platform/token.h"
#include "tensorwire/limits.h"

// The numbers that peers must agree on. docs/wire-format.md gives the whole format.

namespace tensorwire::detail {

inline constexpr std::uint16_t oldest_wire_version = 1;
inline constexpr std::uint16_t newest_wire_version = 1;

/// A transport, a channel, or something that those build on. Numbers are never reused.
enum class PathId : std::uint8_t {
  tcp = 0,
  local_peer = 1,
  shm = 2,
  rails = 3,
  verbs_transport = 4,
  devices = 5,
  inlined = 8,
  stream = 9,
  local = 10,
  cma = 11,
  mapped = 12,
  verbs_channel = 13,
  cuda_local = 14,
  cuda_ipc = 15,
  gpudirect = 16,
  cuda_staged = 17,
  lanes = 18,
  /// In a route: the bytes are those of the tensor that it is tied to.
  tied = 19,
  none = 31,
};

inline constexpr std::size_t max_paths = 32;

/// One bit for each `PathId`.
using PathMask = std::uint32_t;

constexpr std::size_t index_of(PathId id) noexcept { return static_cast<std::size_t>(id); }
constexpr PathMask mask_of(PathId id) noexcept { return PathMask{1} << index_of(id); }

enum class FrameType : std::uint8_t {
  message = 1,
  bulk = 2,
  done = 3,
  credit = 4,
  control = 5,
  verdict = 6,
  reroute = 7,
  route = 8,
  move = 9,
  resume = 10,
  close = 11,
  fail = 12,
  beat = 13,
  proof = 14,
  replay = 15,
  exposed = 16,
  revoked = 17,
  released = 18,
  sync = 19,
  synced = 20,
  withdraw = 21,
  progress = 22,
  name = 23,
};

/// What a release can do that the first could not. Each end's hello has a bit for each, and one
/// is used only if both have it.
using Features = std::uint32_t;
namespace feature {
/// An end that has read `close`, or seen the socket's input end, answers with a receipt.
inline constexpr Features receipts = 1U << 0;
/// A sender may take a message back, with a `withdraw` frame.
inline constexpr Features withdrawal = 1U << 1;
/// Puts have an allowance of their own, which their `done` frames return.
inline constexpr Features put_credit = 1U << 2;
/// The end that fetches tells the other how far it has come, with `progress` frames.
inline constexpr Features progress = 1U << 3;
/// On one host: gets from a GPU's memory where it lies, chunks, shared arenas and shared slots.
inline constexpr Features gpu_mapping = 1U << 4;
/// Over RDMA: tensors have queue pairs of their own, keys are asked for, and any two ports may
/// join.
inline constexpr Features rdma_keys = 1U << 5;
/// A message may say which of its tensors are the same memory.
inline constexpr Features ties = 1U << 6;
inline constexpr Features all =
    receipts | withdrawal | put_credit | progress | gpu_mapping | rdma_keys | ties;
}  // namespace feature

struct FrameHeader {
  FrameType type{};
  PathId path{};
  std::uint16_t flags = 0;
  /// Of the body that follows.
  std::uint32_t length = 0;
  std::uint64_t argument = 0;

  bool operator==(const FrameHeader& other) const noexcept {
    return std::memcmp(this, &other, sizeof other) == 0;
  }
};
static_assert(sizeof(FrameHeader) == 16);

// The argument of a `message` frame.
constexpr std::uint64_t message_argument(std::size_t head_bytes, std::size_t tensors) noexcept {
  return std::uint64_t{tensors} << 32 | head_bytes;
}
constexpr std::size_t head_bytes_of(const FrameHeader& header) noexcept {
  return header.argument & 0xffff'ffff;
}
constexpr std::size_t tensor_count_of(const FrameHeader& header) noexcept {
  return header.argument >> 32;
}

/// What a connection sends in place of a hello, to join a pipe as one of its lanes.
struct LaneOpening {
  std::array<char, 8> magic{'T', 'N', 'S', 'R', 'L', 'A', 'N', 'E'};
  Token ticket{};
  std::uint64_t lane = 0;
};

inline constexpr std::uint32_t max_lanes = 16;
inline constexpr std::chrono::milliseconds min_peer_timeout(100);
inline constexpr std::chrono::milliseconds max_peer_timeout = std::chrono::hours(24);

namespace message_flag {
/// A route follows the records, for each tensor. Without it, every tensor is inline.
inline constexpr std::uint16_t routed = 1U << 0;
/// The sender waits for a `done` frame.
inline constexpr std::uint16_t acknowledged = 1U << 1;
/// It is a put. Its metadata is the token, and an offset for each tensor.
inline constexpr std::uint16_t put = 1U << 2;
/// A count and that many `Tie`s follow the records, ahead of any routes.
inline constexpr std::uint16_t tied = 1U << 3;
inline constexpr std::uint16_t all = routed | acknowledged | put | tied;
}  // namespace message_flag

struct Tie {
  std::uint32_t tensor = 0;
  std::uint32_t first = 0;
};

inline constexpr std::uint16_t no_flags = 0;
/// On a `beat` frame: its sender is alive, and holds all that the other end has sent.
inline constexpr std::uint16_t receipt_flag = 1;
/// On an `exposed` frame.
inline constexpr std::uint16_t writable_flag = 1;
/// On an empty `bulk` frame: the rest of the pull will not come, since its offer was withdrawn.
inline constexpr std::uint16_t withdrawn_flag = 1;

/// On a `reroute` frame: the channel does not suit the buffer, and has not failed.
inline constexpr std::uint16_t passed_on_flag = 1;

/// The flags of a `progress` frame: what it counts.
enum ProgressOf : std::uint16_t { progress_of_message, progress_of_gets, progress_of_stores };

/// The most bytes in the body of a frame other than `message` and `bulk`.
inline constexpr std::size_t max_control_bytes = 4096;
/// The most bytes of an explanation in such a body.
inline constexpr std::size_t max_reason_bytes = 1024;
inline constexpr std::size_t max_offer_bytes = 255;
/// A path, the offer's length, and the offer.
inline constexpr std::size_t max_route_bytes = 2 + max_offer_bytes;
/// The routes of one exposure, together.
inline constexpr std::size_t max_standing_offer_bytes = 1024;
/// No address space is larger, and sums of lengths below this cannot overflow.
inline constexpr std::uint64_t max_message_bytes = std::uint64_t{1} << 57;

/// What a message takes from the sender's credit: about the memory that it needs while unread.
constexpr std::uint64_t cost_of(std::uint64_t frame_length, std::uint64_t tensors) noexcept {
  return frame_length + 256 + 128 * tensors;
}

}  // namespace tensorwire::detail
