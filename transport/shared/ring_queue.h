#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

namespace tensorwire::detail {

/// A queue with random access that, unlike a deque, allocates only when it grows.
template <typename T>
class RingQueue {
 public:
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  T& operator[](std::size_t index) noexcept { return slots_[(first_ + index) & mask_]; }
  T& front() noexcept { return slots_[first_]; }

  /// After this, the next `push` cannot throw.
  void make_room() {
    if (size_ == slots_.size()) [[unlikely]] {
      std::vector<T> slots(std::max<std::size_t>(8, 2 * size_));
      for (std::size_t index = 0; index < size_; ++index) {
        slots[index] = std::move((*this)[index]);
      }
      slots_ = std::move(slots);
      mask_ = slots_.size() - 1;
      first_ = 0;
    }
  }
  void push(T value) {
    make_room();
    (*this)[size_++] = std::move(value);
  }
  void pop() noexcept {
    first_ = (first_ + 1) & mask_;
    --size_;
  }
  void clear() noexcept { size_ = 0; }

 private:
  std::vector<T> slots_;
  std::size_t mask_ = 0;
  std::size_t first_ = 0;
  std::size_t size_ = 0;
};

}  // namespace tensorwire::detail
