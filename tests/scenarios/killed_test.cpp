// Peers that are killed, at each step of a pipe's life.

#include <array>
#include <chrono>
#include <thread>
#include <vector>

#include "support/loopback.h"
#include "support/peer.h"
#include "support/side.h"
#include "support/system.h"

namespace tensorwire::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// One end, in poll mode, of a pipe's whole life: connect, a message each way, and close.
class Exchange {
 public:
  Exchange(const Route& route, bool closes)
      : closes_(closes), sizes_{8, route.bulk_size()}, context_(quiet(route.options())) {
    source_ = Allocator(context_).make(route.channel.source, sizes_, 1);
    destination_ = Allocator(context_).make(route.channel.destination, sizes_, scribble);
    listener_ = *context_.listen("127.0.0.1:0");
  }
  ~Exchange() { context_.close(); }

  Context& context() { return context_; }
  [[nodiscard]] const Listener& listener() const { return listener_; }
  [[nodiscard]] bool waiting() const { return pending_ > 0; }
  /// How each call ended.
  [[nodiscard]] const std::vector<Status>& outcomes() const { return outcomes_; }

  void dial(const std::string& address) { start(context_.connect(address)); }
  void accept() {
    listener_.accept([this](const Result<Pipe>& pipe) {
      if (pipe) {
        start(*pipe);
      }
    });
  }
  void turn() { require(context_.poll(check_interval()).status(), "poll"); }

 private:
  static ContextOptions quiet(ContextOptions options) {
    options.mode = Mode::poll;
    options.log_level = LogLevel::off;
    return options;
  }

  void start(const Pipe& pipe) {
    pipe_ = pipe;
    pending_ = closes_ ? 2 : 3;
    pipe_.write({{}, tensors_of(source_)}, [this](const Status& status) { end(status); });
    pipe_.read_descriptor([this](const Result<Descriptor>& descriptor) {
      if (!descriptor) {
        end(descriptor.status());
        return;
      }
      pipe_.read(buffers_of(destination_), [this](const Status& status) {
        EXPECT_TRUE(!status || holds(destination_, 1));
        end(status);
      });
    });
    if (!closes_) {
      pipe_.read_descriptor([this](const Result<Descriptor>& none) { end(none.status()); });
    }
  }

  void end(const Status& status) {
    outcomes_.push_back(status);
    EXPECT_GE(--pending_, 0) << "a callback fired twice";
    if (closes_ && pending_ == 0) {
      pipe_.close(nullptr);
    }
  }

  const bool closes_;
  const Sizes sizes_;
  int pending_ = 0;
  std::vector<Status> outcomes_;
  Payload source_;
  Payload destination_;
  Context context_;
  Listener listener_;
  Pipe pipe_;
};

// Turns its loop once for each note, so that the test decides how far it has come when it dies.
void play_victim(const Route& route, bool dials, const Link& link) {
  Exchange victim(route, true);
  link.send(victim.listener().address());
  const std::string address = link.receive();
  dials ? victim.dial(address) : victim.accept();
  while (!link.receive().empty()) {
    victim.turn();
    link.send("turned");
  }
}

// Gives whether the pipe had come to its orderly end before the victim died.
bool survive_a_kill(const Route& route, bool victim_dials, std::size_t turns) {
  Peer peer(Peer::Place::process,
            [&](const Link& link) { play_victim(route, victim_dials, link); });
  Exchange survivor(route, false);
  Context other({.transports = std::string(route.transport.name),
                 .channels = std::string(route.channel.name)});
  const Pipe bystander = other.connect(survivor.listener().address());
  const Pipe to_bystander = *survivor.listener().accept(patiently());
  require(to_bystander.write({"before"}, patiently()), "a write to the bystander");
  require(bystander.read_descriptor(patiently()).status(), "the bystander's read");
  require(bystander.read({}), "the bystander's read");
  const std::size_t descriptors = open_descriptors();

  const std::string address = peer.link().receive();
  peer.link().send(survivor.listener().address());
  victim_dials ? survivor.accept() : survivor.dial(address);
  survivor.turn();
  for (std::size_t turn = 0; turn < turns; ++turn) {
    peer.link().send("turn");
    static_cast<void>(peer.link().receive());
    survivor.turn();
  }
  const bool finished = !survivor.outcomes().empty() && !survivor.waiting();

  peer.kill();
  const Clock::time_point killed = Clock::now();
  EXPECT_TRUE(eventually([&] {
    survivor.turn();
    return !survivor.waiting();
  }));
  EXPECT_LT(Clock::now() - killed, a_moment());
  for (const Status& status : survivor.outcomes()) {
    EXPECT_TRUE(finished ? is_one_of(status, {Code::ok, Code::closed})
                         : is_one_of(status, {Code::ok, Code::closed, Code::peer_lost}));
  }
  EXPECT_TRUE(eventually([&] {
    survivor.turn();
    return open_descriptors() <= descriptors;
  })) << open_descriptors()
      << " descriptors are open, and before there were " << descriptors;

  EXPECT_TRUE(is_ok(bystander.write({"after"}, patiently())));
  EXPECT_TRUE(is_ok(to_bystander.read_descriptor(patiently()).status()));
  EXPECT_EQ(to_bystander.stats().errors + bystander.stats().errors, 0U);
  return finished;
}

void kill_at_each_step(const Route& route, bool victim_dials) {
  if (const std::string obstacle = route.obstacle(); !obstacle.empty()) {
    GTEST_SKIP() << obstacle;
  }
  // Many times what a pipe's life takes.
  constexpr std::size_t most_turns = 200;
  for (std::size_t turns = 0; !::testing::Test::HasFailure(); ++turns) {
    SCOPED_TRACE("killed after " + std::to_string(turns) + " turns");
    ASSERT_LT(turns, most_turns);
    if (survive_a_kill(route, victim_dials, turns)) {
      return;
    }
  }
}

class KilledDialler : public RouteTest {};
INSTANTIATE_TEST_SUITE_P(, KilledDialler,
                         ::testing::Values(find_route("shm", "inline", Mode::poll),
                                           find_route("shm", "mapped", Mode::poll),
                                           find_route("tcp", "stream", Mode::poll),
                                           find_route("tcp", "lanes", Mode::poll)),
                         route_name);

TEST_P(KilledDialler, AtEachStepCostsItsPipeAndNothingElse) { kill_at_each_step(route(), true); }

class KilledListener : public RouteTest {};
INSTANTIATE_TEST_SUITE_P(, KilledListener,
                         ::testing::Values(find_route("shm", "stream", Mode::poll),
                                           find_route("shm", "cma", Mode::poll),
                                           find_route("tcp", "inline", Mode::poll),
                                           find_route("tcp", "lanes", Mode::poll)),
                         route_name);

TEST_P(KilledListener, AtEachStepCostsItsPipeAndNothingElse) { kill_at_each_step(route(), false); }

}  // namespace
}  // namespace tensorwire::test
