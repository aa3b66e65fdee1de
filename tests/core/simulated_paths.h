#pragma once

#include <array>
#include <random>
#include <vector>

#include "core/path/channel.h"
#include "tests/core/fake_wire.h"

namespace tensorwire::detail::testing {

/// What lies between two simulated ends. Arrays go by end: the listening one, then the dialling.
struct Network {
  explicit Network(std::uint64_t seed);
  ~Network();
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  std::size_t below(std::size_t bound) { return random() % bound; }
  bool one_in(std::size_t odds) { return below(odds) == 0; }

  std::mt19937_64 random;
  /// By the end that writes.
  std::array<FakeWire, 2> socket_wires;
  std::array<FakeWire, 2> fast_wires;
  std::array<FakeTransport, 2> sockets;
  std::array<FakeTransport, 2> fast;
  std::array<bool, 2> revoked{};
  std::array<NoticeBoard, 2> boards;
  /// The memory that each key of the keyed channel opens. Null once the key has gone.
  std::vector<std::byte*> keys;
  /// A channel other than `stream` fails one slice in this many; 0 for none.
  std::size_t fetch_failure_odds = 0;
};

/// The real `inline` and `stream`; a fast transport that can fail; a channel whose receiver
/// copies from the sender's memory, late, in pieces, and not always successfully; and one that
/// reads and writes exposures by key, as a NIC does.
std::vector<PathChoice> simulated_paths();

}  // namespace tensorwire::detail::testing
