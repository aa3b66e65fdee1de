#pragma once

#include <sys/types.h>

#include <chrono>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/checks.h"
#include "support/child.h"
#include "support/scale.h"

namespace tensorwire::test {

using CommandLine = std::vector<std::string>;

/// The path of a built example.
std::string example(std::string_view name);

/// A running program, killed when dropped. Waiting too long for it throws.
class Program {
 public:
  explicit Program(CommandLine words)
      : child_(std::move(words), own_environment(), output_, output_) {}

  [[nodiscard]] pid_t pid() const { return child_.pid(); }

  /// Waits for its line "listening on ADDRESS".
  std::string address();

  /// Waits for its end. It must have this status (128 plus the signal, if one killed it), and have
  /// printed all of the words, on either stream.
  Verdict exits_with(int status, Words words = {}, std::chrono::milliseconds timeout = patience());

 private:
  Transcript output_;
  Child child_;
};

}  // namespace tensorwire::test
