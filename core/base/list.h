#pragma once

#include "core/base/assert.h"

namespace tensorwire::detail {

/// A base class for the elements of a `List`. One with several tags can be in several lists.
template <typename Tag = void>
class ListHook {
 public:
  ListHook() = default;
  ListHook(const ListHook&) = delete;
  ListHook& operator=(const ListHook&) = delete;

 private:
  template <typename, typename>
  friend class List;
  ListHook* before_ = nullptr;
  ListHook* after_ = nullptr;
};

/// A doubly linked list that owns and allocates nothing. An element leaves it in constant time.
template <typename T, typename Tag = void>
class List {
  using Hook = ListHook<Tag>;

 public:
  /// The loop's body may remove the element that it is given, but no other.
  struct Iterator {
    T& operator*() const noexcept { return static_cast<T&>(*at); }
    void operator++() noexcept { *this = {following, following->after_}; }
    bool operator==(const Iterator& other) const noexcept { return at == other.at; }

    Hook* at;
    Hook* following;
  };

  List() noexcept { ends_.before_ = ends_.after_ = &ends_; }

  [[nodiscard]] bool empty() const noexcept { return ends_.after_ == &ends_; }
  [[nodiscard]] Iterator begin() const noexcept { return {ends_.after_, ends_.after_->after_}; }
  [[nodiscard]] Iterator end() const noexcept { return {ends_.after_->before_, nullptr}; }
  /// Null if empty.
  [[nodiscard]] T* first() const noexcept { return empty() ? nullptr : &*begin(); }

  void push(T& element) noexcept { insert_before(ends_, element); }
  /// Null if empty.
  T* pop() noexcept {
    T* element = first();
    if (element != nullptr) {
      remove(*element);
    }
    return element;
  }

  [[nodiscard]] static bool is_listed(const Hook& element) noexcept {
    return element.after_ != nullptr;
  }
  static void insert_before(Hook& place, Hook& element) noexcept {
    TENSORWIRE_ASSERT(!is_listed(element));
    element.before_ = place.before_;
    element.after_ = &place;
    place.before_ = place.before_->after_ = &element;
  }
  /// From whichever list of this tag it is in, if any.
  static void remove(Hook& element) noexcept {
    if (is_listed(element)) {
      element.before_->after_ = element.after_;
      element.after_->before_ = element.before_;
      element.after_ = nullptr;
    }
  }

 private:
  Hook ends_;
};

}  // namespace tensorwire::detail
