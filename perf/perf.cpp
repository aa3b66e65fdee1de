#include "perf.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "affinity.h"
#include "client.h"
#include "collectives.h"
#include "failure.h"
#include "gpus.h"
#include "output.h"
#include "paths.h"
#include "peer.h"
#include "rails.h"
#include "table.h"
#include "words.h"

namespace tensorwire::perf {
namespace {

constexpr std::size_t kib = 1024;
constexpr std::size_t mib = 1024 * kib;
constexpr std::array<std::size_t, 10> sweep = {8,         64,  512,     4 * kib,  64 * kib,
                                               256 * kib, mib, 4 * mib, 16 * mib, 64 * mib};
// Plain copies are steady, so a longer run learns no more of them.
constexpr Clock::duration max_limits_time = std::chrono::seconds(1);

// The sizes that the user gave, or as much of the sweep as suits the tensor count and the channel.
std::vector<std::size_t> sizes_for(const PerfOptions& options, const ChannelNeeds& needs) {
  if (!options.sizes.empty()) {
    return options.sizes;
  }
  const std::size_t largest =
      std::min(needs.max_tensor_bytes.value_or(sweep.back()),
               needs.max_message_bytes.value_or(sweep.back()) / options.tensors);
  return {sweep.begin(), std::upper_bound(sweep.begin() + 1, sweep.end(), largest)};
}

std::vector<Workload> plan(const PerfOptions& options) {
  const ChannelNeeds needs = needs_of(options.channel);
  if (needs.same_process && options.connect) {
    throw UsageError(fmt::format("--channel {} works within one process, so not with --connect",
                                 options.channel));
  }
  const Memory memory = options.memory.value_or(needs.least_memory());
  if (needs.region && memory != needs.least_memory()) {
    throw UsageError(fmt::format("--channel {} needs --memory region", options.channel));
  }
  if (needs.gpu && !memory.on_gpu()) {
    throw UsageError(
        fmt::format("--channel {} needs --memory cuda:N or cuda-region:N", options.channel));
  }
  std::vector<Workload> workloads;
  for (const Test test : options.tests) {
    for (const std::size_t size : sizes_for(options, needs)) {
      workloads.push_back({.test = test,
                           .size = size,
                           .tensors = options.tensors,
                           .memory = memory,
                           .cold = options.cold,
                           .verify = options.verify,
                           .far_memory = options.peer_memory});
    }
  }
  return workloads;
}

// Where this host alone rules the named path out, says so before any peer is asked.
void require_available(const Context& context, PathKind kind, std::string_view name) {
  for (const Path& path : context.paths()) {
    if (path.kind == kind && path.name == name && !path.active) {
      throw Failure(fmt::format("the {} {} is unavailable: {}", name, name_of(kind), path.reason));
    }
  }
}

void print_heading(const PerfOptions& options, const Workload& first, const Pipe& pipe) {
  const std::string memory = format_memory(first.memory) +
                             (first.far_memory ? " to " + format_memory(*first.far_memory) : "");
  print_line(fmt::format("tensorwire {} to {} at {}: {} mode, {} memory, {} {}{} a {}{}{}",
                         version(), pipe.peer_name(), pipe.peer_address(),
                         name_of(options.mode, mode_names), memory, first.tensors,
                         first.one_sided() ? "piece" : "tensor", first.tensors == 1 ? "" : "s",
                         first.one_sided() ? "call" : "message", options.pin ? ", pinned" : "",
                         options.cold ? ", cold" : ""));
  if (const std::vector<RailStats> rails = pipe.stats().rails; !rails.empty()) {
    print_line("rails: " + describe_rails(rails));
  }
  print_table_heading(options.verify, "messages/s");
}

// By the bytes in a message.
using LimitsBySize = std::map<std::size_t, CopyLimits>;

void print_limits(const Gpu& gpu, const LimitsBySize& limits) {
  const auto print = [](const std::array<std::string, 4>& cells) {
    print_line(fmt::format("{:>21} {:>13} {:>16} {:>18}", cells[0], cells[1], cells[2], cells[3]));
  };
  print_line(fmt::format("\nlimits of {} ({}), in GB/s", to_string(gpu.device), escape(gpu.name)));
  print({"message", "device copy", "pinned to host", "pinned to device"});
  for (const auto& [bytes, limit] : limits) {
    print({format_size(bytes), figure(limit.device_copy), figure(limit.pinned_to_host),
           figure(limit.pinned_to_device)});
  }
}

void print_row(const Measurement& row, const LimitsBySize& limits, bool json) {
  const std::string test(name_of(row.workload.test, test_names));
  if (json) {
    nlohmann::ordered_json object = row_as_json(test, row);
    if (!row.rails.empty()) {
      object["rails"] = rails_as_json(row.rails);
    }
    if (const auto found = limits.find(row.workload.message_bytes()); found != limits.end()) {
      object["device_copy_gb_per_s"] = found->second.device_copy;
      object["pinned_to_host_gb_per_s"] = found->second.pinned_to_host;
      object["pinned_to_device_gb_per_s"] = found->second.pinned_to_device;
    }
    print_json(object);
  } else {
    print_table_row(test, row);
  }
}

Measurement measure(Client& client, const Workload& workload, Clock::duration duration) {
  try {
    return client.measure(workload, duration);
  } catch (const Failure& failure) {
    throw Failure(fmt::format("{} at {}: {}", name_of(workload.test, test_names),
                              format_size(workload.size), failure.what()));
  }
}

void measure_all(Client& client, const std::vector<Workload>& workloads, const PerfOptions& options,
                 const std::optional<Gpu>& gpu) {
  const auto duration =
      std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(options.seconds));
  LimitsBySize limits;
  for (const Workload& workload : workloads) {
    const Measurement row = measure(client, workload, duration);
    if (const std::size_t bytes = workload.message_bytes();
        gpu && bytes != 0 && !limits.contains(bytes)) {
      limits[bytes] = measure_copy_limits(gpu->device, bytes, std::min(duration, max_limits_time));
    }
    print_row(row, limits, options.json);
  }
  if (gpu && !limits.empty() && !options.json) {
    print_limits(*gpu, limits);
  }
}

}  // namespace

void run_perf(const PerfOptions& options) {
  if (options.collective) {
    return run_collective(options);
  }
  if (options.ranks) {
    throw UsageError("--ranks needs a collective, such as --test all-reduce");
  }
  const std::vector<Workload> workloads = plan(options);

  // Threads and processes inherit their CPUs, so each end is pinned before it is made.
  const std::vector<int> cpus = allowed_cpus();
  std::unique_ptr<Peer> peer;
  if (!options.connect) {
    if (options.pin) {
      pin_thread(cpu_apart_from(cpus.front(), cpus));
    }
    peer = needs_of(options.channel).same_process ? start_peer_thread(options.mode)
                                                  : start_peer_process(options.mode);
  }
  if (options.pin) {
    pin_thread(cpus.front());
  }

  Context context(
      {.mode = options.mode, .transports = options.transport, .channels = options.channel});
  require_usable(context.status());
  const Memory memory = workloads.front().memory;
  const std::optional<Gpu> gpu =
      memory.on_gpu() ? std::optional(find_gpu(context, memory.device)) : std::nullopt;
  require_available(context, PathKind::transport, options.transport);
  require_available(context, PathKind::channel, options.channel);
  const std::chrono::duration<double> connect_timeout(options.wait_seconds);
  const Pipe pipe = options.connect
                        ? context.connect(*options.connect, {.deadline = connect_timeout})
                        : context.connect(peer->wait_for_address());
  require_usable(pipe.wait_connected());

  Client client({.context = &context, .mode = options.mode, .pipe = pipe},
                options.pin && options.connect ? std::optional(cpus.front()) : std::nullopt);
  if (!options.json) {
    print_heading(options, workloads.front(), pipe);
  }
  measure_all(client, workloads, options, gpu);
  require(pipe.close());
  if (peer) {
    peer->finish();
  }
}

}  // namespace tensorwire::perf
