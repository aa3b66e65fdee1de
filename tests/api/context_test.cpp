// A context's options, log, poll mode and lifetime, and the handles that it gives out.

#include <atomic>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "support/loopback.h"
#include "support/peer.h"

namespace tensorwire::test {
namespace {

std::string active_paths(const Context& context) {
  std::string names;
  for (const char* name : {"shm", "tcp", "inline", "stream", "local", "mapped"}) {
    if (find_path(context.paths(), name).active) {
      names += (names.empty() ? "" : " ") + std::string(name);
    }
  }
  return names;
}

TEST(Options, AnUnknownValueFailsEveryCallAndListsTheRightOnes) {
  expect_unusable(Context({.transports = "shm,pigeon"}), {"pigeon", "shm", "tcp", "auto"});
  expect_unusable(Context({.channels = "smoke"}),
                  {"smoke", "inline", "stream", "local", "cma", "mapped"});
}

TEST(Options, ANameOfMoreThan255BytesIsRefused) {
  EXPECT_TRUE(is_ok(Context({.name = std::string(255, 'n')}).status()));
  expect_unusable(Context({.name = std::string(256, 'n')}), {"name", "255"});
}

TEST(Options, CaseAndSpacesDoNotMatter) {
  EXPECT_EQ(active_paths(Context({.transports = " TCP ", .channels = "Inline , STREAM"})),
            "tcp inline stream");
}

TEST(Options, RulingOutSharedMemoryRulesOutSameHostChannelsUnlessTheyAreNamed) {
  EXPECT_EQ(active_paths(Context({.transports = "auto", .channels = "auto"})),
            "shm tcp inline stream local mapped");
  EXPECT_EQ(active_paths(Context({.transports = "tcp", .channels = "auto"})), "tcp inline stream");
  EXPECT_EQ(active_paths(Context({.transports = "tcp", .channels = "mapped"})), "tcp mapped");
}

TEST(Environment, GivesTheTransportsUnlessTheOptionDoes) {
  with_variable("TENSORWIRE_TRANSPORTS", "tcp", [] {
    EXPECT_EQ(active_paths(Context({.channels = "stream"})), "tcp stream");
    EXPECT_EQ(active_paths(Context({.transports = "shm", .channels = "stream"})), "shm stream");
  });
}

TEST(Environment, GivesTheChannels) {
  with_variable("TENSORWIRE_CHANNELS", "Inline",
                [] { EXPECT_EQ(active_paths(Context({.transports = "tcp"})), "tcp inline"); });
}

TEST(Environment, AnUnknownTransportNamesTheVariableAndListsTheRightValues) {
  with_variable("TENSORWIRE_TRANSPORTS", "pigeon", [] {
    expect_unusable(Context(), {"TENSORWIRE_TRANSPORTS", "pigeon", "shm", "tcp"});
  });
}

TEST(Environment, AnUnknownChannelNamesTheVariableAndListsTheRightValues) {
  with_variable("TENSORWIRE_CHANNELS", "smoke", [] {
    expect_unusable(Context(), {"TENSORWIRE_CHANNELS", "smoke", "inline", "stream"});
  });
}

TEST(Environment, AnUnknownLogLevelNamesTheVariableAndListsTheRightValues) {
  with_variable("TENSORWIRE_LOG", "loud", [] {
    expect_unusable(Context(), {"TENSORWIRE_LOG", "loud", "debug", "info", "warning", "off"});
  });
}

// Runs a pipe to a peer with a hostile name, from its start to its failure.
void live_and_lose_a_peer(ContextOptions options) {
  const Loopback loopback(std::move(options),
                          {.name = "evil\n\x1b[2J", .log_level = LogLevel::off});
  EXPECT_TRUE(carries(loopback.client, loopback.server));
  loopback.server.abort();
  EXPECT_TRUE(fails_with(loopback.client.read_descriptor(patiently()).status(), Code::peer_lost,
                         {"evil\\x0a\\x1b[2J"}));
}

TEST(Log, TheSinkGetsSingleLinesWithThePeersTextEscaped) {
  Log log;
  live_and_lose_a_peer({.log_level = LogLevel::debug, .log_sink = log.sink()});
  EXPECT_TRUE(contains(log.text(), {"evil\\x0a\\x1b[2J"}));
  for (const std::string& line : log.lines(LogLevel::debug)) {
    EXPECT_EQ(line.find_first_of("\n\x1b"), std::string::npos) << escape(line);
  }
}

TEST(Log, NothingBelowTheLevelReachesTheSink) {
  for (const LogLevel level : {LogLevel::info, LogLevel::warning, LogLevel::off}) {
    Log log;
    live_and_lose_a_peer({.log_level = level, .log_sink = log.sink()});
    EXPECT_EQ(log.lines(level).size(), log.lines(LogLevel::debug).size()) << log.text();
  }
}

TEST(Log, GoesToStandardErrorAtTheEnvironmentsLevelByDefault) {
  with_variable("TENSORWIRE_LOG", " Debug", [] {
    ::testing::internal::CaptureStderr();
    live_and_lose_a_peer({});
    EXPECT_TRUE(contains(::testing::internal::GetCapturedStderr(), {"evil\\x0a\\x1b[2J"}));
  });
}

TEST(Log, ASinkThatThrowsHarmsNothing) {
  std::atomic<int> lines = 0;
  live_and_lose_a_peer({.log_level = LogLevel::debug, .log_sink = [&](LogLevel, std::string_view) {
                          ++lines;
                          throw std::runtime_error("the disk is full");
                        }});
  EXPECT_GT(lines, 0);
}

TEST(Log, TellsAMessagesStoryAtTheDebugLevel) {
  Log writers;
  Log readers;
  const Loopback loopback(
      {.name = "writer", .log_level = LogLevel::debug, .log_sink = writers.sink()},
      {.name = "reader", .log_level = LogLevel::debug, .log_sink = readers.sink()});
  EXPECT_TRUE(carries(loopback.client, loopback.server, Memory::on_heap(mib)));
  const std::vector<Tensor> two(2, {.data = "x", .length = 1});
  require(loopback.client.write({{}, two}, patiently()), "write");
  require(loopback.server.read_descriptor(patiently()).status(), "read_descriptor");

  // A line may reach the sink after the call that it tells of has returned.
  const auto expect_story = [](const Log& log, Words words) {
    EXPECT_TRUE(eventually([&] { return static_cast<bool>(contains(log.text(), words)); }))
        << log.text();
  };
  expect_story(writers, {"pipe to reader", "write of message 0 (1048576 bytes): sending",
                         "write of message 0 (1048576 bytes): awaiting_peer",
                         "write of message 0 (1048576 bytes): ended"});
  expect_story(readers, {"pipe to writer", "read of message 0 (1048576 bytes): moving",
                         "read of message 0 (1048576 bytes): ended",
                         "message 1 arrived (2 tensors, 2 bytes)"});
  EXPECT_TRUE(writers.lines(LogLevel::warning).empty()) << writers.text();
}

TEST(Poll, IsAnErrorInThreadMode) {
  EXPECT_TRUE(fails_with(Context().poll().status(), Code::invalid_argument, {"poll"}));
}

TEST(Poll, RunsCallbacksOnlyWhenCalledAndCountsThem) {
  Context context({.mode = Mode::poll});
  EXPECT_EQ(*context.poll(), 0U);
  const Listener listener = *context.listen("127.0.0.1:0");
  const Pending accepted;
  listener.accept(accepted.callback<Result<Pipe>>());
  listener.close();
  EXPECT_FALSE(accepted.done());
  EXPECT_EQ(*context.poll(patience()), 1U);
  EXPECT_TRUE(accepted.done());
}

TEST(Poll, WaitsUntilItsDeadlineWhenNothingHappens) {
  Context context({.mode = Mode::poll});
  const Deadline deadline = briefly().deadline;
  EXPECT_EQ(*context.poll(deadline), 0U);
  EXPECT_TRUE(Deadline::Clock::now() + std::chrono::milliseconds(2) >= deadline.time());
}

// Every call that would move or accept something, blocking or not, fails with one of these codes.
void expect_all_fail(const Pipe& pipe, const Listener& listener,
                     std::initializer_list<Code> codes) {
  const std::vector<Pending> calls(5);
  pipe.write({"late"}, calls[1].callback());
  pipe.read_descriptor(calls[2].callback<Result<Descriptor>>());
  pipe.read({}, calls[3].callback());
  pipe.discard(calls[4].callback());
  listener.accept(calls[0].callback<Result<Pipe>>());
  for (const Pending& call : calls) {
    EXPECT_TRUE(is_one_of(call.wait(), codes)) << "call " << &call - calls.data();
  }
  for (const Status& status :
       {pipe.write({"late"}, patiently()), pipe.read_descriptor(patiently()).status(),
        pipe.read({}, patiently()), pipe.discard(), listener.accept(patiently()).status()}) {
    EXPECT_TRUE(is_one_of(status, codes));
  }
  pipe.abort();
  listener.close();
}

TEST(Handles, EmptyOnesFailEveryCall) {
  const Pipe pipe;
  const Listener listener;
  EXPECT_FALSE(pipe || listener);
  expect_all_fail(pipe, listener, {Code::invalid_argument});
  EXPECT_TRUE(fails_with(pipe.wait_connected(), Code::invalid_argument));
  EXPECT_TRUE(fails_with(pipe.close(), Code::invalid_argument));
  EXPECT_EQ(pipe.peer_name() + pipe.peer_address() + listener.address(), "");
  EXPECT_TRUE(pipe.paths().empty());
  EXPECT_EQ(pipe.stats().messages_sent, 0U);
}

TEST(Handles, AnEmptyPipesCallbackDoesNotRunOnTheCallersThread) {
  const Pending write;
  Pipe().write(
      {}, [caller = std::this_thread::get_id(), done = write.callback()](Status status) mutable {
        EXPECT_TRUE(std::this_thread::get_id() != caller);
        done(std::move(status));
      });
  EXPECT_TRUE(fails_with(write.wait(), Code::invalid_argument));
}

TEST(Handles, ThoseThatOutliveTheirContextMoveNothingButStillReport) {
  for (const Mode mode : {Mode::thread, Mode::poll}) {
    Context client({.name = "survivor"});
    auto server = std::make_unique<Context>(ContextOptions{.mode = mode});
    const Listener listener = *server->listen("127.0.0.1:0");
    const Pipe outgoing = client.connect(listener.address());
    const Pipe pipe = *listener.accept(patiently());
    ASSERT_TRUE(carries(outgoing, pipe));
    server.reset();

    expect_all_fail(pipe, listener, {Code::closed, Code::cancelled});
    EXPECT_TRUE(is_ok(pipe.wait_connected(patiently()))) << "the outcome of the handshake";
    EXPECT_EQ(pipe.peer_name(), "survivor");
    EXPECT_EQ(pipe.stats().messages_received, 1U);
  }
}

TEST(Handles, AnEmptyCallbackIgnoresTheOutcome) {
  const Loopback loopback;
  loopback.client.write({"unwatched"}, nullptr);
  EXPECT_EQ(loopback.server.read_descriptor(patiently())->metadata().text(), "unwatched");
  loopback.server.discard(nullptr);
  EXPECT_TRUE(carries(loopback.client, loopback.server));
}

TEST(Context, AfterCloseEveryCallFailsWithClosed) {
  Context context;
  context.close();
  context.close();
  for (const Status& status :
       {context.status(), context.listen("127.0.0.1:0").status(), context.allocate(64).status(),
        context.connect("127.0.0.1:0").wait_connected(patiently())}) {
    EXPECT_TRUE(fails_with(status, Code::closed));
  }
}

TEST(Context, MovingItKeepsItsPipesAndAssigningToItClosesThem) {
  Loopback loopback;
  Context moved = std::move(loopback.client_context);
  EXPECT_TRUE(carries(loopback.client, loopback.server));
  moved = Context();
  EXPECT_TRUE(fails_with(loopback.server.read_descriptor(patiently()).status(), Code::closed));
  EXPECT_TRUE(is_ok(moved.status()));
}

TEST(Context, BlockingOnAListenerInsideACallbackIsAnError) {
  const Loopback loopback;
  const Pending accepted;
  loopback.server.wait_connected([&, done = accepted.callback()](const Status&) mutable {
    done(Status(loopback.listener.accept(patiently()).status()));
  });
  EXPECT_TRUE(fails_with(accepted.wait(), Code::invalid_argument, {"callback"}));
}

TEST(Context, CanBeDestroyedInsideItsOwnCallback) {
  for (const Mode mode : {Mode::thread, Mode::poll}) {
    Context client;
    auto server = std::make_unique<Context>(ContextOptions{.mode = mode});
    const Listener listener = *server->listen("127.0.0.1:0");
    const Pipe outgoing = client.connect(listener.address());
    const Pipe pipe = *listener.accept(patiently());

    const Pending later;
    pipe.read_descriptor([&](const Result<Descriptor>&) {
      server.reset();
      EXPECT_FALSE(later.done()) << "a callback ran inside another";
    });
    pipe.read_descriptor(later.callback<Result<Descriptor>>());
    outgoing.write({"shut down"}, nullptr);
    // In poll mode, this blocking call is what drives the loop.
    EXPECT_TRUE(is_one_of(listener.accept(patiently()).status(), {Code::closed, Code::cancelled}));
    EXPECT_TRUE(is_one_of(later.wait(), {Code::closed, Code::cancelled}));
  }
}

TEST(Context, CloseFromAnotherThreadEndsABlockingCall) {
  Loopback loopback;
  const std::jthread closer([&] { loopback.client_context.close(); });
  EXPECT_TRUE(is_one_of(loopback.client.read_descriptor(patiently()).status(),
                        {Code::closed, Code::cancelled}));
}

}  // namespace
}  // namespace tensorwire::test
