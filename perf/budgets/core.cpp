// Passes 8-byte tensors between two poll-mode contexts on shm, for `./dev budgets core` to count.
// Takes "blocking|posted MESSAGES".

#include <sys/syscall.h>
#include <tensorwire/tensorwire.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace {

namespace tw = tensorwire;

[[noreturn, gnu::cold]] void fail(std::string_view reason) {
  std::fprintf(stderr, "budgets-core: %s\n", std::string(reason).c_str());
  std::_Exit(1);
}

[[gnu::always_inline]] inline void insist(bool condition, const char* failure) {
  if (!condition) {
    fail(failure);
  }
}

[[gnu::always_inline]] inline void insist(const tw::Status& status) {
  if (!status.ok()) {
    fail(status.message());
  }
}

// Stands in for this thread's monotonic clocks while it lives. The library does some work by the
// clock, such as checking its sockets. Under callgrind a message is many times slower, so by the
// real clock that work would count far too often, and by how busy the host is.
class PacedClock {
 public:
  PacedClock() {
    clock_gettime(CLOCK_MONOTONIC, &now_);
    current = &now_;
  }
  PacedClock(const PacedClock&) = delete;
  PacedClock& operator=(const PacedClock&) = delete;
  ~PacedClock() { current = nullptr; }

  void count_message() {
    now_.tv_nsec += message_time.count();
    if (now_.tv_nsec >= std::nano::den) {
      now_.tv_nsec -= std::nano::den;
      ++now_.tv_sec;
    }
  }

  static inline thread_local const timespec* current = nullptr;

 private:
  // Longer than a message really takes, so that the work done by the clock is not undercounted.
  static constexpr std::chrono::nanoseconds message_time = std::chrono::microseconds(1);

  timespec now_{};
};

class Pair {
 public:
  Pair() {
    const auto listener = reading_.listen("127.0.0.1:0");
    insist(listener.status());
    const tw::CallOptions patience{.deadline = std::chrono::seconds(60)};
    int unconnected = 2;
    writer_ = writing_.connect(listener->address());
    writer_.wait_connected(
        [&](const tw::Status& status) {
          insist(status);
          --unconnected;
        },
        patience);
    listener->accept(
        [&](tw::Result<tw::Pipe> pipe) {
          insist(pipe.status());
          reader_ = *std::move(pipe);
          --unconnected;
        },
        patience);
    while (unconnected > 0) {
      insist(writing_.poll().status());
      insist(reading_.poll().status());
    }
    for (const tw::Path& path : reader_.paths()) {
      insist(path.name != "shm" || path.active, "shm is not in use");
    }
  }

  void pass_blocking() {
    ++sent_;
    insist(writer_.write({.tensors = {&tensor_, 1}}));
    insist(reader_.read_descriptor().status());
    insist(reader_.read({&buffer_, 1}));
    insist(received_ == sent_, "wrong bytes arrived");
  }

  void pass_posted() {
    ++sent_;
    bool written = false;
    bool read = false;
    reader_.read_descriptor([&](const tw::Result<tw::Descriptor>& descriptor) {
      insist(descriptor.status());
      reader_.read({&buffer_, 1}, set_on_success(read));
    });
    writer_.write({.tensors = {&tensor_, 1}}, set_on_success(written));
    while (!written) {
      insist(writing_.poll().status());
    }
    while (!read) {
      insist(reading_.poll().status());
    }
    insist(received_ == sent_, "wrong bytes arrived");
  }

 private:
  static tw::Callback<tw::Status> set_on_success(bool& flag) {
    return [&flag](const tw::Status& status) {
      insist(status);
      flag = true;
    };
  }

  tw::Context writing_{{.mode = tw::Mode::poll, .transports = "shm"}};
  tw::Context reading_{{.mode = tw::Mode::poll, .transports = "shm"}};
  tw::Pipe writer_;
  tw::Pipe reader_;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
  tw::Tensor tensor_{.data = &sent_, .length = sizeof(sent_)};
  tw::Buffer buffer_{.data = &received_, .length = sizeof(received_)};
};

template <void (Pair::*pass)()>
void pass_many(Pair& pair, PacedClock& clock, std::uint64_t messages) {
  for (; messages > 0; --messages) {
    (pair.*pass)();
    clock.count_message();
  }
}

}  // namespace

// Replaces the C library's. It is counted, since reading the real clock is not free either.
extern "C" int clock_gettime(clockid_t clock, timespec* time) noexcept {
  // The coarse clock moves in ticks. This is the shortest that Linux has.
  constexpr long tick_nanoseconds = 1'000'000;
  if (PacedClock::current == nullptr ||
      (clock != CLOCK_MONOTONIC && clock != CLOCK_MONOTONIC_COARSE)) {
    return static_cast<int>(syscall(SYS_clock_gettime, clock, time));
  }
  *time = *PacedClock::current;
  if (clock == CLOCK_MONOTONIC_COARSE) {
    time->tv_nsec -= time->tv_nsec % tick_nanoseconds;
  }
  return 0;
}

// Callgrind counts inside this function alone, and so on this thread alone. The name is unmangled.
extern "C" [[gnu::noinline]] void counted(const std::function<void()>& work) { work(); }

int main(int argc, char** argv) {
  const std::string_view calls = argc == 3 ? argv[1] : "";
  insist(calls == "blocking" || calls == "posted", "usage: blocking|posted MESSAGES");
  const std::uint64_t messages = std::stoull(argv[2]);
  const auto pass =
      calls == "blocking" ? pass_many<&Pair::pass_blocking> : pass_many<&Pair::pass_posted>;
  Pair pair;
  PacedClock clock;
  // Once uncounted, to fill the pools and to go round the ring.
  pass(pair, clock, messages);
  counted([&] { pass(pair, clock, messages); });
}
