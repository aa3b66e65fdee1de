#pragma once

#include <array>
#include <stop_token>

#include "core/base/list.h"
#include "core/wire/token.h"
#include "platform/clock.h"
#include "platform/error.h"
#include "tensorwire/message.h"

namespace tensorwire::detail {

enum class OpKind : std::uint8_t {
  write,
  read_descriptor,
  read,
  read_into,
  discard,
  wait_connected,
  close,
  accept,
  select,
  run,
  post,
  set_device_map,
  revoke,
  get,
  put,
};

inline std::string_view name_of(OpKind kind) noexcept {
  constexpr std::array names{"write",          "read_descriptor", "read",   "read_into", "discard",
                             "wait_connected", "close",           "accept", "wait",      "run",
                             "post",           "set_device_map",  "revoke", "get",       "put"};
  return names[static_cast<std::size_t>(kind)];
}

/// "write timed out", and the like, with `detail` after it.
inline Status expiry_of(OpKind kind, Code code, std::string_view detail = {}) noexcept {
  return error(code, "{} {}{}", name_of(kind),
               code == Code::timed_out ? "timed out" : "was cancelled", detail);
}

struct Operation;

/// One call of the public API that has to wait, as a state machine sees it. One that moves tensors
/// has an operation. Any other waits in a list itself.
struct Call : ListHook<> {
  OpKind kind = OpKind::write;
  /// `timed_out` or `cancelled`, once it has been given up.
  Code expiry = Code::ok;
  /// Its deadline has passed, and it is being tried one last time.
  bool overdue = false;
  Operation* operation = nullptr;
  Status status;
  /// What `read_descriptor` or `read_into` gives.
  Descriptor descriptor;
  TimePoint deadline = never;
  std::stop_token stop;
  /// What `revoke` takes back.
  TokenFields token;
};

}  // namespace tensorwire::detail
