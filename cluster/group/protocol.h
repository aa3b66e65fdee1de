#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "cluster/base/fields.h"
#include "cluster/base/keys.h"
#include "cluster/schedule/schedule.h"

// What the ranks of a group send each other. docs/wire-format.md has the layout.

namespace tensorwire::cluster {

enum class MessageType : std::uint8_t {
  // Of a collective.
  agreement,
  data,
  progress,
  // Of a `send`.
  eager,
  offer,
  accept,
  decline,
  payload,
  retract,
  credit,
  // Of failures.
  fault,
  timed_out,
  roll_call,
  present,
  shrink,
  decision,
};

/// What a rank has called.
struct Signature {
  Kind kind = Kind::barrier;
  ReduceOp op = ReduceOp::sum;
  /// With no bits, none was given.
  std::uint8_t dtype_code = 0;
  std::uint8_t dtype_bits = 0;
  /// The root, or the tag.
  std::int32_t label = 0;
  /// The longest tensor's. In the data of an all-to-all, what the sender has for the receiver.
  std::uint64_t bytes = 0;
  /// A hash of the ranks' lengths. In the data of an all-to-all, what the sender expects.
  std::uint64_t detail = 0;

  [[nodiscard]] bool has_dtype_of(const Signature& other) const noexcept {
    return dtype_bits == 0 || other.dtype_bits == 0 ||
           (dtype_code == other.dtype_code && dtype_bits == other.dtype_bits);
  }
  [[nodiscard]] bool agrees_with(const Signature& other) const noexcept {
    return kind == other.kind && op == other.op && label == other.label && bytes == other.bytes &&
           detail == other.detail && has_dtype_of(other);
  }
};

/// Starts each message's metadata.
struct Header {
  MessageType type = MessageType::agreement;
  /// Some rank's buffers are on a GPU.
  std::uint8_t on_device = 0;
  std::uint16_t ordinal = 0;
  /// In what a rank sends itself: whose message it is.
  std::int32_t origin = 0;
  std::uint32_t slice = 0;
  /// How many slices the sender has finished.
  std::uint32_t finished = 0;
  /// The collective's, from 0; or the `send`'s, among those of its sender.
  std::uint64_t number = 0;
  Signature call{};
};
static_assert(sizeof(Header) == 48 && PlainValue<Header>);

/// A message whose descriptor has yet to be answered.
struct Incoming {
  /// Whose it is, and whose pipe it is on.
  int rank = 0;
  int link = 0;
  Header header{};
  /// The metadata after the header.
  Bytes rest{};
  std::span<const TensorInfo> tensors{};
};

struct Member {
  std::string name{};
  std::string address{};
  /// The same for ranks that can share memory.
  int host = 0;
  int original_rank = 0;
};

/// All that makes a group.
struct Roster {
  /// Its members' secret.
  Key token{};
  std::vector<Member> members{};
};

/// What rank `from` shows rank `to`, as the one that dials or as the one that answers.
Key proof_of(const Key& token, bool dials, int from, int to);

std::string_view name_of(Kind kind) noexcept;
/// Such as "all_reduce(sum, float32, 16 bytes)". Any signature will do.
std::string describe(const Signature& call);
/// Such as "ranks 1, 4 and 7". It counts those past the first few.
std::string list_ranks(std::span<const int> ranks,
                       const std::function<std::string(int rank)>& name = {});

}  // namespace tensorwire::cluster
