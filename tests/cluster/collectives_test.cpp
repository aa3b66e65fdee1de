#include <cstring>
#include <deque>
#include <future>
#include <random>

#include "support/ranks.h"

namespace tensorwire::test {
namespace {

using CallKind = GroupCall::Kind;

/// Packed, by the agreement, eager, of one slice, and of more than a window.
void run_every_collective(Rank& rank, std::size_t largest) {
  for (const std::size_t bytes : {0UL, 5UL, 3000UL, 20'001UL, 70'001UL, largest}) {
    for (const CallKind kind : every_collective) {
      ASSERT_TRUE(Exercise(rank.group, kind, bytes, bytes).run()) << bytes << " bytes";
    }
  }
}

class Sized : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Groups, Sized, ::testing::Values(1, 2, 3, 4, 7));

TEST_P(Sized, EveryCollectiveIsRightAtEverySize) {
  on_ranks(GetParam(), [](Rank& rank) { run_every_collective(rank, 700'001); });
}

TEST(Collectives, AreRightOnHostsOfDifferentSizes) {
  on_ranks(
      5, [](Rank& rank) { run_every_collective(rank, 1'100'001); },
      [](int rank) { return ContextOptions{.transports = rank % 2 == 1 ? "tcp" : "auto"}; });
}

TEST(Collectives, AreRightOverTcpForMoreThanAWindow) {
  on_ranks(
      2,
      [](Rank& rank) {
        for (const CallKind kind : {CallKind::broadcast, CallKind::reduce, CallKind::all_to_all}) {
          EXPECT_TRUE(Exercise(rank.group, kind, 10 * mib + 1).run());
        }
        EXPECT_TRUE(find_path(rank.group.paths(1 - rank.number), "tcp").active);
      },
      [](int) { return ContextOptions{.transports = "tcp"}; });
}

TEST(Collectives, AreRightInPollMode) {
  on_ranks(
      3, [](Rank& rank) { run_every_collective(rank, 300'001); },
      [](int) { return ContextOptions{.mode = Mode::poll}; });
}

TEST(Collectives, ManyMayBeUnderWayAndEndInOrder) {
  on_ranks(3, [](Rank& rank) {
    std::deque<Exercise> exercises;
    std::vector<Work> works;
    std::vector<int> order;
    std::promise<void> last;
    for (int index = 0; index < 45; ++index) {
      const Exercise& exercise = exercises.emplace_back(rank.group, every_collective.at(index % 9),
                                                        index % 4 == 0 ? 300'000 : 100, index);
      if (index % 2 == 1) {
        works.push_back(rank.group.start(exercise.call()));
        continue;
      }
      rank.group.run(exercise.call(),
                     [&, index, caller = std::this_thread::get_id()](const Status& status) {
                       EXPECT_TRUE(is_ok(status));
                       EXPECT_NE(std::this_thread::get_id(), caller);
                       order.push_back(index);
                       if (index == 44) {
                         last.set_value();
                       }
                     });
    }
    last.get_future().wait();
    EXPECT_TRUE(std::is_sorted(order.begin(), order.end()));
    EXPECT_EQ(order.size(), 23U);
    for (const Work& work : works) {
      EXPECT_TRUE(work.done() && work.wait().ok());
    }
    for (const Exercise& exercise : exercises) {
      EXPECT_TRUE(exercise.is_right());
    }
  });
}

TEST(Collectives, OneThatNobodyWaitsForStillFinishes) {
  on_ranks(2, [](Rank& rank) {
    ASSERT_TRUE(is_ok(rank.group.barrier()));
    const Exercise exercise(rank.group, CallKind::all_reduce, mib);
    const Work work = rank.group.start(exercise.call());
    EXPECT_TRUE(eventually([&] { return work.done(); }));
    EXPECT_TRUE(exercise.is_right());
  });
}

TEST(Collectives, AWaitsDeadlineEndsOnlyTheWait) {
  on_ranks(2, [](Rank& rank) {
    Work work = rank.number == 0 ? rank.group.start({}) : Work();
    if (rank.number == 0) {
      EXPECT_TRUE(fails_with(work.wait(briefly()), Code::timed_out, {"wait"}));
      EXPECT_FALSE(work.done());
    }
    rank.meet();
    EXPECT_TRUE(is_ok(rank.number == 0 ? work.wait() : rank.group.barrier()));
  });
}

TEST(Collectives, EveryRankGetsTheSameBitsOnEveryRun) {
  for (const std::size_t count : {100UL, 100'000UL}) {
    std::vector<std::vector<float>> results(10);
    for (int run = 0; run < 2; ++run) {
      on_ranks(5, [&](Rank& rank) {
        std::mt19937 random(rank.number);
        std::vector<float>& values = results[5 * run + rank.number];
        for (std::size_t index = 0; index < count; ++index) {
          values.push_back(
              std::ldexp(static_cast<float>(random()), -static_cast<int>(random() % 40)));
        }
        EXPECT_TRUE(is_ok(
            rank.group.all_reduce({values.data(), 4 * count}, dtypes::float32, ReduceOp::average)));
      });
    }
    EXPECT_EQ(std::count(results.begin(), results.end(), results[0]), 10);
  }
}

TEST(Collectives, TheNamedCallsGiveWhatTheySay) {
  on_ranks(3, [](Rank& rank) {
    const Group& group = rank.group;
    const int own = rank.number;
    using Ints = std::array<int, 3>;
    Ints given{10 * own, 10 * own + 1, 10 * own + 2};
    Ints got{};
    int one = 0;
    std::vector<Tensor> inputs;
    std::vector<Buffer> outputs;
    for (int index = 0; index < 3; ++index) {
      inputs.push_back({.data = &given.at(index), .length = 4});
      outputs.push_back({&got.at(index), 4});
    }
    const Buffer single{&one, 4};
    require(group.reduce_scatter(inputs, single, dtypes::int32, ReduceOp::average),
            "reduce_scatter");
    EXPECT_EQ(one, 10 + own);
    require(group.all_to_all(inputs, outputs), "all_to_all");
    EXPECT_EQ(got, (Ints{own, 10 + own, 20 + own}));
    require(group.all_gather({.data = &got.at(own), .length = 4}, outputs), "all_gather in place");
    EXPECT_EQ(got, (Ints{0, 11, 22}));
    require(group.gather(inputs[1], std::span(outputs).first(own == 1 ? 3 : 0), 1), "gather");
    EXPECT_EQ(got, (own == 1 ? Ints{1, 11, 21} : Ints{0, 11, 22}));
    require(group.scatter(std::span(inputs).first(own == 2 ? 3 : 0), single, 2), "scatter");
    require(group.reduce(single, dtypes::int32, ReduceOp::average, 0), "reduce");
    EXPECT_EQ(one, own == 0 ? 21 : 20 + own);
    require(group.broadcast(single, 2), "broadcast");
    require(group.all_reduce(single, dtypes::int32, ReduceOp::product), "all_reduce");
    EXPECT_EQ(one, 22 * 22 * 22);
  });
}

TEST(Collectives, ABroadcastLeavesItsRootOnce) {
  on_ranks(6, [](Rank& rank) {
    ASSERT_TRUE(Exercise(rank.group, CallKind::broadcast, 4 * mib).run());
    std::uint64_t sent = 0;
    for (int other = 0; other < 6; ++other) {
      for (const ChannelStats& channel : rank.group.stats(other).channels) {
        sent += channel.bytes_sent;
      }
    }
    EXPECT_TRUE(rank.number == 5 ? sent == 4 * mib : sent <= 4 * mib) << sent;
  });
}

TEST(Collectives, SubgroupsRunBesideEachOtherAndFailApart) {
  on_ranks(4, [](Rank& rank) {
    const std::vector<int> pair = rank.number % 2 == 0 ? std::vector{2, 0} : std::vector{3, 1};
    const Group first = *rank.group.subgroup(pair);
    const Group second = *rank.group.subgroup(pair);
    EXPECT_EQ(first.rank(), 1 - rank.number / 2);
    EXPECT_EQ(first.original_ranks(), pair);
    const Exercise behind(first, CallKind::all_gather, 200'000);
    const Work work = first.rank() == 0 ? first.start(behind.call()) : Work();
    EXPECT_TRUE(Exercise(second, CallKind::all_reduce, 200'000).run());
    EXPECT_TRUE(first.rank() == 0 ? is_ok(work.wait()) : behind.run());
    rank.meet();
    if (first.rank() == 0) {
      first.abort("bad loss");
    }
    EXPECT_TRUE(fails_with(first.barrier(), Code::cancelled, {"rank 0", "aborted", "bad loss"}));
    EXPECT_TRUE(is_ok(second.barrier()));
    EXPECT_TRUE(is_ok(rank.group.barrier()));
  });
}

TEST(Collectives, AMistakeIsRefusedAndDoesNotCountAsACall) {
  on_ranks(2, [](Rank& rank) {
    const Group& group = rank.group;
    std::array<float, 8> data{};
    const Buffer buffer{data.data(), 8};
    const std::array overlapping{buffer, Buffer{&data[1], 8}};
    const Tensor input{.data = &data[4], .length = 8};
    const auto refused = [](const Status& status, Words words) {
      return fails_with(status, Code::invalid_argument, words);
    };
    if (rank.number == 0) {
      EXPECT_TRUE(refused(group.broadcast(buffer, 2), {"no rank 2"}));
      EXPECT_TRUE(refused(group.broadcast({nullptr, 4}, 0), {"no memory"}));
      EXPECT_TRUE(refused(group.all_reduce(buffer, dtypes::float32, ReduceOp::bit_or),
                          {"float32", "bit_or"}));
      EXPECT_TRUE(
          refused(group.all_reduce({data.data(), 6}, dtypes::float32, ReduceOp::sum), {"6 bytes"}));
      EXPECT_TRUE(refused(
          group.all_reduce({data.data(), 8, {DeviceType::cuda, 0}}, dtypes::float32, ReduceOp::sum),
          {"cuda:0", "only on the host"}));
      EXPECT_TRUE(refused(group.all_gather(input, {&buffer, 1}), {"2 outputs"}));
      EXPECT_TRUE(refused(group.all_gather(input, overlapping), {"overlaps"}));
      EXPECT_TRUE(refused(group.subgroup(std::array{1}).status(), {"0 is not one"}));
      EXPECT_TRUE(refused(group.subgroup(std::array{0, 0}).status(), {"twice"}));
      EXPECT_TRUE(group.start({.kind = CallKind::send, .rank = -1}).refused());
      EXPECT_TRUE(refused(Group().barrier(), {"empty"}));
    }
    EXPECT_TRUE(is_ok(group.barrier()));
  });
}

}  // namespace
}  // namespace tensorwire::test
