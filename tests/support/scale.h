#pragma once

#include <chrono>
#include <cstddef>

#include "tensorwire/call.h"

/// The one place that sizes the tests for the machine. `TENSORWIRE_TEST_SLOWDOWN=N` suits one that
/// is N times slower, such as an emulated guest: it multiplies time-outs and divides work by N.
namespace tensorwire::test {

inline constexpr std::size_t kib = std::size_t{1} << 10;
inline constexpr std::size_t mib = std::size_t{1} << 20;
inline constexpr std::size_t gib = std::size_t{1} << 30;

/// How long a test waits for something that should happen.
std::chrono::milliseconds patience();
/// What "at once" allows on a busy machine: a second, as a rule.
inline std::chrono::milliseconds a_moment() { return patience() / 20; }

/// How long a wait may sleep before it looks at its condition again.
std::chrono::microseconds check_interval();

/// Bounds a call that should end by itself.
CallOptions patiently();

/// Bounds a call that is meant to time out.
CallOptions briefly();

/// A count or size that may shrink on a slow machine, to no less than 1.
std::size_t scaled(std::size_t amount);

}  // namespace tensorwire::test
