#pragma once

#include <array>
#include <map>
#include <mutex>
#include <string>
#include <unordered_set>

#include "core/base/counter.h"
#include "core/session/call.h"
#include "tensorwire/diagnostics.h"

namespace tensorwire::detail {

class PipeCore;

/// A context's metrics. Most are sums of its pipes' own counters, taken when they are asked for, so
/// that a call which ends at once pays nothing for them.
class Metrics {
 public:
  // From any thread.

  void add(PipeCore& pipe);
  /// Its counts stay in the sums.
  void remove(PipeCore& pipe) noexcept;
  /// In Prometheus's text format. `paths` are the context's.
  std::string render(std::span<const Path> paths, std::size_t regions, std::size_t region_bytes);

  /// From the loop's holder, for a call that did not end at once.
  void count(OpKind kind, Code code, Duration time) noexcept;

 private:
  static constexpr std::array bounds{1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2,
                                     3e-2, 0.1,  0.3,  1.0,  3.0,  10.0};
  static constexpr std::array kinds{OpKind::write, OpKind::read, OpKind::get, OpKind::put};

  struct Calls {
    std::array<Counter, static_cast<std::size_t>(Code::revoked) + 1> by_code;
    /// Of those that succeeded. The last is past every bound.
    std::array<Counter, bounds.size() + 1> by_time;
    Counter nanoseconds;
  };
  /// Values by their series: a name and its labels.
  using Sums = std::map<std::string, std::uint64_t>;

  static void add_counters(const Stats& stats, Sums& to);
  void render_calls(const Sums& sums, std::string& text);
  /// The most that a series has been. The bytes of a call that fails are taken off a pipe's
  /// counters, but Prometheus would take a fall for a restart.
  std::uint64_t never_falling(const std::string& series, std::uint64_t value);

  std::array<Calls, kinds.size()> calls_;
  std::mutex mutex_;
  std::unordered_set<PipeCore*> pipes_;
  Sums ended_;
  Sums highest_;
};

}  // namespace tensorwire::detail
