#pragma once

#include <string>
#include <thread>

#include "tensorwire/context.h"

namespace tensorwire::perf {

/// Answers `GET /metrics` with a context's, one client at a time, on a thread of its own.
class MetricsServer {
 public:
  /// `address` is HOST:PORT or [IPV6]:PORT, and the host may be "*".
  MetricsServer(const Context& context, const std::string& address);
  ~MetricsServer();
  MetricsServer(const MetricsServer&) = delete;
  MetricsServer& operator=(const MetricsServer&) = delete;

  /// With the real port.
  [[nodiscard]] const std::string& url() const noexcept { return url_; }

 private:
  void answer(int client) const;

  const Context& context_;
  int socket_ = -1;
  std::string url_;
  std::jthread thread_;
};

}  // namespace tensorwire::perf
