// The soak: workers in a mesh check every byte and callback, while this process harms them by seed.
// The seed fixes the order of the faults; what each finds in flight is up to the scheduler.

#include <sys/resource.h>

#include <charconv>
#include <cinttypes>

#include "soak/faults.h"
#include "support/sanitizers.h"

namespace soak {
namespace {

// About 1,000 faults in ten minutes. A short run has them closer, so as to have each kind twice.
constexpr std::chrono::milliseconds usual_fault_gap = 600ms;
// malloc counts what its threads' caches hold as in use, and code is paged in as it first runs.
constexpr std::uint64_t heap_slack = 1 << 20;
constexpr std::uint64_t resident_slack = 4 << 20;
// Far more than it takes for the rarest channel to be chosen.
constexpr std::uint64_t enough_messages = 300;

struct Usage {
  std::uint64_t descriptors = 0;
  std::uint64_t heap_bytes = 0;
  std::uint64_t resident_bytes = 0;

  [[nodiscard]] bool within(const Usage& first) const {
    // A sanitizer keeps freed memory, and looks for leaks itself.
    return descriptors <= first.descriptors &&
           (TENSORWIRE_TEST_SANITIZED || (heap_bytes <= first.heap_bytes + heap_slack &&
                                          resident_bytes <= first.resident_bytes + resident_slack));
  }

  [[nodiscard]] std::string text() const {
    return std::to_string(descriptors) + " fds, " + std::to_string(heap_bytes >> 10) + " heap, " +
           std::to_string(resident_bytes >> 10) + " resident";
  }
};

class Supervisor {
 public:
  explicit Supervisor(std::uint64_t seed) : random_(seed) {}

  /// Rounds of faults, each followed by a rest in which the lasting workers are measured.
  void run(std::chrono::milliseconds duration) {
    board_.resting = true;
    for (std::size_t worker = 0; worker < worker_count; ++worker) {
      mesh_.start(worker);
    }
    for (std::size_t worker = 0; worker < worker_count; ++worker) {
      await([&] { return mesh_.listening(worker) ? "" : "a worker does not listen"; });
    }
    board_.resting = false;
    const auto rounds = std::clamp<long>(duration / 15s, 2, 10);
    const auto gap = std::min(usual_fault_gap, duration / (2 * std::ssize(Faults::kinds)));
    for (long round = 0; round < rounds; ++round) {
      await_traffic();
      for (std::chrono::milliseconds spent{}; spent < duration / rounds;) {
        faults_.inject();
        const std::chrono::milliseconds pause = gap / 2 + random_.up_to(gap);
        pass(pause);
        spent += pause;
      }
      await([&] { return faults_.over() ? "" : "a fault does not end"; });
      await_traffic();
      rest();
    }
    await_traffic();
    excuse_all(Time::max());
    for (std::size_t worker = 0; worker < worker_count; ++worker) {
      mesh_.ask_to_leave(worker);
    }
    for (std::size_t worker = 0; worker < worker_count; ++worker) {
      await([&] { return mesh_.alive(worker) ? "a worker does not exit" : ""; });
    }
    check_channels();
    if (board_.messages_checked >= enough_messages &&
        (board_.gets_checked == 0 || board_.puts_checked == 0 || board_.calls_revoked == 0)) {
      throw std::runtime_error("no get, no put or no revoked call was checked");
    }
  }

  void summarise() const {
    std::size_t total = 0;
    for (std::size_t kind = 0; kind < Faults::kinds.size(); ++kind) {
      total += faults_.count(kind);
    }
    std::printf("%zu faults in %.0f s\n", total, elapsed());
    for (std::size_t kind = 0; kind < Faults::kinds.size(); ++kind) {
      std::printf("  %5zu %s\n", faults_.count(kind), Faults::kinds[kind].name);
    }
    std::printf("%" PRIu64 " messages and %.2f GB checked, on %" PRIu64 " pipes; %" PRIu64
                " callbacks, %" PRIu64 " of them for interrupted transfers\n",
                board_.messages_checked.load(), static_cast<double>(board_.bytes_checked) / 1e9,
                board_.pipes.load(), board_.callbacks.load(), board_.transfers_interrupted.load());
    std::printf("%" PRIu64 " writes and reads given up\n", board_.calls_given_up.load());
    std::printf("%" PRIu64 " gets and %" PRIu64 " puts checked; %" PRIu64
                " revokes, which overtook %" PRIu64 " calls\n",
                board_.gets_checked.load(), board_.puts_checked.load(), board_.revokes.load(),
                board_.calls_revoked.load());
    for (std::size_t profile = 0; profile < profiles.size(); ++profile) {
      std::printf("  %-14s", profiles[profile].name);
      for (std::size_t channel = 0; channel < channel_names.size(); ++channel) {
        if (const std::uint64_t bytes = board_.traffic[profile].bytes[channel]; bytes > 0) {
          std::printf(" %s %.0f MB", channel_names[channel].data(),
                      static_cast<double>(bytes) / 1e6);
        }
      }
      std::printf("\n");
    }
    std::printf("%.2f of a core\n",
                (cpu_time(RUSAGE_SELF) + cpu_time(RUSAGE_CHILDREN)) / elapsed());
  }

 private:
  static double cpu_time(int who) {
    rusage usage{};
    ::getrusage(who, &usage);
    return static_cast<double>(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
           static_cast<double>(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
  }

  [[nodiscard]] double elapsed() const {
    return std::chrono::duration<double>(Clock::now() - started_).count();
  }

  void turn() {
    mesh_.turn();
    if (board_.failed) {
      throw std::runtime_error("a worker failed");
    }
    faults_.advance();
  }

  void pass(Clock::duration time) {
    for (const Time end = Clock::now() + time; Clock::now() < end;) {
      turn();
    }
  }

  /// Waits until `complaint` is empty, and fails with it if patience runs out.
  void await(const std::function<std::string()>& complaint) {
    const Time end = Clock::now() + patience;
    for (std::string text; !(text = complaint()).empty(); turn()) {
      if (Clock::now() > end) {
        throw std::runtime_error(text);
      }
    }
  }

  /// Every link must carry a new message each way.
  void await_traffic() {
    const Time since = Clock::now();
    for (std::size_t link = 0; link < links.size(); ++link) {
      const LinkEntry& entry = board_.link_entries[link];
      await([&] {
        return std::min(entry.heard[0].load(), entry.heard[1].load()) > since
                   ? ""
                   : describe_link(link) + " carries nothing";
      });
    }
  }

  void excuse_all(Time until) {
    for (LinkEntry& entry : board_.link_entries) {
      entry.calm_since = until;
    }
  }

  /// With no pipe open, a worker must hold no more than it did at the first rest.
  void rest() {
    excuse_all(Time::max());
    board_.resting = true;
    const Time since = Clock::now();
    for (LinkEntry& entry : board_.link_entries) {
      entry.close_before = since;
    }
    for (const WorkerEntry& entry : board_.workers) {
      await([&] { return entry.measured.load() > since ? "" : "a worker's pipes do not close"; });
    }
    // A pipe's sockets may outlast its last callback by a moment.
    pass(200ms);
    std::string line;
    for (std::size_t worker = 0; worker < lasting_workers; ++worker) {
      const WorkerEntry& entry = board_.workers[worker];
      Usage usage;
      await([&] {
        usage = {entry.descriptors, entry.heap_bytes, entry.resident_bytes};
        return !first_[worker] || usage.within(*first_[worker])
                   ? ""
                   : "worker " + std::to_string(worker) + " grew from " + first_[worker]->text() +
                         " to " + usage.text();
      });
      first_[worker] = first_[worker].value_or(usage);
      line += " | " + usage.text();
    }
    std::printf("%4.0f s%s\n", elapsed(), line.c_str());
    std::fflush(stdout);
    excuse_all(Clock::now());
    board_.resting = false;
  }

  void check_channels() const {
    for (std::size_t profile = 0; profile < profiles.size(); ++profile) {
      const ProfileEntry& entry = board_.traffic[profile];
      for (std::size_t channel = 0; channel < channel_names.size(); ++channel) {
        if (profiles[profile].expected.find(channel_names[channel]) == std::string_view::npos ||
            entry.bytes[channel] > 0) {
          continue;
        }
        const std::string text =
            std::string(channel_names[channel]) + " carried nothing on " + profiles[profile].name;
        if (entry.available[channel] && entry.messages >= enough_messages) {
          throw std::runtime_error(text);
        }
        std::printf("%s: this host lacks it, or the run was too short\n", text.c_str());
      }
    }
  }

  const Time started_ = Clock::now();
  Random random_;
  Mesh mesh_{random_.next()};
  Board& board_ = mesh_.board();
  Faults faults_{mesh_, random_.next()};
  std::array<std::optional<Usage>, lasting_workers> first_;
};

bool parse(std::string_view text, std::uint64_t& value) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end();
}

}  // namespace
}  // namespace soak

int main(int argc, char** argv) {
  constexpr std::uint64_t month = std::uint64_t{30} * 24 * 3600;
  std::uint64_t seconds = 600;
  std::uint64_t seed = std::random_device()();
  for (int index = 1; index < argc; index += 2) {
    const std::string_view option = argv[index];
    if ((option != "--seconds" && option != "--seed") || index + 1 == argc ||
        !soak::parse(argv[index + 1], option == "--seed" ? seed : seconds) || seconds == 0 ||
        seconds > month) {
      std::fputs(
          "usage: soak [--seconds S] [--seed N]\n"
          "Injects faults for S seconds (600), in an order that N (random) decides.\n",
          option == "--help" ? stdout : stderr);
      return option == "--help" ? EXIT_SUCCESS : 2;
    }
  }
  std::printf("seed %" PRIu64 ". The lasting workers at each rest, with memory in KiB:\n", seed);
  try {
    soak::Supervisor supervisor(seed);
    supervisor.run(std::chrono::seconds(seconds));
    supervisor.summarise();
  } catch (const std::exception& error) {
    std::printf("FAILED with seed %" PRIu64 ": %s\n", seed, error.what());
    return EXIT_FAILURE;
  }
  std::puts("passed: no wrong byte, missing or doubled callback, unexplained loss, hang or growth");
  return EXIT_SUCCESS;
}
