#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "endpoint.h"
#include "histogram.h"
#include "payload.h"
#include "workload.h"

namespace tensorwire::perf {

/// Allows for the far end to start its driver, on a host with many GPUs and none kept ready.
inline constexpr std::chrono::seconds gpu_start_up{30};

/// One row of results.
struct Measurement {
  Workload workload{};
  std::string transport{};
  /// The channels that carried bytes, the busiest first and joined by "+"; or "none".
  std::string channel{};
  double p50_us = 0;
  double p99_us = 0;
  double gb_per_s = 0;
  double messages_per_s = 0;
  bool verified = false;
  /// What this end's RDMA rails counted during the timed run.
  std::vector<RailStats> rails{};
};

/// For `Measurement::channel`.
std::string channels_used(const Stats& before, const Stats& after);

/// Runs tests against the far end of a connected pipe.
class Client {
 public:
  /// With `cpu`, the one that this process is pinned to, the far end is asked to take another.
  explicit Client(Endpoint endpoint, std::optional<int> cpu = {});

  /// Warms up, then measures. A lost message or a wrong byte throws a `Failure`.
  Measurement measure(const Workload& workload, Clock::duration duration);

 private:
  struct Run {
    Timing timing;
    std::uint64_t messages;
  };

  Run run(const Workload& workload, Clock::duration duration);

  Endpoint endpoint_;
  std::optional<int> cpu_;
  std::optional<Payload> payload_;
  std::uint64_t next_number_ = 0;
};

}  // namespace tensorwire::perf
