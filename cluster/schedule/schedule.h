#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "tensorwire/group.h"

// What each rank does in a collective, as a pure function of its rank, the hosts and the size.
//
// A collective's bytes are cut into *slices*, and each slice into *blocks*. A block is a part of
// the one tensor of a broadcast, a reduce or an all-reduce; in the others, block r is a part of
// rank r's tensor. Every slice runs the same `Program`, and several run at a time.

namespace tensorwire::cluster {

using Kind = GroupCall::Kind;

/// Which ranks share memory.
struct Topology {
  /// Ranks with the same number are on one host.
  explicit Topology(std::span<const int> host_numbers);

  [[nodiscard]] int size() const noexcept { return static_cast<int>(host_of.size()); }

  /// Each one's ranks, rising.
  std::vector<std::vector<int>> hosts;
  std::vector<int> host_of;
  /// How many ranks of each host talk to other hosts: as many as the smallest has.
  int lanes = 0;
};

/// The caller's inputs, the caller's outputs, or memory that lasts as long as the slice.
enum class Space : std::uint8_t { input, output, work };

/// Adjacent blocks. Only those of an all-reduce come several at a time.
struct Piece {
  int first = 0;
  int count = 1;
  /// Where this rank has it, and where the step puts it.
  Space from = Space::input;
  Space to = Space::output;
};

struct Step {
  enum class Action : std::uint8_t {
    /// Starts a message, and goes on.
    send,
    /// Waits for a message. No earlier step needs what it overwrites once it has been sent, so it
    /// may land at any time.
    receive,
    /// Waits for a message, and combines it with `from`, into `to`.
    reduce,
    copy,
    /// `to` now has every rank's part of a reduction.
    complete,
  };

  Action action = Action::send;
  int peer = 0;
  std::vector<Piece> pieces{};
  /// How many messages go the same way between the two ranks before this one.
  std::uint16_t ordinal = 0;
  /// For a `reduce` that the peer makes too: the message is the first operand.
  bool peer_is_first = false;
  /// For a `reduce` into what this rank has sent: it waits until that has left.
  bool after_sends = false;
};

struct Program {
  /// The step that takes this message, or -1. A `copy` counts as one from the rank to itself.
  [[nodiscard]] int find(int peer, std::uint16_t ordinal) const noexcept;

  std::vector<Step> steps;
  /// How many blocks a slice has.
  int blocks = 1;
  bool uses_work = false;
  /// The other ranks that it receives from, and all that it needs.
  std::vector<int> sources;
  std::vector<int> peers;
  /// The steps that `find` gives, by peer and ordinal.
  std::vector<int> inbound;
};

/// Up to this, an all-reduce is done by its agreement, in which each rank sends all of it log n
/// times. That spares half the hops.
inline constexpr std::size_t max_doubling_bytes = std::size_t{15} << 10;
/// Up to this in all, a collective is one slice, and does not wait for its agreement.
inline constexpr std::size_t max_eager_bytes = std::size_t{64} << 10;

/// What a schedule depends on. Every rank has the same, but for `longest` in an all-to-all.
struct Sizes {
  /// Of the one tensor; or of the longest of the ranks'.
  std::size_t longest = 0;
  /// Whether any rank's buffers are on a GPU. It makes no difference to one that `is_eager`.
  bool on_device = false;
};

struct Slicing {
  /// Of one block. A multiple of every element's size, unless there is one slice.
  std::size_t block_bytes = 0;
  std::uint32_t slices = 1;
  /// How many slices a rank may have under way.
  std::uint32_t window = 1;
};

/// Tells programs apart.
struct Recipe {
  Kind kind = Kind::barrier;
  int root = 0;
  /// For a collective with a root: the fewest hops, rather than the fewest bytes on each link.
  bool shallow = false;

  friend bool operator==(const Recipe&, const Recipe&) = default;
};

/// Whether all of a collective's blocks are of one tensor.
constexpr bool has_one_tensor(Kind kind) noexcept { return kind <= Kind::all_reduce; }
constexpr bool has_root(Kind kind) noexcept {
  return kind == Kind::broadcast || kind == Kind::reduce || kind == Kind::gather ||
         kind == Kind::scatter;
}
constexpr bool reduces(Kind kind) noexcept {
  return kind >= Kind::reduce && kind <= Kind::reduce_scatter;
}
constexpr bool is_collective(Kind kind) noexcept { return kind < Kind::send; }

/// Whether it needs no program but the agreement.
constexpr bool is_done_by_agreement(Kind kind, std::size_t longest) noexcept {
  return kind == Kind::barrier || (kind == Kind::all_reduce && longest <= max_doubling_bytes);
}
constexpr bool is_eager(Kind kind, int ranks, std::size_t longest) noexcept {
  return kind != Kind::all_to_all &&
         longest <= max_eager_bytes / (has_one_tensor(kind) ? 1 : static_cast<std::size_t>(ranks));
}

/// An all-reduce of one block, by recursive doubling. Every collective runs it, with no bytes if
/// need be, since it is the same whatever was called. A rank that finishes it knows that all have
/// called the same.
Program make_agreement(const Topology& topology, int rank);

Slicing choose_slicing(const Topology& topology, Kind kind, Sizes sizes) noexcept;
Recipe choose_recipe(const Topology& topology, Kind kind, int root, Sizes sizes) noexcept;
Program make_program(const Topology& topology, int rank, Recipe recipe);

struct ByteRange {
  std::size_t offset = 0;
  std::size_t length = 0;
};

/// Where a piece of one slice lies in its tensor, which has this length.
ByteRange locate(const Piece& piece, Kind kind, int blocks, const Slicing& slicing,
                 std::uint32_t slice, std::size_t length) noexcept;

}  // namespace tensorwire::cluster
