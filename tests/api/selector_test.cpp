// Waiting on many pipes and listeners at once.

#include <random>
#include <thread>

#include "support/loopback.h"
#include "support/route.h"

namespace tensorwire::test {
namespace {

using Keys = std::vector<Selector::Key>;

class Selecting : public ::testing::TestWithParam<Route> {
 protected:
  static constexpr Selector::Key listening = 1000;

  void SetUp() override { require(selector.add(listener, listening), "add"); }

  /// Connects clients, and adds each accepted pipe under its index.
  void connect(std::size_t count) {
    while (clients.size() < count) {
      clients.push_back(far.connect(listener.address()));
      ASSERT_EQ(*selector.wait(patiently()), Keys{listening});
      pipes.push_back(*listener.accept({std::chrono::seconds(0)}));
      require(clients.back().wait_connected(patiently()), "connect");
      require(selector.add(pipes.back(), pipes.size() - 1), "add");
    }
  }
  [[nodiscard]] Verdict is_idle() const {
    return fails_with(selector.wait(briefly()).status(), Code::timed_out);
  }
  void take(Selector::Key key) const {
    require(pipes[key].read_descriptor({std::chrono::seconds(0)}).status(), "read_descriptor");
    require(pipes[key].discard(), "discard");
  }

  Context far;
  Context context{GetParam().options()};
  const Listener listener = *context.listen("127.0.0.1:0");
  Selector selector = *context.selector();
  std::vector<Pipe> clients;
  std::vector<Pipe> pipes;
};
INSTANTIATE_TEST_SUITE_P(, Selecting,
                         ::testing::Values(find_route("shm", "auto"), find_route("tcp", "auto"),
                                           find_route("shm", "auto", Mode::poll),
                                           find_route("tcp", "auto", Mode::poll)),
                         route_name);

TEST_P(Selecting, APipeIsReadyUntilItsMessagesAreAnswered) {
  connect(3);
  EXPECT_TRUE(is_idle());
  for (int count = 0; count < 2; ++count) {
    require(clients[1].write({"news"}, patiently()), "write");
  }
  EXPECT_EQ(*selector.wait(patiently()), Keys{1});
  take(1);
  EXPECT_EQ(*selector.wait(patiently()), Keys{1});
  require(pipes[1].read_descriptor().status(), "read_descriptor");
  EXPECT_EQ(*selector.wait(patiently()), Keys{1});
  require(pipes[1].discard(), "discard");
  EXPECT_TRUE(is_idle());
}

TEST_P(Selecting, EveryMessageOfManyClientsIsFoundOnce) {
  constexpr std::size_t messages = 500;
  connect(20);
  std::vector<int> unread(clients.size());
  std::mt19937 random(1);
  std::vector<std::size_t> order(messages);
  for (std::size_t& client : order) {
    ++unread[client = random() % clients.size()];
  }
  const std::jthread writer([&] {
    for (const std::size_t client : order) {
      EXPECT_TRUE(is_ok(clients[client].write({"news"}, patiently())));
    }
  });
  for (std::size_t taken = 0; taken < messages;) {
    for (const Selector::Key key : *selector.wait(patiently())) {
      take(key);
      --unread[key];
      ++taken;
    }
  }
  EXPECT_EQ(unread, std::vector<int>(clients.size()));
  EXPECT_TRUE(is_idle());
}

TEST_P(Selecting, AnExpiredDeadlineLooksOnce) {
  connect(1);
  EXPECT_TRUE(fails_with(selector.wait({std::chrono::seconds(0)}).status(), Code::timed_out));
  require(clients[0].write({"news"}, patiently()), "write");
  EXPECT_TRUE(eventually([&] { return selector.wait({std::chrono::seconds(0)}).ok(); }));
}

TEST_P(Selecting, WhatHasEndedIsReadyUntilItIsRemovedOrDropped) {
  connect(2);
  clients[0].abort();
  EXPECT_EQ(*selector.wait(patiently()), Keys{0});
  EXPECT_TRUE(fails_with(pipes[0].status(), Code::peer_lost));
  require(selector.add(pipes[0], 7), "add");
  EXPECT_EQ(*selector.wait(patiently()), Keys{7});
  pipes[0] = Pipe();
  EXPECT_TRUE(is_idle());

  listener.close();
  EXPECT_EQ(*selector.wait(patiently()), Keys{listening});
  for (int time = 0; time < 2; ++time) {
    require(selector.remove(listener), "remove");
  }
  EXPECT_TRUE(is_idle());
}

TEST_P(Selecting, AMemberOfTwoOutlivesEither) {
  connect(1);
  const Selector other = *context.selector();
  require(other.add(pipes[0], 5), "add");
  require(clients[0].write({"news"}, patiently()), "write");
  EXPECT_EQ(*selector.wait(patiently()), Keys{0});
  selector = Selector();
  EXPECT_EQ(*other.wait(patiently()), Keys{5});
  take(0);
}

TEST(Selector, OneReadyMemberDoesNotHideAnotherThatHasJustBeenWrittenTo) {
  Context context({.mode = Mode::poll, .transports = "shm"});
  const Listener listener = *context.listen("127.0.0.1:0");
  const Selector selector = *context.selector();
  const Pipe client = context.connect(listener.address());
  const Pipe server = *listener.accept(patiently());
  require(selector.add(client, 0), "add");
  require(selector.add(server, 1), "add");
  require(server.write({"stays unread"}, patiently()), "write");
  ASSERT_EQ(*selector.wait(patiently()), Keys{0});
  require(client.write({"news"}, patiently()), "write");
  const Pending both;
  selector.wait(
      [finish = both.callback()](const Result<Keys>& keys) mutable {
        EXPECT_EQ(*keys, (Keys{0, 1}));
        finish(Status());
      },
      {std::chrono::seconds(0)});
  require(context.poll().status(), "poll");
  EXPECT_TRUE(both.done());
}

TEST(Selector, ACallbackHearsOfAMemberThatIsAddedMeanwhile) {
  Loopback ends;
  const Selector selector = *ends.server_context.selector();
  const Pending done;
  selector.wait([&, finish = done.callback()](const Result<Keys>& keys) mutable {
    EXPECT_EQ(*keys, Keys{3});
    EXPECT_TRUE(is_ok(selector.remove(ends.server)));
    finish(Status(selector.wait().status()));
  });
  require(ends.client.write({"news"}, patiently()), "write");
  require(selector.add(ends.server, 3), "add");
  EXPECT_TRUE(fails_with(done.wait(), Code::invalid_argument, {"inside a callback"}));
}

TEST(Selector, APendingWaitEndsWithAStopItsCloseItsLastCopyOrItsContext) {
  Context context;
  const auto expect_end = [&](Code code,
                              const std::function<void(Selector&, std::stop_source&)>& end) {
    Selector selector = *context.selector();
    std::stop_source source;
    const Pending wait;
    selector.wait(wait.callback<Result<Keys>>(), {.stop = source.get_token()});
    end(selector, source);
    EXPECT_TRUE(fails_with(wait.wait(), code));
  };
  expect_end(Code::cancelled, [](Selector&, std::stop_source& source) { source.request_stop(); });
  expect_end(Code::closed, [](Selector& selector, std::stop_source&) { selector.close(); });
  expect_end(Code::closed, [](Selector& selector, std::stop_source&) { selector = Selector(); });
  expect_end(Code::closed, [&](Selector&, std::stop_source&) { context.close(); });
  EXPECT_TRUE(fails_with(context.selector().status(), Code::closed));
}

TEST(Selector, RefusesWhatIsEmptyOrOfAnotherContext) {
  Loopback ends;
  const Selector selector = *ends.server_context.selector();
  EXPECT_TRUE(fails_with(selector.add(ends.client, 0), Code::invalid_argument, {"own context"}));
  EXPECT_TRUE(fails_with(selector.add(Listener(), 0), Code::invalid_argument, {"Listener"}));
  EXPECT_TRUE(fails_with(Selector().add(ends.server, 0), Code::invalid_argument, {"Selector"}));
  selector.close();
  EXPECT_TRUE(fails_with(selector.add(ends.server, 0), Code::closed));
  EXPECT_TRUE(fails_with(Selector().wait().status(), Code::invalid_argument, {"Selector"}));
}

}  // namespace
}  // namespace tensorwire::test
