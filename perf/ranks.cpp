#include "ranks.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <string>
#include <system_error>

#include "failure.h"

namespace tensorwire::perf {

/// The ranks' store, in memory that they share. On one host, only rank 0 sets a key, and only one.
struct ForkedRanks::Board {
  std::atomic<std::size_t> length;
  std::array<char, 1024> value;
};

ForkedRanks::ForkedRanks(int size, const std::function<void(const GroupOptions&)>& body)
    : size_(size) {
  void* shared =
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) {
    throw std::bad_alloc();
  }
  board_ = new (shared) Board{};
  children_.reserve(size);
  const pid_t parent = getpid();
  for (int rank = 1; rank < size; ++rank) {
    const pid_t child = fork();
    if (child < 0) {
      const int number = errno;
      kill_all();
      throw std::system_error(number, std::generic_category(),
                              "cannot start rank " + std::to_string(rank));
    }
    if (child == 0) {
      try {
        // The parent may have died before the request to follow it took effect.
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent) {
          body(options_for(rank));
          _exit(0);
        }
      } catch (const std::exception& error) {
        std::fprintf(stderr, "tensorwire: rank %d: %s\n", rank, explain(error));
      }
      _exit(1);
    }
    children_.push_back(child);
  }
}

ForkedRanks::~ForkedRanks() { kill_all(); }

void ForkedRanks::kill_all() noexcept {
  for (const pid_t child : children_) {
    kill(child, SIGKILL);
  }
  for (const pid_t child : std::exchange(children_, {})) {
    waitpid(child, nullptr, 0);
  }
  munmap(board_, sizeof(Board));
}

GroupOptions ForkedRanks::options_for(int rank) const {
  const auto set = [board = board_](std::string_view /*key*/, std::string_view value) {
    board->length = value.copy(board->value.data(), board->value.size());
    return Status();
  };
  const auto get = [this, rank](std::string_view /*key*/) -> Result<std::optional<std::string>> {
    siginfo_t ended{};
    if (rank == 0 && waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 &&
        ended.si_pid != 0) {
      return Status(Code::peer_lost, "a rank ended before it had joined");
    }
    const std::size_t length = rank != 0 ? board_->length.load() : 0;
    return length != 0 ? std::optional(std::string(board_->value.data(), length)) : std::nullopt;
  };
  return {.rank = rank, .size = size_, .store = {set, get}};
}

void ForkedRanks::finish() {
  while (!children_.empty()) {
    int status = 0;
    waitpid(children_.back(), &status, 0);
    children_.pop_back();
    if (status != 0) {
      throw Failure("rank " + std::to_string(children_.size() + 1) + " failed");
    }
  }
}

}  // namespace tensorwire::perf
