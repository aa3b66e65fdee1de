#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "core/base/bytes.h"
#include "core/base/list.h"
#include "core/base/queue.h"
#include "core/wire/wire.h"

namespace tensorwire::detail {

/// How one tensor travels. `PathId::inlined` has no offer.
struct Route {
  PathId channel = PathId::inlined;
  Bytes offer{};
};

/// A received message. It stands behind the user's `Descriptor`, which may outlive everything else.
struct DescriptorData : ListHook<> {
  std::atomic<std::uint32_t> references = 1;

  // These do not change while a `Descriptor` exists. The views point into `head` and `extents`.
  ByteBuffer head;
  Bytes metadata;
  std::vector<TensorInfo> tensors;
  std::vector<std::int64_t> extents;

  // These belong to the loop.
  /// The header that it was decoded from, if that had no flags. Otherwise it is blank.
  FrameHeader repeatable{};
  /// Empty if every tensor is inline.
  std::vector<Route> routes;
  /// Inline bytes that arrived before the `read`.
  ByteBuffer spill;
  std::uint64_t id = 0;
  std::uint64_t cost = 0;
  std::size_t tensor_count = 0;
  std::size_t inline_bytes = 0;
  bool acknowledged = false;
  bool has_device_target = false;
  /// Whether its tensors can still be had.
  enum class Fate : std::uint8_t { readable, withdrawn, lost } fate = Fate::readable;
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

  /// It still holds what it last did, for `decode_repeat`.
  DescriptorData& take() {
    const auto is_free = [](const DescriptorData* message) {
      return message != nullptr && message->references.load(std::memory_order_acquire) == 1;
    };
    DescriptorData& message = is_free(recent_[0])   ? *std::exchange(recent_[0], nullptr)
                              : is_free(recent_[1]) ? *std::exchange(recent_[1], nullptr)
                                                    : take_another();
    message.spill.truncate(0);
    message.fate = DescriptorData::Fate::readable;
    return message;
  }
  /// Empties a message that is to hold the head of this frame.
  static void prepare(DescriptorData& message, const FrameHeader& header) noexcept;
  void give_back(DescriptorData& message) noexcept {
    const bool is_small = message.head.capacity() + message.spill.capacity() <= small_bytes;
    if (is_small && recent_[0] == nullptr) [[likely]] {
      recent_[0] = &message;
    } else if (is_small && recent_[1] == nullptr) {
      recent_[1] = &message;
    } else {
      put_away(message);
    }
  }

 private:
  static constexpr std::size_t small_bytes = std::size_t{32} << 10;

  static void let_go(DescriptorData& message) noexcept;
  [[gnu::noinline]] DescriptorData& take_another();
  [[gnu::noinline]] void put_away(DescriptorData& message) noexcept;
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
