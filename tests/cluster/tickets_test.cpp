#include <future>

#include "support/ranks.h"

namespace tensorwire::test {
namespace {

struct Tickets : testing::Test {
  static constexpr std::size_t size = std::size_t{16} << 20;

  Context near;
  Context far;
  const Node owner = *Node::open(near);
  const Node other = *Node::open(far);
  std::vector<char> source = std::vector<char>(size, 'a');
  std::vector<char> landing = std::vector<char>(size);
  const std::array<Tensor, 1> tensors{Tensor{source.data(), size, "weights"}};
  const std::array<Buffer, 1> buffers{Buffer{landing.data(), size}};
};

TEST_F(Tickets, AreFetchedAgainAndAgainThoughTheyOverlapARegionAndEachOther) {
  const Region region = *near.register_memory(source.data(), size / 2);
  const std::string ticket = *owner.publish({"step 7", tensors});
  const std::string twin = *owner.publish({"", tensors});
  for (int round = 0; round < 3; ++round) {
    landing.back() = 0;
    EXPECT_EQ(other.fetch(ticket, buffers, patiently())->metadata().text(), "step 7");
    EXPECT_TRUE(landing == source);
  }
  EXPECT_TRUE(is_ok(owner.withdraw(ticket)));
  EXPECT_TRUE(fails_with(other.fetch(ticket, buffers).status(), Code::revoked));
  std::promise<Status> fetched;
  other.fetch(twin, buffers,
              [&](const Result<Descriptor>& got) { fetched.set_value(got.status()); });
  EXPECT_TRUE(is_ok(fetched.get_future().get()));
  EXPECT_TRUE(is_ok(owner.withdraw(twin)));
}

TEST_F(Tickets, AreWithdrawnWithoutTheHelpOfAFetchThatHasBegun) {
  const std::string ticket = *owner.publish({.tensors = tensors});
  const Fetch fetch = *other.begin_fetch(ticket, patiently());
  EXPECT_EQ(fetch.descriptor().tensors()[0].name, "weights");
  EXPECT_TRUE(fails_with(fetch.read({}), Code::invalid_argument, {"0 buffers"}));
  EXPECT_TRUE(is_ok(owner.withdraw(ticket)));
  source = {};
  EXPECT_TRUE(fails_with(fetch.read(buffers, patiently()), Code::revoked));
  EXPECT_TRUE(fails_with(fetch.read(buffers), Code::invalid_argument, {"has been read"}));
}

TEST_F(Tickets, CarryTiesToOneBufferOrToTwo) {
  const std::array tied{tensors[0], Tensor{.data = source.data(), .length = size, .tied_to = 0}};
  const std::string ticket = *owner.publish({.tensors = tied});
  EXPECT_EQ(other.fetch(ticket, std::array{buffers[0], buffers[0]})->tensors()[1].tied_to, 0U);
  std::vector<char> second(size);
  EXPECT_TRUE(
      is_ok(other.fetch(ticket, std::array{buffers[0], Buffer{second.data(), size}}).status()));
  EXPECT_TRUE(landing == source && second == source);
  EXPECT_TRUE(is_ok(owner.withdraw(ticket)));
  const std::array false_tie{tensors[0],
                             Tensor{.data = landing.data(), .length = size, .tied_to = 0}};
  EXPECT_TRUE(
      fails_with(owner.publish({.tensors = false_tie}).status(), Code::invalid_argument, {"tied"}));
}

TEST_F(Tickets, EndWithTheirNodeOrItsContext) {
  const std::string ticket = *owner.publish({.tensors = tensors});
  const Fetch fetch = *other.begin_fetch(ticket, patiently());
  owner.close();
  near.close();
  EXPECT_TRUE(is_ok(owner.withdraw(ticket)));
  EXPECT_FALSE(fetch.read(buffers, patiently()).ok());
  EXPECT_TRUE(
      fails_with(other.fetch(ticket, buffers).status(), Code::unreachable, {"a fetch from"}));
  EXPECT_TRUE(
      fails_with(Node().fetch(ticket, buffers).status(), Code::invalid_argument, {"empty"}));
  EXPECT_TRUE(fails_with(Fetch().read(buffers), Code::invalid_argument, {"empty"}));
}

}  // namespace
}  // namespace tensorwire::test
