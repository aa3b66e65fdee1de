#include "support/peer.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <vector>

#include "support/checks.h"
#include "support/child.h"
#include "support/scale.h"

namespace tensorwire::test {
namespace {

// Holds how many peers deep a process is: 1 for a test's peer, 2 for that one's peer.
constexpr std::string_view depth_variable = "TENSORWIRE_TEST_PEER_DEPTH";
constexpr int skipped_exit_status = 77;
// An isolated body is a whole test, whose own waits should be the first to give up.
constexpr int isolated_patience_factor = 4;

int depth() {
  const char* text = std::getenv(depth_variable.data());
  return text == nullptr ? 0 : std::atoi(text);
}

int bodies_entered = 0;
void (*last_check)() = nullptr;

void run_guarded(const Peer::Body& body, const Link& link) {
  try {
    body(link);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "the peer gave up: " << error.what();
  }
  link.hang_up();
}

[[noreturn]] void become_peer(const Peer::Body& body) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Drops GoogleTest's banner, so that all output from here on reports a problem.
  std::fflush(stdout);
  checked(::ftruncate(STDOUT_FILENO, 0), "ftruncate");
  ++bodies_entered;
  run_guarded(body, Link(File(checked(::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "fcntl"))));
  if (last_check != nullptr) {
    last_check();
  }
  if (::testing::Test::HasFailure()) {
    std::exit(EXIT_FAILURE);
  }
  std::exit(::testing::Test::IsSkipped() ? skipped_exit_status : EXIT_SUCCESS);
}

std::vector<std::string> peer_environment() {
  std::vector<std::string> variables{std::string(depth_variable) + '=' +
                                     std::to_string(depth() + 1)};
  for (const std::string& variable : own_environment()) {
    // Sharding would hide the test from the peer, and its report would overwrite the parent's.
    if (!variable.starts_with("GTEST_") && !variable.starts_with(depth_variable)) {
      variables.emplace_back(variable);
    }
  }
  return variables;
}

std::string contents(const File& file) {
  std::string text;
  std::array<char, 4096> block{};
  ssize_t count = 0;
  while ((count = ::pread(file.fd(), block.data(), block.size(), std::ssize(text))) > 0) {
    text.append(block.data(), static_cast<std::size_t>(count));
  }
  return text;
}

}  // namespace

void Link::send(std::string_view note) const {
  if (::send(socket_.fd(), note.data(), note.size(), MSG_NOSIGNAL) < 0) {
    throw std::runtime_error("the other side ended early");
  }
}

std::optional<std::string> Link::receive(std::chrono::milliseconds timeout) const {
  pollfd entry{.fd = socket_.fd(), .events = POLLIN, .revents = 0};
  if (::poll(&entry, 1, static_cast<int>(timeout.count())) <= 0) {
    return std::nullopt;
  }
  std::array<char, 1024> note{};
  const ssize_t size = ::recv(socket_.fd(), note.data(), note.size(), 0);
  return std::string(note.data(), size > 0 ? static_cast<std::size_t>(size) : 0);
}

std::string Link::receive() const {
  std::optional<std::string> note = receive(patience());
  if (!note || note->empty()) {
    throw std::runtime_error(note ? "the other side ended early" : "the other side is silent");
  }
  return *std::move(note);
}

void Link::hang_up() const { ::shutdown(socket_.fd(), SHUT_WR); }

bool Peer::replaying() { return bodies_entered < depth(); }

void Peer::check_at_exit(void (*check)()) { last_check = check; }

Peer::Peer(Place place, const Body& body) {
  if (place == Place::process && replaying()) {
    become_peer(body);
  }
  std::array<int, 2> ends{};
  checked(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  link_ = Link(File(ends[0]));
  File far_end(ends[1]);
  if (place == Place::process) {
    spawn(far_end);
  } else {
    thread_ = std::thread([body, link = Link(std::move(far_end))] { run_guarded(body, link); });
  }
}

Peer::~Peer() {
  link_.hang_up();
  if (thread_.joinable()) {
    thread_.join();
  } else {
    thaw();
    report(reap());
  }
}

void Peer::kill() {
  if (pid_ < 0) {
    throw std::logic_error("a thread cannot be killed");
  }
  killed_ = true;
  ::kill(pid_, SIGKILL);
  siginfo_t info{};
  ::waitid(P_PID, static_cast<id_t>(pid_), &info, WEXITED | WNOWAIT);
}

void Peer::freeze() {
  if (pid_ < 0) {
    throw std::logic_error("a thread cannot be frozen");
  }
  ::kill(pid_, SIGSTOP);
  siginfo_t info{};
  ::waitid(P_PID, static_cast<id_t>(pid_), &info, WSTOPPED | WEXITED | WNOWAIT);
  frozen_ = true;
}

void Peer::thaw() {
  // A needless SIGCONT could undo the stop with which LeakSanitizer scans an exiting process.
  if (std::exchange(frozen_, false)) {
    ::kill(pid_, SIGCONT);
  }
}

void Peer::spawn(const File& far_end) {
  output_ = File(checked(::memfd_create("peer-output", MFD_CLOEXEC), "memfd_create"));
  checked(::fcntl(output_.fd(), F_SETFL, O_APPEND), "fcntl");

  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  std::vector<std::string> arguments{
      "/proc/self/exe",
      std::string("--gtest_filter=") + test.test_suite_name() + '.' + test.name()};
  // The kernel cannot start a program of another architecture by itself.
  if (const char* emulator = std::getenv("TENSORWIRE_TEST_EMULATOR")) {
    arguments[0] = std::filesystem::read_symlink(arguments[0]);
    arguments.insert(arguments.begin(), emulator);
  }
  std::vector<std::string> environment = peer_environment();

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, far_end.fd(), STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, output_.fd(), STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, output_.fd(), STDERR_FILENO);
  const int error = ::posix_spawn(&pid_, arguments[0].c_str(), &actions, nullptr,
                                  pointers_to(arguments).data(), pointers_to(environment).data());
  ::posix_spawn_file_actions_destroy(&actions);
  errno = error;
  checked(-error, "posix_spawn");
  // Under Yama, a child may read its parent's memory, as `cma` does, only if invited.
  ::prctl(PR_SET_PTRACER, pid_);
}

int Peer::reap() {
  int wait_status = 0;
  for (int round = 0; round < patience_factor_; ++round) {
    if (eventually([&] { return ::waitpid(pid_, &wait_status, WNOHANG) != 0; })) {
      return wait_status;
    }
  }
  ADD_FAILURE() << "the peer did not end, and was killed";
  kill();
  ::waitpid(pid_, &wait_status, 0);
  return wait_status;
}

void Peer::report(int wait_status) const {
  const std::string output = contents(output_);
  if (WIFSIGNALED(wait_status)) {
    if (!killed_ || WTERMSIG(wait_status) != SIGKILL || !output.empty()) {
      ADD_FAILURE() << "the peer died of signal " << WTERMSIG(wait_status) << ":\n" << output;
    }
  } else if (WEXITSTATUS(wait_status) == skipped_exit_status) {
    GTEST_SKIP() << output;
  } else if (WEXITSTATUS(wait_status) != EXIT_SUCCESS || !output.empty()) {
    ADD_FAILURE() << "the peer exited with status " << WEXITSTATUS(wait_status) << ":\n" << output;
  }
}

void isolated(const std::function<void()>& prepare, const std::function<void()>& body) {
  Peer peer(Peer::Place::process, [&](const Link&) {
    if (!Peer::replaying()) {
      prepare();
    }
    if (!::testing::Test::IsSkipped() && !::testing::Test::HasFailure()) {
      body();
    }
  });
  peer.extend_patience(isolated_patience_factor);
}

void allow_descriptors(std::size_t count) {
  rlimit files{};
  checked(::getrlimit(RLIMIT_NOFILE, &files), "getrlimit");
  if (files.rlim_max < count) {
    GTEST_SKIP() << "this process may open only " << files.rlim_max << " descriptors";
  }
  files.rlim_cur = files.rlim_max;
  checked(::setrlimit(RLIMIT_NOFILE, &files), "setrlimit");
}

void with_variable(const char* name, const char* value, const std::function<void()>& body) {
  isolated([&] { ::setenv(name, value, 1); }, body);
}

}  // namespace tensorwire::test
