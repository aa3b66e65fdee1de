// Revoking under a peer that is frozen in mid-transfer. Both ends are in poll mode and take turns,
// so that the transfer cannot finish before the test has seen it begin.

#include "conformance/exposed.h"
#include "support/loopback.h"
#include "support/peer.h"

#ifdef __SANITIZE_THREAD__
extern "C" void AnnotateIgnoreReadsBegin(const char* file, int line);
extern "C" void AnnotateIgnoreReadsEnd(const char* file, int line);
#endif

namespace tensorwire::test {
namespace {

constexpr std::size_t frozen_pieces = 64;
constexpr Seed old_content = 1;
constexpr Seed peers_content = 2;
constexpr Seed new_content = 3;

/// More than can be in flight at once.
std::size_t frozen_size(const Route& route) {
  if (route.channel.name == "gpudirect") {
    return 4 * mib;  // A rail has fewer slots than there are pieces.
  }
  return route.channel.name == "cuda_ipc" ? 48 * mib : route.gpu != nullptr ? 24 * mib : 12 * mib;
}

ContextOptions polled_options(Route route) {
  route.mode = Mode::poll;
  ContextOptions options = route.options();
  options.log_level = LogLevel::error;
  // Taking a key away from a transfer fails its rail, and the frames then need another way.
  options.transports += options.transports == "verbs" ? ",tcp" : "";
  return options;
}

/// Whether the piece that goes first holds its part of that pattern. A worker may be writing it.
bool has_begun(const Memory& memory, Seed seed) {
#ifdef __SANITIZE_THREAD__
  AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
#endif
  const bool begun = static_cast<bool>(
      memory.slice(memory.size() - memory.size() / frozen_pieces, 64).holds(seed));
#ifdef __SANITIZE_THREAD__
  AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
#endif
  return begun;
}

/// Each piece gets the pattern from its start.
void fill_pieces(const Memory& memory, Seed seed) {
  const std::size_t each = memory.size() / frozen_pieces;
  for (std::size_t index = 0; index < frozen_pieces; ++index) {
    memory.slice(index * each, each).fill(seed);
  }
  EXPECT_TRUE(has_begun(memory, seed));
}

bool pieces_hold(const Memory& memory, Seed seed) {
  const std::size_t each = memory.size() / frozen_pieces;
  for (std::size_t index = 0; index < frozen_pieces; ++index) {
    if (!memory.slice(index * each, each).holds(seed)) {
      return false;
    }
  }
  return true;
}

void play_frozen_peer(const Route& route, bool puts, const Link& link) {
  Context context(polled_options(route));
  const Pipe pipe = context.connect(link.receive());
  const ExposureToken token = *ExposureToken::parse(pipe.read_descriptor(patiently())->metadata());
  require(pipe.read({}), "reading the token");
  const Memory memory = Allocator(context, route.gpu).make(route.channel.source, token.length());
  fill_pieces(memory, peers_content);
  require(pipe.write({"ready"}, patiently()), "write");
  static_cast<void>(link.receive());

  const Pending call;
  if (puts) {
    pipe.put(token, backwards(memory, frozen_pieces, from), call.callback());
  } else {
    pipe.get(token, backwards(memory, frozen_pieces, into), call.callback());
  }
  do {
    require(context.poll().status(), "poll");
    link.send(call.done() ? "done" : has_begun(memory, old_content) ? "begun" : "turned");
  } while (link.receive() == "turn");

  EXPECT_TRUE(eventually([&] { return context.poll(check_interval()).ok() && call.done(); }));
  // A device or a NIC may have finished by itself while the revocation waited for it.
  EXPECT_TRUE(is_one_of(call.wait(), {Code::revoked, Code::ok}));
  EXPECT_TRUE(puts || !call.wait() || pieces_hold(memory, old_content));
  EXPECT_FALSE(route.gpu == nullptr && route.transport.name != "verbs" && call.wait())
      << "it was not revoked in mid-transfer";
  const PutPiece again = from(memory);
  EXPECT_TRUE(fails_with(pipe.put(token, {&again, 1}, patiently()), Code::revoked));
  EXPECT_TRUE(is_ok(pipe.write({"resumed"}, patiently())));
  EXPECT_TRUE(is_ok(pipe.close(patiently())));
}

void revoke_under_a_frozen_peer(const Route& route, bool puts) {
  if (const std::string obstacle = route.obstacle(); !obstacle.empty()) {
    GTEST_SKIP() << obstacle;
  }
  Peer peer(route.channel.same_process ? Peer::Place::thread : Peer::Place::process,
            [&](const Link& link) { play_frozen_peer(route, puts, link); });
  Context context(polled_options(route));
  const Listener listener = *context.listen("127.0.0.1:0");
  peer.link().send(listener.address());
  const Pipe pipe = *listener.accept(patiently());
  const Exposable owned(context, route, frozen_size(route));
  fill_pieces(owned.memory, old_content);
  const ExposureToken token = *pipe.expose(owned.region, {.writable = true});
  require(pipe.write({token.bytes()}, patiently()), "sending the token");
  require(pipe.read_descriptor(patiently()).status(), "waiting for the peer");

  ASSERT_TRUE(eventually([&] {
    peer.link().send("turn");
    const std::string progress = peer.link().receive();
    require(context.poll().status(), "poll");
    return progress != "turned" || has_begun(owned.memory, peers_content);
  }));
  // A thread that waits for its next note is as good as frozen.
  if (!route.channel.same_process) {
    peer.freeze();
  }
  ASSERT_TRUE(is_ok(pipe.revoke(token, patiently())));
  ASSERT_TRUE(is_ok(pipe.read({}, patiently()))) << "a stuck put must not hold up a message";
  fill_pieces(owned.memory, new_content);
  if (!route.channel.same_process) {
    peer.thaw();
  }
  peer.link().send("resume");

  EXPECT_EQ(pipe.read_descriptor(patiently())->metadata().text(), "resumed");
  require(pipe.read({}), "read");
  EXPECT_TRUE(fails_with(pipe.read_descriptor(patiently()).status(), Code::closed));
  EXPECT_TRUE(pieces_hold(owned.memory, new_content));
}

TEST_P(OneSided, NewContentSurvivesAWriterThatWasFrozenInMidPut) {
  revoke_under_a_frozen_peer(route(), true);
}

TEST_P(OneSided, NewContentIsNeverGivenToAReaderThatWasFrozenInMidGet) {
  revoke_under_a_frozen_peer(route(), false);
}

}  // namespace
}  // namespace tensorwire::test
