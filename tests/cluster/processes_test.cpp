// Ranks that are processes: many of them, large tensors, and ranks that die or freeze.

#include <barrier>
#include <cstring>
#include <deque>
#include <sstream>
#include <thread>

#include "support/peer.h"
#include "support/ranks.h"

namespace tensorwire::test {
namespace {

using namespace std::chrono_literals;
using Stopwatch = std::chrono::steady_clock;

Group join_at(Context& context, const std::string& address, int rank, int size) {
  const Result<Group> group = Group::join(context, {.rank = rank,
                                                    .size = size,
                                                    .rendezvous = address,
                                                    .name = "r" + std::to_string(rank),
                                                    .timeout = 4 * patience()});
  require(group.status(), "joining");
  return *group;
}

/// Rank 0 is this process.
void on_processes(int size, const std::function<void(const Group&)>& body) {
  const auto run = [&](const std::string& address, int rank) {
    Context context;
    const Group group = join_at(context, address, rank, size);
    body(group);
    EXPECT_TRUE(is_ok(group.close()));
  };
  std::deque<Peer> peers;
  for (int rank = 1; rank < size; ++rank) {
    peers.emplace_back(Peer::Place::process, [&](const Link& link) {
      const std::string address = link.receive();
      run(address, std::stoi(link.receive()));
    });
  }
  const TemporaryFolder folder;
  const std::string address = "unix:" + folder.path("meet");
  for (int rank = 1; rank < size; ++rank) {
    peers[rank - 1].link().send(address);
    peers[rank - 1].link().send(std::to_string(rank));
  }
  run(address, 0);
}

TEST(SlowGroups, SixtyFourProcessesRunEveryCollective) {
  on_processes(64, [](const Group& group) {
    for (const std::size_t bytes : {24UL, 70'001UL}) {
      for (const GroupCall::Kind kind : every_collective) {
        ASSERT_TRUE(Exercise(group, kind, bytes).run());
      }
    }
  });
}

TEST(SlowGroups, AGibibyteTakesLittleMemoryBeyondItself) {
  on_processes(3, [](const Group& group) {
    std::vector<float> values(gib / sizeof(float), static_cast<float>(group.rank()));
    const Buffer buffer{values.data(), gib};
    const std::size_t before = peak_resident_bytes();
    EXPECT_TRUE(is_ok(group.all_reduce(buffer, dtypes::float32, ReduceOp::sum)));
    EXPECT_TRUE(is_ok(group.reduce(buffer, dtypes::float32, ReduceOp::sum, 1)));
    EXPECT_TRUE(is_ok(group.broadcast(buffer, 1)));
    EXPECT_LT(peak_resident_bytes() - before, 64 * mib);
    EXPECT_TRUE(values.front() == 9 &&
                std::memcmp(&values[0], &values[1], gib - sizeof(float)) == 0);
  });
}

TEST(SlowGroups, AnIdleGroupUsesNoProcessorTime) {
  on_processes(4, [](const Group& group) {
    ASSERT_TRUE(Exercise(group, GroupCall::Kind::all_to_all, mib).run());
    EXPECT_LT(core_share([] { std::this_thread::sleep_for(1s); }), 0.01);
    EXPECT_TRUE(is_ok(group.barrier()));
  });
}

/// What a victim is doing when it is struck. It drives its own loop, so that it can stop after any
/// number of turns that did something.
struct Blow {
  int victim = 0;
  GroupCall::Kind kind = GroupCall::Kind::all_reduce;
  std::size_t bytes = 0;
  int steps = 0;
  bool freezes = false;
  /// In place of a collective.
  bool shrinks = false;
};

constexpr int struck_size = 5;

void be_victim(const Link& link) {
  std::string address;
  Blow blow;
  int kind = 0;
  std::istringstream(link.receive()) >> address >> blow.victim >> kind >> blow.bytes >>
      blow.steps >> blow.shrinks;
  Context context({.mode = Mode::poll});
  const Group group = join_at(context, address, blow.victim, struck_size);
  require(Exercise(group, GroupCall::Kind::all_to_all, 8).run() ? Status() : group.status(),
          "warming up");
  const Exercise exercise(group, static_cast<GroupCall::Kind>(kind), blow.bytes);
  link.send("ready");
  static_cast<void>(link.receive());
  bool ended = false;
  Group successor;
  for (int step = 0; step < blow.steps && !ended; ++step) {
    if (step != 0) {
      require(context.poll(patience()).status(), "polling");
    } else if (blow.shrinks) {
      group.shrink({}, [&](const Result<Group>& next) {
        successor = *next;
        ended = true;
      });
    } else {
      group.run(exercise.call(), [&](const Status&) { ended = true; });
    }
  }
  link.send(ended ? "ended" : "under way");
  static_cast<void>(link.receive(10 * patience()));
}

/// Gives whether the victim had finished its call.
bool strike(const Blow& blow) {
  Peer victim(Peer::Place::process, be_victim);
  SCOPED_TRACE(::testing::Message()
               << "rank " << blow.victim << " in kind " << static_cast<int>(blow.kind) << " of "
               << blow.bytes << " bytes, after " << blow.steps << " steps");
  const TemporaryFolder folder;
  const std::string address = "unix:" + folder.path("meet");
  victim.link().send((::testing::Message()
                      << address << " " << blow.victim << " " << static_cast<int>(blow.kind) << " "
                      << blow.bytes << " " << blow.steps << " " << blow.shrinks)
                         .GetString());
  const std::string name = "(r" + std::to_string(blow.victim) + ")";
  std::vector<int> survivors{0, 1, 2, 3, 4};
  std::erase(survivors, blow.victim);
  std::array<int, struck_size> first_sizes{};
  std::atomic<Stopwatch::time_point> struck_at;
  std::barrier ready(struck_size);
  bool ended = false;
  on_threads(struck_size, [&](int rank) {
    if (rank == blow.victim) {
      static_cast<void>(victim.link().receive());
      ready.arrive_and_wait();
      victim.link().send("go");
      ended = victim.link().receive() == "ended";
      struck_at = Stopwatch::now();
      blow.freezes ? victim.freeze() : victim.kill();
      return;
    }
    Context context;
    Group group = join_at(context, address, rank, struck_size);
    EXPECT_TRUE(Exercise(group, GroupCall::Kind::all_to_all, 8).run());
    ready.arrive_and_wait();
    Status status;
    while (status && !blow.shrinks) {
      const Exercise exercise(group, blow.kind, blow.bytes);
      const Work work = group.start(exercise.call());
      // Time runs out only once the victim is frozen, however slow this host is.
      while (blow.freezes && !work.wait({10ms}) && !work.done()) {
        if (struck_at.load() != Stopwatch::time_point()) {
          // The same collective, since a rank that has finished this one has begun its next.
          static_cast<void>(group.run(Exercise(group, blow.kind, blow.bytes).call(), {200ms}));
        }
      }
      status = work.wait();
      EXPECT_TRUE(!status || exercise.is_right());
      status = status && blow.freezes && !group.status() ? group.status() : status;
    }
    if (!blow.shrinks) {
      EXPECT_TRUE(blow.freezes ? fails_with(status, Code::timed_out, {name + " did not answer"})
                               : fails_with(status, Code::peer_lost, {name + " was lost"}));
      EXPECT_LT(Stopwatch::now() - struck_at.load(), blow.freezes ? patience() : patience() / 10);
    }
    // If the victim is in the group that all agree on, that fails, and the next is without it.
    const std::vector<int> exclude(blow.freezes && blow.steps != 0 ? 1 : 0, blow.victim);
    group = *group.shrink(exclude);
    first_sizes.at(rank) = group.size();
    if (blow.shrinks && group.size() == struck_size) {
      EXPECT_TRUE(fails_with(group.barrier(), Code::peer_lost, {name}));
      group = *group.shrink();
    }
    EXPECT_EQ(group.original_ranks(), survivors);
    EXPECT_TRUE(Exercise(group, GroupCall::Kind::all_reduce, 100'000).run());
    EXPECT_TRUE(is_ok(group.close()));
  });
  EXPECT_EQ(std::count(first_sizes.begin(), first_sizes.end(), first_sizes.at(survivors[0])), 4);
  if (blow.freezes) {
    victim.kill();
  }
  return ended;
}

void strike_at_each_step(Blow blow) {
  while (!strike(blow) && !::testing::Test::HasFailure()) {
    ++blow.steps;
  }
}

TEST(Struck, ADeadRankIsNamedByEverySurvivorWhoThenShrink) {
  strike({.victim = 0, .bytes = 8, .steps = 1});
  strike({.victim = 3, .bytes = 4 * mib, .steps = 5});
}

TEST(Struck, AFrozenRankIsNamedByEverySurvivorWhoThenShrink) {
  strike({.victim = 0, .bytes = 4 * mib, .steps = 4, .freezes = true});
}

TEST(Struck, SurvivorsAgreeWhereverARankDiesInAShrink) {
  for (const int victim : {0, 1, 4}) {
    strike_at_each_step({.victim = victim, .shrinks = true});
  }
}

TEST(SlowStruck, KilledAtEachStepOfEachCollective) {
  for (const GroupCall::Kind kind : every_collective) {
    for (const int victim : {0, 4}) {
      strike_at_each_step({victim, kind, victim == 0 ? 300'000UL : 100});
    }
  }
}

TEST(SlowStruck, FrozenAtEachStepOfAnAllReduce) {
  strike_at_each_step({.victim = 0, .bytes = 8, .freezes = true});
  strike_at_each_step({.victim = 2, .bytes = 100'000, .freezes = true});
}

}  // namespace
}  // namespace tensorwire::test
