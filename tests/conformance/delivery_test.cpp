// Messages arrive whole and in order, by the path that was named.

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "conformance/conformance.h"

namespace tensorwire::test {
namespace {

// From none to four tensors, of a few bytes up to 64 KiB.
Sizes assorted_sizes(Seed seed) {
  Sizes sizes;
  for (Seed index = 0; index < seed % 5; ++index) {
    sizes.push_back((seed * 7919 + index * 104'729) % (Seed{16} << (seed + index) % 13));
  }
  return sizes;
}

TEST_P(Delivery, MessagesArriveWholeAndInOrderInBothDirectionsAtOnce) {
  const auto exchange = [](Side& side) {
    const Seed count = scaled(route().schedules == 1 ? 200 : 15);
    std::vector<Operation> writes;
    for (Seed seed = 0; seed < count; ++seed) {
      writes.push_back(side.write(assorted_sizes(seed), seed));
    }
    for (Seed seed = 0; seed < count; ++seed) {
      ASSERT_TRUE(side.receive(assorted_sizes(seed), seed));
    }
    EXPECT_TRUE(side.all_succeed(writes));
  };
  converse_repeatedly(exchange, exchange);
}

TEST_P(Delivery, SizesAroundEveryBoundaryArrive) {
  Sizes sizes;
  for (const std::size_t boundary : {std::size_t{1}, 4 * kib, 32 * kib, 256 * kib, mib}) {
    for (const std::size_t size : {boundary - 1, boundary, boundary + 1}) {
      sizes.push_back(std::min(size, route().channel.max_tensor_bytes));
    }
  }
  sizes.push_back(route().huge_size());
  converse_repeatedly(
      [&](Side& side) {
        for (const std::size_t size : sizes) {
          ASSERT_TRUE(side.send({size}, size));
        }
      },
      [&](Side& side) {
        for (const std::size_t size : sizes) {
          ASSERT_TRUE(side.receive({size}, size));
        }
      });
}

TEST_P(Delivery, OddlyAlignedTensorsArriveAndTheirNeighboursAreUntouched) {
  const Sizes sizes{1, 7, 4 * kib + 3, route().bulk_size()};
  const Sizes skews{1, 3, 63, 4 * kib - 1};
  converse_repeatedly(
      [&](Side& side) {
        for (const std::size_t size : sizes) {
          for (const std::size_t skew : skews) {
            const Memory tensor = side.source({skew + size}, scribble)[0].slice(skew, size);
            tensor.fill(skew);
            ASSERT_TRUE(is_ok(side.wait(side.write_from({tensor}, skew))));
          }
        }
      },
      [&](Side& side) {
        for (const std::size_t size : sizes) {
          for (const std::size_t skew : skews) {
            const std::size_t margin = skew + 2;
            const Memory whole = side.destination({size + 2 * margin})[0];
            const Payload margins{whole.slice(0, margin), whole.slice(margin + size, margin)};
            const Payload target{whole.slice(margin, size)};
            fill(margins, scribble);
            ASSERT_TRUE(is_ok(side.next().status()));
            ASSERT_TRUE(is_ok(side.pipe().read(buffers_of(target), patiently())));
            EXPECT_TRUE(holds(target, skew));
            EXPECT_TRUE(holds(margins, scribble));
          }
        }
      });
}

TEST_P(Delivery, EmptyMessagesAndEmptyTensorsArrive) {
  converse_repeatedly(
      [](Side& side) {
        EXPECT_TRUE(is_ok(side.pipe().write({}, patiently())));
        const Tensor null_tensor{};
        EXPECT_TRUE(is_ok(side.pipe().write({"1", {&null_tensor, 1}}, patiently())));
        EXPECT_TRUE(side.send({0, 100, 0, 0, 5, 0}, 2));
      },
      [](Side& side) {
        const Result<Descriptor> empty = side.next();
        ASSERT_TRUE(is_ok(empty.status()));
        EXPECT_TRUE(empty->metadata().empty());
        EXPECT_TRUE(empty->tensors().empty());
        EXPECT_TRUE(is_ok(side.pipe().read({}, patiently())));

        EXPECT_TRUE(describes(*side.next(), {0}, 1));
        const Buffer null_buffer{};
        EXPECT_TRUE(is_ok(side.pipe().read({&null_buffer, 1}, patiently())));
        EXPECT_TRUE(side.receive({0, 100, 0, 0, 5, 0}, 2));
      });
}

TEST_P(Delivery, MetadataLargerThanTheAllowanceArrives) {
  std::string metadata("\0\xff binary\n", 10);
  metadata += "and a prime length.";
  while (metadata.size() <= limits::eager_allowance_bytes) {
    metadata.append(metadata, 0, mib / 2 - 1);
  }
  converse(
      [&](Side& side) {
        const Payload payload = side.source({1000}, 1);
        EXPECT_TRUE(is_ok(side.pipe().write({metadata, tensors_of(payload)}, patiently())));
      },
      [&](Side& side) {
        const Result<Descriptor> descriptor = side.next();
        ASSERT_TRUE(is_ok(descriptor.status()));
        EXPECT_TRUE(descriptor->metadata().text() == metadata);
        EXPECT_TRUE(side.take({1000}, 1));
      });
}

using Extents = std::vector<std::int64_t>;

struct Labels {
  std::size_t length;
  std::string name;
  std::optional<DType> dtype;
  std::optional<Extents> shape;
  std::optional<Device> target;
};

std::vector<Labels> assorted_labels(Device target) {
  return {
      {96, "layer0.weight", dtypes::float32, Extents{2, 3, 4}, target},
      {8, std::string("../\0\n\xff", 6), dtypes::int64, Extents{}, std::nullopt},
      {0, "no rows", dtypes::bfloat16, Extents{0, 7}, std::nullopt},
      {48, "vectors", DType{2, 32, 4}, std::nullopt, std::nullopt},
      {5, "", std::nullopt, std::nullopt, std::nullopt},
  };
}

void expect_labels(const TensorInfo& actual, const Labels& expected) {
  EXPECT_EQ(actual.length, expected.length);
  EXPECT_EQ(actual.name, expected.name);
  EXPECT_TRUE(actual.dtype == expected.dtype) << expected.name;
  EXPECT_TRUE(actual.target == expected.target) << expected.name;
  ASSERT_EQ(actual.shape.has_value(), expected.shape.has_value()) << expected.name;
  if (actual.shape) {
    EXPECT_TRUE(Extents(actual.shape->begin(), actual.shape->end()) == expected.shape);
  }
}

// Everything but the tensors' bytes is freed as soon as the call returns.
Operation write_labelled(Side& side, const Payload& payload) {
  const std::vector<Labels> labels = assorted_labels(payload[0].device());
  std::vector<Tensor> tensors = tensors_of(payload);
  for (std::size_t index = 0; index < labels.size(); ++index) {
    tensors[index].name = labels[index].name;
    tensors[index].dtype = labels[index].dtype;
    tensors[index].target = labels[index].target;
    if (labels[index].shape) {
      tensors[index].shape = Shape(*labels[index].shape);
    }
  }
  return side.write_message({std::string(100, 'm'), tensors});
}

TEST_P(Delivery, NamesDtypesAndShapesArriveAndOutliveTheContext) {
  const Sizes sizes{96, 8, 0, 48, 5};
  converse(
      [&](Side& side) {
        const Payload payload = side.source(sizes, 1);
        EXPECT_TRUE(is_ok(side.wait(write_labelled(side, payload))));
        EXPECT_TRUE(side.send({2000}, 2));
        side.notify();
      },
      [&](Side& side) {
        const Descriptor descriptor = *side.next();
        EXPECT_TRUE(side.take(sizes, 1));
        EXPECT_TRUE(side.receive({2000}, 2));
        side.await();
        const Device source = side.source({1}, 0)[0].device();
        side.context().close();

        EXPECT_EQ(descriptor.metadata().text(), std::string(100, 'm'));
        const std::vector<Labels> labels = assorted_labels(source);
        ASSERT_EQ(descriptor.tensors().size(), labels.size());
        EXPECT_TRUE(descriptor.tensors()[0].source == source);
        for (std::size_t index = 0; index < labels.size(); ++index) {
          expect_labels(descriptor.tensors()[index], labels[index]);
        }
      });
}

TEST_P(Delivery, WritesQueueUntilTheHandshakeHasEnded) {
  const Sizes sizes{10, route().bulk_size()};
  converse(
      [&](Side& side) {
        const std::array payloads{side.source(sizes, 1), side.source(sizes, 2)};
        const Pipe first = std::exchange(side.pipe(), side.context().connect(side.address()));
        EXPECT_TRUE(
            side.all_succeed({side.write_from(payloads[0], 1), side.write_from(payloads[1], 2)}));
      },
      [&](Side& side) {
        side.pipe() = side.another_pipe();
        EXPECT_TRUE(side.receive(sizes, 1));
        EXPECT_TRUE(side.receive(sizes, 2));
      });
}

TEST_P(Delivery, PathsGiveTheNamedPathsAndAReasonForEveryOther) {
  const auto check = [](Side& side) {
    const std::vector<Path> paths = side.pipe().paths();
    EXPECT_EQ(paths.size(), side.context().paths().size());
    for (const Path& path : paths) {
      if (path.kind == PathKind::transport) {
        EXPECT_EQ(path.active, path.name == route().transport.name) << path.name;
      } else if (!route().automatic()) {
        const ChannelRow& row = route().channel;
        EXPECT_EQ(path.active, path.name == row.name || path.name == row.carrier)
            << path.name << path.reason;
      }
      EXPECT_TRUE(path.active || !path.reason.empty()) << path.name;
    }
  };
  converse(check, check);
}

// The rails' own counters account for every byte that should have gone by RDMA.
void expect_rail_bytes(const Stats& stats, const Route& route, const ChannelStats& total) {
  const bool framed = route.transport.name == "verbs";
  const std::string_view fetcher = route.channel.name == "gpudirect" ? "gpudirect" : "verbs";
  EXPECT_EQ(!stats.rails.empty(), framed || route.channel.name == fetcher);
  const ChannelStats fetched = find_channel(stats, fetcher);
  EXPECT_EQ(over_rails(stats, &RailStats::bytes_read), fetched.bytes_received);
  const std::uint64_t sent = over_rails(stats, &RailStats::frame_bytes_sent);
  const std::uint64_t received = over_rails(stats, &RailStats::frame_bytes_received);
  if (framed) {
    EXPECT_GT(sent, total.bytes_sent - fetched.bytes_sent);
    EXPECT_GT(received, total.bytes_received - fetched.bytes_received);
    EXPECT_GT(fetched.bytes_received, 0U);
  } else {
    EXPECT_EQ(sent + received, 0U);
  }
}

// Every tensor byte is counted once, and for the route's channel if it names one.
void expect_bytes(const Stats& stats, const Route& route, std::uint64_t sent,
                  std::uint64_t received) {
  ChannelStats total;
  for (const ChannelStats& channel : stats.channels) {
    total.bytes_sent += channel.bytes_sent;
    total.bytes_received += channel.bytes_received;
  }
  const ChannelStats named = route.automatic() ? total : find_channel(stats, route.channel.name);
  EXPECT_EQ(total.bytes_sent, sent);
  EXPECT_EQ(total.bytes_received, received);
  EXPECT_EQ(named.bytes_sent, sent);
  EXPECT_EQ(named.bytes_received, received);
  EXPECT_EQ(stats.fallbacks + stats.errors + stats.queued_messages + stats.queued_bytes, 0U);
  expect_rail_bytes(stats, route, total);
}

TEST_P(Delivery, StatsShowThatTheBytesWentByTheNamedChannel) {
  const std::size_t bulk = route().bulk_size();
  converse(
      [&](Side& side) {
        ASSERT_TRUE(side.send({8, bulk}, 1));
        ASSERT_TRUE(side.send({100}, 2));
        ASSERT_TRUE(side.receive({bulk}, 3));
        const Stats stats = side.pipe().stats();
        EXPECT_EQ(stats.messages_sent, 2U);
        EXPECT_EQ(stats.messages_received, 1U);
        expect_bytes(stats, route(), bulk + 108, bulk);
        EXPECT_EQ(side.log().lines(LogLevel::warning).size(), 0U);
      },
      [&](Side& side) {
        ASSERT_TRUE(side.receive({8, bulk}, 1));
        ASSERT_TRUE(side.receive({100}, 2));
        ASSERT_TRUE(side.send({bulk}, 3));
        const Stats stats = side.pipe().stats();
        EXPECT_EQ(stats.messages_sent, 1U);
        EXPECT_EQ(stats.messages_received, 2U);
        expect_bytes(stats, route(), bulk, bulk + 108);
      });
}

TEST_P(Conformance, ReadIntoTakesEachMessageThatFitsAndLeavesOneThatDoesNot) {
  const Sizes sizes{8, 0, route().bulk_size()};
  constexpr Seed posted = 3;
  converse(
      [&](Side& side) {
        side.await();
        std::vector<Operation> writes;
        for (Seed seed = 0; seed <= posted; ++seed) {
          writes.push_back(side.write(sizes, seed));
        }
        EXPECT_TRUE(side.all_succeed(writes));
      },
      [&](Side& side) {
        std::vector<Operation> reads;
        for (Seed seed = 0; seed < posted; ++seed) {
          reads.push_back(side.read_into(sizes, seed));
        }
        side.notify();
        ASSERT_TRUE(side.all_succeed(reads));
        EXPECT_TRUE(reads[0]->rank < reads[1]->rank && reads[1]->rank < reads[2]->rank);

        for (const Sizes& misfit : {Sizes{8, 0}, Sizes{8, 1, sizes[2]}}) {
          EXPECT_TRUE(
              fails_with(side.wait(side.read_into(misfit, posted)), Code::invalid_argument));
        }
        const Payload payload = side.destination(sizes);
        EXPECT_TRUE(
            describes(*side.pipe().read_into(buffers_of(payload), patiently()), sizes, posted));
        EXPECT_TRUE(holds(payload, posted));
      });
}

TEST_P(Delivery, OneMessageMayUseSeveralChannels) {
  if (const std::string obstacle = route().obstacle(); !obstacle.empty()) {
    GTEST_SKIP() << obstacle;
  }
  // With `inline` and `stream` beside it, the channel is offered memory that it cannot carry.
  Route mixed = route();
  const std::string channels = "inline,stream," + std::string(route().channel.name);
  if (!route().automatic()) {
    mixed.channel.name = channels;
  }
  const std::size_t large = route().channel.dials ? mib : limits::max_inline_tensor_bytes + 1;
  const Sizes sizes{16, large, 0, large + 1, 24, large + 2, large + 3};
  test::converse(
      mixed,
      [&](Side& side) {
        Payload payload = side.allocator().make(MemoryKind::heap, sizes, 0);
        payload[3] = side.allocator().make(MemoryKind::allocated, sizes[3]);
        payload[5] = side.allocator().make(MemoryKind::registered, sizes[5]);
        payload[6] = side.allocator().make(route().channel.source, sizes[6]);
        fill(payload, 1);
        ASSERT_TRUE(is_ok(side.wait(side.write_from(payload, 1))));

        const Stats stats = side.pipe().stats();
        EXPECT_EQ(find_channel(stats, "inline").bytes_sent, 40U);
        // Beside `stream`, lanes are chosen only where the frames are on TCP.
        if (!route().automatic() && !route().channel.eager && !route().channel.fallback &&
            (!route().channel.dials || route().transport.name == "tcp")) {
          EXPECT_GE(find_channel(stats, route().channel.name).bytes_sent, large);
        }
      },
      [&](Side& side) {
        ASSERT_TRUE(side.receive(sizes, 1));
        EXPECT_EQ(find_channel(side.pipe().stats(), "inline").bytes_received, 40U);
      });
}

}  // namespace
}  // namespace tensorwire::test
