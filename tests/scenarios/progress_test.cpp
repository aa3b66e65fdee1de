// A slow transfer shows its progress, and only one that has stopped is called stalled.

#include <algorithm>
#include <array>
#include <optional>
#include <thread>

#include "conformance/exposed.h"
#include "support/loopback.h"

namespace tensorwire::test {
namespace {

// Longer than the pause between a receiver's reports.
constexpr std::chrono::milliseconds slow_turn(120);

std::uint64_t bytes_moved(const Pipe& pipe) {
  std::uint64_t total = 0;
  for (const ChannelStats& channel : pipe.stats().channels) {
    total += channel.bytes_sent + channel.bytes_received;
  }
  return total;
}

/// The client receives, in poll mode, and is slow because it seldom polls.
class SlowProgress : public RouteTest {
 protected:
  static constexpr std::size_t size = 64 * mib;

  void SetUp() override {
    if (const std::string obstacle = route().obstacle(); !obstacle.empty()) {
      GTEST_SKIP() << obstacle;
    }
    ContextOptions polled = route().options();
    polled.mode = Mode::poll;
    ends.emplace(polled, route().options());
    source.emplace(ends->server_context, route(), size);
    source->fill(1);
  }

  void TearDown() override { ends.reset(); }

  void expect_progress_at_both_ends(const Pending& call) {
    const auto is_partial = [](std::uint64_t bytes) { return bytes > 0 && bytes < size; };
    bool shown = false;
    while (!shown && !call.done()) {
      require(ends->client_context.poll().status(), "poll");
      std::this_thread::sleep_for(slow_turn);
      shown = is_partial(bytes_moved(ends->client)) && is_partial(bytes_moved(ends->server));
    }
    ASSERT_TRUE(shown) << "it ended with no progress shown";
    const PendingCall listed = ends->client.pending().at(0);
    EXPECT_EQ(listed.state, "moving");
    EXPECT_TRUE(is_partial(listed.bytes_done)) << listed.bytes_done;
    EXPECT_EQ(listed.bytes_total, size);

    ASSERT_TRUE(eventually([&] {
      return ends->client_context.poll(check_interval()) && call.done() &&
             bytes_moved(ends->server) == size;
    })) << bytes_moved(ends->server);
    EXPECT_TRUE(is_ok(call.wait()));
    EXPECT_EQ(bytes_moved(ends->client), size);
    EXPECT_TRUE(destination.holds(1));
  }

  const Memory destination = Memory::on_heap(size);
  std::optional<Exposable> source;
  std::optional<Loopback> ends;
};

INSTANTIATE_TEST_SUITE_P(, SlowProgress,
                         ::testing::Values(find_route("shm", "stream"), find_route("shm", "cma"),
                                           find_route("shm", "mapped"), find_route("shm", "local"),
                                           find_route("tcp", "stream"), find_route("tcp", "lanes")),
                         route_name);

TEST_P(SlowProgress, OfAMessageShowsAtBothEnds) {
  const Tensor tensor = source->memory.tensor();
  const Buffer buffer = destination.buffer();
  const Pending read;
  ends->server.write({{}, {&tensor, 1}}, nullptr);
  ends->client.read_into({&buffer, 1}, read.callback<Result<Descriptor>>());
  expect_progress_at_both_ends(read);
}

TEST_P(SlowProgress, OfAGetShowsAtTheOwnerToo) {
  const ExposureToken token = *ends->server.expose(source->region);
  const GetPiece piece = into(destination);
  const Pending get;
  ends->client.get(token, {&piece, 1}, get.callback());
  expect_progress_at_both_ends(get);
}

/// A pipe with a log of its own, whose far end runs only when it is polled.
struct Watched {
  Watched()
      : near({.transports = "tcp", .log_level = LogLevel::warning, .log_sink = log.sink()}),
        far({.name = "sleepy", .mode = Mode::poll, .transports = "tcp"}) {
    const Listener listener = *far.listen("127.0.0.1:0");
    pipe = near.connect(listener.address());
    peer = *listener.accept(patiently());
    token = *peer.expose(*far.allocate(mib), {.writable = true});
    require(peer.write({}, patiently()), "write");
    require(pipe.read_descriptor(patiently()).status(), "read_descriptor");
    require(pipe.discard(), "discard");
  }

  [[nodiscard]] std::size_t warnings() const { return log.lines(LogLevel::warning).size(); }

  Log log;
  Context near;
  Context far;
  Pipe pipe;
  Pipe peer;
  ExposureToken token;
};

// All in one test, since each case takes the 5 s of a stall, and then as long again.
TEST(SlowStall, IsReportedOnceForEachKindOfCallAndOnlyWhenNothingMoves) {
  const Memory memory = Memory::on_heap(mib);
  const Memory big = Memory::on_heap(64 * mib);
  const Memory room = Memory::on_heap(big.size());
  const Tensor tensor = memory.tensor();
  const Buffer buffer = memory.buffer();
  const GetPiece get = into(memory);
  const PutPiece put = from(memory);
  std::array<Watched, 5> stalled;
  auto& [writing, reading, getting, putting, closing] = stalled;
  Watched idle;
  Watched slow;

  const std::jthread blocking([&pipe = writing.pipe, &tensor] {
    EXPECT_FALSE(pipe.write({{}, {&tensor, 1}}, {.deadline = 2 * patience()}).ok());
  });
  writing.pipe.write({{}, {&tensor, 1}}, nullptr);
  reading.peer.write({{}, {&tensor, 1}}, nullptr);
  require(reading.far.poll().status(), "poll");
  require(reading.pipe.read_descriptor(patiently()).status(), "read_descriptor");
  reading.pipe.read({&buffer, 1}, nullptr);
  getting.pipe.get(getting.token, {&get, 1}, nullptr);
  putting.pipe.put(putting.token, {&put, 1}, nullptr);
  closing.pipe.write({{}, {&tensor, 1}}, nullptr);
  closing.pipe.close(nullptr);
  idle.pipe.read_descriptor(nullptr);
  idle.pipe.read_into({}, nullptr);
  const std::vector<Tensor> tensors(16, big.tensor());
  const std::vector<Buffer> buffers(tensors.size(), room.buffer());
  const Pending slow_write;
  slow.pipe.write({{}, tensors}, slow_write.callback());
  slow.peer.read_into(buffers, nullptr);

  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(11);
  const auto all_warned = [&] { return std::ranges::all_of(stalled, &Watched::warnings); };
  EXPECT_TRUE(eventually([&] {
    require(slow.far.poll().status(), "poll");
    std::this_thread::sleep_for(4 * slow_turn);
    return all_warned() && std::chrono::steady_clock::now() > end;
  }));
  EXPECT_FALSE(slow_write.done());
  EXPECT_EQ(slow.log.text() + idle.log.text(), "");
  EXPECT_TRUE(contains(writing.log.text(), {"pipe to sleepy", "write has been stalled for 5 s",
                                            "waiting for the peer to read it"}));
  EXPECT_TRUE(contains(reading.log.text(), {"a read has been stalled"}));
  EXPECT_TRUE(contains(getting.log.text(), {"a get has been stalled"}));
  EXPECT_TRUE(contains(putting.log.text(), {"a put has been stalled"}));
  EXPECT_TRUE(
      contains(closing.log.text(), {"a write has been stalled", "a close has been stalled"}));
  for (const Watched& one : stalled) {
    EXPECT_EQ(one.warnings(), &one == &closing ? 2U : 1U) << one.log.text();
    one.pipe.abort();
  }
}

}  // namespace
}  // namespace tensorwire::test
