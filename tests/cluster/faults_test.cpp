// Ranks that disagree, are late or leave. processes_test.cpp has those that die or freeze.

#include <future>

#include "support/ranks.h"

namespace tensorwire::test {
namespace {

struct Disagreement {
  std::string name;
  /// What most ranks call and what rank 3 does, for buffers of a size; and a word for each.
  std::function<Status(const Group&, std::span<std::byte>, bool odd)> call;
  std::string usual;
  std::string odd;
};

std::vector<Buffer> cut_up(std::span<std::byte> memory, std::size_t length, int longer = -1) {
  std::vector<Buffer> parts;
  for (int part = 0; part < 5; ++part) {
    parts.push_back({&memory[memory.size() / 5 * part], length + (part == longer ? 4 : 0)});
  }
  return parts;
}

std::vector<Disagreement> disagreements() {
  using Bytes = std::span<std::byte>;
  const auto reduce = [](const Group& group, Bytes memory, std::size_t less, DType dtype,
                         ReduceOp op) {
    return group.all_reduce({memory.data(), memory.size() - less}, dtype, op);
  };
  return {
      {"Size",
       [=](const Group& group, Bytes memory, bool odd) {
         return reduce(group, memory, odd ? memory.size() - 12 : 0, dtypes::float32, ReduceOp::sum);
       },
       "0 bytes", "12 bytes"},
      {"Dtype",
       [=](const Group& group, Bytes memory, bool odd) {
         return reduce(group, memory, 0, odd ? dtypes::int32 : dtypes::float32, ReduceOp::sum);
       },
       "float32", "int32"},
      {"Operation",
       [=](const Group& group, Bytes memory, bool odd) {
         return reduce(group, memory, 0, dtypes::float32, odd ? ReduceOp::max : ReduceOp::sum);
       },
       "(sum", "(max"},
      {"Collective",
       [=](const Group& group, Bytes memory, bool odd) {
         return odd ? group.barrier() : group.broadcast({memory.data(), memory.size()}, 0);
       },
       "broadcast(", "barrier("},
      {"Root",
       [](const Group& group, Bytes memory, bool odd) {
         return group.broadcast({memory.data(), memory.size()}, odd ? 3 : 1);
       },
       "root 1", "root 3"},
      {"UnevenLengths",
       [](const Group& group, Bytes memory, bool odd) {
         const std::vector<Buffer> parts = cut_up(memory, memory.size() / 10, odd ? 1 : -1);
         return group.all_gather(
             {.data = parts[group.rank()].data, .length = parts[group.rank()].length}, parts);
       },
       "all_gather(", "uneven"},
  };
}

class Disagreeing : public ::testing::TestWithParam<Disagreement> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Disagreeing, ::testing::ValuesIn(disagreements()),
                         [](const auto& info) { return info.param.name; });

TEST_P(Disagreeing, IsAnErrorAtEveryRankThatNamesBothCalls) {
  for (const std::size_t size : {400UL, 40'000UL, 4'000'000UL}) {
    on_ranks(5, [&](Rank& rank) {
      std::vector<std::byte> memory(size);
      EXPECT_TRUE(is_ok(rank.group.barrier()));
      const Status status = GetParam().call(rank.group, memory, rank.number == 3);
      EXPECT_TRUE(fails_with(
          status, Code::invalid_argument,
          {"disagree on collective 2", "rank 3 (r3) called", GetParam().usual, GetParam().odd}));
      EXPECT_TRUE(fails_with(rank.group.barrier(), Code::invalid_argument, {"disagree"}));
      EXPECT_TRUE(fails_with(rank.group.status(), Code::invalid_argument));
    });
  }
}

TEST(Faults, BothRanksOfAnAllToAllHearOfALengthThatTheyDisagreeOn) {
  on_ranks(5, [](Rank& rank) {
    std::vector<std::byte> in(1000);
    std::vector<std::byte> out(1000);
    std::vector<Tensor> inputs;
    for (const Buffer& part : cut_up(in, 100, rank.number == 1 ? 4 : -1)) {
      inputs.push_back({.data = part.data, .length = part.length});
    }
    const Status status = rank.group.all_to_all(inputs, cut_up(out, 100));
    const bool is_party = rank.number == 1 || rank.number == 4;
    EXPECT_TRUE(fails_with(is_party ? status : rank.group.barrier(), Code::invalid_argument,
                           {"rank 1 (r1) called", "send rank 4 104 bytes", "rank 4 (r4) called"}));
  });
}

TEST(Faults, ATimeoutNamesOnlyTheRanksThatHaveNotArrived) {
  for (const std::array absent : {std::array{2, 5}, std::array{0, 6}}) {
    on_ranks(7, [&](Rank& rank) {
      const std::string named = "ranks " + std::to_string(absent[0]) + " (r" +
                                std::to_string(absent[0]) + ") and " + std::to_string(absent[1]) +
                                " (r" + std::to_string(absent[1]) + ") had not called it";
      const bool is_absent = rank.number == absent[0] || rank.number == absent[1];
      // One rank's deadline is enough, and the others have all called by then.
      const Work work = is_absent || rank.number == 3 ? Work() : rank.group.start({});
      rank.meet();
      if (!is_absent) {
        EXPECT_TRUE(fails_with(rank.number == 3 ? rank.group.barrier(briefly()) : work.wait(),
                               Code::timed_out, {named}));
      }
      rank.meet();
      EXPECT_TRUE(fails_with(rank.group.barrier(), Code::timed_out, {named}));
      const Group again = *rank.group.shrink();
      EXPECT_EQ(again.size(), 7);
      EXPECT_TRUE(Exercise(again, GroupCall::Kind::all_to_all, 1000).run());
    });
  }
}

TEST(Faults, AStopRequestFailsItsCollectiveEverywhereButNotThoseBefore) {
  on_ranks(3, [](Rank& rank) {
    std::stop_source stop;
    const Exercise first(rank.group, GroupCall::Kind::all_reduce, mib);
    Work before = rank.number != 2 ? rank.group.start(first.call()) : Work();
    if (rank.number == 1) {
      const Work stopped = rank.group.start({}, {.stop = stop.get_token()});
      stop.request_stop();
      EXPECT_TRUE(eventually([&] { return !rank.group.status().ok(); }));
    }
    rank.meet();
    EXPECT_TRUE(is_ok(rank.number == 2 ? rank.group.run(first.call()) : before.wait()));
    EXPECT_TRUE(first.is_right());
    EXPECT_TRUE(
        fails_with(rank.group.barrier(), Code::cancelled, {"rank 1 (r1) cancelled collective 2"}));
  });
}

TEST(Faults, ARankThatLeavesIsNamedByThoseThatNeedIt) {
  for (const int leaver : {0, 3}) {
    on_ranks(5, [&](Rank& rank) {
      EXPECT_TRUE(is_ok(rank.group.barrier()));
      rank.meet();
      if (rank.number == leaver) {
        return rank.context.close();
      }
      const Status status = rank.group.barrier();
      EXPECT_TRUE(is_one_of(status, {Code::closed, Code::peer_lost}));
      EXPECT_TRUE(contains(status.message(), {"(r" + std::to_string(leaver) + ")"}));
      EXPECT_EQ(rank.group.shrink()->size(), 4);
    });
  }
}

TEST(Faults, AContextThatClosesEndsItsGroupsCalls) {
  on_ranks(2, [](Rank& rank) {
    if (rank.number == 1) {
      std::promise<Status> ended;
      int value = 0;
      rank.group.barrier([&](Status status) { ended.set_value(std::move(status)); });
      const Buffer buffer{&value, 4};
      const Work work = rank.group.start({.kind = GroupCall::Kind::recv, .outputs = {&buffer, 1}});
      rank.context.close();
      std::future<Status> status = ended.get_future();
      ASSERT_EQ(status.wait_for(std::chrono::seconds(0)), std::future_status::ready);
      EXPECT_TRUE(fails_with(status.get(), Code::cancelled, {"context"}));
      EXPECT_TRUE(work.done());
      EXPECT_TRUE(fails_with(rank.group.barrier(), Code::closed));
      EXPECT_TRUE(is_ok(rank.group.close()));
    }
  });
}

TEST(Faults, APeersReasonIsEscapedOnce) {
  on_ranks(3, [](Rank& rank) {
    if (rank.number == 2) {
      return rank.group.abort("\x1b[2J");
    }
    EXPECT_TRUE(fails_with(rank.group.barrier(), Code::cancelled, {"group: \\x1b[2J"}));
  });
}

TEST(Shrinking, LeavesOutWhomAnyCallerExcludes) {
  for (const int outcast : {0, 2}) {
    on_ranks(4, [&](Rank& rank) {
      if (rank.number != outcast) {
        const std::vector<int> exclude(rank.number == 3 || outcast == 0 ? 1 : 0, outcast);
        const Group smaller = *rank.group.shrink(exclude);
        EXPECT_EQ(smaller.original_ranks(),
                  (outcast == 0 ? std::vector{1, 2, 3} : std::vector{0, 1, 3}));
        EXPECT_TRUE(Exercise(smaller, GroupCall::Kind::all_gather, 1000).run());
        EXPECT_TRUE(
            fails_with(rank.group.shrink().status(), Code::invalid_argument, {"has been shrunk"}));
        EXPECT_TRUE(is_ok(smaller.barrier()));
      }
      rank.meet();
      if (rank.number == outcast) {
        EXPECT_TRUE(fails_with(rank.group.shrink().status(), Code::cancelled, {"left out"}));
      }
    });
  }
}

TEST(Shrinking, AgreesThoughRanksExcludeEachOtherOrThemselves) {
  for (int round = 0; round < 12; ++round) {
    std::array<std::vector<int>, 4> seen;
    on_ranks(4, [&](Rank& rank) {
      const int rival = round % 3 == 0 ? rank.number : 1 - rank.number;
      const Result<Group> smaller = rank.group.shrink(std::vector<int>(rank.number < 2, rival));
      if (smaller) {
        seen.at(rank.number) = smaller->original_ranks();
        EXPECT_TRUE(is_ok(smaller->barrier()));
      } else {
        EXPECT_TRUE(fails_with(smaller.status(), Code::cancelled, {"left out"}));
      }
    });
    EXPECT_EQ(seen[2].size(), round % 3 == 0 ? 2 : 3);
    for (int rank = 0; rank < 4; ++rank) {
      EXPECT_EQ(seen.at(rank), std::count(seen[2].begin(), seen[2].end(), rank) != 0
                                   ? seen[2]
                                   : std::vector<int>());
    }
  }
}

TEST(Shrinking, EndsTheCallsUnderWay) {
  on_ranks(3, [](Rank& rank) {
    if (rank.number != 2) {
      const Work stuck = rank.group.start({});
      EXPECT_TRUE(is_ok(rank.group.shrink(std::array{2})->barrier()));
      EXPECT_TRUE(fails_with(stuck.wait(patiently()), Code::cancelled, {"shrunk"}));
    }
  });
}

TEST(Subgroups, SayThatARankWhichHasNotMadeOneIsLateAndNotFrozen) {
  on_ranks(2, [](Rank& rank) {
    if (rank.number == 0) {
      EXPECT_TRUE(fails_with(rank.group.subgroup(std::array{0, 1})->barrier(briefly()),
                             Code::timed_out, {"rank 1 (r1) had not called it"}));
    }
  });
}

TEST(Shrinking, NamesWhomItWaitsForAndCanBeCalledAgain) {
  on_ranks(3, [](Rank& rank) {
    if (rank.number == 0) {
      EXPECT_TRUE(fails_with(rank.group.shrink({}, briefly()).status(), Code::timed_out,
                             {"ranks 1 (r1) and 2 (r2)"}));
    }
    rank.meet();
    std::promise<Group> shrunk;
    rank.group.shrink(
        {}, [&](const Result<Group>& group) { shrunk.set_value(group ? *group : Group()); });
    EXPECT_TRUE(is_ok(shrunk.get_future().get().barrier()));
  });
}

}  // namespace
}  // namespace tensorwire::test
