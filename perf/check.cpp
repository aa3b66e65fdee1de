#include "check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "client.h"
#include "failure.h"
#include "output.h"
#include "paths.h"
#include "threads.h"

namespace tensorwire::perf {
namespace {

using namespace std::chrono_literals;

// An odd length that spans many pages and chunks, and that every channel can carry three of.
constexpr std::size_t trial_size = 250'001;
constexpr std::size_t trial_tensors = 3;
// Long enough for rings and slots to be used more than once.
constexpr Clock::duration trial_duration = 20ms;
// A path that takes this long to connect, or to move a few megabytes, does not work.
constexpr Clock::duration patience = 10s;
// At both ends: every process that has a GPU has this one.
constexpr Device trial_gpu{.type = DeviceType::cuda, .index = 0};
constexpr std::string_view staged_channel = "cuda_staged";

enum class Verdict : std::uint8_t { works, unavailable, failed };
constexpr std::array<std::string_view, 3> verdict_names = {"works", "unavailable", "failed"};

struct Outcome {
  Verdict verdict;
  std::string reason{};
};

// Where a trial's bytes lie, and the only RDMA port that they may cross, if there is one.
struct Place {
  Device gpu = trial_gpu;
  std::string port{};
};

// Until it is dropped, this stands ready to abort the pipe: a test's own calls have no deadline.
std::jthread start_watchdog(const Pipe& pipe) {
  return start_thread([pipe](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    if (!std::condition_variable_any().wait_for(lock, stop, patience,
                                                [&stop] { return stop.stop_requested(); })) {
      pipe.abort();
    }
  });
}

// Memory that one of the pipe's channels can send from: on the host, if any of them takes that.
Memory memory_for(const Pipe& pipe) {
  const std::vector<std::string> channels = active_names(pipe.paths(), PathKind::channel);
  const auto all_need = [&channels](bool ChannelNeeds::*need) {
    return std::all_of(channels.begin(), channels.end(),
                       [need](const std::string& name) { return needs_of(name).*need; });
  };
  return {.region = all_need(&ChannelNeeds::region),
          .device = all_need(&ChannelNeeds::gpu) ? trial_gpu : Device{}};
}

Path own_path(const Pipe& pipe, const Path& path) {
  const std::vector<Path> paths = pipe.paths();
  return *std::find_if(paths.begin(), paths.end(), [&path](const Path& own) {
    return own.kind == path.kind && own.name == path.name;
  });
}

// Sends verified messages both ways, and sees that they took `path`.
Outcome transfer(Context& context, const Pipe& pipe, const Path& path, Device device) {
  const bool gpu = needs_of(path.name).gpu;
  // Every GPU channel takes a tensor of any size from a region.
  const Memory memory = gpu ? Memory{.region = true, .device = device} : memory_for(pipe);
  Memory far_memory = memory;
  // A host that is built alike has its nearest port there too.
  if (const DeviceMapping alike{device, device};
      device != trial_gpu && !pipe.set_device_map({&alike, 1}, {.deadline = gpu_start_up})) {
    far_memory.device = trial_gpu;
  }
  const Clock::time_point start = Clock::now();
  const std::jthread watchdog = start_watchdog(pipe);
  try {
    Client client({.context = &context, .mode = Mode::thread, .pipe = pipe});
    const Measurement result = client.measure({.test = Test::latency,
                                               .size = trial_size,
                                               .tensors = trial_tensors,
                                               .memory = memory,
                                               .verify = true,
                                               .far_memory = far_memory},
                                              trial_duration);
    const std::string& used = path.kind == PathKind::transport ? result.transport : result.channel;
    Outcome outcome{Verdict::works};
    if (used != path.name) {
      // A GPU channel that does not suit two devices passes its tensors on, with no fallback.
      const bool unsuited = gpu && pipe.stats().fallbacks == 0;
      const std::string reason = own_path(pipe, path).reason;
      outcome = {unsuited ? Verdict::unavailable : Verdict::failed,
                 fmt::format("the bytes went by {} instead{}{}", used, reason.empty() ? "" : ": ",
                             reason)};
    }
    require(pipe.close());
    return outcome;
  } catch (const Failure& failure) {
    return {Verdict::failed,
            Clock::now() - start < patience ? failure.what() : "the transfer stalled"};
  }
}

// Tries `path` on a pipe that may use no other of its kind, but for staging behind a GPU channel.
Outcome try_alone(std::string_view address, const Path& path, const Place& place = {}) {
  ContextOptions options{.rdma = {.devices = place.port}};
  (path.kind == PathKind::transport ? options.transports : options.channels) = path.name;
  if (needs_of(path.name).gpu && path.name != staged_channel) {
    options.channels += fmt::format(",{}", staged_channel);
  }
  Context context(options);
  // A shortage on this host says nothing of the path.
  if (context.status().code() == Code::resource_exhausted) {
    require(context.status());
  }
  const Pipe pipe = context.connect(address);
  if (const Status status = pipe.wait_connected({.deadline = patience}); !status) {
    return {path.active ? Verdict::failed : Verdict::unavailable, status.message()};
  }
  if (const Path own = own_path(pipe, path); !own.active) {
    return {path.active ? Verdict::failed : Verdict::unavailable, own.reason};
  }
  return transfer(context, pipe, path, place.gpu);
}

struct RailOutcome {
  Place place;
  Outcome outcome;
};

// Tries `gpudirect` over each port that is the nearest of some GPU, with each such GPU.
std::vector<RailOutcome> try_each_rail(std::string_view address, Path path,
                                       const Context& context) {
  // A port that reaches none of the peer's has not failed.
  path.active = false;
  std::vector<RailOutcome> rails;
  const Result<std::vector<Gpu>> gpus = context.gpus();
  require(gpus.status());
  for (const Gpu& gpu : *gpus) {
    for (const std::string& port : gpu.nearest_ports) {
      rails.push_back({{gpu.device, port}, try_alone(address, path, {gpu.device, port})});
    }
  }
  return rails;
}

// `path` is as a pipe with the usual options has it, and `permitted` as its context has them all.
// `gpus` says whether both ends have a GPU.
Outcome examine(std::string_view address, const Path& path, std::span<const Path> permitted,
                const Status& gpus) {
  const std::vector<std::string> names = active_names(permitted, path.kind);
  // A pipe has one active transport, so the others may work too. It has every channel that can,
  // except that within one host it does not try RDMA or lanes unless told to.
  const bool passed_over = path.kind == PathKind::transport || path.name == "verbs" ||
                           path.name == "gpudirect" || path.name == "lanes";
  const bool worth_trying = path.active || (passed_over && std::find(names.begin(), names.end(),
                                                                     path.name) != names.end());
  if (!worth_trying) {
    return {Verdict::unavailable, path.reason};
  }
  if (needs_of(path.name).gpu && !gpus) {
    return {Verdict::unavailable, gpus.message()};
  }
  return try_alone(address, path);
}

std::string describe(const Outcome& outcome) {
  return fmt::format("{}{}{}", name_of(outcome.verdict, verdict_names),
                     outcome.reason.empty() ? "" : ": ", outcome.reason);
}

void print_outcome(const Path& path, const Outcome& outcome, std::span<const RailOutcome> rails,
                   bool json) {
  if (json) {
    nlohmann::ordered_json row = {{"kind", name_of(path.kind)},
                                  {"name", path.name},
                                  {"result", name_of(outcome.verdict, verdict_names)},
                                  {"reason", outcome.reason}};
    for (const auto& [place, own] : rails) {
      row["rails"].push_back({{"device", to_string(place.gpu)},
                              {"port", place.port},
                              {"result", name_of(own.verdict, verdict_names)},
                              {"reason", own.reason}});
    }
    return print_json(row);
  }
  print_line(fmt::format("{:<10} {:<12} {}", name_of(path.kind), path.name, describe(outcome)));
  for (const auto& [place, own] : rails) {
    print_line(
        fmt::format("{:<23} {} over {} {}", "", to_string(place.gpu), place.port, describe(own)));
  }
}

}  // namespace

void run_check(std::string_view address, bool json) {
  Context context;
  require_usable(context.status());
  const Pipe pipe = context.connect(address);
  require_usable(pipe.wait_connected({.deadline = patience}));
  const std::vector<Path> paths = pipe.paths();
  const DeviceMapping mapping{.source = trial_gpu, .target = trial_gpu};
  const Status gpus = pipe.set_device_map({&mapping, 1}, {.deadline = gpu_start_up});
  require(pipe.close({.deadline = patience}));

  bool any_works = false;
  std::vector<std::string> failed;
  for (const Path& path : paths) {
    const Outcome outcome = examine(address, path, context.paths(), gpus);
    const std::vector<RailOutcome> rails =
        path.name == "gpudirect" && outcome.verdict != Verdict::unavailable
            ? try_each_rail(address, path, context)
            : std::vector<RailOutcome>();
    print_outcome(path, outcome, rails, json);
    for (const auto& [place, own] : rails) {
      if (own.verdict == Verdict::failed) {
        failed.push_back(fmt::format("{} over {}", to_string(place.gpu), place.port));
      }
    }
    any_works = any_works || outcome.verdict == Verdict::works;
    if (outcome.verdict == Verdict::failed) {
      failed.push_back(fmt::format("the {} {}", path.name, name_of(path.kind)));
    }
  }
  if (!failed.empty()) {
    throw Failure(fmt::format("paths to {} failed: {}", escape(address), fmt::join(failed, ", ")));
  }
  if (!any_works) {
    throw Failure(fmt::format("no path to {} works", escape(address)));
  }
}

}  // namespace tensorwire::perf
