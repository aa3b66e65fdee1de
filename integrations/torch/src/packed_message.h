#pragma once

#include <c10/core/Stream.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "group.h"
#include "tensor_codec.h"
#include "tensorwire/message.h"

namespace tensorwire_torch {

/// The start of a Tensorwire message's metadata. A later release may put more after it.
struct Header {
  /// The callee's `Member::token`.
  std::uint64_t token = 0;
  /// Chosen by the caller, and repeated in the reply.
  std::int64_t id = 0;
  std::uint32_t caller = 0;
  std::uint32_t type = 0;
};

/// An RPC message as it travels. Its first tensor is the payload, its second the words that
/// describe PyTorch's tensors, and the rest are their storages.
struct PackedMessage {
  Header header;
  std::vector<char> payload;
  TensorParts parts;

  // Of one to send.
  std::vector<tensorwire::Tensor> tensors;

  // Of one received.
  /// One for each of the group's devices. GPU storages belong to these.
  std::vector<c10::Stream> streams;
  /// Why nothing but the header arrived, if so.
  std::string fault;
};

/// Its GPU storages are read in the order of the current streams. Throws if it cannot be sent.
std::shared_ptr<PackedMessage> pack(Header header, MessagePtr message, const rpc::DeviceMap& map,
                                    const Member& to);

/// Nothing, if this is not an RPC message.
std::optional<Header> header_of(const tensorwire::Descriptor& descriptor);

/// Allocates the message's memory. Throws if there is none, or a device is not one of these.
std::vector<tensorwire::Buffer> make_room(PackedMessage& packed,
                                          const tensorwire::Descriptor& descriptor,
                                          const std::vector<c10::Device>& devices);

/// Empties the message. Throws its fault, if it has one.
MessagePtr unpack(PackedMessage& packed);

}  // namespace tensorwire_torch
