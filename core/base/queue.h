#pragma once

#include <span>
#include <utility>

namespace tensorwire::detail {

/// A first-in, first-out list through each element's `next`. It owns and allocates nothing, and an
/// element is in one list at a time.
template <typename T>
class Queue {
 public:
  [[nodiscard]] bool empty() const noexcept { return first_ == nullptr; }
  /// Null if empty.
  [[nodiscard]] T* first() const noexcept { return first_; }

  void push(T& element) noexcept {
    element.next = nullptr;
    if (first_ == nullptr) {
      first_ = &element;
    } else {
      last_->next = &element;
    }
    last_ = &element;
  }

  void push_each(std::span<T> elements) noexcept {
    for (T& element : elements) {
      push(element);
    }
  }

  void push_front(T& element) noexcept {
    element.next = first_;
    if (first_ == nullptr) {
      last_ = &element;
    }
    first_ = &element;
  }

  /// Null if empty.
  T* pop() noexcept {
    T* element = first_;
    if (element != nullptr) {
      first_ = static_cast<T*>(element->next);
    }
    return element;
  }

 private:
  T* first_ = nullptr;
  T* last_ = nullptr;
};

}  // namespace tensorwire::detail
