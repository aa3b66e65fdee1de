// Runs every rank's program on symbols, with no I/O.

#include "cluster/schedule/schedule.h"

#include <gtest/gtest.h>

#include <bit>
#include <deque>
#include <map>
#include <numeric>
#include <random>

#include "tests/support/sanitizers.h"

namespace tensorwire::cluster {
namespace {

/// What a block holds: a sum that shows whose parts are in it, and a hash of how they were
/// combined.
struct Symbol {
  std::uint64_t sum = 0;
  std::uint64_t order = 0;
  friend bool operator==(Symbol, Symbol) = default;
};

std::uint64_t scramble(std::uint64_t value) {
  value = (value ^ value >> 31) * 0x9e3779b97f4a7c15 + 1;
  return (value ^ value >> 29) * 0xbf58476d1ce4e5b9;
}

Symbol symbol_of(int rank, int block) {
  const std::uint64_t value = scramble(static_cast<std::uint64_t>(rank) << 20 | block);
  return {value, value};
}

/// One slice. A message's blocks are read from the sender as late as they can be. With `hasty`,
/// those of a `receive` land as soon as they are sent, wherever the receiver is in its program.
class SliceRun {
 public:
  SliceRun(const Topology& topology, std::vector<Program> programs, bool hasty)
      : topology_(topology), hasty_(hasty), ranks_(programs.size()) {
    for (int rank = 0; rank < topology.size(); ++rank) {
      Rank& own = ranks_[rank];
      own.program = std::move(programs[rank]);
      own.messages.resize(own.program.steps.size());
      for (std::vector<Symbol>& space : own.spaces) {
        space.resize(own.program.blocks);
      }
    }
  }

  Symbol& at(int rank, Space space, int block) {
    return ranks_[rank].spaces[static_cast<int>(space)][block];
  }
  [[nodiscard]] int blocks() const { return ranks_[0].program.blocks; }

  /// Gives whether every program ended.
  bool run() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < topology_.size(); ++rank) {
        while (ranks_[rank].next < ranks_[rank].program.steps.size() && step(rank)) {
          ++ranks_[rank].next;
          moved = true;
        }
      }
    }
    return std::all_of(ranks_.begin(), ranks_.end(), [](const Rank& rank) {
      return rank.next == rank.program.steps.size() && rank.unread == 0;
    });
  }

  /// The longest chain of messages, and the most blocks that a rank sent and that left a host.
  int depth = 0;
  int most_sent = 0;
  int most_exported = 0;
  [[nodiscard]] int sent_by(int rank) const { return ranks_[rank].sent; }

 private:
  struct Letter {
    const Step* send = nullptr;
    int depth = 0;
    bool read = false;
    std::vector<Symbol> blocks{};
  };
  struct Rank {
    Program program;
    std::array<std::vector<Symbol>, 3> spaces;
    std::vector<Letter> messages;
    std::size_t next = 0;
    int unread = 0;
    int depth = 0;
    int sent = 0;
  };

  template <typename Visit>
  static void each_block(const Step& step, Visit visit) {
    for (const Piece& piece : step.pieces) {
      for (int block = piece.first; block < piece.first + piece.count; ++block) {
        visit(piece, block);
      }
    }
  }

  void read(int sender, Letter& letter) {
    if (!std::exchange(letter.read, true)) {
      each_block(*letter.send, [&](const Piece& piece, int block) {
        letter.blocks.push_back(at(sender, piece.from, block));
      });
      --ranks_[sender].unread;
    }
  }

  void land(int rank, const Step& step, Letter& letter) {
    read(step.peer, letter);
    const Symbol* next = letter.blocks.data();
    each_block(step, [&](const Piece& piece, int block) {
      const Symbol own = at(rank, piece.from, block);
      const auto [first, second] =
          step.peer_is_first ? std::pair(*next, own) : std::pair(own, *next);
      at(rank, piece.to, block) =
          step.action == Step::Action::receive
              ? *next
              : Symbol{first.sum + second.sum, scramble(scramble(first.order) + second.order)};
      ++next;
    });
  }

  void send(int rank, const Step& step) {
    Rank& peer = ranks_[step.peer];
    const int index = peer.program.find(rank, step.ordinal);
    ASSERT_GE(index, 0);
    const Step& taker = peer.program.steps[index];
    ASSERT_TRUE(
        std::equal(step.pieces.begin(), step.pieces.end(), taker.pieces.begin(), taker.pieces.end(),
                   [](const Piece& one, const Piece& other) { return one.count == other.count; }));
    ASSERT_EQ(peer.messages[index].send, nullptr);
    ASSERT_LT(step.ordinal, 8);
    peer.messages[index] = {&step, ranks_[rank].depth + 1};
    ++ranks_[rank].unread;
    const int host = topology_.host_of[rank];
    each_block(step, [&](const Piece&, int) {
      most_sent = std::max(most_sent, ++ranks_[rank].sent);
      most_exported =
          std::max(most_exported, exported_[host] += host != topology_.host_of[step.peer]);
    });
    if (hasty_ && taker.action == Step::Action::receive) {
      land(step.peer, taker, peer.messages[index]);
    }
  }

  bool step(int rank) {
    Rank& own = ranks_[rank];
    const Step& step = own.program.steps[own.next];
    Letter& letter = own.messages[own.next];
    if (step.action == Step::Action::send) {
      send(rank, step);
    } else if (step.action == Step::Action::copy || step.action == Step::Action::complete) {
      const int block = step.pieces[0].first;
      Symbol& output = at(rank, Space::output, block);
      // A result that has been completed once is told by its sign.
      output = step.action == Step::Action::copy ? at(rank, Space::input, block)
                                                 : Symbol{-output.sum, output.order};
    } else if (letter.send == nullptr) {
      return false;
    } else {
      read(step.peer, letter);
      if (step.after_sends && !flush(rank)) {
        return false;
      }
      if (!hasty_ || step.action == Step::Action::reduce) {
        land(rank, step, letter);
      }
      depth = std::max(depth, own.depth = std::max(own.depth, letter.depth));
    }
    return true;
  }

  /// A peer takes a message in whatever step it is at.
  bool flush(int rank) {
    for (const int peer : ranks_[rank].program.peers) {
      for (std::size_t index = 0; index < ranks_[peer].messages.size(); ++index) {
        if (Letter& letter = ranks_[peer].messages[index];
            letter.send != nullptr && ranks_[peer].program.steps[index].peer == rank) {
          read(rank, letter);
        }
      }
    }
    return ranks_[rank].unread == 0;
  }

  const Topology& topology_;
  const bool hasty_;
  std::vector<Rank> ranks_;
  std::map<int, int> exported_;
};

/// One host; a host for each; eight to a host, dealt out in turn; and hosts of any sizes.
std::vector<Topology> topologies_of(int size) {
  std::mt19937 random(size);
  std::vector<Topology> topologies;
  for (int layout = 0; layout < 4; ++layout) {
    std::vector<int> hosts(size);
    for (int rank = 0; rank < size; ++rank) {
      hosts[rank] = layout == 0   ? 0
                    : layout == 1 ? rank
                    : layout == 2 ? rank % ((size + 7) / 8)
                                  : static_cast<int>(random() % (size / 5 + 2));
    }
    topologies.emplace_back(hosts);
  }
  return topologies;
}

int ceil_log2(std::size_t count) { return static_cast<int>(std::bit_width(count - 1)); }

/// A barrier's recipe stands for the agreement.
void check_schedule(const Topology& topology, const Recipe& recipe, bool hasty) {
  const int size = topology.size();
  const Kind kind = recipe.kind;
  const int root = recipe.root;
  SCOPED_TRACE(::testing::Message()
               << "kind " << static_cast<int>(kind) << ", root " << root << ", " << size
               << " ranks on " << topology.hosts.size() << " hosts");
  std::vector<Program> programs;
  for (int rank = 0; rank < size; ++rank) {
    programs.push_back(kind == Kind::barrier ? make_agreement(topology, rank)
                                             : make_program(topology, rank, recipe));
  }
  SliceRun slice(topology, std::move(programs), hasty);
  std::vector<std::uint64_t> sums(slice.blocks());
  const bool gives_one = kind == Kind::gather || kind == Kind::all_gather;
  for (int rank = 0; rank < size; ++rank) {
    for (int block = 0; block < slice.blocks(); ++block) {
      if (has_one_tensor(kind) ||
          (kind == Kind::scatter ? rank == root : !gives_one || block == rank)) {
        slice.at(rank, has_one_tensor(kind) ? Space::output : Space::input, block) =
            symbol_of(rank, block);
        sums[block] -= symbol_of(rank, block).sum;
      }
    }
  }
  ASSERT_TRUE(slice.run());

  for (int rank = 0; rank < size; ++rank) {
    for (int block = 0; block < slice.blocks(); ++block) {
      const Symbol found = slice.at(rank, Space::output, block);
      const bool is_own = block == rank;
      switch (kind) {
        case Kind::barrier:
        case Kind::all_reduce:
          ASSERT_EQ(found.sum, sums[block]);
          ASSERT_EQ(found, slice.at(0, Space::output, block));
          break;
        case Kind::reduce:
          ASSERT_EQ(found.sum, rank == root ? sums[0] : symbol_of(rank, 0).sum);
          break;
        case Kind::reduce_scatter:
          ASSERT_EQ(found.sum, is_own ? sums[block] : 0);
          break;
        case Kind::broadcast:
        case Kind::scatter:
          ASSERT_EQ(found, is_own || kind == Kind::broadcast ? symbol_of(root, block) : Symbol{});
          break;
        case Kind::all_to_all:
          ASSERT_EQ(found, symbol_of(block, rank));
          break;
        default:
          ASSERT_EQ(found,
                    kind == Kind::all_gather || rank == root ? symbol_of(block, block) : Symbol{});
      }
    }
  }

  const auto hosts = static_cast<int>(topology.hosts.size());
  const bool is_even = topology.lanes * hosts == size;
  const int passes = kind == Kind::all_reduce ? 2 : 1;
  if (!has_one_tensor(kind) || !has_root(kind) || recipe.shallow) {
    EXPECT_LE(slice.depth, 2 * ceil_log2(size) + 2 * ceil_log2(hosts) + 2);
  }
  if (is_even && !has_root(kind) && kind != Kind::barrier) {
    EXPECT_LE(slice.most_sent, passes * (size - 1));
  }
  if (kind == Kind::all_reduce) {
    EXPECT_LE(slice.most_exported, 2 * (hosts - 1) * topology.lanes);
  }
  if (kind == Kind::broadcast) {
    EXPECT_LE(slice.sent_by(root), hosts == 1 || hosts == size ? 1 : 2);
    EXPECT_LE(slice.most_exported, recipe.shallow ? 2 : 1);
  }
}

void check_every_schedule(int size) {
  for (const Topology& topology : topologies_of(size)) {
    for (int number = 0; is_collective(static_cast<Kind>(number)); ++number) {
      const auto kind = static_cast<Kind>(number);
      // An all-to-all does not depend on the hosts.
      const int variants = has_root(kind)             ? 4
                           : kind != Kind::all_to_all ? 2
                                                      : topology.hosts.size() == 1;
      for (int variant = 0; variant < variants; ++variant) {
        const int root = (variant * 5 + size / 2) % size;
        check_schedule(topology, {kind, root, variant >= 2}, variant % 2 == 0);
        ASSERT_FALSE(::testing::Test::HasFailure());
      }
    }
  }
}

TEST(Schedules, AreRightForOneToSeventyRanks) {
  for (int size = 1; size <= 70; size += TENSORWIRE_TEST_SANITIZED && size > 9 ? 30 : 1) {
    ASSERT_NO_FATAL_FAILURE(check_every_schedule(size));
  }
}

TEST(Schedules, AreRightFor1024Ranks) {
  if (TENSORWIRE_TEST_SANITIZED) {
    GTEST_SKIP() << "this takes minutes under a sanitizer, and runs no other code than fewer ranks";
  }
  check_every_schedule(1024);
}

TEST(Schedules, SlicesCoverEachByteOnceInBoundedMemory) {
  for (const int size : {1, 2, 3, 8, 70, 1024}) {
    for (const Topology& topology : topologies_of(size)) {
      for (const Kind kind :
           {Kind::all_reduce, Kind::reduce, Kind::reduce_scatter, Kind::all_gather}) {
        const int blocks = make_program(topology, 0, {kind}).blocks;
        for (const std::size_t length : {0UL, 8UL, 20'000UL, 65'544UL, 3'000'008UL, 30'000'000UL}) {
          const Slicing slicing = choose_slicing(topology, kind, {length});
          std::size_t covered = 0;
          for (std::uint32_t slice = 0; slice < slicing.slices; ++slice) {
            for (int block = 0; block < (has_one_tensor(kind) ? blocks : 1); ++block) {
              const ByteRange range = locate({block}, kind, blocks, slicing, slice, length);
              ASSERT_EQ(range.offset, covered);
              ASSERT_EQ(range.length % 8, 0U);
              ASSERT_LE(range.length, slicing.block_bytes);
              covered += range.length;
            }
          }
          ASSERT_EQ(covered, length);
          if (reduces(kind)) {
            EXPECT_LE(2 * slicing.window * slicing.block_bytes * blocks, std::size_t{33} << 20);
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace tensorwire::cluster
