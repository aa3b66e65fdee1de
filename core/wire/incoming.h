#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "core/base/bytes.h"
#include "core/base/queue.h"
#include "core/wire/wire.h"

namespace tensorwire::detail {

/// How one tensor travels. `PathId::inlined` has no offer.
struct Route {
  PathId channel = PathId::inlined;
  Bytes offer{};
};

/// A received message. It stands behind the user's `Descriptor`, which may outlive everything else.
struct DescriptorData {
  std::atomic<std::uint32_t> references = 1;

  // These do not change while a `Descriptor` exists. The views point into `head` and `extents`.
  ByteBuffer head;
  Bytes metadata;
  std::vector<TensorInfo> tensors;
  std::vector<std::int64_t> extents;

  // These belong to the loop.
  /// Empty if every tensor is inline.
  std::vector<Route> routes;
  /// Inline bytes that arrived before the `read`.
  ByteBuffer spill;
  std::uint64_t id = 0;
  std::uint64_t cost = 0;
  std::size_t inline_bytes = 0;
  bool acknowledged = false;
  bool has_device_target = false;
  /// The pipe ended, and its tensors can no longer be had.
  bool lost = false;
  DescriptorData* next = nullptr;

  [[nodiscard]] bool is_inline(std::size_t tensor) const noexcept {
    return routes.empty() || routes[tensor].channel == PathId::inlined;
  }
  void release() noexcept {
    if (references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      delete this;
    }
  }
};

/// Reuses a context's received messages, once the user has let go of their descriptors.
class IncomingPool {
 public:
  IncomingPool() = default;
  ~IncomingPool() { clear(); }
  IncomingPool(const IncomingPool&) = delete;
  IncomingPool& operator=(const IncomingPool&) = delete;

  /// Frees what it keeps.
  void clear() noexcept;

  /// For the message that has this header.
  DescriptorData& take(const FrameHeader& header) {
    const auto is_free = [](const DescriptorData* message) {
      return message != nullptr && message->references.load(std::memory_order_acquire) == 1;
    };
    DescriptorData*& slot = recent_[is_free(recent_[0]) ? 0 : 1];
    DescriptorData& message = is_free(slot) ? *std::exchange(slot, nullptr) : take_another();
    if (message.head.capacity() > max_spare_factor * head_bytes_of(header) + spare_head_bytes ||
        message.tensors.capacity() > max_spare_factor * tensor_count_of(header) + spare_tensors)
        [[unlikely]] {
      shed_buffers(message);
    }
    message.head.truncate(0);
    message.spill.truncate(0);
    message.lost = false;
    return message;
  }
  void give_back(DescriptorData& message) noexcept {
    DescriptorData*& slot = recent_[recent_[0] == nullptr ? 0 : 1];
    if (slot == nullptr && message.head.capacity() + message.spill.capacity() <= small_bytes) {
      slot = &message;
    } else {
      put_away(message);
    }
  }

 private:
  static constexpr std::size_t small_bytes = std::size_t{32} << 10;
  /// The user may keep a descriptor for long, so it is given little more memory than it needs.
  static constexpr std::size_t max_spare_factor = 4;
  static constexpr std::size_t spare_head_bytes = 512;
  static constexpr std::size_t spare_tensors = 8;

  static void shed_buffers(DescriptorData& message) noexcept;
  static void let_go(DescriptorData& message) noexcept;
  DescriptorData& take_another();
  void put_away(DescriptorData& message) noexcept;
  void reclaim() noexcept;
  void shelve(DescriptorData& message) noexcept;

  /// Most often, two small messages take turns: one is still shown while the next is taken.
  std::array<DescriptorData*, 2> recent_{};
  Queue<DescriptorData> free_;
  std::size_t free_bytes_ = 0;
  /// Given back while a descriptor was still held, oldest first. One more evicts the oldest.
  std::array<DescriptorData*, 16> lent_{};
  std::size_t lent_count_ = 0;
};

}  // namespace tensorwire::detail
