// `Pipe::pending`: each call under way, and what it waits for.

#include <latch>
#include <thread>

#include "scenarios/raw_peer.h"
#include "support/loopback.h"

namespace tensorwire::test {
namespace {

/// Such as "write sending, close closing".
std::string states_of(const Pipe& pipe) {
  std::string text;
  for (const PendingCall& call : pipe.pending()) {
    text += (text.empty() ? "" : ", ") + call.kind + ' ' + call.state;
  }
  return text;
}

Verdict comes_to(const Pipe& pipe, std::string_view states) {
  return eventually([&] { return states_of(pipe) == states; })
             ? ::testing::AssertionSuccess()
             : ::testing::AssertionFailure() << "the calls are: " << states_of(pipe);
}

class PendingCalls : public ::testing::Test {
 protected:
  const Memory memory = Memory::on_heap(mib);
  const Tensor tensor = memory.tensor();
  const Message large{.tensors = {&tensor, 1}};
  Loopback ends;
};

TEST_F(PendingCalls, AreListedOldestFirstUntilTheyEnd) {
  EXPECT_TRUE(Pipe().pending().empty());
  EXPECT_TRUE(ends.client.pending().empty());
  const auto start = std::chrono::steady_clock::now();
  ends.client.write(large, nullptr);
  ASSERT_TRUE(eventually([&] { return ends.client.pending().at(0).age > patience() / 400; }));
  ends.client.read_descriptor(nullptr);
  ends.client.write({"small"}, nullptr);
  ends.client.read_into({}, nullptr);
  ASSERT_TRUE(comes_to(ends.client,
                       "write awaiting_peer, read_descriptor awaiting_message, "
                       "write awaiting_turn, read_into awaiting_message"));
  const std::vector<PendingCall> calls = ends.client.pending();
  EXPECT_EQ(calls[0].bytes_done, 0U);
  EXPECT_EQ(calls[0].bytes_total, mib);
  EXPECT_GT(calls[0].age, calls[1].age);
  EXPECT_LT(calls[0].age, std::chrono::steady_clock::now() - start + patience() / 20);

  ends.client.close(nullptr);
  EXPECT_TRUE(comes_to(ends.client, "write awaiting_peer, write awaiting_turn, close closing"));
  ends.server.abort();
  EXPECT_TRUE(comes_to(ends.client, ""));
}

TEST_F(PendingCalls, ShowWhichWriteWaitsForCredit) {
  const std::string metadata(limits::eager_allowance_bytes, 'm');
  require(ends.client.write({metadata}, patiently()), "write");
  ends.client.write({}, nullptr);
  ends.client.write({}, nullptr);
  EXPECT_TRUE(comes_to(ends.client, "write awaiting_credit, write queued"));
}

TEST_F(PendingCalls, WaitForTheHandshake) {
  const raw::Port silent;
  const Pipe pipe = ends.client_context.connect(silent.address());
  pipe.wait_connected(nullptr);
  pipe.write({}, nullptr);
  EXPECT_TRUE(comes_to(pipe, "wait_connected connecting, write connecting"));
  pipe.abort();
}

TEST_F(PendingCalls, IncludeABlockingOneAndCanBeListedInACallback) {
  const std::jthread writer(
      [&] { EXPECT_TRUE(fails_with(ends.client.write(large, patiently()), Code::discarded)); });
  EXPECT_TRUE(comes_to(ends.client, "write awaiting_peer"));
  const Pending listed;
  ends.client.wait_connected([this, done = listed.callback()](Status status) mutable {
    EXPECT_EQ(states_of(ends.client), "write awaiting_peer");
    done(std::move(status));
  });
  EXPECT_TRUE(is_ok(listed.wait()));
  require(ends.server.read_descriptor(patiently()).status(), "read_descriptor");
  require(ends.server.discard(), "discard");
}

TEST(SlowPendingCalls, NameACallbackThatHoldsTheContext) {
  std::latch entered(1);
  std::latch released(1);
  const Loopback ends;
  ends.client.wait_connected([&](const Status&) {
    entered.count_down();
    released.wait();
  });
  entered.wait();
  const std::vector<PendingCall> calls = ends.client.pending();
  released.count_down();
  ASSERT_EQ(calls.size(), 1U);
  EXPECT_EQ(calls[0].kind, "callback");
}

}  // namespace
}  // namespace tensorwire::test
