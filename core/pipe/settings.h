#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/path/path.h"
#include "core/wire/secret.h"
#include "tensorwire/context.h"

namespace tensorwire::detail {

/// A context's options, checked, with the environment and the defaults filled in.
struct Settings {
  /// For the paths. Its `rdma.devices` is normalised, and empty for all. It has a `peer_timeout`,
  /// `encrypt` and `workers`, and no `secret`.
  ContextOptions options;
  std::string name;
  std::optional<SecretKey> key;
  Mode mode = Mode::thread;
  std::vector<PathChoice> paths;
  LogLevel log_level = LogLevel::warning;
  LogSink log_sink;
  /// Empty for none.
  std::string trace_file;
  /// Lines for the log, about variables that look as if they were meant for this library.
  std::vector<std::pair<LogLevel, std::string>> remarks;
  /// The first bad option, if any. The rest is then still fit to report errors with.
  Status status;
};

Settings make_settings(ContextOptions& options);

}  // namespace tensorwire::detail
