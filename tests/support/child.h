#pragma once

#include <sys/types.h>

#include <chrono>
#include <string>
#include <vector>

#include "support/system.h"

namespace tensorwire::test {

/// One of a child's output streams.
class Transcript {
 public:
  /// Opens the pipe, and gives the end that the child writes to.
  File open();
  /// Adds to `text`, or gives false at the stream's end. Throws if nothing comes in time.
  bool read_more(std::chrono::milliseconds timeout);

  std::string text;

 private:
  File pipe_;
};

/// A running program, killed when dropped or when this process ends.
class Child {
 public:
  /// `out` and `err` may be the same. Each variable of the environment is "NAME=VALUE".
  Child(std::vector<std::string> words, std::vector<std::string> environment, Transcript& out,
        Transcript& err);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  /// Negative after `wait`.
  [[nodiscard]] pid_t pid() const { return pid_; }
  /// Gives the exit status, or 128 plus the signal.
  int wait();

 private:
  pid_t pid_ = -1;
};

std::vector<std::string> own_environment();
/// As `exec` takes them: with a null at the end.
std::vector<char*> pointers_to(std::vector<std::string>& words);

}  // namespace tensorwire::test
