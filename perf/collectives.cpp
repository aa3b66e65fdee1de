#include "collectives.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "affinity.h"
#include "client.h"
#include "collective_buffers.h"
#include "failure.h"
#include "output.h"
#include "paths.h"
#include "ranks.h"
#include "table.h"
#include "words.h"

namespace tensorwire::perf {
namespace {

/// With DDP's bucket of 25 MiB.
constexpr std::array<std::size_t, 7> collective_sweep = {8,       512,     4 << 10, 64 << 10,
                                                         1 << 20, 4 << 20, 25 << 20};
/// A batch of calls is timed as one, and rank 0 then says how long the next is.
constexpr std::chrono::microseconds batch_time(200);
constexpr std::uint64_t max_batch_calls = 256;

void check_collective_options(const PerfOptions& options) {
  const Memory memory = options.memory.value_or(Memory{});
  const char* unsuited = options.connect        ? "--connect"
                         : options.tensors != 1 ? "--tensors"
                         : options.peer_memory  ? "--peer-memory"
                         : options.cold         ? "--cold"
                                                : nullptr;
  if (unsuited != nullptr) {
    throw UsageError(fmt::format("a collective's test does not take {}", unsuited));
  }
  if (memory.on_gpu() && (!memory.region || options.verify)) {
    throw UsageError("on a GPU, a collective takes only --memory cuda-region:N, and no --verify");
  }
}

struct CollectiveRun {
  Timing timing;
  std::uint64_t calls = 0;
};

/// Only rank 0's timing means anything.
CollectiveRun repeat_call(const Group& group, const CollectiveBuffers& buffers, bool verify,
                          std::chrono::duration<double> duration) {
  const GroupCall call = buffers.call();
  CollectiveRun run;
  for (std::uint64_t batch = 1; batch != 0;) {
    const Clock::time_point start = Clock::now();
    for (std::uint64_t index = 0; index < batch; ++index, ++run.calls) {
      if (verify) {
        buffers.fill(run.calls);
      }
      require_usable(group.run(call));
      if (verify) {
        buffers.check(run.calls);
      }
    }
    const Clock::duration took = Clock::now() - start;
    run.timing.samples.record(Histogram::Duration(took) / batch);
    run.timing.elapsed += took;
    batch = run.timing.elapsed >= duration ? 0
            : took < batch_time            ? std::min(2 * batch, max_batch_calls)
                                           : batch;
    require(group.broadcast({&batch, sizeof batch}, 0));
  }
  return run;
}

Stats sum_stats(const Group& group) {
  Stats sum;
  for (int rank = 1; rank < group.size(); ++rank) {
    const std::vector<ChannelStats> channels = group.stats(rank).channels;
    sum.channels.resize(channels.size());
    for (std::size_t index = 0; index < channels.size(); ++index) {
      sum.channels[index].name = channels[index].name;
      sum.channels[index].bytes_sent += channels[index].bytes_sent + channels[index].bytes_received;
    }
  }
  return sum;
}

void measure_collective(Context& context, const Group& group, const PerfOptions& options,
                        std::size_t size) {
  const CollectiveBuffers buffers(
      context, group, *options.collective, size,
      options.memory.value_or(needs_of(options.channel).least_memory()));
  const std::chrono::duration<double> duration(options.seconds);
  repeat_call(group, buffers, options.verify, std::min(duration / 10, decltype(duration)(0.2)));
  const Stats before = sum_stats(group);
  const CollectiveRun run = repeat_call(group, buffers, options.verify, duration);
  if (group.rank() != 0) {
    return;
  }
  const std::vector<std::string> transports = active_names(group.paths(1), PathKind::transport);
  const double rate = static_cast<double>(run.calls) / run.timing.elapsed.count();
  const Measurement row{.workload = {.size = size},
                        .transport = transports.empty() ? "none" : transports[0],
                        .channel = channels_used(before, sum_stats(group)),
                        .p50_us = run.timing.samples.percentile_us(0.5),
                        .p99_us = run.timing.samples.percentile_us(0.99),
                        .gb_per_s = rate * static_cast<double>(size) / 1e9,
                        .messages_per_s = rate,
                        .verified = options.verify};
  const std::string_view test = name_of(*options.collective, collective_names);
  if (options.json) {
    nlohmann::ordered_json object = row_as_json(test, row);
    object["ranks"] = group.size();
    print_json(object);
  } else {
    print_table_row(test, row, test.size());
  }
}

void run_rank(const PerfOptions& options, const GroupOptions& joining,
              const std::vector<int>& cpus) {
  if (options.pin) {
    pin_thread(cpus[static_cast<std::size_t>(joining.rank) % cpus.size()]);
  }
  Context context(
      {.mode = options.mode, .transports = options.transport, .channels = options.channel});
  require_usable(context.status());
  const Group group = require(Group::join(context, joining));
  const std::string_view test = name_of(*options.collective, collective_names);
  if (group.rank() == 0 && !options.json) {
    print_line(fmt::format("tensorwire {} among {} ranks on this host: {} mode{}", version(),
                           group.size(), name_of(options.mode, mode_names),
                           options.pin ? ", pinned" : ""));
    print_table_heading(options.verify, "calls/s", test.size());
  }
  std::vector<std::size_t> sizes = options.sizes;
  if (sizes.empty()) {
    sizes.assign(collective_sweep.begin(), collective_sweep.end());
  }
  for (const std::size_t size :
       options.collective == GroupCall::Kind::barrier ? std::vector<std::size_t>{0} : sizes) {
    measure_collective(context, group, options, size);
  }
  require(group.close());
}

}  // namespace

void run_collective(const PerfOptions& options) {
  check_collective_options(options);
  const std::vector<int> cpus = allowed_cpus();
  ForkedRanks others(static_cast<int>(options.ranks.value_or(2)),
                     [&](const GroupOptions& joining) { run_rank(options, joining, cpus); });
  run_rank(options, others.options(), cpus);
  others.finish();
}

}  // namespace tensorwire::perf
