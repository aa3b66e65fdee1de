#pragma once

// The loop that times each C++ contestant's all-reduce. A case's senders are its ranks.

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "case.h"

namespace compare {

/// Gives each rank a core, if there are enough. Call it before any thread is started.
inline void pin_rank(int rank, int ranks) {
  cpu_set_t allowed;
  require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "cannot read the allowed cores");
  for (int core = 0; CPU_COUNT(&allowed) >= ranks && core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed) && rank-- == 0) {
      CPU_ZERO(&allowed);
      CPU_SET(core, &allowed);
      require(sched_setaffinity(0, sizeof allowed, &allowed) == 0, "cannot pin a rank");
      return;
    }
  }
}

/// `sum(data, spare)` sums `data` over the ranks, and gives whichever of the two has the result.
template <typename Sum>
void measure_all_reduce(const Plan& plan, int rank, const std::string& version, Sum sum) {
  using Clock = std::chrono::steady_clock;
  constexpr std::size_t page = 4096;
  for (const Case& one : plan.cases) {
    const std::size_t room = (one.bytes() / page + 1) * page;
    const std::unique_ptr<void, void (*)(void*)> memory(std::aligned_alloc(page, 2 * room),
                                                        std::free);
    require(memory != nullptr, "out of memory");
    const std::span data(static_cast<float*>(memory.get()), one.bytes() / sizeof(float));
    const std::span spare(data.data() + room / sizeof(float), data.size());
    std::fill(data.begin(), data.end(), 1.0F);
    // Runs `calls` of them. Every rank is given rank 0's time.
    const auto time = [&](std::uint64_t calls) {
      const Clock::time_point start = Clock::now();
      for (std::uint64_t call = 0; call < calls; ++call) {
        sum(data, spare);
      }
      float seconds = rank == 0 ? std::chrono::duration<float>(Clock::now() - start).count() : 0;
      float other = 0;
      return sum({&seconds, 1}, {&other, 1})[0];
    };
    time(2);
    std::uint64_t calls = 2;
    float seconds = 0;
    while ((seconds = time(calls)) < plan.seconds / 4) {
      calls *= 2;
    }
    calls = std::max<std::uint64_t>(4, static_cast<double>(calls) * plan.seconds / seconds);
    seconds = time(calls);
    std::fill(data.begin(), data.end(), static_cast<float>(rank + 1));
    const std::span<float> result = sum(data, spare);
    const float wanted = static_cast<float>(one.senders * (one.senders + 1)) / 2;
    require(std::count(result.begin(), result.end(), wanted) == std::ssize(result), "a wrong sum");
    if (rank == 0) {
      std::printf(R"({"id": "%s", "seconds": %g, "messages": %lu, "version": "%s"})"
                  "\n",
                  one.id.c_str(), seconds, calls, version.c_str());
      std::fflush(stdout);
    }
  }
}

/// A hung run ends itself.
inline constexpr unsigned all_reduce_patience_seconds = 120;

}  // namespace compare
