#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "tensorwire/group.h"
#include "workload.h"

namespace tensorwire::perf {

struct PerfOptions {
  /// A server's address. Without one, a peer is started.
  std::optional<std::string> connect{};
  /// How long it is tried. This lets a script start the server and the client together, and still
  /// fails soon on a wrong address.
  double wait_seconds = 3;
  std::vector<Test> tests = {Test::latency, Test::bandwidth};
  /// In place of those, and among this many ranks: by default 2.
  std::optional<GroupCall::Kind> collective{};
  std::optional<std::size_t> ranks{};
  /// If empty, a sweep.
  std::vector<std::size_t> sizes{};
  std::size_t tensors = 1;
  /// If empty, the environment decides.
  std::string transport{};
  std::string channel{};
  /// By default the heap, unless the channel needs a region or a GPU.
  std::optional<Memory> memory{};
  /// The far end's. By default, as this end's.
  std::optional<Memory> peer_memory{};
  Mode mode = Mode::thread;
  /// For each row. With it, the whole default sweep ends in about 10 s.
  double seconds = 0.4;
  bool pin = false;
  bool cold = false;
  bool verify = false;
  bool json = false;
};

/// `tensorwire perf`.
void run_perf(const PerfOptions& options);

}  // namespace tensorwire::perf
