#pragma once

#include <atomic>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <new>
#include <stop_token>
#include <type_traits>
#include <utility>

namespace tensorwire {

/// When to give up: never (the default), at a point in time, or after a duration from now.
/// A duration counts from when the `Deadline` is made, so one that is reused does not start again.
class Deadline {
 public:
  using Clock = std::chrono::steady_clock;

  constexpr Deadline() noexcept = default;
  constexpr Deadline(Clock::time_point time) noexcept : time_(time) {}

  template <typename Rep, typename Period>
  Deadline(std::chrono::duration<Rep, Period> timeout) noexcept {
    // Compared as floating point, so that `hours::max()` means never and does not overflow.
    constexpr double century = 100.0 * 365 * 24 * 3600;
    const double seconds = std::chrono::duration<double>(timeout).count();
    if (seconds <= 0) {
      time_ = Clock::time_point();
    } else if (seconds < century) {
      time_ = Clock::now() + std::chrono::ceil<Clock::duration>(timeout);
    }
  }

  [[nodiscard]] constexpr bool never() const noexcept { return time_ == Clock::time_point::max(); }
  [[nodiscard]] constexpr Clock::time_point time() const noexcept { return time_; }

 private:
  Clock::time_point time_ = Clock::time_point::max();
};

/// Bounds one call, blocking or not: `{.deadline = 5s, .stop = source.get_token()}`.
struct CallOptions {
  /// Past it, the call ends with `Code::timed_out`. Kept to about a millisecond.
  Deadline deadline{};
  /// A stop request, from any thread, ends the call with `Code::cancelled`.
  std::stop_token stop{};
};

namespace detail {
template <typename Function>
bool is_empty([[maybe_unused]] const Function& function) noexcept {
  if constexpr (std::is_pointer_v<Function>) {
    return function == nullptr;
  }
  return false;
}

template <typename Signature>
bool is_empty(const std::function<Signature>& function) noexcept {
  return !function;
}
}  // namespace detail

/// A move-only function that takes one `Argument`. A callable of up to `inline_size` bytes is
/// stored without an allocation. An empty callback ignores the outcome: one made from `nullptr`, a
/// null function pointer or an empty `std::function`.
template <typename Argument>
class Callback {
 public:
  static constexpr std::size_t inline_size = 56;

  Callback() noexcept = default;
  Callback(std::nullptr_t) noexcept {}

  template <typename Function>
  requires(!std::same_as<Function, Callback> && std::invocable<Function&, Argument>)
      Callback(Function function) {
    if (detail::is_empty(function)) {
      return;
    }
    if constexpr (fits_inline<Function>) {
      store(std::move(function));
    } else {
      store([boxed = std::make_unique<Function>(std::move(function))](Argument&& argument) {
        (*boxed)(std::move(argument));
      });
    }
  }

  Callback(Callback&& other) noexcept { take(other); }
  Callback& operator=(Callback&& other) noexcept {
    if (this != &other) {
      reset();
      take(other);
    }
    return *this;
  }
  Callback& operator=(std::nullptr_t) noexcept {
    reset();
    return *this;
  }
  Callback(const Callback&) = delete;
  Callback& operator=(const Callback&) = delete;
  ~Callback() { reset(); }

  explicit operator bool() const noexcept { return invoke_ != nullptr; }

  void operator()(Argument&& argument) {
    if (invoke_ != nullptr) {
      invoke_(storage_, std::move(argument));
    }
  }

 private:
  template <typename Function>
  static constexpr bool fits_inline = std::is_nothrow_move_constructible_v<Function> &&
                                      sizeof(Function) <= inline_size &&
                                      alignof(Function) <= alignof(void*);

  template <typename Function>
  void store(Function function) noexcept {
    ::new (static_cast<void*>(storage_)) Function(std::move(function));
    invoke_ = [](void* self, Argument&& argument) {
      (*std::launder(static_cast<Function*>(self)))(std::move(argument));
    };
    if constexpr (!std::is_trivially_copyable_v<Function>) {
      relocate_ = [](void* from, void* to) noexcept {
        auto* source = std::launder(static_cast<Function*>(from));
        if (to != nullptr) {
          ::new (to) Function(std::move(*source));
        }
        std::destroy_at(source);
      };
    }
  }

  void take(Callback& other) noexcept {
    invoke_ = std::exchange(other.invoke_, nullptr);
    relocate_ = std::exchange(other.relocate_, nullptr);
    if (relocate_ != nullptr) {
      relocate_(other.storage_, storage_);
    } else {
      // By words: a wider load of what has just been stored would stall the processor.
      for (std::size_t at = 0; at < inline_size; at += sizeof(void*)) {
        std::memcpy(storage_ + at, other.storage_ + at, sizeof(void*));
        std::atomic_signal_fence(std::memory_order_acq_rel);
      }
    }
  }

  void reset() noexcept {
    invoke_ = nullptr;
    if (relocate_ != nullptr) {
      std::exchange(relocate_, nullptr)(storage_, nullptr);
    }
  }

  void (*invoke_)(void*, Argument&&) = nullptr;
  // Moves the callable to `to`, if given, and destroys it. Null where copying its bytes will do.
  void (*relocate_)(void* from, void* to) noexcept = nullptr;
  alignas(void*) std::byte storage_[inline_size]{};
};

}  // namespace tensorwire
