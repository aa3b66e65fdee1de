#pragma once

#include <c10/core/Device.h>
#include <torch/csrc/distributed/rpc/rpc_agent.h>

#include <cstdint>
#include <string>
#include <vector>

namespace tensorwire_torch {

namespace rpc = torch::distributed::rpc;

using MessagePtr = c10::intrusive_ptr<rpc::Message>;
using FuturePtr = c10::intrusive_ptr<rpc::JitFuture>;

/// What this worker knows of another, or of itself.
struct Member {
  rpc::WorkerInfo info;
  std::string address;
  /// Drawn by the member. A request carries it, so that another process at its address refuses it.
  std::uint64_t token = 0;
  /// From this worker's devices to the member's: for requests to it, and for replies to it.
  rpc::DeviceMap request_map;
  rpc::DeviceMap reply_map;
};

struct Group {
  /// By rank.
  std::vector<Member> members;
  std::size_t rank = 0;
  /// The GPUs on which this worker sends and receives.
  std::vector<c10::Device> devices;

  [[nodiscard]] const Member& self() const { return members[rank]; }
};

/// The agents' own requests, and the reply to each. PyTorch's types end below these.
namespace control {
inline constexpr auto greeting = static_cast<rpc::MessageType>(0xf0 | rpc::REQUEST_TYPE);
inline constexpr auto vote = static_cast<rpc::MessageType>(0xf1 | rpc::REQUEST_TYPE);
/// Is never answered, so it ends only by failing when its receiver goes.
inline constexpr auto liveness = static_cast<rpc::MessageType>(0xf2 | rpc::REQUEST_TYPE);
inline constexpr auto answer = static_cast<rpc::MessageType>(0xf3 | rpc::RESPONSE_TYPE);

inline bool includes(rpc::MessageType type) { return (type & 0xf0) == 0xf0; }

inline MessagePtr message(rpc::MessageType type, bool flag = false) {
  return c10::make_intrusive<rpc::Message>(std::vector<char>{static_cast<char>(flag)},
                                           std::vector<at::Tensor>(), type);
}

inline bool flag_of(const rpc::Message& message) {
  return !message.payload().empty() && message.payload()[0] != 0;
}
}  // namespace control

}  // namespace tensorwire_torch
