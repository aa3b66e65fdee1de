#pragma once

#include <chrono>
#include <cstdint>
#include <ctime>

namespace tensorwire::detail {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
using Duration = Clock::duration;

inline constexpr TimePoint never = TimePoint::max();

inline TimePoint next_multiple(TimePoint after, Duration interval) noexcept {
  return after + interval - after.time_since_epoch() % interval;
}

inline timespec to_timespec(std::chrono::nanoseconds time) noexcept {
  return {.tv_sec = time.count() / 1'000'000'000, .tv_nsec = time.count() % 1'000'000'000};
}

/// Changes with each tick of the kernel, every 1 to 10 ms. Several times cheaper than `now()`.
inline std::int64_t coarse_tick() noexcept {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace tensorwire::detail
