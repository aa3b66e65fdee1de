// A member that has joined in earnest, and then sends whatever it likes.

#include <gtest/gtest.h>
#include <unistd.h>

#include <future>
#include <random>

#include "cluster/group/meeting.h"

namespace tensorwire::cluster {
namespace {

using namespace std::chrono_literals;

/// Each field is most often one that the honest rank could take for true.
std::string make_lie(std::mt19937& random, std::vector<Tensor>& tensors, const std::byte* bytes) {
  const auto one_of = [&](std::initializer_list<std::uint64_t> values) {
    return random() % 16 == 0 ? std::uint64_t{random()} << random() % 33
                              : values.begin()[random() % values.size()];
  };
  const Header header{.type = static_cast<MessageType>(
                          one_of({0, 1, 1, 1, 2, 3, 4, 5, 6, 7, 7, 8, 9, 12, 13, random() % 16})),
                      .flags = static_cast<std::uint8_t>(one_of({0, 0, 2})),
                      .ordinal = static_cast<std::uint16_t>(one_of({0, 0, 1})),
                      .collective = static_cast<std::uint32_t>(one_of({0, 0, 0, 1})),
                      .call = random() % 3 != 0
                                  ? Signature{Kind::all_reduce, ReduceOp::sum, 2, 32, 0, 1 << 20}
                                  : Signature{.kind = Kind::send, .bytes = one_of({8, 65536})},
                      .slice = static_cast<std::uint32_t>(one_of({0, 0, 1, 3, 4})),
                      .finished = static_cast<std::uint32_t>(one_of({0, 0, 8})),
                      .number = one_of({0, 1, 2}),
                      .origin = static_cast<std::int64_t>(one_of({0, 1}))};
  std::string metadata(sizeof header, 0);
  metadata.resize(header.encode(reinterpret_cast<std::byte*>(metadata.data())));
  if (header.type >= MessageType::fault || random() % 8 == 0) {
    metadata += std::string(one_of({4, 9, 20}) % 32, static_cast<char>(one_of({0, 0, 1})));
  }
  metadata.resize(random() % 40 == 0 ? random() % metadata.size() : metadata.size());
  const bool has_tensors = header.type == MessageType::data || header.type == MessageType::eager ||
                           header.type == MessageType::payload;
  tensors.assign(one_of({has_tensors ? 1U : 0U}) % 3,
                 {.data = bytes, .length = one_of({8, 65536, 65536}) % (1 << 20)});
  return metadata;
}

TEST(LyingRank, EndsEveryCallOfTheOtherAndTouchesNothingElse) {
  const char* seeds = std::getenv("TENSORWIRE_TEST_SEEDS");
  const std::vector<std::byte> bytes(1 << 20);
  Context honest({.log_level = LogLevel::off});
  Context lying({.log_level = LogLevel::off});
  for (int seed = 0; seed < (seeds != nullptr ? std::stoi(seeds) : 300); ++seed) {
    SCOPED_TRACE(seed);
    const std::string address = "unix:" + ::testing::TempDir() + "tensorwire-lies-" +
                                std::to_string(::getpid()) + "-" + std::to_string(seed);
    auto joining = std::async(std::launch::async, [&] {
      return meet(lying, {.rank = 1, .size = 2, .rendezvous = address}, {30s});
    });
    const Group group = *Group::join(honest, {.size = 2, .rendezvous = address}, {30s});
    const Pipe pipe = joining.get()->pipes.at(0);

    std::vector<float> sum(1 << 18);
    std::vector<std::byte> small(8);
    std::vector<std::byte> large(65536);
    const std::array buffers{Buffer{sum.data(), 1 << 20}, Buffer{small.data(), 8},
                             Buffer{large.data(), 65536}};
    const Tensor sent{.data = bytes.data(), .length = bytes.size()};
    const std::array works{
        group.start(
            {.kind = Kind::all_reduce, .outputs = {&buffers[0], 1}, .dtype = dtypes::float32}),
        group.start({.kind = Kind::send, .inputs = {&sent, 1}, .rank = 1}),
        group.start({.kind = Kind::recv, .outputs = {&buffers[1], 1}, .rank = any_rank}),
        group.start({.kind = Kind::recv, .outputs = {&buffers[2], 1}, .rank = 1})};
    std::mt19937 random(seed);
    std::vector<Tensor> tensors;
    for (int count = 0; count < 12; ++count) {
      const std::string metadata = make_lie(random, tensors, bytes.data());
      static_cast<void>(pipe.write({metadata, tensors}, {30s}));
    }
    static_cast<void>(pipe.close({30s}));
    for (const Work& work : works) {
      static_cast<void>(work.wait({30s}));
      ASSERT_TRUE(work.done());
    }
    EXPECT_FALSE(works[0].wait().ok());
    EXPECT_TRUE(group.close().ok());
  }
}

}  // namespace
}  // namespace tensorwire::cluster
