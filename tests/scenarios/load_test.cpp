// A call's cost does not grow with the calls beside it: in a queue, on a long link, or on a pipe
// that sends heartbeats.

#include <netinet/tcp.h>

#include <algorithm>
#include <ctime>
#include <stop_token>
#include <thread>

#include "scenarios/raw_peer.h"
#include "support/loopback.h"
#include "support/peer.h"

namespace tensorwire::test {
namespace {

// The least processor time that cancelling a batch from the middle of so long a queue takes.
std::clock_t cost_of_cancelling(std::size_t queued) {
  constexpr std::size_t batches = 5;
  constexpr std::size_t batch = 100;
  std::size_t cancelled = 0;
  Loopback ends({.mode = Mode::poll});
  const std::string allowance(limits::eager_allowance_bytes, 'm');
  require(ends.client.write({allowance}, patiently()), "write");
  std::vector<std::stop_source> stops(queued);
  for (const std::stop_source& stop : stops) {
    ends.client.write({}, [&](const Status&) { ++cancelled; }, {patience(), stop.get_token()});
  }
  require(ends.client_context.poll().status(), "poll");

  std::vector<std::clock_t> costs;
  while (costs.size() < batches) {
    const std::clock_t start = std::clock();
    for (std::size_t count = 0; count < batch; ++count) {
      const std::size_t before = cancelled;
      stops[queued / 2 + before].request_stop();
      while (cancelled == before) {
        require(ends.client_context.poll().status(), "poll");
      }
    }
    costs.push_back(std::clock() - start);
  }
  ends.client.abort();
  return std::ranges::min(costs);
}

TEST(SlowQueue, CancellingOneWriteCostsTheSameHoweverManyAreQueued) {
  // A scan would cost 100 times as much in the longer queue.
  EXPECT_LT(cost_of_cancelling(100'000), 10 * cost_of_cancelling(1000));
}

/// A link between two contexts in poll mode that holds all bytes until both have nothing more to
/// send, and so counts crossings where a long link would cost time.
class CountingLink {
 public:
  CountingLink()
      : listener_(*contexts_[1].listen("127.0.0.1:0")),
        near_(contexts_[0].connect(port_.address())) {
    eventually_polling([&] { return raw::is_readable(port_.socket(), std::chrono::seconds(0)); });
    sockets_.push_back(port_.accept());
    sockets_.emplace_back(listener_.address());
    for (const raw::Connection& connection : sockets_) {
      const int on = 1;
      ::setsockopt(connection.socket().fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    }
    listener_.accept([this](const Result<Pipe>& pipe) { far_ = *pipe; });
    crossings_until([&] { return static_cast<bool>(far_); });
  }

  [[nodiscard]] const Pipe& near() const { return near_; }
  [[nodiscard]] const Pipe& far() const { return far_; }

  std::size_t crossings_until(const std::function<bool()>& condition) {
    std::size_t crossings = 0;
    eventually_polling([&] {
      if (!exchange() && (!held_[0].empty() || !held_[1].empty())) {
        std::swap(held_, released_);
        ++crossings;
      }
      return condition();
    });
    return crossings;
  }

 private:
  static ContextOptions options() {
    return {.mode = Mode::poll, .transports = "tcp", .channels = "inline,stream"};
  }

  void eventually_polling(const std::function<bool()>& condition) {
    const bool met = eventually([&] {
      // Several turns, since one may end with work left and nothing sent.
      for (int turn = 0; turn < 8; ++turn) {
        for (Context& context : contexts_) {
          require(context.poll().status(), "poll");
        }
      }
      return condition();
    });
    if (!met) {
      throw std::runtime_error("gave up waiting on the link");
    }
  }

  /// Takes what each end has sent, and delivers what has crossed. False if there was neither.
  bool exchange() {
    bool busy = false;
    std::vector<char> block(mib);
    for (std::size_t end = 0; end < 2; ++end) {
      const int fd = sockets_[end].socket().fd();
      for (ssize_t size = 0; (size = ::recv(fd, block.data(), block.size(), MSG_DONTWAIT)) > 0;) {
        held_[1 - end].append(block.data(), static_cast<std::size_t>(size));
        busy = true;
      }
      if (std::string& due = released_[end]; !due.empty()) {
        const ssize_t size = ::send(fd, due.data(), due.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
        due.erase(0, static_cast<std::size_t>(std::max<ssize_t>(size, 0)));
        busy = true;
      }
    }
    return busy;
  }

  const raw::Port port_;
  std::vector<raw::Connection> sockets_;
  /// By the end that they go to.
  std::array<std::string, 2> held_;
  std::array<std::string, 2> released_;
  std::array<Context, 2> contexts_{Context(options()), Context(options())};
  Listener listener_;
  Pipe near_;
  Pipe far_;
};

TEST(LongLink, PendingWritesAndReadsOfLargeMessagesShareTheirRoundTrips) {
  constexpr std::size_t count = 50;
  const Memory source = Memory::on_heap(limits::max_inline_tensor_bytes + kib);
  const Memory destination = Memory::on_heap(source.size());
  source.fill(1);
  const Tensor tensor = source.tensor();
  const Buffer buffer = destination.buffer();
  std::size_t succeeded = 0;
  const auto tally = [&](const auto& outcome) { succeeded += outcome.ok() ? 1 : 0; };
  CountingLink link;
  for (std::size_t index = 0; index < count; ++index) {
    link.near().write({{}, {&tensor, 1}}, tally);
    link.far().read_into({&buffer, 1}, tally);
  }
  // One message at a time would take two crossings for each.
  EXPECT_LT(link.crossings_until([&] { return succeeded == 2 * count; }), count / 2);
  EXPECT_TRUE(destination.holds(1));
  link.near().abort();
  link.far().abort();
}

TEST(Heartbeats, AreNotSentWhileMessagesAre) {
  // They then come at this interval.
  constexpr std::uint32_t timeout_ms = 200;
  constexpr std::chrono::nanoseconds interval(1 << 25);
  constexpr int intervals = 12;
  Context context({.log_level = LogLevel::off});
  const Listener listener = *context.listen("127.0.0.1:0");
  const raw::Connection peer(listener.address());
  peer.greet(0, raw::field(4, raw::pack(timeout_ms)));
  const Pipe pipe = *listener.accept(patiently());
  peer.await(raw::Type::beat);

  // A beat is in order after a gap between messages, which a busy machine can make.
  int needless = 0;
  auto last_write = std::chrono::steady_clock::now() - interval;
  for (const auto end = last_write + intervals * interval; last_write < end;) {
    const auto before = std::exchange(last_write, std::chrono::steady_clock::now());
    require(pipe.write({}, patiently()), "write");
    int beats = 0;
    for (raw::Type type{}; type != raw::Type::message;) {
      type = peer.receive_frame().type;
      beats += type == raw::Type::beat ? 1 : 0;
    }
    needless += std::chrono::steady_clock::now() - before < interval / 2 ? beats : 0;
    std::this_thread::sleep_for(interval / 32);
  }
  EXPECT_LT(needless, intervals / 3);
  peer.await(raw::Type::beat);
  pipe.abort();
}

// How long it takes to write once to each of many pipes, whose peers ask for this time-out.
std::chrono::nanoseconds time_to_write_to_each(std::size_t count, std::uint32_t timeout_ms) {
  Context context({.log_level = LogLevel::off, .peer_timeout = std::chrono::milliseconds(0)});
  const Listener listener = *context.listen("127.0.0.1:0");
  std::vector<raw::Connection> peers;
  std::vector<Pipe> pipes;
  while (peers.size() < count) {
    // All in one piece, so that the handshakes overlap.
    peers.emplace_back(listener.address())
        .send(raw::hello(0, raw::field(4, raw::pack(timeout_ms))) +
              raw::frame({.type = raw::Type::verdict, .path = raw::tcp, .flags = 1}) +
              raw::frame({.type = raw::Type::verdict, .path = raw::inlined, .flags = 1}));
  }
  while (pipes.size() < count) {
    pipes.push_back(*listener.accept(patiently()));
  }
  peers.front().receive_hello();
  std::vector<std::chrono::nanoseconds> times;
  while (times.size() < 5) {
    if (timeout_ms != 0) {
      peers.front().await(raw::Type::beat);
    }
    const auto start = std::chrono::steady_clock::now();
    for (const Pipe& pipe : pipes) {
      require(pipe.write({}, patiently()), "write");
    }
    times.push_back(std::chrono::steady_clock::now() - start);
  }
  return std::ranges::min(times);
}

TEST(SlowHeartbeats, OfThousandsOfPipesHoldUpNoCall) {
  constexpr std::size_t count = 3000;
  isolated(
      [] { allow_descriptors(3 * count); },
      [] { EXPECT_LT(time_to_write_to_each(count, 200), 10 * time_to_write_to_each(count, 0)); });
}

}  // namespace
}  // namespace tensorwire::test
