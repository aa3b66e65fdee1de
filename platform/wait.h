#pragma once

#include <atomic>
#include <cstdint>

#include "platform/clock.h"
#include "platform/fd.h"

namespace tensorwire::detail {

inline void cpu_relax() noexcept {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb" ::: "memory");
#endif
}

/// Orders earlier stores before later loads, for memory shared with another process.
inline void full_fence() noexcept {
#if defined(__SANITIZE_THREAD__)
  // The sanitizer refuses fences, and cannot see the other process anyway.
  static std::atomic<int> word;
  word.exchange(0);
#else
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

/// Sleeps while `word` holds `value`, until `until` at most. May return early.
void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t value, TimePoint until) noexcept;
/// Harmless if the word's memory has been freed since it was changed.
void futex_wake(std::atomic<std::uint32_t>* word) noexcept;

/// Wakes one sleeping thread. A ring that comes before the sleep ends that sleep at once.
class Bell {
 public:
  /// Gives `errno`, or 0.
  int open() noexcept;
  void ring() const noexcept;
  /// Readable from a ring until `clear`, or the end of a `wait`.
  [[nodiscard]] int fd() const noexcept { return fd_.get(); }
  void clear() const noexcept;
  /// Sleeps until a ring, `until`, or input on `other` (-1 for none). May return early. Gives
  /// whether there is such input.
  bool wait(TimePoint until, int other = -1) const noexcept;

 private:
  Fd fd_;
};

}  // namespace tensorwire::detail
