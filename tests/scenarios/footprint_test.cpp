// What pipes cost in memory and descriptors: many pipes, a long backlog, many tensors, and lanes.

#include <array>
#include <chrono>
#include <thread>
#include <vector>

#include "support/loopback.h"
#include "support/peer.h"
#include "support/sanitizers.h"
#include "support/side.h"
#include "support/system.h"

namespace tensorwire::test {
namespace {

/// Runs each test in fresh processes, whose memory no earlier test has left free for reuse.
class Footprint : public RouteTest {
 protected:
  void SetUp() override {
    if (TENSORWIRE_TEST_SANITIZED) {
      GTEST_SKIP() << "a sanitizer's memory would count as the library's";
    }
  }

  static void converse(
      const Script& near, const Script& far, const std::function<void()>& prepare = [] {}) {
    isolated(prepare, [&] { RouteTest::converse(near, far); });
  }
};

const auto both_transports =
    ::testing::Values(find_route("shm", "auto"), find_route("tcp", "auto"));
INSTANTIATE_TEST_SUITE_P(, Footprint, both_transports, route_name);

class SlowFootprint : public Footprint {};
INSTANTIATE_TEST_SUITE_P(, SlowFootprint, both_transports, route_name);

TEST_P(Footprint, APipeThatHasStreamedGivesItsMemoryBackWhenIdle) {
  const auto stream = [](Side& side) {
    const Payload payload = side.source({16 * mib}, 1);
    const std::size_t resident = resident_bytes();
    for (int count = 0; count < 4; ++count) {
      const Operation write = side.start("write", [&](Callback<Status> done) {
        side.pipe().write({{}, tensors_of(payload)}, std::move(done));
      });
      ASSERT_TRUE(is_ok(side.next().status()));
      ASSERT_TRUE(is_ok(side.pipe().read(buffers_of(payload), patiently())));
      ASSERT_TRUE(is_ok(side.wait(write)));
    }
    // Of which some is code that ran for the first time.
    EXPECT_TRUE(eventually([&] { return resident_bytes() <= resident + 3 * mib / 2; }))
        << resident_bytes() - resident;
  };
  converse(stream, stream);
}

TEST_P(Footprint, AKeptDescriptorHoldsAboutItsOwnSizeWhateverCameBefore) {
  constexpr std::size_t rounds = 100;
  const std::string metadata(900'000, 'm');
  const std::vector<Tensor> tensors(3000, {.data = "x", .length = 1});
  const std::array<Message, 3> larger{
      {{metadata}, {{}, tensors}, {std::string_view(metadata).substr(0, 30'000)}}};
  converse(
      [&](Side& side) {
        std::vector<Descriptor> kept;
        kept.reserve(larger.size() * rounds);
        const std::size_t before = heap_bytes();
        while (kept.size() < larger.size() * rounds) {
          ASSERT_TRUE(is_ok(side.next().status()));
          ASSERT_TRUE(is_ok(side.pipe().discard()));
          kept.push_back(*side.next());
          ASSERT_TRUE(is_ok(side.pipe().discard()));
          ASSERT_TRUE(is_ok(side.pipe().write({}, patiently())));
        }
        // What the pool keeps for reuse goes with the context.
        side.context().close();
        EXPECT_LT(heap_bytes(), before + kept.size() * 2 * kib);
      },
      [&](Side& side) {
        for (std::size_t round = 0; round < larger.size() * rounds; ++round) {
          ASSERT_TRUE(is_ok(side.pipe().write(larger[round / rounds], patiently())));
          ASSERT_TRUE(is_ok(side.pipe().write({"small"}, patiently())));
          ASSERT_TRUE(is_ok(side.next().status()));
          ASSERT_TRUE(is_ok(side.pipe().discard()));
        }
      });
}

constexpr std::size_t many_pipes = 1000;

void allow_many_descriptors() { allow_descriptors(4 * many_pipes); }

TEST_P(SlowFootprint, AThousandIdlePipesCostThreeDescriptorsAndAMebibyteEachAtMost) {
  // Enough to touch every page of a pipe's rings and buffers.
  const Sizes sizes{limits::max_inline_tensor_bytes, route().bulk_size()};
  const auto hold_pipes = [&](Side& side, bool asks) {
    const Payload payload = side.source(sizes, 1);
    const auto send = [&] { return side.pipe().write({{}, tensors_of(payload)}, patiently()); };
    const auto receive = [&] {
      const Status status = side.next().status();
      return status ? side.pipe().read(buffers_of(payload), patiently()) : status;
    };
    const std::size_t descriptors = open_descriptors();
    const std::size_t resident = resident_bytes();
    std::vector<Pipe> pipes{side.pipe()};
    while (pipes.size() <= many_pipes) {
      side.pipe() = pipes.emplace_back(side.another_pipe());
      ASSERT_TRUE(is_ok(asks ? send() : receive()));
      ASSERT_TRUE(is_ok(asks ? receive() : send()));
    }
    side.meet();
    EXPECT_LE(open_descriptors(), descriptors + 3 * many_pipes);
    EXPECT_LE(resident_bytes(), resident + many_pipes * mib);
    for (const Pipe& pipe : pipes) {
      side.pipe() = pipe;
      ASSERT_TRUE(side.send({8}, 1));
      ASSERT_TRUE(side.receive({8}, 1));
    }
    side.meet();
  };
  converse([&](Side& side) { hold_pipes(side, true); },
           [&](Side& side) { hold_pipes(side, false); }, allow_many_descriptors);
}

// Queues 10 GiB, all from one buffer, and reads what the far side sends meanwhile.
Script flood(std::size_t tensor_bytes) {
  return [tensor_bytes](Side& side) {
    const Payload payload = side.source({tensor_bytes}, 1);
    const std::vector<Tensor> tensors = tensors_of(payload);
    const std::size_t resident = resident_bytes();
    const std::size_t count = 10 * gib / tensor_bytes;
    side.await();
    for (std::size_t index = 0; index < count; ++index) {
      side.pipe().write({"1", tensors}, [payload](const Status&) {});
    }
    side.notify();
    EXPECT_TRUE(side.receive({8}, 2));
    EXPECT_GE(side.pipe().stats().queued_bytes, 10 * gib - limits::eager_allowance_bytes);
    // A queued write costs its bookkeeping, and no copy.
    EXPECT_LE(resident_bytes(), resident + count * 2 * kib + 2 * mib);
    side.meet();
    side.await();
    side.pipe().abort();
  };
}

Script ignore_the_flood(std::size_t tensor_bytes) {
  return [tensor_bytes](Side& side) {
    // The transport's own rings or buffers, and code that runs for the first time.
    constexpr std::size_t overhead = 3 * mib / 2;
    const std::size_t resident = resident_bytes();
    side.meet();
    EXPECT_TRUE(side.send({8}, 2));
    side.await();
    // No event says that nothing more is coming.
    std::this_thread::sleep_for(patience() / 200);
    EXPECT_LE(peak_resident_bytes(), resident + limits::eager_allowance_bytes +
                                         limits::max_inline_tensor_bytes + overhead);
    side.notify();
    for (std::size_t read = 0; read < 2 * limits::eager_allowance_bytes; read += tensor_bytes) {
      ASSERT_TRUE(side.receive({tensor_bytes}, 1));
    }
    side.notify();
  };
}

TEST_P(Footprint, AReceiverThatDoesNotReadHoldsTheAllowanceOfTenGibibytesOfInlineTensors) {
  constexpr std::size_t size = limits::max_inline_tensor_bytes;
  converse(flood(size), ignore_the_flood(size));
}

TEST_P(Footprint, AReceiverThatDoesNotReadHoldsTheAllowanceOfTenGibibytesOfLargeTensors) {
  constexpr std::size_t size = 2 * limits::max_inline_tensor_bytes;
  converse(flood(size), ignore_the_flood(size));
}

// A named channel each, since a tensor costs less inline, and only so many go that way.
class TensorFootprint : public Footprint {};
INSTANTIATE_TEST_SUITE_P(, TensorFootprint,
                         ::testing::Values(find_route("shm", "inline"), find_route("shm", "mapped"),
                                           find_route("tcp", "stream")),
                         route_name);

TEST_P(TensorFootprint, GrowsLinearlyWithTheTensorsOfAMessage) {
  constexpr std::size_t few = 10'000;
  constexpr std::size_t many = 10 * few;
  constexpr std::size_t length = 8;
  // `move` sends or receives the first so many slices of the memory.
  const auto measure = [](const std::function<Status(std::size_t)>& move) {
    const std::size_t resident = resident_bytes();
    ASSERT_TRUE(is_ok(move(few)));
    const std::size_t for_few = peak_resident_bytes() - resident;
    ASSERT_TRUE(is_ok(move(many)));
    const std::size_t for_many = peak_resident_bytes() - resident;
    // An array that doubles may be half empty for one count and full for the other.
    EXPECT_LE(for_many, 2 * (many / few) * for_few);
    EXPECT_LE(for_many, many * 512);
  };
  converse(
      [&](Side& side) {
        const Memory memory = side.source({many * length}, 1)[0];
        std::vector<Tensor> tensors(many);
        for (std::size_t index = 0; index < many; ++index) {
          tensors[index] = memory.slice(index * length, length).tensor();
        }
        measure([&](std::size_t count) {
          side.meet();
          return side.pipe().write({{}, {tensors.data(), count}}, patiently());
        });
      },
      [&](Side& side) {
        const Memory memory = side.destination({many * length})[0];
        std::vector<Buffer> buffers(many);
        for (std::size_t index = 0; index < many; ++index) {
          buffers[index] = memory.slice(index * length, length).buffer();
        }
        measure([&](std::size_t count) {
          side.meet();
          const Status status = side.next().status();
          return status ? side.pipe().read({buffers.data(), count}, patiently()) : status;
        });
        EXPECT_TRUE(memory.holds(1));
      });
}

ContextOptions with_lanes(std::optional<int> lanes, LogSink sink = {}) {
  return {.transports = "tcp",
          .channels = "inline,lanes,stream",
          .log_sink = std::move(sink),
          .lanes = lanes};
}

// Both ends of each lane are in this process.
bool comes_to(std::size_t sockets_before, std::size_t lanes) {
  return eventually([&] { return open_sockets() == sockets_before + 2 * lanes; });
}

TEST(Lanes, AreMadeForTheFirstLargeTensorAndServeBothDirections) {
  const Loopback loopback(with_lanes(5), with_lanes(3));
  ASSERT_TRUE(carries(loopback.client, loopback.server));
  const std::size_t sockets = open_sockets();
  const Memory large = Memory::on_heap(8 * mib);
  // From the end that cannot dial.
  ASSERT_TRUE(carries(loopback.server, loopback.client, large));
  EXPECT_TRUE(comes_to(sockets, 3)) << open_sockets() - sockets << " sockets were opened";
  ASSERT_TRUE(carries(loopback.client, loopback.server, large));
  EXPECT_EQ(open_sockets(), sockets + 6);
  const ChannelStats lanes = find_channel(loopback.client.stats(), "lanes");
  EXPECT_EQ(lanes.bytes_sent, large.size());
  EXPECT_EQ(lanes.bytes_received, large.size());
}

TEST(Lanes, GiveWayToStreamWithOneWarningAtEachEndOnceTheListenerIsClosed) {
  std::array<Log, 2> logs;
  const Loopback loopback(with_lanes({}, logs[0].sink()), with_lanes({}, logs[1].sink()));
  loopback.listener.close();
  const Memory large = Memory::on_heap(2 * mib);
  for (int round = 0; round < 3; ++round) {
    ASSERT_TRUE(carries(loopback.client, loopback.server, large));
  }
  EXPECT_EQ(find_channel(loopback.client.stats(), "stream").bytes_sent, 3 * large.size());
  for (const Log& log : logs) {
    EXPECT_TRUE(eventually([&] { return !log.lines(LogLevel::warning).empty(); }));
    EXPECT_EQ(log.lines(LogLevel::warning).size(), 1U) << log.text();
    EXPECT_TRUE(contains(log.text(), {"lanes", "the listener must stay open"}));
  }
}

TEST(Lanes, AreNotUsedOverAUnixAddressAndPathsSayWhy) {
  const TemporaryFolder folder;
  const Loopback loopback(with_lanes({}), with_lanes({}), "unix:" + folder.path("socket"));
  EXPECT_TRUE(carries(loopback.client, loopback.server, Memory::on_heap(2 * mib)));
  const Path path = find_path(loopback.client.paths(), "lanes");
  EXPECT_FALSE(path.active);
  EXPECT_NE(path.reason, "");
}

TEST(Lanes, ACountOutsideOneToSixteenIsRefused) {
  for (const int count : {-1, 0, 17}) {
    expect_unusable(Context(with_lanes(count)), {"lanes", "16"});
  }
}

TEST(SlowLanes, AreReleasedWhenIdleAndMadeAgain) {
  const Loopback loopback(with_lanes(2), with_lanes(2));
  ASSERT_TRUE(carries(loopback.client, loopback.server));
  const std::size_t sockets = open_sockets();
  const Memory large = Memory::on_heap(8 * mib);
  ASSERT_TRUE(carries(loopback.client, loopback.server, large));
  ASSERT_TRUE(comes_to(sockets, 2));
  // Twice, since it takes up to two of the library's ten-second looks.
  EXPECT_TRUE(comes_to(sockets, 0) || comes_to(sockets, 0));
  ASSERT_TRUE(carries(loopback.server, loopback.client, large));
  EXPECT_EQ(find_channel(loopback.server.stats(), "lanes").bytes_sent, large.size());
  EXPECT_EQ(loopback.server.stats().fallbacks + loopback.client.stats().fallbacks, 0U);
}

}  // namespace
}  // namespace tensorwire::test
