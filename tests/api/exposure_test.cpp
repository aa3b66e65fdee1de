// Exposures: their arguments, their tokens and their lifetime. The conformance suite moves the
// bytes.

#include <sys/mman.h>

#include <array>
#include <cerrno>
#include <limits>
#include <string>
#include <vector>

#include "support/loopback.h"

namespace tensorwire::test {
namespace {

/// Gets the whole exposure, and checks it for the seed's pattern.
Verdict exposure_holds(const Pipe& reader, const ExposureToken& token, Seed seed) {
  const Memory copy = Memory::on_heap(token.length());
  const std::array pieces{GetPiece{0, copy.buffer().data, copy.size()}};
  const Status status = reader.get(token, pieces, patiently());
  return status ? copy.holds(seed) : is_ok(status);
}

TEST(Expose, NeedsAPipeAndARegionOfItsContext) {
  Loopback loop;
  const Region region = *loop.server_context.allocate(64);
  EXPECT_TRUE(fails_with(Pipe().expose(region).status(), Code::invalid_argument, {"Pipe"}));
  EXPECT_TRUE(fails_with(loop.server.expose({}).status(), Code::invalid_argument, {"region"}));
  EXPECT_TRUE(
      fails_with(loop.client.expose(region).status(), Code::invalid_argument, {"own context"}));
  EXPECT_TRUE(carries(loop.client, loop.server));
}

TEST(Expose, TakesOnlyARangeOfTheRegion) {
  constexpr std::size_t most = std::numeric_limits<std::size_t>::max();
  Loopback loop;
  const Region region = *loop.server_context.allocate(64);
  for (const ExposeOptions& bad : std::vector<ExposeOptions>{
           {64}, {65}, {most}, {0, 0}, {0, 65}, {1, 64}, {64, 1}, {2, most}, {most, 2}}) {
    EXPECT_TRUE(
        fails_with(loop.server.expose(region, bad).status(), Code::invalid_argument, {"range"}))
        << bad.offset;
  }
  EXPECT_EQ(loop.server.expose(region)->length(), 64U);
  EXPECT_EQ(loop.server.expose(region, {.offset = 63})->length(), 1U);
  EXPECT_EQ(loop.server.expose(region, {.offset = 8, .length = 16})->length(), 16U);
}

TEST(Expose, StopsAtTheLimitUntilOneIsRevoked) {
  Loopback loop;
  const Region region = *loop.server_context.allocate(64);
  Memory(region).fill(1);
  Result<ExposureToken> token = loop.server.expose(region);
  for (std::size_t count = 1; count < limits::max_exposures && token; ++count) {
    token = loop.server.expose(region);
  }
  ASSERT_TRUE(is_ok(token.status()));
  EXPECT_TRUE(fails_with(loop.server.expose(region).status(), Code::resource_exhausted, {"16384"}));
  ASSERT_TRUE(is_ok(loop.server.revoke(*token, patiently())));
  ASSERT_TRUE(eventually([&] { return (token = loop.server.expose(region)).ok(); }));
  EXPECT_TRUE(exposure_holds(loop.client, *token, 1));
}

TEST(Expose, MayComeBeforeThePipeHasConnected) {
  // In poll mode nothing connects until a call waits.
  Context owner({.mode = Mode::poll});
  Loopback loop;
  const Region region = *owner.allocate(4 * kib);
  Memory(region).fill(1);
  const Pipe pipe = owner.connect(loop.listener.address());
  const Result<ExposureToken> token = pipe.expose(region);
  ASSERT_TRUE(is_ok(token.status()));
  ASSERT_TRUE(is_ok(pipe.wait_connected(patiently())));

  const Pipe reader = *loop.listener.accept(patiently());
  const Memory copy = Memory::on_heap(region.size());
  const Pending get;
  reader.get(*token, std::array{GetPiece{0, copy.buffer().data, copy.size()}}, get.callback());
  EXPECT_TRUE(eventually([&] { return owner.poll() && get.done(); }));
  EXPECT_TRUE(is_ok(get.wait()));
  EXPECT_TRUE(copy.holds(1));
}

TEST(Exposure, RevokedBeforeThePipeHasConnectedIsKnownAsRevoked) {
  Context owner({.mode = Mode::poll});
  Loopback loop;
  const Pipe pipe = owner.connect(loop.listener.address());
  const ExposureToken token = *pipe.expose(*owner.allocate(kib));
  pipe.revoke(token, nullptr);
  ASSERT_TRUE(is_ok(pipe.write({token.bytes()}, patiently())));

  const Pipe reader = *loop.listener.accept(patiently());
  ASSERT_TRUE(is_ok(reader.read_descriptor(patiently()).status()));
  EXPECT_TRUE(fails_with(reader.get(token, {}, patiently()), Code::revoked));
}

TEST(Exposure, KeepsItsRegionUntilItIsRevoked) {
  // So large that no later mapping fills all of its place.
  constexpr std::size_t size = 32 * mib;
  Loopback loop;
  Region region = *loop.server_context.allocate(size);
  const auto is_unmapped = [data = region.data()] {
    return ::msync(data, size, MS_ASYNC) != 0 && errno == ENOMEM;
  };
  Memory(region).slice(0, 4 * kib).fill(1);
  const ExposureToken token = *loop.server.expose(region, {.length = 4 * kib});
  region = Region();
  ASSERT_TRUE(carries(loop.server, loop.client));
  EXPECT_TRUE(exposure_holds(loop.client, token, 1));
  EXPECT_FALSE(is_unmapped());
  EXPECT_TRUE(is_ok(loop.server.revoke(token, patiently())));
  EXPECT_TRUE(eventually(is_unmapped));
}

TEST(Exposure, IsRevokedOnlyByThePipeThatMadeIt) {
  Loopback loop;
  const Region region = *loop.server_context.allocate(64);
  Memory(region).fill(1);
  const ExposureToken token = *loop.server.expose(region);
  EXPECT_TRUE(fails_with(loop.client.revoke(token, patiently()), Code::invalid_argument));
  EXPECT_TRUE(fails_with(loop.server.revoke({}, patiently()), Code::invalid_argument));
  EXPECT_TRUE(exposure_holds(loop.client, token, 1));
}

TEST(ExposureToken, ParsesItsOwnBytesAndNoOtherCount) {
  Loopback loop;
  const ExposureToken token = *loop.server.expose(*loop.server_context.allocate(100));
  const std::string bytes(token.bytes().text());
  const Result<ExposureToken> parsed = ExposureToken::parse(bytes);
  ASSERT_TRUE(is_ok(parsed.status()));
  EXPECT_TRUE(*parsed == token && *parsed != ExposureToken());
  EXPECT_EQ(parsed->length(), 100U);
  for (const std::string& bad : {std::string(), bytes.substr(1), bytes + 'x'}) {
    EXPECT_TRUE(fails_with(ExposureToken::parse(bad).status(), Code::invalid_argument, {"32"}));
  }
}

TEST(Pieces, MergeOnlyIfAdjacentAtBothEnds) {
  // A piece of this size goes inline, and two together do not. So the counts show a merge.
  constexpr std::size_t size = limits::max_inline_tensor_bytes;
  const ContextOptions options{.transports = "tcp", .channels = "inline,stream"};
  Loopback loop(options, options);
  const Region region = *loop.server_context.allocate(3 * size);
  const ExposureToken token = *loop.server.expose(region, {.writable = true});
  const Memory source = Memory::on_heap(3 * size);
  const auto put_two = [&](std::size_t from, std::size_t to, Seed seed) {
    const Memory first = source.slice(0, size);
    const Memory second = source.slice(from, size);
    first.fill(seed);
    second.fill(seed + 1);
    const std::array pieces{PutPiece{0, first.tensor().data, size},
                            PutPiece{to, second.tensor().data, size}};
    EXPECT_TRUE(is_ok(loop.client.put(token, pieces, patiently())));
    EXPECT_TRUE(carries(loop.client, loop.server));
    EXPECT_TRUE(Memory(region).slice(0, size).holds(seed));
    EXPECT_TRUE(Memory(region).slice(to, size).holds(seed + 1));
    return find_channel(loop.client.stats(), "stream").bytes_sent;
  };
  EXPECT_EQ(put_two(size + 1, size, 10), 0U);
  EXPECT_EQ(put_two(size, size + 1, 20), 0U);
  EXPECT_EQ(put_two(size, size, 30), 2 * size);
}

}  // namespace
}  // namespace tensorwire::test
