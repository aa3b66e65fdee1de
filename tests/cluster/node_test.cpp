#include <future>

#include "support/ranks.h"

namespace tensorwire::test {
namespace {

Verdict are_one_pipe(const Pipe& one, const Pipe& other) {
  const Status written = one.write({.metadata = "same"}, patiently());
  const Result<Descriptor> message = written ? other.read_into({}, patiently()) : written;
  return message ? contains(message->metadata().text(), {"same"}) : is_ok(message.status());
}

TEST(Nodes, DialOnFirstUseAndAcceptInTheBackground) {
  Context near({.name = "trainer"});
  Context far;
  const Node trainer = *Node::open(near);
  const Node worker = *Node::open(far, {.name = "worker"});
  ASSERT_TRUE(is_ok(trainer.add_peer("worker", worker.address())));
  EXPECT_TRUE(worker.peers().empty());
  const Pipe dialled = *trainer.pipe("worker", patiently());
  EXPECT_EQ(worker.peers(), std::vector<std::string>{"trainer"});
  EXPECT_TRUE(are_one_pipe(dialled, *worker.pipe("trainer")));
  EXPECT_TRUE(are_one_pipe(*worker.pipe("trainer"), *trainer.pipe("worker")));
}

TEST(Nodes, ThatDialEachOtherAtOnceGetOnePipe) {
  std::array<Context, 2> contexts;
  for (int round = 0; round < 30; ++round) {
    const std::array nodes{*Node::open(contexts[0], {.name = "0"}),
                           *Node::open(contexts[1], {.name = "1"})};
    std::array<Pipe, 2> pipes;
    on_threads(2, [&](int own) {
      require(nodes.at(own).add_peer(nodes.at(1 - own).name(), nodes.at(1 - own).address()),
              "adding");
      pipes.at(own) = *nodes.at(own).pipe(nodes.at(1 - own).name(), patiently());
    });
    ASSERT_TRUE(are_one_pipe(pipes[0], pipes[1]));
  }
}

TEST(Nodes, DialAgainAfterAFailureFromEitherEnd) {
  Context context;
  const Node first = *Node::open(context, {.name = "first"});
  const Node second = *Node::open(context, {.name = "second"});
  ASSERT_TRUE(is_ok(first.add_peer("second", second.address())));
  first.pipe("second", patiently())->abort();
  const Pipe again = *first.pipe("second", patiently());
  EXPECT_TRUE(are_one_pipe(again, *second.pipe("first", patiently())));
  second.pipe("first")->abort();
  const Pipe back = *second.pipe("first", patiently());
  EXPECT_TRUE(are_one_pipe(back, *first.pipe("second", patiently())));
}

TEST(Nodes, KeepTheLastMessagesOfAPeerThatClosedAndCameBack) {
  Context context;
  const Node server = *Node::open(context, {.name = "server"});
  const auto visit = [&](std::string_view text) {
    const Node worker = *Node::open(context, {.name = "worker"});
    require(worker.add_peer("server", server.address()), "adding");
    const Pipe pipe = *worker.pipe("server", patiently());
    require(pipe.write({.metadata = text}, patiently()), "writing");
    require(pipe.close(), "closing");
  };
  visit("first");
  visit("second");
  for (const std::string_view text : {"first", "second"}) {
    EXPECT_EQ(server.pipe("worker", patiently())->read_into({})->metadata().text(), text);
  }
  EXPECT_TRUE(fails_with(server.pipe("worker", briefly()).status(), Code::timed_out));
}

TEST(Nodes, RefuseASecondPeerOfOneName) {
  Context context;
  const Node server = *Node::open(context, {.name = "server"});
  const std::array twins{*Node::open(context, {.name = "twin"}),
                         *Node::open(context, {.name = "twin"})};
  for (const Node& twin : twins) {
    ASSERT_TRUE(is_ok(twin.add_peer("server", server.address())));
  }
  ASSERT_TRUE(is_ok(twins[0].pipe("server").status()));
  EXPECT_TRUE(fails_with(twins[1].pipe("server").status(), Code::unreachable,
                         {"already has a peer named twin"}));
}

TEST(Nodes, WaitForAPeerThatIsNotThereYet) {
  Context context;
  const Node early = *Node::open(context, {.name = "early"});
  EXPECT_TRUE(fails_with(early.pipe("late", briefly()).status(), Code::timed_out,
                         {"late", "address is unknown"}));
  std::promise<Pipe> found;
  early.pipe(
      "late", [&](const Result<Pipe>& pipe) { found.set_value(pipe ? *pipe : Pipe()); },
      patiently());
  const Node late = *Node::open(context, {.name = "late"});
  ASSERT_TRUE(is_ok(early.add_peer("late", late.address())));
  const Pipe pipe = found.get_future().get();
  EXPECT_TRUE(are_one_pipe(pipe, *late.pipe("early")));
}

TEST(Nodes, SayWhyAPeerCannotBeHad) {
  Context context;
  const Node node = *Node::open(context, {.name = "one"});
  const Node other = *Node::open(context, {.name = "other"});
  ASSERT_TRUE(is_ok(node.add_peer("wrong", other.address())));
  EXPECT_TRUE(fails_with(node.pipe("wrong").status(), Code::unreachable, {"its name is other"}));
  EXPECT_TRUE(fails_with(node.add_peer("one", "127.0.0.1:1"), Code::invalid_argument));
  EXPECT_TRUE(fails_with(node.pipe("one").status(), Code::invalid_argument, {"own name"}));
  EXPECT_TRUE(fails_with(Node::open(context, {.name = std::string(256, 'x')}).status(),
                         Code::invalid_argument, {"255"}));
  const Pipe stranger = context.connect(node.address());
  ASSERT_TRUE(is_ok(stranger.write({.metadata = "hello"}, patiently())));
  EXPECT_TRUE(fails_with(stranger.read_descriptor(patiently()).status(), Code::peer_lost));

  std::promise<Status> ended;
  node.pipe("nobody", [&](const Result<Pipe>& pipe) { ended.set_value(pipe.status()); });
  node.close();
  EXPECT_TRUE(fails_with(ended.get_future().get(), Code::closed));
  EXPECT_TRUE(fails_with(node.pipe("other").status(), Code::closed));
  EXPECT_TRUE(fails_with(Node().pipe("other").status(), Code::invalid_argument, {"empty"}));
}

}  // namespace
}  // namespace tensorwire::test
