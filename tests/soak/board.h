#pragma once

// The shape of the mesh, and the shared memory through which its workers and their supervisor talk.

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace soak {

using namespace std::chrono_literals;
/// The same in every process of a host.
using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Counter = std::atomic<std::uint64_t>;

/// Long enough that a busy machine does not lose a healthy peer.
inline constexpr std::chrono::milliseconds peer_timeout = 2s;
/// What has not happened after this long is a hang.
inline constexpr std::chrono::milliseconds patience = 30s;

inline constexpr std::size_t worker_count = 8;
/// The first few workers are never restarted, so that a leak has the whole run to show in them.
inline constexpr std::size_t lasting_workers = 3;

inline constexpr std::array<std::string_view, 5> channel_names{"inline", "stream", "lanes", "cma",
                                                               "mapped"};

/// Each worker has a context with each of these options.
struct Profile {
  const char* name;
  const char* transports;
  const char* channels;
  /// The channels that must carry bytes, if this host has them.
  std::string_view expected;
  /// Whether its connections pass through the supervisor, which can then cut them.
  bool relayed;
};

inline constexpr std::array<Profile, 4> profiles{{
    {"shm", "shm", "auto", "inline,stream,cma,mapped", false},
    {"tcp", "tcp", "auto", "inline,stream", true},
    {"tcp+lanes", "tcp", "inline,lanes,stream", "inline,lanes", true},
    {"tcp+same-host", "tcp", "inline,stream,cma,mapped", "inline,cma,mapped", false},
}};

/// Two workers that keep a pipe between them. The first dials.
struct Link {
  std::array<std::size_t, 2> workers;
  std::size_t profile;

  [[nodiscard]] bool touches(std::size_t worker) const {
    return workers[0] == worker || workers[1] == worker;
  }
};

inline constexpr auto links = [] {
  std::array<Link, worker_count*(worker_count - 1) / 2> all{};
  std::size_t count = 0;
  for (std::size_t high = 1; high < worker_count; ++high) {
    for (std::size_t low = 0; low < high; ++low, ++count) {
      all[count] = {{low, high}, (low + high) % profiles.size()};
      // So that lasting workers both dial and accept.
      if (count % 2 == 1) {
        all[count].workers = {high, low};
      }
    }
  }
  return all;
}();

inline std::string describe_link(std::size_t index) {
  const Link& link = links[index];
  return std::string("the ") + profiles[link.profile].name + " link from worker " +
         std::to_string(link.workers[0]) + " to " + std::to_string(link.workers[1]);
}

struct LinkEntry {
  std::uint16_t dial_port = 0;
  /// When the last fault that may end its pipe was over; the far future during one. A pipe that was
  /// dialled after this has no excuse to end.
  std::atomic<Time> calm_since{};
  /// The dialler aborts, or closes, a pipe that is older than this.
  std::atomic<Time> abort_before{};
  std::atomic<Time> close_before{};
  /// For each end, when the pipe on which it last had a message was dialled. Zero once that ended.
  std::array<std::atomic<Time>, 2> open{};
  /// For each end, when it last had a message.
  std::array<std::atomic<Time>, 2> heard{};
};

struct WorkerEntry {
  std::array<std::uint16_t, profiles.size()> ports{};
  /// For each context, when its thread last went round. Zero until it listens.
  std::array<std::atomic<Time>, profiles.size()> ticked{};
  std::atomic<bool> leave = false;
  /// When it last found itself without a pipe during a rest, and what it held then.
  std::atomic<Time> measured{};
  Counter descriptors = 0;
  Counter heap_bytes = 0;
  Counter resident_bytes = 0;
};

/// What the pipes of one profile received, added as each is dropped.
struct ProfileEntry {
  Counter messages = 0;
  std::array<Counter, channel_names.size()> bytes{};
  std::array<std::atomic<bool>, channel_names.size()> available{};
};

struct Board {
  std::array<char, 33> secret{};
  std::atomic<bool> failed = false;
  /// Workers close their pipes, dial none, and measure themselves.
  std::atomic<bool> resting = false;
  std::array<WorkerEntry, worker_count> workers{};
  std::array<LinkEntry, links.size()> link_entries{};
  std::array<ProfileEntry, profiles.size()> traffic{};
  Counter pipes = 0;
  Counter callbacks = 0;
  Counter messages_checked = 0;
  Counter bytes_checked = 0;
  Counter transfers_interrupted = 0;
  /// The writes and reads that their own deadline or stop request ended.
  Counter calls_given_up = 0;
  Counter gets_checked = 0;
  Counter puts_checked = 0;
  Counter revokes = 0;
  /// The gets and puts that a revoke overtook.
  Counter calls_revoked = 0;
};

// A lock would not be shared between processes, and a killed worker could leave it held.
static_assert(std::atomic<Time>::is_always_lock_free);

/// SplitMix64, which gives the same numbers with every standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t next() {
    std::uint64_t value = state_ += 0x9e3779b97f4a7c15U;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9U;
    value = (value ^ value >> 27) * 0x94d049bb133111ebU;
    return value ^ value >> 31;
  }
  std::size_t below(std::size_t bound) { return next() % bound; }
  std::chrono::milliseconds up_to(std::chrono::milliseconds most) {
    return std::chrono::milliseconds(1 + below(static_cast<std::size_t>(most.count())));
  }

 private:
  std::uint64_t state_;
};

}  // namespace soak
