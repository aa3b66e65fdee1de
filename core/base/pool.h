#pragma once

#include <mutex>
#include <utility>

namespace tensorwire::detail {

/// Reuses a context's objects of one type, and so their buffers. A `T` has `next` and `mailed`.
template <typename T>
class Pool {
 public:
  Pool() = default;
  ~Pool() { clear(); }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  /// A thread that does not hold the loop takes one to mail, and pays for a lock.
  T& take(bool to_mail = false) { return to_mail ? take_shared() : own_.take(); }

  // For the loop's holder.

  void give_back(T& object) noexcept { object.mailed ? put_shared(object) : own_.put(object); }
  void clear() noexcept {
    const std::lock_guard lock(mutex_);
    for (Shelf* shelf : {&own_, &shared_}) {
      while (shelf->first != nullptr) {
        delete &shelf->take();
      }
    }
  }

 private:
  /// Deeper than the window of any sender that keeps up.
  static constexpr std::size_t max_free = 2048;

  [[gnu::noinline]] static T& make() { return *new T; }
  [[gnu::noinline]] static void destroy(T& object) noexcept { delete &object; }
  [[gnu::noinline]] T& take_shared() {
    const std::lock_guard lock(mutex_);
    T& object = shared_.take();
    object.mailed = true;
    return object;
  }
  [[gnu::noinline]] void put_shared(T& object) noexcept {
    const std::lock_guard lock(mutex_);
    shared_.put(object);
  }

  struct Shelf {
    T& take() {
      if (first == nullptr) [[unlikely]] {
        return make();
      }
      --count;
      return *std::exchange(first, static_cast<T*>(first->next));
    }
    void put(T& object) noexcept {
      if (count == max_free) [[unlikely]] {
        destroy(object);
      } else {
        ++count;
        object.next = std::exchange(first, &object);
      }
    }

    T* first = nullptr;
    std::size_t count = 0;
  };

  Shelf own_;
  alignas(64) std::mutex mutex_;
  Shelf shared_;
};

}  // namespace tensorwire::detail
