#pragma once

#include <cstdlib>
#include <string>
#include <vector>

#include "core/session/session.h"

namespace tensorwire::detail::testing {

struct PlainRequest : Request {
  explicit PlainRequest(OpKind of) { kind = of; }
  void run() noexcept override {}
};

/// Runs a session with no loop and no devices.
class PlainHost : public SessionHost {
 public:
  virtual ~PlainHost() = default;

  void complete(Request& request) noexcept override { completed.push_back(&request); }
  std::string find_device_fault(Device /*device*/) override { return "there is none"; }
  void warn(std::string text) override { warnings.push_back(std::move(text)); }
  void count_fallback() noexcept override { ++fallbacks; }
  void paths_changed() override {}
  // No path that these tests use does I/O.
  PipeIo& io() noexcept override { std::abort(); }

  std::vector<Request*> completed;
  std::vector<std::string> warnings;
  std::size_t fallbacks = 0;
};

}  // namespace tensorwire::detail::testing
