// A server among strangers, liars and peers without its secret, and with too few descriptors.

#include <algorithm>
#include <random>
#include <thread>
#include <utility>

#include "scenarios/raw_peer.h"
#include "scenarios/served.h"
#include "scenarios/shortage.h"
#include "support/peer.h"
#include "support/sanitizers.h"

namespace tensorwire::test {
namespace {

using raw::Connection;
using raw::pack;
using raw::Type;
using raw::words;

constexpr const char* secret = "correct horse battery staple";
const std::string nonce = raw::field(5, std::string(32, 'n'));

Verdict is_breach(const Status& status, Words cause) {
  return fails_with(status, Code::protocol_error, cause);
}

TEST(Strangers, OtherProtocolsAreDroppedAndLeaveNothingBehind) {
  Served served;
  std::string noise(4096, '\0');
  std::generate(noise.begin(), noise.end(),
                [random = std::mt19937(1)]() mutable { return static_cast<char>(random()); });
  const std::string tls_hello("\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", 11);
  for (const std::string& opening : {std::string("GET / HTTP/1.1\r\n\r\n"), tls_hello + noise,
                                     noise, "TNSRLANE" + noise, "TNSRLANE" + words(0, 0, 0)}) {
    const Connection stranger(served.address);
    stranger.send(opening);
    EXPECT_EQ(stranger.receive_to_end(), "");
  }
  EXPECT_TRUE(served.log.lines(LogLevel::warning).empty()) << served.log.text();

  const std::size_t before = heap_bytes();
  for (int round = 0; round < 200; ++round) {
    Connection(served.address).send(std::string_view("TNSRWI").substr(0, round % 2 * 6));
    const Connection stranger(served.address);
    stranger.send(round % 2 == 0
                      ? "TNSRWIRE" + pack(0x10001, ~0U)
                      : raw::hello() + pack(raw::Header{Type::control, raw::tcp, 0, ~0U}));
    stranger.receive_to_end();
  }
  EXPECT_LT(heap_bytes(), before + mib);
}

TEST(Strangers, SilentOnesAreBoundedAndARealClientGetsIn) {
  constexpr std::size_t most_kept = 256;
  for (const std::size_t count : {200, 600}) {
    Served served;
    const std::size_t before = heap_bytes();
    std::vector<Connection> silent;
    while (silent.size() < count) {
      silent.emplace_back(served.address);
    }
    // It is behind them all in the kernel's queue.
    EXPECT_TRUE(served.lets_a_client_in());
    const auto kept = std::count_if(silent.begin(), silent.end(), [](const Connection& one) {
      return !raw::is_readable(one.socket(), {});
    });
    EXPECT_TRUE(count < most_kept ? std::cmp_equal(kept, count) : std::cmp_less(kept, most_kept))
        << kept << " of " << count;
    EXPECT_FALSE(raw::is_readable(silent.back().socket(), {})) << "the oldest go first";
    EXPECT_LT(heap_bytes(), before + most_kept * 128 * kib);
  }
}

TEST(Versions, WithNoneInCommonBothEndsNameBoth) {
  Served served;
  const Connection newer(served.address);
  newer.send(raw::hello(0, "", {7, 9}));
  EXPECT_EQ(newer.receive_to_end().substr(0, 12), "TNSRWIRE" + pack(0x10001));
  EXPECT_TRUE(eventually([&] { return !served.log.lines(LogLevel::warning).empty(); }));
  EXPECT_TRUE(contains(served.log.text(), {"7 to 9", "1 to 1"}));

  const raw::Port port;
  const Pipe pipe = served.ends.client_context.connect(port.address());
  const Connection server = port.accept();
  server.send(raw::hello(0, "", {7, 9}));
  EXPECT_TRUE(fails_with(pipe.wait_connected(patiently()), Code::incompatible_version,
                         {port.address(), "7 to 9", "1 to 1"}));
}

TEST(Versions, ANewerPeerGetsWhatBothKnowAndTheBeatsItAsksFor) {
  Served served;
  const Connection newer(served.address);
  newer.send(raw::hello(1U << 30, raw::field(77, "new") + raw::field(4, pack(100)), {1, 9}));
  newer.receive_hello();
  newer.accept(raw::tcp);
  newer.accept(raw::inlined);
  const Pipe pipe = served.accept();
  EXPECT_TRUE(is_ok(pipe.write({"old"}, patiently())));
  EXPECT_EQ(newer.await(Type::message).body, pack(3) + "old");
  EXPECT_EQ(newer.receive(16), '\x0d' + std::string(15, '\0'));
}

class Liar : public ::testing::Test {
 protected:
  static constexpr std::size_t rings_bytes = 4096 + 4 * mib;

  // Its tokens are all zeros, as new memory is.
  Connection pass_rings(const File& rings) {
    Connection liar(served.address);
    liar.greet(1U << raw::link | 1U << raw::shm);
    liar.open_link();
    liar.await(Type::control, raw::shm);
    liar.pass(words(raw::shm, 0), rings);
    liar.control(raw::shm, 0, words(0, 0));
    liar.accept(raw::shm);
    return liar;
  }

  /// Passes a region, and offers 200 bytes of it.
  Connection offer_region(const File& region, std::uint64_t offset) {
    Connection liar(served.address);
    liar.greet(1U << raw::link | 1U << raw::mapped);
    liar.open_link();
    liar.await(Type::control, raw::mapped);
    liar.pass(words(raw::mapped, 0), raw::make_memfd(16));
    liar.control(raw::mapped, 0);
    liar.control(raw::mapped, 0, words(0, 0));
    liar.accept(raw::mapped);
    pipe = served.accept();
    liar.pass(words(raw::mapped, 1), region);
    const std::string head = pack(0, 200ULL, '\0', raw::mapped, '\x10') + words(1, offset);
    liar.send(raw::frame({Type::message, raw::tcp, 3, 0, 1ULL << 32 | head.size()}, head));
    return liar;
  }

  Status read_offer() {
    const Result<Descriptor> descriptor = pipe.read_descriptor(patiently());
    const Buffer buffer{memory.data(), 200};
    return descriptor ? pipe.read({&buffer, 1}, patiently()) : descriptor.status();
  }

  /// The listener offers `memory` on two lanes. Gives the ticket and the answer of set 1.
  std::string ask_for_lanes(const Connection& liar) {
    liar.greet(1U << raw::lanes);
    liar.control(raw::lanes, 1, pack(2, 1));
    liar.accept(raw::lanes);
    pipe = served.accept();
    const Tensor tensor{memory.data(), memory.size()};
    pipe.write({.tensors = {&tensor, 1}}, (written = {}).callback());
    liar.await(Type::message);
    liar.control(raw::lanes, 2);
    return liar.await(Type::control, raw::lanes).body.substr(8);
  }

  std::string memory = std::string(mib, 'x');
  Served served{{.transports = "auto", .channels = "auto"}};
  Pipe pipe;
  Pending written;
};

TEST_F(Liar, MemoryThatCouldShrinkOrIsTooSmallIsRefused) {
  EXPECT_TRUE(
      pass_rings(raw::make_memfd(rings_bytes, 0)).is_failed_with(Code::protocol_error, {"sealed"}));
  EXPECT_TRUE(pass_rings(raw::make_memfd(4096)).is_failed_with(Code::protocol_error, {"4096"}));
  for (const auto& [page, cause] :
       {std::pair(raw::make_memfd(4096, 0), "sealed"),
        std::pair(raw::make_memfd(8), "another size"), std::pair(raw::open_socket(), "memfd")}) {
    Connection liar(served.address);
    liar.greet(1U << raw::link);
    liar.offer_link(page);
    EXPECT_TRUE(liar.is_failed_with(Code::protocol_error, {cause}));
  }
  const File region = raw::make_memfd(4096, 0);
  const Connection liar = offer_region(region, 0);
  checked(::ftruncate(region.fd(), 0), "ftruncate");
  EXPECT_TRUE(is_breach(read_offer(), {"sealed"}));
}

TEST_F(Liar, APacketThatOverrunsItsRingEndsThatPipe) {
  const File rings = raw::make_memfd(rings_bytes);
  raw::write_at(rings, 4096, pack(2 << 20, 1));
  const Connection liar = pass_rings(rings);
  pipe = served.accept();
  liar.send(raw::frame({Type::move, raw::shm}));
  EXPECT_TRUE(is_breach(pipe.read_descriptor(patiently()).status(), {"overruns"}));
}

TEST_F(Liar, AReaderAheadOfTheWriterEndsThatPipe) {
  const File rings = raw::make_memfd(rings_bytes);
  raw::write_at(rings, 384, words(gib));
  const Connection liar = pass_rings(rings);
  pipe = served.accept();
  EXPECT_TRUE(is_breach(pipe.write({memory}, patiently()), {"never written"}));
}

TEST_F(Liar, ARangeMustLieInItsRegion) {
  const File region = raw::make_memfd(4096);
  raw::write_at(region, 4095, "!");
  const Connection honest = offer_region(region, 4096 - 200);
  EXPECT_TRUE(is_ok(read_offer()));
  EXPECT_EQ(memory.substr(199, 2), "!x");
  for (const std::uint64_t offset : {4096ULL - 199, 1ULL << 63, ~0ULL - 200, ~0ULL - 100}) {
    const Connection liar = offer_region(region, offset);
    EXPECT_TRUE(is_breach(read_offer(), {})) << offset;
  }
}

TEST_F(Liar, OnlyTheTicketOpensALaneAndOnlyOnce) {
  const Connection peer(served.address);
  const std::string invitation = ask_for_lanes(peer);
  const std::string ticket = invitation.substr(0, 16);
  const Connection lane(served.address);
  lane.send("TNSRLANE" + ticket + words(0));
  EXPECT_EQ(lane.receive(16), invitation.substr(16));

  std::string forged = ticket;
  forged.back() ^= 1;
  for (const std::string& claim :
       {forged + words(1), invitation.substr(16) + words(1), ticket + words(0), ticket + words(2),
        ticket + words(1ULL << 32)}) {
    const Connection stranger(served.address);
    stranger.send("TNSRLANE" + claim);
    EXPECT_EQ(stranger.receive_to_end(), "");
  }
  peer.control(raw::lanes, 4, words(1, 0, 0, mib - 3, 3));
  EXPECT_EQ(lane.receive(3), "xxx");
  peer.send(raw::frame({Type::done}));
  EXPECT_TRUE(is_ok(written.wait()));

  pipe.abort();
  EXPECT_EQ(lane.receive_to_end(), "");
  const Connection late(served.address);
  late.send("TNSRLANE" + ticket + words(1));
  EXPECT_EQ(late.receive_to_end(), "");
}

TEST_F(Liar, BadLanesFramesEndThatPipe) {
  const auto step = [](std::uint64_t number, const std::string& body) {
    return raw::frame({.type = Type::control, .path = raw::lanes, .argument = number}, body);
  };
  // A pull is the set, the lane, the handle, the offset and the length.
  const std::string good_pull = step(4, words(1, 0, 0, 0, 1));
  std::string flood;
  while (flood.size() <= 64 * good_pull.size()) {
    flood += good_pull;
  }
  for (const auto& [lie, cause] : std::vector<std::pair<std::string, const char*>>{
           {step(1, pack(2, 1)), "out of turn"},
           {step(3, words(2, 0, 0, 0, 0)), "malformed"},
           {step(4, words(1, 0, 0, 0)), "malformed"},
           {step(5, "cut"), "malformed"},
           {step(99, words(1)), "malformed"},
           {step(4, words(1, 2, 0, 0, 1)), "not offered"},
           {step(4, words(1, 0, 7, 0, 1)), "not offered"},
           {step(4, words(1, 0, 0, mib, 1)), "not offered"},
           {step(4, words(1, 0, 0, 2, ~0ULL)), "not offered"},
           {good_pull + raw::frame({Type::done}), "still receiving"},
           {flood, "unanswered"}}) {
    const Connection liar(served.address);
    ask_for_lanes(liar);
    liar.send(lie);
    EXPECT_TRUE(is_breach(written.wait(), {cause}));
  }
  const Connection greedy(served.address);
  greedy.greet(1U << raw::lanes);
  greedy.control(raw::lanes, 1, pack(17, 1));
  EXPECT_TRUE(greedy.is_failed_with(Code::protocol_error, {"17 lanes"}));
}

TEST(Secret, AWrongOrMissingOneFailsAndSaysWhichButNeverWhat) {
  for (const auto& [servers, clients, cause] : {std::array{secret, "correct horse", "is wrong"},
                                                {secret, "", "this end has none"},
                                                {"", secret, "the peer has none"}}) {
    Served served({.secret = servers});
    Context client(logging_to(served.log, {.secret = clients}));
    const Status status = client.connect(served.address, patiently()).write({"in"}, patiently());
    EXPECT_TRUE(fails_with(status, Code::unauthenticated, {served.address, cause}));
    EXPECT_TRUE(eventually([&] {
      return std::ranges::any_of(served.log.lines(LogLevel::warning), [](const std::string& line) {
        return contains(line, {"secret"});
      });
    }));
    EXPECT_FALSE(contains(status.message() + served.log.text(), {"horse"}));
  }
}

TEST(Secret, ComesFromTheEnvironmentUnlessTheOptionGivesOne) {
  with_variable("TENSORWIRE_SECRET", secret, [] {
    Served served;
    Context same({.secret = secret});
    const Pipe pipe = same.connect(served.address);
    EXPECT_TRUE(carries(pipe, served.accept()));
    Context other({.log_level = LogLevel::off, .secret = "another"});
    EXPECT_TRUE(fails_with(other.connect(served.address).wait_connected(patiently()),
                           Code::unauthenticated, {"is wrong"}));
  });
}

TEST(Secret, NeverCrossesTheWireAndAReplayedProofFails) {
  Served served({.transports = "tcp", .secret = secret});
  const raw::Port tap;
  const Pipe pipe = served.ends.client_context.connect(tap.address());
  const std::array<Connection, 2> ends{tap.accept(), Connection(served.address)};
  const Pending connected;
  const Pending accepted;
  pipe.wait_connected(connected.callback());
  served.ends.listener.accept(accepted.callback<Result<Pipe>>());
  std::array<std::string, 2> heard;
  ASSERT_TRUE(eventually([&] {
    for (const std::size_t from : {0, 1}) {
      std::array<char, 4096> bytes{};
      const ssize_t count =
          ::recv(ends[from].socket().fd(), bytes.data(), bytes.size(), MSG_DONTWAIT);
      const std::string_view piece(bytes.data(), std::max<ssize_t>(count, 0));
      heard[from] += piece;
      ends[1 - from].send(piece);
    }
    return connected.done() && accepted.done();
  }));
  ASSERT_TRUE(is_ok(accepted.wait()));
  EXPECT_FALSE(contains(heard[0] + heard[1] + served.log.text(), {"horse"}));

  const Connection false_client(served.address);
  false_client.send(heard[0]);
  EXPECT_TRUE(contains(false_client.receive_to_end(), {"secret is wrong"}));
  const Pipe misled = served.ends.client_context.connect(tap.address());
  const Connection false_server = tap.accept();
  false_server.send(heard[1]);
  EXPECT_TRUE(fails_with(misled.wait_connected(patiently()), Code::unauthenticated));
}

TEST(Secret, AReflectedProofFails) {
  Context client({.log_level = LogLevel::off, .secret = secret});
  const raw::Port port;
  const Pipe pipe = client.connect(port.address());
  pipe.write({"private"}, Pending().callback());
  const Connection mirror = port.accept();
  mirror.send(mirror.receive_hello());
  const raw::Frame proof = mirror.receive_frame();
  ASSERT_EQ(proof.type, Type::proof);
  mirror.send(raw::frame(proof, proof.body));
  EXPECT_TRUE(fails_with(pipe.wait_connected(patiently()), Code::unauthenticated));
  EXPECT_EQ(mirror.receive_frame().type, Type::fail);
  EXPECT_EQ(mirror.receive_to_end(), "");
}

TEST(Secret, NothingIsAcceptedOrOfferedBeforeTheProof) {
  Served served({.secret = secret});
  for (std::uint8_t type = 0; type <= 16; ++type) {
    const Connection stranger(served.address);
    stranger.send(raw::hello(~0U, nonce) + raw::frame({Type{type}, raw::tcp, 12, 0, 4}));
    stranger.receive_hello();
    const raw::Frame first = stranger.receive_frame();
    EXPECT_TRUE(first.type == Type::fail && first.flags == 12) << +type << ": " << first.body;
    EXPECT_EQ(stranger.receive_to_end(), "");
  }
}

/// The other end is a process with descriptors to spare. It is told "accept", an address to dial,
/// or "again" for its first pipe, and then sends a tensor from a new region.
class NoDescriptors : public ::testing::Test {
 protected:
  /// Enough for every trial.
  static constexpr std::size_t plenty = 8;

  static void obey(const Link& link) {
    Context far({.transports = "shm,tcp", .channels = "auto", .log_level = LogLevel::off});
    const Listener listener = *far.listen("127.0.0.1:0");
    link.send(listener.address());
    std::vector<Pipe> pipes;
    for (std::string note; !(note = link.receive(patience()).value()).empty();) {
      if (note != "again") {
        pipes.push_back(note == "accept" ? *listener.accept(patiently()) : far.connect(note));
      }
      const Memory source(*far.allocate(mib));
      source.fill(1);
      const Tensor tensor = source.tensor();
      const Pipe& pipe = note == "again" ? pipes.front() : pipes.back();
      require(pipe.write({.tensors = {&tensor, 1}}, patiently()), "write");
    }
  }

  void SetUp() override {
    if (TENSORWIRE_TEST_ASAN) {
      GTEST_SKIP() << "UndefinedBehaviorSanitizer needs descriptors to check a virtual call";
    }
    peer.emplace(Peer::Place::process, obey);
    far_address = peer->link().receive();
    peer->link().send("accept");
    ASSERT_TRUE(receives(context.connect(far_address)));
  }
  void TearDown() override { peer.reset(); }

  /// It keeps the pipe, so that no descriptor comes free later.
  Verdict receives(const Pipe& pipe) {
    pipes.push_back(pipe);
    const Memory memory = Memory::on_heap(mib);
    const Buffer buffer = memory.buffer();
    const Result<Descriptor> descriptor = pipe.read_descriptor(patiently());
    const Status status = descriptor ? pipe.read({&buffer, 1}, patiently()) : descriptor.status();
    return status ? memory.holds(1) : is_ok(status);
  }

  void expect_fallbacks(const std::function<Pipe()>& make_pipe) {
    for (std::size_t spare = 1; spare <= plenty; ++spare) {
      const Shortage shortage(spare);
      EXPECT_TRUE(receives(make_pipe())) << spare;
      const Path shm = find_path(pipes.back().paths(), "shm");
      EXPECT_TRUE(shm.active ? spare > 1 : spare < plenty && contains(shm.reason, {"open files"}))
          << spare << ": " << shm.reason;
    }
  }

  std::optional<Peer> peer;
  std::string far_address;
  Log log;
  Context context{logging_to(log, {.transports = "shm,tcp", .channels = "auto"})};
  std::vector<Pipe> pipes;
};

TEST_F(NoDescriptors, AtConnectOnlyTheNewPipeFailsOrFallsBack) {
  {
    const Shortage shortage(0);
    EXPECT_TRUE(fails_with(context.connect(far_address).wait_connected(patiently()),
                           Code::resource_exhausted, {"ulimit -n"}));
  }
  expect_fallbacks([&] {
    peer->link().send("accept");
    return context.connect(far_address);
  });
}

TEST_F(NoDescriptors, AtAcceptTheClientWaitsAndNothingSpins) {
  const TemporaryFolder folder;
  for (const std::string& address : {std::string("127.0.0.1:0"), "unix:" + folder.path("socket")}) {
    const Listener listener = *context.listen(address);
    {
      const Shortage shortage(0);
      peer->link().send(listener.address());
      ASSERT_TRUE(eventually([&] {
        return contains(log.text(), {listener.address() + ": new connections must wait"});
      }));
      EXPECT_LT(core_share([] { std::this_thread::sleep_for(std::chrono::milliseconds(200)); }),
                0.2);
    }
    EXPECT_TRUE(receives(*listener.accept(patiently())));
    expect_fallbacks([&] {
      peer->link().send(listener.address());
      return *listener.accept(patiently());
    });
  }
}

TEST_F(NoDescriptors, ARegionThatCannotBePassedComesAnotherWay) {
  const Pipe pipe = pipes.front();
  const auto mapped_bytes = [&] { return find_channel(pipe.stats(), "mapped").bytes_received; };
  {
    const Shortage shortage(0);
    peer->link().send("again");
    EXPECT_TRUE(receives(pipe));
  }
  EXPECT_EQ(mapped_bytes(), mib);
  peer->link().send("again");
  EXPECT_TRUE(receives(pipe));
  EXPECT_EQ(mapped_bytes(), 2 * mib);
}

}  // namespace
}  // namespace tensorwire::test
