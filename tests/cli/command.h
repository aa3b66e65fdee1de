#pragma once

// Runs the built `tensorwire` as a user would.

#include <sys/types.h>

#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "support/child.h"

namespace tensorwire::perf {

using Words = std::vector<std::string>;

struct Finished {
  /// The exit status, or 128 plus the signal.
  int status = 0;
  std::string out;
  std::string err;

  /// Each line of `out`, parsed.
  [[nodiscard]] std::vector<nlohmann::json> rows() const;
};

/// A running command, killed when dropped. Its environment is this process's with no
/// `TENSORWIRE_` variable but those in `settings`. Waiting too long for it throws.
class Command {
 public:
  /// `limits` is a shell command to run first, such as "ulimit -n 8".
  explicit Command(Words arguments, Words settings = {}, const std::string& limits = "");

  [[nodiscard]] pid_t pid() const { return child_.pid(); }

  /// The next line of standard output.
  std::string read_line();

  /// Waits until it has exited, and until every process that shares its standard error has too.
  Finished wait();
  Finished stop(int signal);

 private:
  test::Transcript out_;
  test::Transcript err_;
  test::Child child_;
};

Finished run(Words arguments, Words settings = {});

/// The rows of a short run of `perf` that must succeed.
std::vector<nlohmann::json> perf_rows(Words arguments, Words settings = {});

/// Each path's result, by a name such as "channel cma", from a `check` that must succeed.
std::map<std::string, std::string> check_results(const std::string& address);

/// `tensorwire serve`, listening.
struct RunningServer {
  explicit RunningServer(const std::string& listen = "127.0.0.1:0", Words settings = {},
                         const Words& options = {});

  Command command;
  std::string address;
};

}  // namespace tensorwire::perf
