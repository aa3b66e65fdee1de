#include <future>
#include <thread>

#include "support/ranks.h"
#include "support/system.h"

namespace tensorwire::test {
namespace {

Status join_alone(const GroupOptions& options, const ContextOptions& context_options = {}) {
  Context context(context_options);
  return Group::join(context, options, briefly()).status();
}

TEST(Joining, RanksMeetAtAnAddressWhoeverComesFirst) {
  Context spare;
  const Listener taken = *spare.listen("127.0.0.1:0");
  const std::string port = taken.address().substr(taken.address().rfind(':'));
  const TemporaryFolder folder;
  spare.close();
  for (const std::string& address : {" TCP://LocalHost" + port, "unix:" + folder.path("meet")}) {
    on_threads(3, [&](int rank) {
      Context context;
      const Result<Group> group =
          Group::join(context, {.rank = 2 - rank, .size = 3, .rendezvous = address}, patiently());
      require(group.status(), "joining");
      EXPECT_TRUE(Exercise(*group, GroupCall::Kind::all_to_all, 100).run());
      EXPECT_TRUE(is_ok(group->close()));
    });
  }
}

TEST(Joining, BadOptionsAreRefusedAtOnce) {
  MemoryStore store;
  const auto refused = [](const GroupOptions& options, Code code, Words words) {
    return fails_with(join_alone(options), code, words);
  };
  EXPECT_TRUE(refused({.size = 2}, Code::invalid_argument, {"rendezvous", "store"}));
  EXPECT_TRUE(refused({.rendezvous = "localhost:1", .store = store.functions()},
                      Code::invalid_argument, {"either"}));
  EXPECT_TRUE(refused({.rank = 2, .size = 2, .store = store.functions()}, Code::invalid_argument,
                      {"no rank 2"}));
  EXPECT_TRUE(
      refused({.size = 20'000, .store = store.functions()}, Code::resource_exhausted, {"16384"}));
  EXPECT_TRUE(
      refused({.size = 2, .rendezvous = "127.0.0.1:0"}, Code::invalid_argument, {"port 0"}));
  EXPECT_TRUE(refused({.rank = 1, .size = 2, .rendezvous = "localhost:port"},
                      Code::invalid_argument, {"port"}));
  for (const int rank : {0, 1}) {
    EXPECT_TRUE(refused({.rank = rank, .size = 2, .rendezvous = "192.0.2.1:7400"},
                        Code::unauthenticated, {"TENSORWIRE_SECRET"}));
  }
}

TEST(Joining, ATimeoutNamesTheRanksThatHaveNotJoined) {
  MemoryStore store;
  EXPECT_TRUE(fails_with(join_alone({.rank = 1, .size = 2, .store = store.functions()}),
                         Code::timed_out, {"rank 0 has not joined"}));
  EXPECT_TRUE(fails_with(join_alone({.size = 4, .store = store.functions()}), Code::timed_out,
                         {"ranks 1, 2 and 3 have not joined"}));
  std::stop_source stop;
  on_threads(2, [&](int rank) {
    Context context;
    const GroupOptions options{.rank = rank, .size = 4, .store = store.functions()};
    if (rank == 0) {
      EXPECT_TRUE(fails_with(Group::join(context, options, {.stop = stop.get_token()}).status(),
                             Code::cancelled));
      return;
    }
    // Its first tries may end before it has reached rank 0.
    EXPECT_TRUE(eventually([&] {
      return fails_with(Group::join(context, options, {std::chrono::milliseconds(200)}).status(),
                        Code::timed_out, {"ranks 2 and 3 have not joined"});
    }));
    stop.request_stop();
  });
}

TEST(Joining, RanksThatDisagreeOnTheSizeOrTheirNumbersAreTold) {
  for (const bool same_number : {false, true}) {
    MemoryStore store;
    on_threads(same_number ? 3 : 2, [&](int thread) {
      Context context;
      const GroupOptions options{.rank = std::min(thread, 1),
                                 .size = same_number || thread == 0 ? 3 : 2,
                                 .store = store.functions()};
      EXPECT_TRUE(
          fails_with(Group::join(context, options, patiently()).status(), Code::invalid_argument,
                     {same_number ? "say that they are rank 1" : "disagree on the group's size"}));
    });
  }
}

TEST(Joining, AStoreMayHoldTheKeysOfGroupsAliveAndDead) {
  MemoryStore store;
  on_threads(3, [&](int rank) {
    Context context;
    std::vector<Group> kept;
    for (int round = 0; round < 4; ++round) {
      const Group group =
          *Group::join(context, {.rank = rank, .size = 3, .store = store.functions()}, patiently());
      EXPECT_TRUE(is_ok(group.barrier()));
      round % 2 == 0 ? kept.push_back(group) : require(group.close(), "closing");
    }
    EXPECT_TRUE(is_ok(kept[0].barrier()));
  });
}

TEST(Joining, AStrangerWhoKnowsTheAddressCannotJoin) {
  MemoryStore store;
  KeyValueStore forged = store.functions();
  forged.get = [&](std::string_view key) {
    Result<std::optional<std::string>> invitation = store.functions().get(key);
    if (*invitation) {
      char& digit = (**invitation)[2];
      digit = digit == '0' ? '1' : '0';
    }
    return invitation;
  };
  on_threads(2, [&](int rank) {
    Context context;
    if (rank == 1) {
      EXPECT_TRUE(eventually([&] {
        return fails_with(join_alone({.rank = 1, .size = 2, .store = forged}), Code::timed_out,
                          {"another group's address"});
      }));
    }
    EXPECT_TRUE(is_ok(
        Group::join(context, {.rank = rank, .size = 2, .store = store.functions()}, patiently())
            ->barrier()));
  });
}

TEST(Joining, AStoresFailureIsTheJoins) {
  const KeyValueStore broken{[](auto, auto) { return Status(Code::unreachable, "no store"); },
                             [](auto) { return Status(Code::unreachable, "no store"); }};
  for (const int rank : {0, 1}) {
    EXPECT_TRUE(fails_with(join_alone({.rank = rank, .size = 2, .store = broken}),
                           Code::unreachable, {"no store"}));
  }
}

TEST(Joining, GroupsThatHaveEndedHoldNoDescriptors) {
  const auto use_groups = [] {
    on_ranks(3, [](Rank& rank) {
      const Group part = *rank.group.subgroup(std::array{2, 1, 0});
      EXPECT_TRUE(Exercise(*part.shrink(), GroupCall::Kind::all_to_all, 100).run());
    });
  };
  use_groups();
  const std::size_t before = open_descriptors();
  use_groups();
  EXPECT_TRUE(eventually([&] { return open_descriptors() <= before; }));
}

}  // namespace
}  // namespace tensorwire::test
