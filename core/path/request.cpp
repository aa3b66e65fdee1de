#include "core/path/request.h"

#include <algorithm>
#include <array>

#include "core/wire/fault.h"

namespace tensorwire::detail {

std::string_view name_of(OpKind kind) noexcept {
  constexpr std::array<std::string_view, 13> names{"write",
                                                   "read_descriptor",
                                                   "read",
                                                   "discard",
                                                   "wait_connected",
                                                   "close",
                                                   "accept",
                                                   "wait",
                                                   "set_device_map",
                                                   "expose",
                                                   "revoke",
                                                   "get",
                                                   "put"};
  return names[static_cast<std::size_t>(kind)];
}

void Request::note_target(std::size_t index, Device target) {
  // A GPU past the last that any peer lists fails the request, so one such is enough to keep.
  constexpr std::size_t most = 256;
  const auto is_same = [&](const auto& other) { return other.second == target; };
  if (target != Device{} && targets.size() < most &&
      std::none_of(targets.begin(), targets.end(), is_same)) {
    targets.emplace_back(index, target);
    wait = DeviceWait::due;
  }
}

Transfer* Request::find_transfer(std::uint32_t index) noexcept {
  const auto found = std::partition_point(transfers.begin(), transfers.end(),
                                          [&](const Transfer& one) { return one.index < index; });
  return found != transfers.end() && found->index == index ? &*found : nullptr;
}

Status expiry_of(OpKind kind, Code code, std::string_view detail) noexcept {
  return error(code, "{} {}{}", name_of(kind),
               code == Code::timed_out ? "timed out" : "was cancelled", detail);
}

Status expiry_of(const Fault& pipe, OpKind kind, Code code, std::string_view detail) noexcept {
  return pipe.describe(code, expiry_of(kind, code, detail).message());
}

void interrupt(Request& request, Code code, Fault& pipe) noexcept {
  request.status = expiry_of(pipe, request.kind, code, " while under way, which ends the pipe");
  const Status cause =
      error(code, "it ended because a {} while under way", expiry_of(request.kind, code).message());
  pipe.give_up(Code::peer_lost, Code::peer_lost, cause.message());
}

}  // namespace tensorwire::detail
