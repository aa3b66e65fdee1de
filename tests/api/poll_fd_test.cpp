// A context in poll mode inside the user's own loop, which polls only when the descriptor says so.

#include <poll.h>
#include <sched.h>

#include <thread>

#include "support/loopback.h"
#include "support/route.h"
#include "support/system.h"

namespace tensorwire::test {
namespace {

class PollFd : public ::testing::TestWithParam<Route> {
 protected:
  void SetUp() override {
    if (const std::string obstacle = GetParam().obstacle(); !obstacle.empty()) {
      GTEST_SKIP() << obstacle;
    }
    const std::string bound = listener.address();
    // A name, so that the answer comes from another thread.
    pipe = context.connect("localhost" + bound.substr(bound.rfind(':')));
    const Pending connected;
    const Pending accepted;
    pipe.wait_connected(connected.callback());
    listener.accept([this, done = accepted.callback()](const Result<Pipe>& far) mutable {
      peer = *far;
      done(Status());
    });
    require(run_until(connected), "connect");
    require(accepted.wait(), "accept");
  }

  static ContextOptions options(Mode mode) {
    ContextOptions made = GetParam().options();
    made.mode = mode;
    made.peer_timeout = std::chrono::seconds(0);
    return made;
  }
  [[nodiscard]] bool is_readable(std::chrono::milliseconds within) const {
    pollfd entry{.fd = fd, .events = POLLIN, .revents = 0};
    return ::poll(&entry, 1, static_cast<int>(within.count())) == 1;
  }
  Status run_until(const Pending& call) {
    while (!call.done()) {
      if (!is_readable(patience())) {
        throw std::runtime_error("a call is pending, and the descriptor does not wake the loop");
      }
      require(context.poll().status(), "poll");
    }
    return call.wait();
  }
  /// Gives how many polls it took for the descriptor to stay quiet.
  int settle() {
    int polls = 0;
    for (; polls < 1000 && is_readable(std::chrono::milliseconds(20)); ++polls) {
      require(context.poll().status(), "poll");
    }
    return polls;
  }

  Context far{options(Mode::thread)};
  Context context{options(Mode::poll)};
  const int fd = *context.poll_fd();
  const Listener listener = *far.listen("127.0.0.1:0");
  Pipe pipe;
  Pipe peer;
};
INSTANTIATE_TEST_SUITE_P(, PollFd,
                         ::testing::Values(find_route("shm", "stream"), find_route("shm", "mapped"),
                                           find_route("tcp", "stream"), find_route("tcp", "lanes")),
                         route_name);

TEST_P(PollFd, CarriesMessagesBothWaysAndThenCloses) {
  for (const std::size_t size : {std::size_t{8}, 8 * mib}) {
    const Payload source = Allocator(context).make(GetParam().channel.source, {size}, size);
    const Payload middle = Allocator(far).make(GetParam().channel.source, {size}, scribble);
    const Payload back = Allocator(context).make(MemoryKind::heap, {size}, scribble);
    const Pending written;
    const Pending returned;
    peer.read_descriptor([&](const Result<Descriptor>&) {
      peer.read(buffers_of(middle), [&](const Status&) {
        peer.write({{}, tensors_of(middle)}, nullptr);
      });
    });
    pipe.write({{}, tensors_of(source)}, written.callback());
    pipe.read_descriptor(
        [&](const Result<Descriptor>&) { pipe.read(buffers_of(back), returned.callback()); });
    EXPECT_TRUE(is_ok(run_until(returned)));
    EXPECT_TRUE(is_ok(run_until(written)));
    EXPECT_TRUE(holds(back, size));
    EXPECT_TRUE(eventually([&] { return peer.stats().queued_messages == 0; }));
  }
  const Pending closed;
  pipe.close(closed.callback());
  EXPECT_TRUE(is_ok(run_until(closed)));
}

TEST_P(PollFd, IsQuietWhileIdleAndWakesForAMessageAfterABlockingCall) {
  const Pending message;
  pipe.read_descriptor(message.callback<Result<Descriptor>>());
  require(pipe.write({"blocking"}, patiently()), "write");
  EXPECT_LT(settle(), 20);
  require(peer.write({"wake up"}, patiently()), "write");
  EXPECT_TRUE(is_ok(run_until(message)));
  EXPECT_EQ(*context.poll_fd(), fd);
}

TEST_P(PollFd, WakesForADeadlineAndForAnotherThreadsStopRequest) {
  const Pending timed;
  pipe.read_descriptor(timed.callback<Result<Descriptor>>(), briefly());
  EXPECT_TRUE(fails_with(run_until(timed), Code::timed_out));

  std::stop_source source;
  const Pending stopped;
  pipe.read_descriptor(stopped.callback<Result<Descriptor>>(), {.stop = source.get_token()});
  EXPECT_LT(settle(), 20);
  const std::jthread other([&] { source.request_stop(); });
  EXPECT_TRUE(fails_with(run_until(stopped), Code::cancelled));
}

TEST_P(PollFd, WakesForEachCallbackOfAnotherThreadsCalls) {
  // On one core, the loop's thread runs as soon as it is woken, while the caller is still inside.
  cpu_set_t usual;
  cpu_set_t one;
  checked(::sched_getaffinity(0, sizeof usual, &usual), "sched_getaffinity");
  CPU_ZERO(&one);
  CPU_SET(::sched_getcpu(), &one);
  checked(::sched_setaffinity(0, sizeof one, &one), "sched_setaffinity");
  for (int round = 0; round < 50; ++round) {
    const Pending write;
    const std::jthread other([&] { pipe.write({}, write.callback()); });
    EXPECT_TRUE(is_ok(run_until(write)));
  }
  checked(::sched_setaffinity(0, sizeof usual, &usual), "sched_setaffinity");
}

TEST_P(PollFd, StaysQuietWhileAnotherThreadIsInABlockingCall) {
  const Pending timed;
  pipe.read_descriptor(timed.callback<Result<Descriptor>>(), briefly());
  const std::jthread other([&] { EXPECT_TRUE(is_ok(pipe.read_descriptor(patiently()).status())); });
  EXPECT_TRUE(fails_with(timed.wait(), Code::timed_out));
  // It may be readable for as long as the other thread is awake.
  EXPECT_TRUE(eventually([&] { return settle() == 0; }));
  require(peer.write({"enough"}, patiently()), "write");
}

TEST(PollFdOfAContext, NeedsPollModeAndAnOpenContext) {
  EXPECT_TRUE(fails_with(Context().poll_fd().status(), Code::invalid_argument, {"Mode::poll"}));
  Context context({.mode = Mode::poll});
  context.close();
  EXPECT_TRUE(fails_with(context.poll_fd().status(), Code::closed));
}

}  // namespace
}  // namespace tensorwire::test
