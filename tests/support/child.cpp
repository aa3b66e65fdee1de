#include "support/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <stdexcept>
#include <utility>

#include "tensorwire/status.h"

namespace tensorwire::test {

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) {
    pointers.push_back(word.data());
  }
  pointers.push_back(nullptr);
  return pointers;
}

File Transcript::open() {
  std::array<int, 2> ends{};
  checked(::pipe2(ends.data(), O_CLOEXEC), "pipe2");
  pipe_ = File(ends[0]);
  return File(ends[1]);
}

bool Transcript::read_more(std::chrono::milliseconds timeout) {
  pollfd readable{.fd = pipe_.fd(), .events = POLLIN, .revents = 0};
  if (checked(::poll(&readable, 1, static_cast<int>(timeout.count())), "poll") == 0) {
    throw std::runtime_error("the program hangs, after printing: " + escape(text));
  }
  std::array<char, 4096> more{};
  const int size = checked(static_cast<int>(::read(pipe_.fd(), more.data(), more.size())), "read");
  text.append(more.data(), static_cast<std::size_t>(size));
  return size > 0;
}

Child::Child(std::vector<std::string> words, std::vector<std::string> environment, Transcript& out,
             Transcript& err) {
  const std::vector<char*> arguments = pointers_to(words);
  const std::vector<char*> variables = pointers_to(environment);
  const File out_end = out.open();
  const File err_end = &err == &out ? File() : err.open();
  pid_ = checked(::fork(), "fork");
  if (pid_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::dup2(out_end.fd(), STDOUT_FILENO);
    ::dup2(&err == &out ? out_end.fd() : err_end.fd(), STDERR_FILENO);
    ::execvpe(arguments[0], arguments.data(), variables.data());
    ::_exit(127);
  }
}

Child::~Child() {
  if (pid_ > 0) {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }
}

int Child::wait() {
  if (pid_ <= 0) {
    throw std::logic_error("the program has already ended");
  }
  int how = 0;
  checked(::waitpid(std::exchange(pid_, -1), &how, 0), "waitpid");
  return WIFEXITED(how) ? WEXITSTATUS(how) : 128 + WTERMSIG(how);
}

std::vector<std::string> own_environment() {
  std::vector<std::string> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    variables.emplace_back(*variable);
  }
  return variables;
}

}  // namespace tensorwire::test
