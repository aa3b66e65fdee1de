#include <deque>

#include "support/ranks.h"

namespace tensorwire::test {
namespace {

Work start_send(const Group& group, const Memory& memory, int to, int tag,
                const CallOptions& options = {}) {
  const Tensor tensor = memory.tensor();
  return group.start(
      {.kind = GroupCall::Kind::send, .inputs = {&tensor, 1}, .rank = to, .tag = tag}, options);
}

Memory patterned(std::size_t size, Seed seed) {
  Memory memory = Memory::on_heap(size);
  memory.fill(seed);
  return memory;
}

TEST(SendAndRecv, TagsAreTakenInAnyOrderAndEachInItsOwn) {
  // Together, the small ones are more than the allowance.
  const auto size_of = [](int index) {
    return index % 5 == 0 ? 300'000UL : index % 5 == 1 ? 0 : 60'000UL;
  };
  on_ranks(2, [&](Rank& rank) {
    std::deque<std::pair<Memory, Work>> sends;
    for (int index = 0; index < 90; ++index) {
      const Memory memory = patterned(size_of(index), index + 100 * rank.number);
      sends.emplace_back(memory, start_send(rank.group, memory, 1 - rank.number, index % 3));
    }
    ASSERT_TRUE(is_ok(rank.group.barrier()));
    for (int tag = 2; tag >= 0; --tag) {
      for (int index = tag; index < 90; index += 3) {
        const Memory memory = patterned(size_of(index), scribble);
        EXPECT_EQ(*rank.group.recv(memory.buffer(), 1 - rank.number, tag), 1 - rank.number);
        EXPECT_TRUE(memory.holds(index + 100 * (1 - rank.number)));
      }
    }
    for (const auto& [memory, work] : sends) {
      EXPECT_TRUE(is_ok(work.wait()));
    }
  });
}

TEST(SendAndRecv, AnyRankIncludesItselfAndThoseNeverMet) {
  for (const std::size_t size : {16UL, 400'000UL}) {
    on_ranks(4, [&](Rank& rank) {
      const Memory own = patterned(size, rank.number);
      const Work sent = start_send(rank.group, own, 2, -7);
      std::vector<int> senders;
      while (rank.number == 2 && senders.size() < 4) {
        const Memory memory = patterned(size, scribble);
        senders.push_back(*rank.group.recv(memory.buffer(), any_rank, -7));
        EXPECT_TRUE(memory.holds(senders.back()));
      }
      EXPECT_TRUE(is_ok(sent.wait()));
      EXPECT_TRUE(senders.empty() || std::is_permutation(senders.begin(), senders.end(),
                                                         std::array{0, 1, 2, 3}.begin()));
    });
  }
}

TEST(SendAndRecv, SmallSendsNeverWaitForAReceiverThatKeepsUp) {
  on_ranks(2, [](Rank& rank) {
    const Memory memory = patterned(50'000, 1);
    for (int round = 0; round < 100; ++round) {
      ASSERT_TRUE(is_ok(rank.group.send(memory.tensor(), 1 - rank.number, 0)));
      ASSERT_TRUE(is_ok(rank.group.recv(memory.buffer(), 1 - rank.number, 0).status()));
    }
  });
}

TEST(SendAndRecv, ADeadlineEndsOnlyItsCall) {
  on_ranks(2, [](Rank& rank) {
    const Memory memory = patterned(mib, rank.number);
    EXPECT_TRUE(rank.number == 0
                    ? fails_with(rank.group.send(memory.tensor(), 1, 5, briefly()), Code::timed_out,
                                 {"rank 1 (r1)", "tag 5"})
                    : fails_with(rank.group.recv(memory.buffer(), 0, 6, briefly()).status(),
                                 Code::timed_out, {"rank 0 (r0)", "tag 6"}));
    ASSERT_TRUE(is_ok(rank.group.barrier()));
    memory.fill(rank.number + 7);
    EXPECT_TRUE(is_ok(rank.number == 0 ? rank.group.send(memory.tensor(), 1, 5)
                                       : rank.group.recv(memory.buffer(), 0, 5).status()));
    EXPECT_TRUE(memory.holds(7));
  });
}

TEST(SendAndRecv, ASendThatIsCancelledAtAnyMomentIsWholeOrAbsent) {
  on_ranks(2, [](Rank& rank) {
    for (int round = 0; round < 40; ++round) {
      const Memory first = patterned(2 * mib, rank.number == 0 ? round : scribble);
      if (rank.number == 0) {
        const Work work = start_send(rank.group, first, 1, round);
        static_cast<void>(work.wait({std::chrono::microseconds(40 * round)}));
        work.cancel();
        EXPECT_TRUE(is_one_of(work.wait(), {Code::ok, Code::cancelled}));
        first.fill(scribble);
        ASSERT_TRUE(is_ok(rank.group.barrier()));
        continue;
      }
      const Buffer buffer = first.buffer();
      const Work work =
          rank.group.start({.kind = GroupCall::Kind::recv, .outputs = {&buffer, 1}, .tag = round});
      ASSERT_TRUE(is_ok(rank.group.barrier()));
      work.cancel();
      EXPECT_TRUE(work.wait() ? first.holds(round) : fails_with(work.wait(), Code::cancelled));
    }
  });
}

TEST(SendAndRecv, LengthsThatDifferAreAnErrorThatNamesBoth) {
  on_ranks(2, [](Rank& rank) {
    for (const std::size_t size : {100UL, 200'000UL}) {
      const Memory memory = patterned(size + rank.number, 3);
      const Status status = rank.number == 0 ? rank.group.send(memory.tensor(), 1, 0)
                                             : rank.group.recv(memory.buffer(), 0, 0).status();
      EXPECT_TRUE(rank.number == 0 && size == 100
                      ? is_ok(status)
                      : fails_with(status, Code::invalid_argument,
                                   {"rank 0 (r0) called send(" + std::to_string(size),
                                    "rank 1 (r1) called recv(" + std::to_string(size + 1)}));
    }
    EXPECT_TRUE(is_ok(rank.group.barrier()));
  });
}

TEST(SendAndRecv, WhatARankSentOutlivesItsClose) {
  on_ranks(3, [](Rank& rank) {
    const Memory memory = patterned(1000, rank.number);
    if (rank.number == 0) {
      EXPECT_TRUE(is_ok(rank.group.send(memory.tensor(), 1, 0)));
      EXPECT_TRUE(is_ok(rank.group.close()));
      EXPECT_TRUE(fails_with(rank.group.barrier(), Code::closed));
    }
    rank.meet();
    if (rank.number == 1) {
      EXPECT_TRUE(fails_with(rank.group.recv(memory.buffer(), 0, 1).status(), Code::closed,
                             {"rank 0 (r0) closed"}));
      EXPECT_TRUE(is_ok(rank.group.recv(memory.buffer(), 0, 0).status()));
      EXPECT_TRUE(is_ok(rank.group.send(memory.tensor(), 2, 0)));
    } else if (rank.number == 2) {
      EXPECT_TRUE(is_ok(rank.group.recv(memory.buffer(), any_rank, 0).status()));
    }
    EXPECT_TRUE(memory.holds(0));
  });
}

}  // namespace
}  // namespace tensorwire::test
