#include "gpus.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "failure.h"
#include "gpu_queue.h"

namespace tensorwire::perf {
namespace {

// A copy this large is past every cache and every fixed cost, so a larger one is no faster.
constexpr std::size_t largest_copy = std::size_t{256} << 20;
// Between two waits, enough copies that the wait costs a few percent at most.
constexpr std::size_t bytes_per_wait = std::size_t{1} << 30;
constexpr std::size_t max_copies_per_wait = 64;

}  // namespace

Gpu find_gpu(const Context& context, Device device) {
  const Result<std::vector<Gpu>> gpus = context.gpus();
  if (!gpus) {
    throw Failure(fmt::format("{} is unavailable: {}", to_string(device), gpus.status().message()));
  }
  std::vector<std::string> names;
  for (const Gpu& gpu : *gpus) {
    if (gpu.device == device) {
      return gpu;
    }
    names.push_back(to_string(gpu.device));
  }
  throw Failure(fmt::format("{} is unavailable: the process sees only {}", to_string(device),
                            fmt::join(names, ", ")));
}

CopyLimits measure_copy_limits(Device device, std::size_t bytes, Clock::duration duration) {
  bytes = std::min(bytes, largest_copy);
  const std::size_t batch = std::min(bytes_per_wait / bytes, max_copies_per_wait);
  // Declared before the queue, so that they outlive its work.
  Block first;
  Block second;
  Block pinned;
  const std::unique_ptr<GpuQueue> queue = open_gpu_queue(device);
  first = queue->allocate(bytes);
  second = queue->allocate(bytes);
  pinned = queue->allocate_pinned(bytes);
  queue->fill(first.get(), filler, bytes);

  const auto rate = [&](Direction direction, const Block& destination, const Block& source) {
    const auto copy = [&](std::size_t times) {
      for (std::size_t i = 0; i < times; ++i) {
        queue->copy(direction, destination.get(), source.get(), bytes);
      }
      queue->wait();
      return times * bytes;
    };
    copy(1);  // Warms up.
    const Clock::time_point start = Clock::now();
    std::size_t moved = 0;
    std::chrono::duration<double> elapsed{};
    do {
      moved += copy(batch);
      elapsed = Clock::now() - start;
    } while (elapsed < duration / 3);
    return static_cast<double>(moved) / elapsed.count() / 1e9;
  };
  return {.device_copy = rate(Direction::within_device, second, first),
          .pinned_to_host = rate(Direction::to_host, pinned, first),
          .pinned_to_device = rate(Direction::to_device, second, pinned)};
}

}  // namespace tensorwire::perf
