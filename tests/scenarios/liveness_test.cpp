// Peers that freeze, or only seem to.

#include <array>
#include <chrono>
#include <cstdlib>
#include <stop_token>
#include <thread>
#include <vector>

#include "scenarios/raw_peer.h"
#include "support/loopback.h"
#include "support/peer.h"
#include "support/side.h"
#include "support/system.h"

namespace tensorwire::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Long enough that a busy machine does not lose a healthy peer.
std::chrono::milliseconds short_timeout() { return patience() / 40; }

Route with_timeout(Route route, std::chrono::milliseconds timeout) {
  route.peer_timeout = timeout;
  return route;
}

// More than the sockets or the ring between two sides can hold.
const Sizes overflowing{24 * mib};

/// A write and a read, each half done.
using Stuck = std::array<Operation, 2>;

void offer_overflow(Side& side, Stuck& stuck, const CallOptions& options) {
  // Channels that connect on demand have then done so.
  const Operation first = side.write({mib}, 0);
  EXPECT_TRUE(side.receive({mib}, 0));
  require(side.wait(first), "the first write");
  stuck[0] = side.write(overflowing, 1, options);
  require(side.next().status(), "read_descriptor");
}

// The two sides take turns to stall in a callback, so that neither transfer can finish.
// `last` runs while both are stalled.
Stuck get_stuck_near(Side& side, const std::function<void()>& last,
                     const CallOptions& options = {}) {
  Stuck stuck;
  offer_overflow(side, stuck, options);
  side.meet();
  side.await();
  stuck[1] = side.read(overflowing, 1, options);
  side.in_callback([] {});
  side.in_callback([&] {
    side.meet();
    last();
  });
  return stuck;
}

// `hold` runs in a callback, or else between polls.
Stuck get_stuck_far(Side& side, bool in_callback, const std::function<void()>& hold) {
  Stuck stuck;
  offer_overflow(side, stuck, {});
  side.meet();
  side.in_callback([&] { side.meet(); });
  stuck[1] = side.read(overflowing, 1);
  // Time to fill the way to the near side.
  static_cast<void>(side.wait(side.read_descriptor(briefly())));
  const auto stall = [&] {
    side.notify();
    hold();
  };
  in_callback ? side.in_callback(stall) : stall();
  return stuck;
}

// The far side of a test that freezes it. Once thawed, it must not be given the message.
void be_frozen_in_mid_transfer(Side& side) {
  const Stuck stuck = get_stuck_far(side, true, [&] { side.await(); });
  EXPECT_TRUE(fails_with(side.wait(stuck[1]), Code::peer_lost));
  EXPECT_TRUE(is_one_of(side.wait(stuck[0]), {Code::ok, Code::peer_lost}));
  side.notify();
}

void thaw_and_hear_out(Side& side) {
  side.thaw_peer();
  side.meet();
}

// The channels whose transfers need both ends to run.
const auto pushing_routes =
    ::testing::Values(find_route("shm", "stream"), find_route("tcp", "stream", Mode::poll),
                      find_route("tcp", "lanes"));

class Frozen : public RouteTest {};
INSTANTIATE_TEST_SUITE_P(, Frozen, pushing_routes, route_name);

TEST_P(Frozen, InMidTransferAPeerIsLostWithinTheTimeOut) {
  test::converse(
      with_timeout(route(), short_timeout()), route(),
      [](Side& side) {
        const Stuck stuck = get_stuck_near(side, [&] { side.freeze_peer(); });
        const Clock::time_point frozen = Clock::now();
        for (const Operation& call : stuck) {
          EXPECT_TRUE(fails_with(side.wait(call), Code::peer_lost, {"far-side"})) << call->call;
        }
        EXPECT_LT(Clock::now() - frozen, short_timeout() + a_moment());
        thaw_and_hear_out(side);
      },
      be_frozen_in_mid_transfer);
}

// `Side` reuses both buffers in their callbacks, and checks at its end that nothing has landed.
TEST_P(Frozen, BuffersReusedAfterACancelAreNeitherReadNorWrittenWhenThePeerResumes) {
  converse(
      [](Side& side) {
        std::stop_source source;
        const Stuck stuck =
            get_stuck_near(side, [&] { side.freeze_peer(); }, {.stop = source.get_token()});
        EXPECT_TRUE(fails_with(side.wait(side.read_descriptor(briefly())), Code::timed_out));
        source.request_stop();
        for (const Operation& call : stuck) {
          EXPECT_TRUE(fails_with(side.wait(call), Code::cancelled)) << call->call;
        }
        side.thaw_peer();
        side.notify();
        EXPECT_TRUE(side.send({mib}, 2));
        EXPECT_TRUE(side.receive({mib}, 3));
      },
      [](Side& side) {
        const Stuck stuck = get_stuck_far(side, true, [&] { side.await(); });
        EXPECT_TRUE(fails_with(side.wait(stuck[1]), Code::cancelled, {"withdrawn"}));
        EXPECT_TRUE(fails_with(side.wait(stuck[0]), Code::discarded));
        EXPECT_TRUE(side.receive({mib}, 2));
        EXPECT_TRUE(side.send({mib}, 3));
      });
}

// The way to the frozen peer fills up, so the last write that begins is stuck half way.
TEST_P(Frozen, AnInlineWriteThatHasBegunSucceedsAtItsDeadlineAndArrivesWhole) {
  Route with_inline = route();
  with_inline.channel.name = "auto";
  const Sizes sizes(3, limits::max_inline_tensor_bytes);
  constexpr Seed most = limits::eager_allowance_bytes / (3 * limits::max_inline_tensor_bytes) + 2;
  test::converse(
      with_inline,
      [&](Side& side) {
        side.freeze_peer();
        Seed written = 0;
        for (Seed attempt = 0; attempt < most; ++attempt) {
          const Payload payload = side.source(sizes, written);
          const Status status = side.wait(side.write_from(payload, written, briefly()));
          EXPECT_TRUE(status || fails_with(status, Code::timed_out, {"before it began"}));
          written += status ? 1 : 0;
        }
        side.thaw_peer();
        EXPECT_TRUE(side.send({}, written));
      },
      [&](Side& side) {
        Seed seed = 0;
        Descriptor descriptor = *side.next();
        for (; !descriptor.tensors().empty(); descriptor = *side.next()) {
          ASSERT_TRUE(side.take(sizes, seed++));
        }
        EXPECT_TRUE(describes(descriptor, {}, seed));
      });
}

TEST_P(Frozen, ShutdownFromAnyThreadOrACallbackIsPromptAndFiresEveryCallback) {
  const std::array<Script, 3> ways{
      [](Side& side) { side.context().close(); },
      [](Side& side) { side.in_threads(2, [&](std::size_t) { side.context().close(); }); },
      [](Side& side) {
        side.in_callback([&] { side.context().close(); });
        // That only started it.
        side.context().close();
      },
  };
  for (const Script& shut_down : ways) {
    converse(
        [&](Side& side) {
          const Stuck stuck = get_stuck_near(side, [&] { side.freeze_peer(); });
          const std::array pending{stuck[0], stuck[1], side.write(overflowing, 2),
                                   side.read_descriptor()};
          const Clock::time_point start = Clock::now();
          shut_down(side);
          EXPECT_LT(Clock::now() - start, a_moment());
          for (const Operation& call : pending) {
            ASSERT_TRUE(call->done()) << call->call;
            EXPECT_TRUE(is_one_of(call->status, {Code::closed, Code::cancelled})) << call->call;
          }
          thaw_and_hear_out(side);
        },
        be_frozen_in_mid_transfer);
  }
}

void lose_an_idle_peer(const Route& route) {
  converse(
      route,
      [](Side& side) {
        const Operation waiting = side.read_descriptor();
        side.freeze_peer();
        const Clock::time_point frozen = Clock::now();
        EXPECT_TRUE(fails_with(side.wait(waiting), Code::peer_lost, {"far-side"}));
        EXPECT_LT(Clock::now() - frozen, short_timeout() + a_moment());
        thaw_and_hear_out(side);
      },
      [](Side& side) {
        EXPECT_TRUE(fails_with(side.next().status(), Code::peer_lost));
        side.meet();
      });
}

TEST(PeerTimeout, LosesAnIdleFrozenPeerOnSharedMemory) {
  lose_an_idle_peer(with_timeout(find_route("shm", "auto", Mode::poll), short_timeout()));
}

TEST(PeerTimeout, FromTheEnvironmentLosesAnIdleFrozenPeerOnTcp) {
  const std::string seconds = std::to_string(short_timeout() / 1.0s);
  with_variable("TENSORWIRE_PEER_TIMEOUT", seconds.c_str(),
                [] { lose_an_idle_peer(find_route("tcp", "auto")); });
}

TEST(PeerTimeout, OfZeroOverridesTheEnvironmentAndLosesNoFrozenPeer) {
  with_variable("TENSORWIRE_PEER_TIMEOUT", "0.1", [] {
    converse(
        with_timeout(find_route("tcp", "auto"), 0ms),
        [](Side& side) {
          side.freeze_peer();
          const Status status = side.pipe().read_descriptor({.deadline = 400ms}).status();
          EXPECT_TRUE(fails_with(status, Code::timed_out));
          side.thaw_peer();
          EXPECT_TRUE(side.send({8}, 1));
        },
        [](Side& side) { EXPECT_TRUE(side.receive({8}, 1)); });
  });
}

TEST(PeerTimeout, LosesNoPeerUntilItHasPassedSinceAHeartbeatWasDue) {
  // Heartbeats come at the power of two nanoseconds below a quarter of the time-out.
  constexpr std::chrono::milliseconds timeout = 540ms;
  constexpr std::chrono::nanoseconds interval(1 << 27);
  Context context({.peer_timeout = timeout});
  const Listener listener = *context.listen("127.0.0.1:0");
  const raw::Connection peer(listener.address());
  peer.greet();
  const Pipe pipe = *listener.accept(patiently());
  const Clock::time_point last_sign = Clock::now();
  peer.send(raw::frame({.type = raw::Type::beat}));
  EXPECT_TRUE(fails_with(pipe.read_descriptor(patiently()).status(), Code::peer_lost, {"no sign"}));
  EXPECT_GT(Clock::now() - last_sign, timeout + interval);
}

TEST(PeerTimeout, APeerThatResumesSendsItsOverdueHeartbeatAtOnce) {
  // Heartbeats then come at each multiple of this.
  constexpr std::chrono::nanoseconds interval(1 << 30);
  Peer peer(Peer::Place::process, [](const Link& link) {
    Context context({.log_level = LogLevel::off});
    const Listener listener = *context.listen("127.0.0.1:0");
    link.send(listener.address());
    static_cast<void>(link.receive());
  });
  const raw::Connection watcher(peer.link().receive());
  watcher.greet(0, raw::field(4, raw::pack(4300)));
  watcher.await(raw::Type::beat);
  peer.freeze();
  std::this_thread::sleep_for(interval);
  peer.thaw();
  const Clock::time_point thawed = Clock::now();
  watcher.await(raw::Type::beat);
  EXPECT_LT(Clock::now() - thawed, interval * 3 / 4);
  peer.link().send("done");
}

TEST(PeerTimeout, ABadValueIsRefused) {
  const std::initializer_list<std::chrono::milliseconds> outside{-1ms, 99ms, 24h + 1ms};
  for (const std::chrono::milliseconds timeout : outside) {
    expect_unusable(Context({.peer_timeout = timeout}), {"peer_timeout"});
  }
  EXPECT_TRUE(is_ok(Context({.peer_timeout = 100ms}).status()));
  EXPECT_TRUE(is_ok(Context({.peer_timeout = 24h}).status()));
}

TEST(PeerTimeout, ABadVariableIsRefused) {
  isolated([] {},
           [] {
             for (const char* value : {"soon", "-1", "0.01", "5x", "nan", "inf", "1e30"}) {
               SCOPED_TRACE(value);
               ::setenv("TENSORWIRE_PEER_TIMEOUT", value, 1);
               expect_unusable(Context(), {"TENSORWIRE_PEER_TIMEOUT"});
             }
           });
}

void outlast_the_timeout() { std::this_thread::sleep_for(short_timeout() * 5 / 2); }

class SlowButAlive : public RouteTest {};
INSTANTIATE_TEST_SUITE_P(, SlowButAlive,
                         ::testing::Values(find_route("shm", "stream"),
                                           find_route("shm", "stream", Mode::poll),
                                           find_route("tcp", "stream"),
                                           find_route("tcp", "stream", Mode::poll),
                                           find_route("tcp", "lanes")),
                         route_name);

TEST_P(SlowButAlive, APeerThatComputesWithTransfersStuckHalfWayIsNotLost) {
  const auto finish = [](Side& side, const Stuck& stuck) {
    EXPECT_TRUE(side.all_succeed({stuck[0], stuck[1]}));
    EXPECT_EQ(side.pipe().stats().fallbacks, 0U);
  };
  test::converse(
      with_timeout(route(), short_timeout()),
      [&](Side& side) { finish(side, get_stuck_near(side, [] {})); },
      [&](Side& side) {
        finish(side, get_stuck_far(side, route().mode == Mode::thread, outlast_the_timeout));
      });
}

class SlowReader : public RouteTest {};
INSTANTIATE_TEST_SUITE_P(, SlowReader,
                         ::testing::Values(find_route("shm", "auto"), find_route("tcp", "auto"),
                                           find_route("tcp", "auto", Mode::poll)),
                         route_name);

// The far side has no time-out of its own, and must still show life for the near side's.
TEST_P(SlowReader, IsNotLost) {
  const Sizes sizes{limits::max_inline_tensor_bytes};
  constexpr Seed count = 2 * limits::eager_allowance_bytes / limits::max_inline_tensor_bytes;
  test::converse(
      with_timeout(route(), short_timeout()), with_timeout(route(), 0ms),
      [&](Side& side) {
        for (Seed seed = 0; seed < count; ++seed) {
          ASSERT_TRUE(side.send(sizes, seed));
        }
      },
      [&](Side& side) {
        outlast_the_timeout();
        for (Seed seed = 0; seed < count; ++seed) {
          ASSERT_TRUE(side.receive(sizes, seed));
        }
      });
}

}  // namespace
}  // namespace tensorwire::test
