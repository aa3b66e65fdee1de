// A pipe that has ended says so, and no call takes another's expiry for its own.

#include <stop_token>

#include "scenarios/raw_peer.h"
#include "support/loopback.h"

namespace tensorwire::test {
namespace {

void expect_ended_with(const Pipe& pipe, Code code, Words cause) {
  const std::stop_source source;
  for (const CallOptions& options : {CallOptions{}, CallOptions{patience(), source.get_token()},
                                     CallOptions{std::chrono::seconds(0)}}) {
    EXPECT_TRUE(fails_with(pipe.write({"late"}, options), code, cause));
    EXPECT_TRUE(fails_with(pipe.read_descriptor(options).status(), code, cause));
    EXPECT_TRUE(fails_with(pipe.read({}, options), code, cause));
    EXPECT_TRUE(fails_with(pipe.read_into({}, options).status(), code, cause));
    EXPECT_TRUE(fails_with(pipe.set_device_map({}, options), code, cause));
  }
  EXPECT_TRUE(fails_with(pipe.status(), code, cause));
}

class Ended : public ::testing::Test {
 protected:
  const Memory memory = Memory::on_heap(4 * mib);
  const Tensor tensor = memory.tensor();
  /// It waits for a read that never comes.
  const Message large{.tensors = {&tensor, 1}};
  Loopback ends;
  Pending neighbour;
};

TEST_F(Ended, NotByOneCallsDeadline) {
  ends.client.read_descriptor(neighbour.callback<Result<Descriptor>>(), patiently());
  EXPECT_TRUE(fails_with(ends.client.write(large, briefly()), Code::timed_out));
  EXPECT_TRUE(is_ok(ends.client.status()));
  EXPECT_TRUE(is_ok(ends.server.write({"reply"}, patiently())));
  EXPECT_TRUE(is_ok(neighbour.wait()));
}

/// The peer's hello names no feature, so a write under way cannot be withdrawn from it.
class EndedWithAnOlderPeer : public Ended {
 protected:
  EndedWithAnOlderPeer() {
    peer.greet(1U << raw::stream);
    peer.accept(raw::stream);
    pipe = *ends.listener.accept(patiently());
    pipe.read_descriptor(neighbour.callback<Result<Descriptor>>(), patiently());
  }

  const raw::Connection peer{ends.listener.address()};
  Pipe pipe;
};

TEST_F(EndedWithAnOlderPeer, ByOneCallsDeadline) {
  // One that a busy machine has kept from beginning harms nothing.
  Status status;
  do {
    status = pipe.write(large, briefly());
  } while (status.message().ends_with(" before it began"));
  EXPECT_TRUE(fails_with(status, Code::timed_out));
  EXPECT_TRUE(fails_with(pipe.status(), Code::peer_lost));
  EXPECT_TRUE(fails_with(neighbour.wait(), Code::peer_lost, {"write timed out"}));
  expect_ended_with(pipe, Code::peer_lost, {"write timed out"});
  EXPECT_TRUE(fails_with(pipe.close(patiently()), Code::peer_lost));
}

TEST_F(EndedWithAnOlderPeer, ByOneCallsStopRequest) {
  std::stop_source source;
  const Pending write;
  pipe.write(large, write.callback(), {.stop = source.get_token()});
  peer.await(raw::Type::message);
  source.request_stop();
  EXPECT_TRUE(fails_with(write.wait(), Code::cancelled));
  EXPECT_TRUE(fails_with(neighbour.wait(), Code::peer_lost, {"write was cancelled"}));
  expect_ended_with(pipe, Code::peer_lost, {"write was cancelled"});
}

TEST_F(Ended, ByTheDeadlineOfClose) {
  ends.client.write(large, neighbour.callback(), patiently());
  EXPECT_TRUE(fails_with(ends.client.close(briefly()), Code::timed_out));
  EXPECT_TRUE(fails_with(neighbour.wait(), Code::cancelled, {"aborted"}));
  EXPECT_TRUE(fails_with(ends.client.status(), Code::peer_lost, {"close timed out"}));
  EXPECT_TRUE(fails_with(ends.client.write({}, patiently()), Code::peer_lost));
  EXPECT_TRUE(fails_with(ends.client.close(patiently()), Code::peer_lost));
}

TEST_F(Ended, ByTheDeadlineOfConnect) {
  const raw::Port silent;
  const Pipe pipe = ends.client_context.connect(silent.address(), briefly());
  EXPECT_TRUE(fails_with(pipe.wait_connected(), Code::timed_out, {"handshake"}));
  EXPECT_TRUE(fails_with(pipe.wait_connected(), Code::timed_out));
  EXPECT_TRUE(fails_with(pipe.wait_connected(patiently()), Code::unreachable));
  expect_ended_with(pipe, Code::unreachable, {"connect timed out"});
}

TEST_F(Ended, InGoodOrderWithAMessageStillToRead) {
  require(ends.client.write({"last"}, patiently()), "write");
  require(ends.client.close(patiently()), "close");
  expect_ended_with(ends.client, Code::closed, {"this end"});
  EXPECT_TRUE(eventually([&] { return !ends.server.status(); }));
  EXPECT_EQ(ends.server.read_descriptor(patiently())->metadata().text(), "last");
  require(ends.server.discard(), "discard");
  expect_ended_with(ends.server, Code::closed, {"the peer closed"});
}

TEST_F(Ended, ByAnAbortWhichBothEndsSeeWithNoCallPending) {
  ends.client.abort();
  EXPECT_TRUE(fails_with(ends.client.status(), Code::cancelled, {"aborted"}));
  EXPECT_TRUE(eventually([&] { return !ends.server.status(); }));
  expect_ended_with(ends.server, Code::peer_lost, {"aborted"});
}

TEST_F(Ended, WithItsContextOrFromTheStart) {
  ends.client_context.close();
  EXPECT_TRUE(is_one_of(ends.client.status(), {Code::closed, Code::cancelled}));
  EXPECT_TRUE(fails_with(Pipe().status(), Code::invalid_argument, {"empty"}));
}

}  // namespace
}  // namespace tensorwire::test
