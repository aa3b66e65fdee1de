#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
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
  /// The tag. A collective's is in the high half, above its root.
  std::int32_t label = 0;
  /// The longest tensor's. In the data of an all-to-all, what the sender has for the receiver.
  std::uint64_t bytes = 0;
  /// A hash of the ranks' lengths. In the data of an all-to-all, what the sender expects.
  std::uint64_t detail = 0;

  [[nodiscard]] int root() const noexcept { return label & 0xffff; }
  [[nodiscard]] int tag() const noexcept { return is_collective(kind) ? label >> 16 : label; }
  [[nodiscard]] bool has_dtype_of(const Signature& other) const noexcept {
    return dtype_bits == 0 || other.dtype_bits == 0 ||
           (dtype_code == other.dtype_code && dtype_bits == other.dtype_bits);
  }
  [[nodiscard]] bool agrees_with(const Signature& other) const noexcept {
    return kind == other.kind && op == other.op && label == other.label && bytes == other.bytes &&
           detail == other.detail && has_dtype_of(other);
  }
};

/// Starts each message's metadata. It ends after `call.bytes` if the rest is zero, so that a small
/// all-reduce crosses between cores as one cache line.
struct Header {
  static constexpr std::size_t short_size = 24;
  /// The bits of `flags`. The second says that some rank's buffers are on a GPU.
  static constexpr std::uint8_t is_long = 1;
  static constexpr std::uint8_t on_device = 2;

  MessageType type = MessageType::agreement;
  std::uint8_t flags = 0;
  std::uint16_t ordinal = 0;
  /// The low bits of the collective's number, from 0.
  std::uint32_t collective = 0;
  Signature call{};
  std::uint32_t slice = 0;
  /// How many slices the sender has finished.
  std::uint32_t finished = 0;
  /// A whole number, as the type says: most often a `send`'s, among those of its sender.
  std::uint64_t number = 0;
  /// In what a rank sends itself: whose message it is.
  std::int64_t origin = 0;

  /// Gives how many bytes it wrote, of the `sizeof(Header)` that there must be room for.
  std::size_t encode(std::byte* to) const noexcept {
    const bool whole = (call.detail | slice | finished | number) != 0 || origin != 0;
    std::memcpy(to, this, sizeof *this);
    to[offsetof(Header, flags)] |= std::byte{whole ? is_long : std::uint8_t{0}};
    return whole ? sizeof *this : short_size;
  }
  /// For a blank header. Gives how many bytes it read, or 0 if there are too few.
  std::size_t decode(Bytes from) noexcept {
    if (from.size() < short_size) {
      return 0;
    }
    std::memcpy(static_cast<void*>(this), from.data(), short_size);
    if ((flags & is_long) == 0) {
      return short_size;
    }
    if (from.size() < sizeof *this) {
      return 0;
    }
    std::memcpy(static_cast<void*>(this), from.data(), sizeof *this);
    return sizeof *this;
  }
};
static_assert(sizeof(Header) == 56 && PlainValue<Header>);

/// Up to this, a collective's blocks follow the header in the metadata, and are not tensors.
/// Neither end then has a transfer to wait for.
inline constexpr std::size_t max_packed_bytes = 2048;

/// A message whose descriptor has yet to be answered.
struct Incoming {
  /// Whose it is, and whose pipe it is on.
  int rank = 0;
  int link = 0;
  Header header{};
  /// The metadata after the header.
  Bytes rest{};
  std::span<const TensorInfo> tensors{};
  const Descriptor* descriptor = nullptr;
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
