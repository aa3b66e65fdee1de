// `Pipe::read_into`, beside the other calls that receive.

#include <array>
#include <stop_token>

#include "support/loopback.h"

namespace tensorwire::test {
namespace {

class ReadInto : public ::testing::Test {
 protected:
  void send(std::string_view text) const {
    const Tensor tensor{.data = text.data(), .length = text.size()};
    require(ends.client.write({text, {&tensor, 1}}, patiently()), "write");
  }

  Result<Descriptor> receive(const CallOptions& options = patiently()) const {
    return ends.server.read_into({&buffer, 1}, options);
  }

  void await_a_message() {
    Selector selector = *ends.server_context.selector();
    require(selector.add(ends.server, 0), "add");
    require(selector.wait(patiently()).status(), "wait");
  }

  std::string room = "....";
  const Buffer buffer{room.data(), room.size()};
  Loopback ends;
};

TEST_F(ReadInto, AMisfitIsNamedAndStaysFirstForAnyCall) {
  send("too long");
  send("abcd");
  EXPECT_TRUE(fails_with(receive().status(), Code::invalid_argument, {"8", "4"}));
  EXPECT_TRUE(fails_with(ends.server.read_into({}).status(), Code::invalid_argument, {"1", "0"}));
  EXPECT_EQ(room, "....");
  EXPECT_TRUE(fails_with(ends.server.discard(), Code::invalid_argument));
  EXPECT_EQ(ends.server.read_descriptor(patiently())->metadata().text(), "too long");
  require(ends.server.discard(), "discard");
  EXPECT_EQ(receive()->metadata().text(), "abcd");
  EXPECT_EQ(room, "abcd");
}

TEST_F(ReadInto, AMisfitGoesToTheNextCallThatIsPosted) {
  std::string larger(8, '.');
  const Buffer second{larger.data(), larger.size()};
  const std::array<Pending, 2> calls;
  ends.server.read_into({&buffer, 1}, calls[0].callback<Result<Descriptor>>());
  ends.server.read_into({&second, 1}, calls[1].callback<Result<Descriptor>>());
  send("12345678");
  EXPECT_TRUE(fails_with(calls[0].wait(), Code::invalid_argument));
  EXPECT_TRUE(is_ok(calls[1].wait()));
  EXPECT_EQ(larger, "12345678");
}

TEST_F(ReadInto, TakesItsTurnAmongCallsForDescriptors) {
  std::string first = "...";
  const Buffer for_first{first.data(), first.size()};
  const std::array<Pending, 3> calls;
  ends.server.read_descriptor(calls[0].callback<Result<Descriptor>>());
  ends.server.read_into({&buffer, 1}, calls[1].callback<Result<Descriptor>>());
  ends.server.read_descriptor(calls[2].callback<Result<Descriptor>>());
  for (const char* text : {"one", "next", "third"}) {
    send(text);
  }
  require(calls[0].wait(), "the first descriptor");
  EXPECT_TRUE(is_ok(ends.server.read({&for_first, 1}, patiently())));
  EXPECT_TRUE(is_ok(calls[1].wait()));
  require(calls[2].wait(), "the third descriptor");
  EXPECT_TRUE(is_ok(ends.server.discard()));
  EXPECT_EQ(first + room, "onenext");
}

TEST_F(ReadInto, GivingUpOnTheWaitCostsNothingAndAnExpiredDeadlineTriesOnce) {
  const CallOptions expired{std::chrono::seconds(0)};
  EXPECT_TRUE(fails_with(receive(briefly()).status(), Code::timed_out));
  EXPECT_TRUE(fails_with(receive(expired).status(), Code::timed_out));
  std::stop_source stop;
  const Pending stopped;
  ends.server.read_into({&buffer, 1}, stopped.callback<Result<Descriptor>>(),
                        {.stop = stop.get_token()});
  stop.request_stop();
  EXPECT_TRUE(fails_with(stopped.wait(), Code::cancelled));

  send("abcd");
  await_a_message();
  EXPECT_TRUE(is_ok(receive(expired).status()));
  EXPECT_EQ(room, "abcd");
}

TEST_F(ReadInto, PastItsDeadlineLeavesAMessageThatItWouldHaveToFetch) {
  const Memory source = Memory::on_heap(mib);
  const Memory destination = Memory::on_heap(mib);
  source.fill(1);
  const Tensor tensor = source.tensor();
  const Buffer large = destination.buffer();
  const Pending written;
  ends.client.write({{}, {&tensor, 1}}, written.callback());
  await_a_message();
  EXPECT_TRUE(fails_with(ends.server.read_into({&large, 1}, {std::chrono::seconds(0)}).status(),
                         Code::timed_out, {"before it began"}));
  EXPECT_TRUE(is_ok(ends.server.read_into({&large, 1}, patiently()).status()));
  EXPECT_TRUE(is_ok(written.wait()));
  EXPECT_TRUE(destination.holds(1));
}

TEST_F(ReadInto, FailsForAMessageThatWasWithdrawnAfterASelectorReportedIt) {
  const Memory memory = Memory::on_heap(mib);
  const Tensor tensor = memory.tensor();
  const Buffer large = memory.buffer();
  Selector selector = *ends.server_context.selector();
  require(selector.add(ends.server, 0), "add");
  std::stop_source stop;
  const Pending written;
  ends.client.write({{}, {&tensor, 1}}, written.callback(), {.stop = stop.get_token()});
  require(selector.wait(patiently()).status(), "wait");
  stop.request_stop();
  EXPECT_TRUE(fails_with(written.wait(), Code::cancelled));
  // The request of this get follows the news of the withdrawal.
  const ExposureToken token =
      *ends.server.expose(*ends.server_context.register_memory(room.data(), 1));
  const GetPiece piece{0, large.data, 1};
  require(ends.client.get(token, {&piece, 1}, patiently()), "get");

  EXPECT_TRUE(fails_with(ends.server.read_into({&large, 1}, patiently()).status(), Code::cancelled,
                         {"withdrawn"}));
  send("next");
  EXPECT_EQ(receive()->metadata().text(), "next");
}

TEST_F(ReadInto, GivesWhatArrivedBeforeTheEndAndThenTheEnd) {
  send("last");
  require(ends.client.close(patiently()), "close");
  EXPECT_EQ(receive()->metadata().text(), "last");
  EXPECT_TRUE(fails_with(receive().status(), Code::closed));
  EXPECT_EQ(ends.server.stats().messages_received, 1U);
}

TEST_F(ReadInto, IsRefusedWithANullBufferOnAnEmptyPipeAndBlockingInACallback) {
  const Buffer null{nullptr, 4};
  EXPECT_TRUE(
      fails_with(ends.server.read_into({&null, 1}, patiently()).status(), Code::invalid_argument));
  EXPECT_TRUE(fails_with(Pipe().read_into({}).status(), Code::invalid_argument, {"empty"}));
  const std::array<Pending, 2> calls;
  Pipe().read_into({}, calls[0].callback<Result<Descriptor>>());
  ends.server.wait_connected([this, done = calls[1].callback()](const Status&) mutable {
    done(Status(receive().status()));
  });
  for (const Pending& call : calls) {
    EXPECT_TRUE(fails_with(call.wait(), Code::invalid_argument));
  }
}

// A server that keeps a `read_descriptor` posted must be able to discard before it reads again.
TEST(Read, ARefusalIsReportedBeforeTheNextDescriptor) {
  const Loopback ends;
  const Tensor tensor{.data = "x", .length = 1};
  for (int count = 0; count < 2; ++count) {
    require(ends.client.write({{}, {&tensor, 1}}, patiently()), "write");
  }
  require(ends.server.read_descriptor(patiently()).status(), "read_descriptor");
  const Pending refused;
  const Pending next;
  ends.server.read({}, refused.callback());
  ends.server.read_descriptor([refused, done = next.callback()](const auto& descriptor) mutable {
    EXPECT_TRUE(refused.done());
    done(Status(descriptor.status()));
  });
  EXPECT_TRUE(is_ok(next.wait()));
  EXPECT_TRUE(fails_with(refused.wait(), Code::invalid_argument));
}

}  // namespace
}  // namespace tensorwire::test
