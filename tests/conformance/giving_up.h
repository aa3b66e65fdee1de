#pragma once

#include <algorithm>
#include <stop_token>
#include <string>
#include <vector>

#include "conformance/conformance.h"

// What the tests of deadlines and stop requests share.

namespace tensorwire::test {

/// The two ways to give up on a call, which must behave alike.
class GiveUp {
 public:
  explicit GiveUp(Code code) : code_(code) {}

  [[nodiscard]] Code code() const { return code_; }

  /// For a call that is given up before it is made.
  CallOptions already() {
    now();
    return code_ == Code::cancelled ? later() : CallOptions{.deadline = std::chrono::seconds(0)};
  }
  /// For a call that is given up by `now()`, or by a deadline at about that time.
  CallOptions later() {
    return code_ == Code::cancelled ? CallOptions{.stop = source_.get_token()} : briefly();
  }
  void now() { source_.request_stop(); }

 private:
  Code code_;
  std::stop_source source_;
};

inline constexpr Code both_ways[] = {Code::timed_out, Code::cancelled};

/// `write_fillers` writes messages that need no channel, until the last of them cannot have
/// started.
inline constexpr std::size_t filler_count = limits::eager_allowance_bytes / mib + 2;

inline std::vector<Operation> write_fillers(Side& side) {
  const std::string metadata(mib, 'f');
  std::vector<Operation> writes;
  for (std::size_t index = 0; index < filler_count; ++index) {
    writes.push_back(side.write_message({metadata}));
  }
  return writes;
}

inline void read_fillers(Side& side) {
  for (std::size_t index = 0; index < filler_count; ++index) {
    const Result<Descriptor> descriptor = side.next();
    require(descriptor.status(), "read_descriptor");
    ASSERT_EQ(descriptor->metadata().size(), mib);
    ASSERT_TRUE(side.take({}, 0));
  }
}

/// Whether a write under way can be withdrawn only while the peer's loop runs.
inline bool needs_peers_word(const Route& route) {
  return route.gpu != nullptr || route.channel.name == "verbs" || route.transport.name == "verbs";
}

/// Waits until `count` of the pipe's calls are in that state.
inline void await_state(Side& side, const std::string& state, std::ptrdiff_t count = 1) {
  side.wait_until("a call that is " + state, [&] {
    return std::ranges::count(side.pipe().pending(), state, &PendingCall::state) == count;
  });
}

}  // namespace tensorwire::test
