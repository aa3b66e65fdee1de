#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace tensorwire::detail {

/// Values under handles that can be shown to a peer: a forged or stale one finds nothing.
template <typename T>
class HandleTable {
 public:
  std::uint64_t add(T value) {
    if (free_ == none) {
      slots_.emplace_back();
      free_ = static_cast<std::uint32_t>(slots_.size() - 1);
    }
    const std::uint32_t index = std::exchange(free_, slots_[free_].next_free);
    slots_[index].value = std::move(value);
    return std::uint64_t{slots_[index].generation} << 32 | index;
  }

  /// Valid until the next `add`.
  T* find(std::uint64_t handle) noexcept {
    const auto index = static_cast<std::uint32_t>(handle);
    if (index >= slots_.size() || slots_[index].generation != handle >> 32) {
      return nullptr;
    }
    std::optional<T>& value = slots_[index].value;
    return value ? &*value : nullptr;
  }

  void remove(std::uint64_t handle) noexcept {
    if (find(handle) != nullptr) {
      const auto index = static_cast<std::uint32_t>(handle);
      slots_[index].value.reset();
      ++slots_[index].generation;
      slots_[index].next_free = std::exchange(free_, index);
    }
  }

 private:
  static constexpr std::uint32_t none = ~std::uint32_t{0};

  struct Slot {
    std::optional<T> value;
    std::uint32_t generation = 0;
    std::uint32_t next_free = none;
  };

  std::vector<Slot> slots_;
  std::uint32_t free_ = none;
};

}  // namespace tensorwire::detail
