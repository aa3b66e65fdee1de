#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstddef>
#include <limits>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "support/memory.h"
#include "tensorwire/context.h"

namespace tensorwire::test {

struct TransportRow {
  /// In the names of tests.
  std::string_view label;
  /// For `ContextOptions::transports`.
  std::string_view name = label;
  /// To listen on. A bare "unix:" gets a temporary path.
  std::string_view address = "127.0.0.1:0";
};

struct ChannelRow {
  /// For `ContextOptions::channels`.
  std::string_view name;
  /// In the names of tests.
  std::string_view label = name;
  /// The memory that it sends from, and that it receives into.
  MemoryKind source = MemoryKind::heap;
  MemoryKind destination = MemoryKind::heap;
  std::size_t max_tensor_bytes = std::numeric_limits<std::size_t>::max();
  /// Whether every tensor leaves before the peer reads.
  bool eager = false;
  /// Whether the peer must be a thread of this process.
  bool same_process = false;
  /// The channel that naming this one permits too.
  std::string_view carrier{};
  /// Whether it makes connections of its own, which it cannot to a "unix:" address.
  bool dials = false;
  /// Whether `stream` is chosen before it.
  bool fallback = false;
};

/// One way to connect two contexts: a row of each table in route.cpp, and a mode.
struct Route {
  TransportRow transport;
  ChannelRow channel;
  Mode mode = Mode::thread;
  RdmaOptions rdma{};
  /// Where memory of the device kinds lives.
  Accelerator* gpu = nullptr;
  /// How many of its stream schedules a repeatable test runs under.
  std::size_t schedules = 1;
  std::optional<std::chrono::milliseconds> peer_timeout{};

  [[nodiscard]] bool automatic() const { return channel.name == "auto"; }
  /// A modest tensor length whose write waits for the reader, unless the channel is eager.
  [[nodiscard]] std::size_t bulk_size() const;
  /// A tensor length that takes many chunks, or the most that the channel carries.
  [[nodiscard]] std::size_t huge_size() const;
  [[nodiscard]] ContextOptions options() const;
  /// Why this host cannot take the route, or an empty string.
  [[nodiscard]] std::string obstacle() const;
};

void PrintTo(const Route& route, std::ostream* out);
/// Such as "shm_stream_poll".
std::string route_name(const ::testing::TestParamInfo<Route>& info);

/// The route with these rows.
Route find_route(std::string_view transport_label, std::string_view channel_name,
                 Mode mode = Mode::thread);
/// Every transport with every channel, short of those that need RDMA. Each transport and each
/// channel meets both modes.
std::vector<Route> every_route();
/// Those of them with automatic choice of channel: every transport in both modes.
std::vector<Route> automatic_routes();

/// Emulated RDMA is slow, so these are few: the transport and the channel, in a mode each.
std::vector<Route> rdma_routes();
/// Those, and the routes that differ from them only in how the bytes are delivered.
std::vector<Route> rdma_delivery_routes();

}  // namespace tensorwire::test
