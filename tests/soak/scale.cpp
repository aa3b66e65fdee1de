// Times what should not depend on scale: a ping among many idle pipes, and a tensor among many in
// its message. It prints figures and judges none, so run it on a quiet machine.

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <stdexcept>
#include <thread>
#include <vector>

#include "tensorwire/tensorwire.h"

namespace {

using namespace std::chrono_literals;
using namespace tensorwire;
using Clock = std::chrono::steady_clock;

constexpr std::size_t idle_pipes = 1000;
constexpr std::size_t rounds = 9;
constexpr std::size_t pings_per_round = 10000;
constexpr std::size_t ping_bytes = 64;
/// Either count of the first size travels inline, and nearly all of the second by a channel.
constexpr std::array<std::size_t, 2> tensor_sizes{8, 1024};

void require(const Status& status) {
  if (!status) {
    throw std::runtime_error(status.message());
  }
}

template <typename T>
T value_of(Result<T> result) {
  require(result.status());
  return *std::move(result);
}

/// Tensors of one size, side by side.
template <typename View>
struct Slices {
  Slices(std::size_t count, std::size_t tensor_bytes) : bytes(count * tensor_bytes) {
    for (std::size_t index = 0; index < count; ++index) {
      views.push_back({.data = &bytes[index * tensor_bytes], .length = tensor_bytes});
    }
  }

  std::vector<std::byte> bytes;
  std::vector<View> views;
};

constexpr std::array<std::size_t, 2> tensor_counts{10'000, 100'000};

/// How a server listens to its idle pipes.
enum class Waiting { by_pending_reads, by_selector };

/// Answers each message of its first pipe with an empty one.
void serve(const char* transport, std::size_t idle, Waiting waiting, int address_fd) {
  Context context({.transports = transport});
  const Listener listener = value_of(context.listen("127.0.0.1:0"));
  const std::string address = listener.address();
  if (::write(address_fd, address.data(), address.size()) < 0) {
    throw std::runtime_error("the client has gone");
  }
  const Pipe pipe = value_of(listener.accept());
  std::vector<Pipe> others;
  const Selector selector = value_of(context.selector());
  const bool selects = waiting == Waiting::by_selector;
  if (selects) {
    require(selector.add(pipe, idle));
  }
  while (others.size() < idle) {
    const Pipe& other = others.emplace_back(value_of(listener.accept()));
    selects ? require(selector.add(other, others.size() - 1)) : other.read_descriptor(nullptr);
  }
  const auto next = [&] {
    require(selects ? selector.wait().status() : Status());
    return pipe.read_descriptor();
  };
  Slices<Buffer> slices(0, 0);
  while (const Result<Descriptor> descriptor = next()) {
    const std::span<const TensorInfo> tensors = descriptor->tensors();
    if (slices.views.size() < tensors.size() || slices.views[0].length != tensors[0].length) {
      slices = Slices<Buffer>(tensors.size(), tensors[0].length);
    }
    require(pipe.read({slices.views.data(), tensors.size()}));
    require(pipe.write({}));
  }
}

/// A server in a process of its own. Make each before any context, since it forks.
class Server {
 public:
  Server(const char* transport, std::size_t idle, Waiting waiting) {
    std::array<int, 2> ends{};
    if (::pipe(ends.data()) < 0 || (pid_ = ::fork()) < 0) {
      throw std::runtime_error("cannot start a server");
    }
    if (pid_ == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      try {
        serve(transport, idle, waiting, ends[1]);
      } catch (const std::exception& error) {
        std::fprintf(stderr, "server: %s\n", error.what());
      }
      ::_exit(EXIT_SUCCESS);
    }
    ::close(ends[1]);
    std::array<char, 64> text{};
    address_ = ::read(ends[0], text.data(), text.size() - 1) > 0 ? text.data() : "";
    ::close(ends[0]);
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

  [[nodiscard]] Pipe connect(Context& context) const {
    Pipe pipe = context.connect(address_);
    require(pipe.wait_connected());
    return pipe;
  }

 private:
  pid_t pid_ = 0;
  std::string address_;
};

/// The mean time, in seconds, of a message and its answer.
double round_trip(const Pipe& pipe, std::span<const Tensor> tensors, std::size_t repeats) {
  const Clock::time_point start = Clock::now();
  for (std::size_t count = 0; count < repeats; ++count) {
    require(pipe.write({.tensors = tensors}));
    require(pipe.read_descriptor().status());
    require(pipe.read({}));
  }
  return std::chrono::duration<double>(Clock::now() - start).count() / static_cast<double>(repeats);
}

/// The median of each of two measurements, taken in turn so that noise meets both alike.
std::array<double, 2> compare(const std::function<double(std::size_t)>& measure) {
  std::array<std::vector<double>, 2> times;
  for (std::size_t turn = 0; turn < 2 * rounds; ++turn) {
    // Lets the last turn's processes go to sleep.
    std::this_thread::sleep_for(20ms);
    times[turn % 2].push_back(measure(turn % 2));
  }
  for (std::vector<double>& series : times) {
    std::sort(series.begin(), series.end());
  }
  return {times[0][rounds / 2], times[1][rounds / 2]};
}

void report(const char* transport, Waiting waiting) {
  const Server lone(transport, 0, waiting);
  const Server crowded(transport, idle_pipes, waiting);
  Context lone_context({.transports = transport});
  Context crowded_context({.transports = transport});
  const std::array pipes{lone.connect(lone_context), crowded.connect(crowded_context)};
  std::vector<Pipe> others;
  while (others.size() < idle_pipes) {
    others.emplace_back(crowded.connect(crowded_context)).read_descriptor(nullptr);
  }

  const Slices<Tensor> one(1, ping_bytes);
  const auto ping = compare(
      [&](std::size_t which) { return round_trip(pipes[which], one.views, pings_per_round); });
  std::printf("%s: round trip of %zu B%s: %.2f us alone, %.2f us among %zu idle pipes (%.2fx)\n",
              transport, ping_bytes, waiting == Waiting::by_selector ? " through a selector" : "",
              ping[0] * 1e6, ping[1] * 1e6, idle_pipes, ping[1] / ping[0]);
  std::fflush(stdout);
  if (waiting == Waiting::by_selector) {
    return;
  }

  for (const std::size_t tensor_bytes : tensor_sizes) {
    const Slices<Tensor> slices(tensor_counts.back(), tensor_bytes);
    const auto many = compare([&](std::size_t which) {
      return round_trip(pipes[0], {slices.views.data(), tensor_counts[which]}, 3);
    });
    std::printf("%s: message of %zu B tensors: %.2f ms for %zu, %.2f ms for %zu (%.1fx)\n",
                transport, tensor_bytes, many[0] * 1e3, tensor_counts[0], many[1] * 1e3,
                tensor_counts[1], many[1] / many[0]);
  }
  std::fflush(stdout);
}

}  // namespace

int main() {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  try {
    for (const char* transport : {"tcp", "shm"}) {
      report(transport, Waiting::by_pending_reads);
      report(transport, Waiting::by_selector);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "scale: %s\n", error.what());
    return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}
