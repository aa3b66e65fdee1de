#pragma once

// `tensorwire perf` for collectives, among processes that it starts on this host.

#include <array>
#include <string_view>

#include "perf.h"

namespace tensorwire::perf {

/// In the order of `GroupCall::Kind`.
inline constexpr std::array<std::string_view, 9> collective_names = {
    "barrier", "broadcast",  "reduce",  "all-reduce", "reduce-scatter",
    "gather",  "all-gather", "scatter", "all-to-all"};

/// This process is rank 0. It must have no other thread, since it forks the others.
void run_collective(const PerfOptions& options);

}  // namespace tensorwire::perf
