// `close` succeeds only if the peer has what was written.

#include <sys/socket.h>

#include "scenarios/raw_peer.h"
#include "scenarios/served.h"
#include "support/side.h"

namespace tensorwire::test {
namespace {

class Closing : public RouteTest {};
INSTANTIATE_TEST_SUITE_P(, Closing, ::testing::ValuesIn(automatic_routes()), route_name);

void wait_to_be_frozen(Side& side) { side.meet(); }

TEST_P(Closing, TimesOutWhileThePeerIsFrozen) {
  converse(
      [](Side& side) {
        side.freeze_peer();
        ASSERT_TRUE(side.send({8}, 1));
        const Status status = side.pipe().close({.deadline = std::chrono::milliseconds(100)});
        EXPECT_TRUE(fails_with(status, Code::timed_out, {"far-side"}));
        side.thaw_peer();
        side.meet();
      },
      wait_to_be_frozen);
}

TEST_P(Closing, LosesAPeerThatStaysFrozenWithBytesOnTheWay) {
  Route strict = route();
  strict.peer_timeout = patience() / 40;
  test::converse(
      strict, route(),
      [](Side& side) {
        side.freeze_peer();
        // More than a TCP peer's buffer takes at first.
        for (Seed seed = 0; seed < 12; ++seed) {
          side.write({64 * kib}, seed);
        }
        EXPECT_TRUE(fails_with(side.pipe().close(patiently()), Code::peer_lost, {"sign of life"}));
        side.thaw_peer();
        side.meet();
      },
      wait_to_be_frozen);
}

TEST_P(Closing, FailsIfThePeerDiesWithoutHavingRead) {
  converse(
      [](Side& side) {
        side.await();
        side.freeze_peer();
        ASSERT_TRUE(side.send({8}, 1));
        const Operation close = side.close(patiently());
        static_cast<void>(side.pipe().wait_connected());  // The close frame has left.
        side.kill_peer();
        EXPECT_TRUE(fails_with(side.wait(close), Code::peer_lost));
      },
      wait_to_be_frozen);
}

TEST_P(Closing, SucceedsOnceAFrozenPeerHasResumed) {
  converse(
      [](Side& side) {
        side.freeze_peer();
        ASSERT_TRUE(side.send({8}, 1));
        const Operation close = side.close(patiently());
        EXPECT_TRUE(fails_with(side.pipe().write({}, patiently()), Code::closed));
        EXPECT_FALSE(close->done());
        side.thaw_peer();
        EXPECT_TRUE(is_ok(side.wait(close)));
      },
      [](Side& side) {
        EXPECT_TRUE(side.receive({8}, 1));
        EXPECT_TRUE(fails_with(side.next().status(), Code::closed));
      });
}

TEST_P(Closing, SucceedsWhileALivePeersLoopIsAway) {
  converse(
      [](Side& side) {
        side.await();
        ASSERT_TRUE(side.send({8}, 1));
        EXPECT_TRUE(is_ok(side.pipe().close({.deadline = patience() / 10})));
        side.context().close();
        side.notify();
      },
      [](Side& side) {
        side.in_callback([&] { side.meet(); });
        EXPECT_TRUE(side.receive({8}, 1));
        EXPECT_TRUE(fails_with(side.next().status(), Code::closed));
      });
}

TEST_P(Closing, SucceedsWhileThePeerIsWritingAsFastAsItCan) {
  const Sizes sizes{limits::max_inline_tensor_bytes};
  converse(
      [&](Side& side) {
        ASSERT_TRUE(side.receive(sizes, 0));
        ASSERT_TRUE(side.send({8}, 1));
        EXPECT_TRUE(is_ok(side.pipe().close(patiently())));
      },
      [&](Side& side) {
        const Payload payload = side.source(sizes, 0);
        ASSERT_TRUE(side.send(sizes, 0));
        while (side.pipe().write({{}, tensors_of(payload)}, patiently())) {
        }
        EXPECT_TRUE(side.receive({8}, 1));
      });
}

class ClosingToARawPeer : public ::testing::Test {
 protected:
  /// Writes a message and closes. The peer has read both when this returns.
  void close(const std::string& features) {
    peer.greet(0, features);
    pipe = served.accept();
    require(pipe.write({"last"}, patiently()), "write");
    pipe.close(closed.callback(), patiently());
    peer.await(raw::Type::close);
  }

  const std::string gives_receipts = raw::field(6, raw::pack(1));
  Served served;
  raw::Connection peer{served.address};
  Pipe pipe;
  Pending closed;
};

TEST_F(ClosingToARawPeer, AReceiptEndsIt) {
  close(gives_receipts);
  EXPECT_EQ(peer.receive_to_end(), "") << "it asks by ending its output";
  EXPECT_FALSE(closed.done());
  peer.send(raw::frame({.type = raw::Type::beat, .flags = 1}));
  EXPECT_TRUE(is_ok(closed.wait()));
}

TEST_F(ClosingToARawPeer, SoDoesACleanEndInsideAFrame) {
  close(gives_receipts);
  peer.send(raw::frame({.type = raw::Type::beat}).substr(0, 5));
  ::shutdown(peer.socket().fd(), SHUT_RDWR);
  EXPECT_TRUE(is_ok(closed.wait()));
}

TEST_F(ClosingToARawPeer, SoDoesAnAbortAfterTheLastMessage) {
  close(gives_receipts);
  peer.send(raw::frame({.type = raw::Type::fail, .argument = 1}));
  EXPECT_TRUE(is_ok(closed.wait()));
}

TEST_F(ClosingToARawPeer, AnAbortBeforeTheLastMessageFailsIt) {
  close(gives_receipts);
  peer.send(raw::frame({.type = raw::Type::fail, .argument = 0}));
  EXPECT_TRUE(fails_with(closed.wait(), Code::peer_lost));
}

TEST_F(ClosingToARawPeer, AResetFailsItEvenIfTheHeartbeatThreadIsToldFirst) {
  Context polled({.mode = Mode::poll});
  const raw::Port port;
  pipe = polled.connect(port.address());
  {
    const raw::Connection server = port.accept();
    server.send(raw::hello(0, gives_receipts));
    server.accept(raw::tcp);
    server.accept(raw::inlined);
    require(pipe.write({"unread"}, patiently()), "write");
    pipe.close(closed.callback(), patiently());
    require(polled.poll(briefly().deadline).status(), "poll");
  }
  // Time for that thread, while the loop is away.
  EXPECT_TRUE(fails_with(served.ends.listener.accept(briefly()).status(), Code::timed_out));
  require(polled.poll(patience()).status(), "poll");
  EXPECT_TRUE(fails_with(closed.wait(), Code::peer_lost, {"reset"}));
}

TEST_F(ClosingToARawPeer, AnAbortCountsOnlyMessagesThatArrivedWhole) {
  peer.greet(0, gives_receipts);
  pipe = served.accept();
  const std::string head = raw::pack(0, 100ULL, '\0');
  const std::string message =
      raw::frame({.type = raw::Type::message, .argument = 1ULL << 32 | head.size()},
                 head + std::string(100, 'x'));
  peer.send(message + message.substr(0, message.size() - 1));
  require(pipe.read_descriptor(patiently()).status(), "read_descriptor");
  require(pipe.read_descriptor(patiently()).status(), "read_descriptor");
  pipe.abort();
  EXPECT_EQ(peer.await(raw::Type::fail).argument, 1U);
}

TEST_F(ClosingToARawPeer, OneThatHasNoReceiptsIsSentNone) {
  peer.greet();
  pipe = served.accept();
  ::shutdown(peer.socket().fd(), SHUT_WR);
  EXPECT_FALSE(
      contains(peer.receive_to_end(), {raw::frame({.type = raw::Type::beat, .flags = 1})}));
}

TEST(Receipt, ComesFromALoopThatLeftWithItsSocketFull) {
  const TemporaryFolder folder;
  for (const std::string& address : {std::string("127.0.0.1:0"), "unix:" + folder.path("socket")}) {
    Context closer({.mode = Mode::poll, .transports = "tcp"});
    Context away({.mode = Mode::poll, .transports = "tcp"});
    const Listener listener = *away.listen(address);
    const Pipe pipe = closer.connect(listener.address());
    Result<Pipe> accepted = Status(Code::timed_out, "not yet");
    ASSERT_TRUE(eventually([&] {
      accepted = accepted ? accepted : listener.accept({check_interval()});
      return pipe.wait_connected({check_interval()}) && accepted;
    }));
    const std::string metadata(12 * mib, 'm');
    accepted->write({metadata}, nullptr);
    require(pipe.write({"last"}, patiently()), "write");
    EXPECT_TRUE(is_ok(pipe.close({patience() / 10})));
    EXPECT_EQ(accepted->read_descriptor(patiently())->metadata().text(), "last");
  }
}

TEST_F(ClosingToARawPeer, OneThatGivesNoReceiptsNeedOnlyBeReached) {
  close("");
  EXPECT_TRUE(is_ok(closed.wait()));
}

}  // namespace
}  // namespace tensorwire::test
