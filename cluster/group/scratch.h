#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "tensorwire/host_memory.h"

namespace tensorwire::cluster {

/// Memory for bytes that wait to be reduced or asked for. What was given back last is lent first,
/// since it is still in the cache.
class Scratch {
  struct Block {
    std::shared_ptr<std::byte> memory;
    std::size_t size = 0;
  };

 public:
  /// It must not outlast its `Scratch`.
  class Lease {
   public:
    Lease() noexcept = default;
    Lease(Lease&& other) noexcept = default;
    Lease& operator=(Lease other) noexcept {
      std::swap(owner_, other.owner_);
      std::swap(block_, other.block_);
      return *this;
    }
    ~Lease() {
      if (block_.memory != nullptr) {
        owner_->give_back(std::move(block_));
      }
    }

    [[nodiscard]] std::byte* data() const noexcept { return block_.memory.get(); }

   private:
    friend class Scratch;
    Lease(Scratch& owner, Block block) noexcept : owner_(&owner), block_(std::move(block)) {}

    Scratch* owner_ = nullptr;
    Block block_;
  };

  Scratch() { free_.reserve(max_blocks); }

  Lease lend(std::size_t size) {
    const auto found = std::find_if(free_.rbegin(), free_.rend(), [size](const Block& block) {
      return block.size >= size && block.size / 2 <= size + least_bytes;
    });
    if (found != free_.rend()) {
      Lease lease(*this, std::move(*found));
      free_.erase(std::next(found).base());
      free_bytes_ -= lease.block_.size;
      return lease;
    }
    size = (std::max(size, least_bytes) + least_bytes - 1) / least_bytes * least_bytes;
    Result<std::shared_ptr<std::byte>> memory = allocate_host_memory(size);
    if (!memory) {
      throw std::bad_alloc();
    }
    return {*this, {*std::move(memory), size}};
  }

 private:
  static constexpr std::size_t least_bytes = 256;
  /// What it keeps. The rest goes to the host pool, which is slower to ask.
  static constexpr std::size_t max_blocks = 64;
  static constexpr std::size_t max_free_bytes = std::size_t{8} << 20;

  [[gnu::noinline]] void give_back(Block block) noexcept {
    free_bytes_ += block.size;
    free_.push_back(std::move(block));
    while (free_.size() == max_blocks || free_bytes_ > max_free_bytes) {
      free_bytes_ -= free_.front().size;
      free_.erase(free_.begin());
    }
  }

  std::vector<Block> free_;
  std::size_t free_bytes_ = 0;
};

}  // namespace tensorwire::cluster
