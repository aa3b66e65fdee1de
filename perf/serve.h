#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "session.h"

namespace tensorwire::perf {

/// Starts the line that gives a server's real address.
inline constexpr std::string_view listening_prefix = "listening on ";

/// Ample for any measurement, and keeps one client from taking all of a large host.
inline constexpr std::size_t default_client_memory = std::size_t{16} << 30;

struct ServeOptions {
  std::string address{};
  /// Empty for none.
  std::string metrics_address{};
  MemoryBounds memory{.one_client = default_client_memory};
  /// Each has a thread. Far more than can be measured at once, and far fewer than a host bears.
  std::size_t max_clients = 256;
};

/// `tensorwire serve`. Returns after SIGINT or SIGTERM. Call it before any thread is started.
void run_serve(const ServeOptions& options);

}  // namespace tensorwire::perf
