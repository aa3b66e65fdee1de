#pragma once

#include <string>
#include <vector>

#include "core/session/session.h"

namespace tensorwire::detail::testing {

struct PlainCall : Call {
  explicit PlainCall(OpKind of) { kind = of; }
};

/// Runs a session with no loop and no devices.
class PlainHost : public SessionHost {
 public:
  virtual ~PlainHost() = default;

  void complete(Call& call) noexcept override { completed.push_back(&call); }
  std::string find_device_fault(Device /*device*/) override { return "there is none"; }
  void log(LogLevel /*level*/, std::string_view line) noexcept override {
    lines.emplace_back(line);
  }
  void paths_changed() override {}

  // Each gives a call its operation.

  void fill_write(Call& call, const Message& message) {
    const Outline outline(message, &call.status);
    if (call.status) {
      attach(call, resources.writes).fill(outline);
    }
  }
  void fill_read(Call& call, std::span<const Buffer> buffers) {
    call.status = attach(call, resources.reads).fill(buffers);
  }
  void fill_one_sided(Call& call, const TokenFields& token, std::span<const GetPiece> pieces) {
    OneSided& operation = attach(call, resources.one_sided);
    operation.token = token;
    for (const GetPiece& piece : pieces) {
      operation.pieces.push_back({static_cast<std::byte*>(piece.data), piece.length});
      operation.offsets.push_back(piece.offset);
      operation.bytes += piece.length;
    }
  }

  Resources resources;
  std::vector<Call*> completed;
  std::vector<std::string> lines;

 private:
  template <typename T>
  static T& attach(Call& call, Pool<T>& pool) {
    T& operation = pool.take();
    call.operation = &operation;
    return operation;
  }
};

}  // namespace tensorwire::detail::testing
