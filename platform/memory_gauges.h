#pragma once

#include <atomic>
#include <cstdint>

namespace tensorwire::detail {

/// For the metrics: what all the contexts of this process hold. Any thread may change them.
struct MemoryGauges {
  std::atomic<std::uint64_t> registrations = 0;
  std::atomic<std::uint64_t> registered_bytes = 0;
  std::atomic<std::uint64_t> cuda_pinned_bytes = 0;
  /// These two are idle, and kept for reuse.
  std::atomic<std::uint64_t> host_pool_bytes = 0;
  std::atomic<std::uint64_t> device_pool_bytes = 0;
};

inline constinit MemoryGauges memory_gauges;

}  // namespace tensorwire::detail
