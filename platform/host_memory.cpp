#include "tensorwire/host_memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <list>
#include <mutex>

#include "platform/error.h"
#include "platform/mapping.h"
#include "platform/memory_gauges.h"
#include "platform/own_memory.h"

namespace tensorwire {
namespace detail {
namespace {

/// malloc reuses shorter blocks well. Longer ones it maps and unmaps, or trims from its heap.
constexpr std::size_t min_pooled_bytes = std::size_t{128} << 10;
constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;

/// Eight sizes to each power of two, so that blocks suit tensors of nearby sizes.
std::size_t block_size_for(std::size_t size) {
  const std::size_t step = std::bit_floor(size) / 8;
  return (size + step - 1) / step * step;
}

Result<Mapping> map_huge_pages(std::size_t size) {
  const std::size_t slack = size >= huge_page_bytes ? huge_page_bytes : 0;
  void* mapped =
      ::mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    const int number = errno;
    return os_error(Code::resource_exhausted, fmt::format("cannot map {} bytes", size), number);
  }
  auto* start = static_cast<std::byte*>(mapped);
  if (slack != 0) {
    const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(start) % slack;
    ::munmap(start, skipped);
    start += skipped;
    ::munmap(start + size, slack - skipped);
    ::madvise(start, size, MADV_HUGEPAGE);
  }
  return Mapping(start, size);
}

struct HostBlock {
  explicit HostBlock(Mapping pages) : mapping(std::move(pages)), listed({mapping.data(), size()}) {}
  [[nodiscard]] std::size_t size() const noexcept { return mapping.size(); }

  Mapping mapping;
  OwnMemory listed;
};

class HostPool {
 public:
  /// A block travels in a list of its own, so that giving it back allocates nothing.
  using Blocks = std::list<HostBlock>;

  /// Never destroyed, since a block may outlive `main`.
  static HostPool& get() noexcept {
    alignas(HostPool) static std::byte storage[sizeof(HostPool)];
    static HostPool* const pool = [] {
      const auto unlock = [] { get().mutex_.unlock(); };
      auto* made = ::new (storage) HostPool;
      ::pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
      return made;
    }();
    return *pool;
  }

  Blocks take(std::size_t size) {
    const std::lock_guard lock(mutex_);
    Blocks taken;
    const auto found = std::find_if(free_.begin(), free_.end(), [size](const HostBlock& block) {
      return block.size() == size;
    });
    if (found != free_.end()) {
      taken.splice(taken.end(), free_, found);
      memory_gauges.host_pool_bytes = kept_ -= size;
    }
    return taken;
  }

  void give_back(Blocks& block) noexcept {
    Blocks excess;  // Unmapped after the lock has gone.
    const std::lock_guard lock(mutex_);
    if (block.front().size() <= limit_) {
      kept_ += block.front().size();
      free_.splice(free_.begin(), block);
      trim(excess);
    }
  }

  std::size_t set_limit(std::size_t bytes) noexcept {
    Blocks excess;
    const std::lock_guard lock(mutex_);
    std::swap(limit_, bytes);
    trim(excess);
    return bytes;
  }

 private:
  void trim(Blocks& excess) noexcept {
    while (kept_ > limit_) {
      kept_ -= free_.back().size();
      excess.splice(excess.end(), free_, std::prev(free_.end()));
    }
    memory_gauges.host_pool_bytes = kept_;
  }

  std::mutex mutex_;
  /// The most recently used first.
  Blocks free_;
  std::size_t kept_ = 0;
  std::size_t limit_ = std::min(std::size_t{1} << 30, physical_memory() / 8);
};

struct PooledBlock {
  PooledBlock() = default;
  PooledBlock(const PooledBlock&) = delete;
  PooledBlock& operator=(const PooledBlock&) = delete;
  ~PooledBlock() {
    if (!block.empty()) {
      HostPool::get().give_back(block);
    }
  }

  HostPool::Blocks block;
};

}  // namespace
}  // namespace detail

Result<std::shared_ptr<std::byte>> allocate_host_memory(std::size_t size) try {
  if (size < detail::min_pooled_bytes) {
    void* data = std::aligned_alloc(64, size / 64 * 64 + 64);
    if (data == nullptr) {
      return detail::out_of_memory();
    }
    return std::shared_ptr<std::byte>(static_cast<std::byte*>(data), std::free);
  }
  // The kernel might grant it, and kill the process when it was touched.
  if (static const std::size_t memory = detail::physical_memory(); size > memory) {
    return detail::error(Code::resource_exhausted,
                         "{} bytes are more than this host's memory of {}", size, memory);
  }
  const auto owner = std::make_shared<detail::PooledBlock>();
  owner->block = detail::HostPool::get().take(detail::block_size_for(size));
  if (owner->block.empty()) {
    Result<detail::Mapping> fresh = detail::map_huge_pages(detail::block_size_for(size));
    if (!fresh) {
      return fresh.status();
    }
    owner->block.emplace_back(std::move(*fresh));
  }
  return std::shared_ptr<std::byte>(owner, owner->block.front().mapping.data());
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

std::size_t set_host_pool_limit(std::size_t bytes) noexcept {
  return detail::HostPool::get().set_limit(bytes);
}

}  // namespace tensorwire
