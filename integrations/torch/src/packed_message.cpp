#include "packed_message.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cstring>

#include "tensorwire/host_memory.h"

namespace tensorwire_torch {
namespace {

/// The payload and the words.
constexpr std::size_t leading_tensors = 2;
/// From here on, PyTorch's allocator gives fresh pages, whose faults cost more than the transfer.
constexpr std::size_t least_pooled_bytes = std::size_t{128} << 10;

tensorwire::Device convert(c10::Device device) {
  return device.is_cpu() ? tensorwire::Device{}
                         : tensorwire::Device{tensorwire::DeviceType::cuda, device.index()};
}

void* current_stream(c10::Device device) {
  return device.is_cpu()
             ? nullptr
             : c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
}

c10::Storage host_storage(std::size_t length) {
  c10::Allocator* allocator = c10::GetCPUAllocator();
  if (length < least_pooled_bytes) {
    return {c10::Storage::use_byte_size_t(), length, allocator->allocate(length), allocator, true};
  }
  // Copy-on-write needs the deleter's argument to be the data, so the block's owner lies before it.
  using Block = std::shared_ptr<std::byte>;
  constexpr std::size_t prefix = 64;
  tensorwire::Result<Block> block =
      tensorwire::allocate_host_memory(std::max(length, length + prefix));
  TORCH_CHECK(block.ok(), block.status().message());
  std::byte* start = block->get();
  ::new (start) Block(std::move(*block));
  const auto release = [](void* held) {
    auto* owner = std::launder(reinterpret_cast<Block*>(static_cast<std::byte*>(held) - prefix));
    const Block last = std::move(*owner);
    std::destroy_at(owner);
  };
  c10::DataPtr data(start + prefix, start + prefix, release, c10::kCPU);
  return {c10::Storage::use_byte_size_t(), length, std::move(data), allocator, true};
}

c10::Storage gpu_storage(std::size_t length, c10::Stream stream) {
  // The caching allocator orders the memory's earlier and later uses by this stream.
  const c10::StreamGuard guard(stream);
  const auto options = at::TensorOptions(at::kByte).device(stream.device());
  return at::empty({static_cast<std::int64_t>(length)}, options).storage();
}

}  // namespace

std::shared_ptr<PackedMessage> pack(Header header, MessagePtr message, const rpc::DeviceMap& map,
                                    const Member& to) {
  auto packed = std::make_shared<PackedMessage>();
  packed->header = header;
  packed->header.type = message->type();
  packed->parts = take_apart(message->tensors());
  // PyTorch keeps the messages that it may send again.
  if (message.use_count() == 1) {
    packed->payload = std::move(message->payload());
  } else {
    packed->payload = message->payload();
  }

  const std::vector<std::int64_t>& words = packed->parts.words;
  packed->tensors.reserve(leading_tensors + packed->parts.storages.size());
  packed->tensors.push_back({.data = packed->payload.data(), .length = packed->payload.size()});
  packed->tensors.push_back({.data = words.data(), .length = words.size() * sizeof(words[0])});
  for (const c10::Storage& storage : packed->parts.storages) {
    const c10::Device device = storage.device();
    const auto mapped = map.find(device);
    TORCH_CHECK(device.is_cpu() || mapped != map.end(), "cannot send a tensor on ", device, " to ",
                to.info.name_, ": the ", message->isRequest() ? "request" : "response",
                "'s device map lacks that device. Move the tensor to the cpu, or have the caller ",
                "map the device with set_device_map");
    packed->tensors.push_back({
        .data = storage.data(),
        .length = storage.nbytes(),
        .device = convert(device),
        .stream = current_stream(device),
        .target = mapped != map.end() ? std::optional(convert(mapped->second)) : std::nullopt,
    });
  }
  return packed;
}

std::optional<Header> header_of(const tensorwire::Descriptor& descriptor) {
  Header header;
  if (descriptor.metadata().size() < sizeof(header) ||
      descriptor.tensors().size() < leading_tensors ||
      descriptor.tensors()[1].length % sizeof(std::int64_t) != 0) {
    return std::nullopt;
  }
  std::memcpy(&header, descriptor.metadata().data(), sizeof(header));
  const std::uint32_t direction = header.type & ~0xffU;
  return direction == rpc::REQUEST_TYPE || direction == rpc::RESPONSE_TYPE ? std::optional(header)
                                                                           : std::nullopt;
}

std::vector<tensorwire::Buffer> make_room(PackedMessage& packed,
                                          const tensorwire::Descriptor& descriptor,
                                          const std::vector<c10::Device>& devices) {
  for (const c10::Device device : devices) {
    packed.streams.push_back(
        c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
  }
  const std::span<const tensorwire::TensorInfo> tensors = descriptor.tensors();
  packed.payload.resize(tensors[0].length);
  packed.parts.words.resize(tensors[1].length / sizeof(std::int64_t));
  std::vector<tensorwire::Buffer> buffers;
  buffers.reserve(tensors.size());
  buffers.push_back({.data = packed.payload.data(), .length = tensors[0].length});
  buffers.push_back({.data = packed.parts.words.data(), .length = tensors[1].length});
  for (const tensorwire::TensorInfo& tensor : tensors.subspan(leading_tensors)) {
    tensorwire::Buffer buffer{.length = tensor.length,
                              .device = tensor.target.value_or(tensorwire::Device{})};
    if (buffer.device == tensorwire::Device{}) {
      packed.parts.storages.push_back(host_storage(tensor.length));
    } else {
      const auto stream =
          std::find_if(packed.streams.begin(), packed.streams.end(),
                       [&](c10::Stream own) { return convert(own.device()) == buffer.device; });
      TORCH_CHECK(stream != packed.streams.end(), "a tensor is meant for ",
                  to_string(buffer.device), ", which is not among the receiver's devices");
      packed.parts.storages.push_back(gpu_storage(tensor.length, *stream));
      buffer.stream = stream->native_handle();
    }
    buffer.data = packed.parts.storages.back().mutable_data();
    buffers.push_back(buffer);
  }
  return buffers;
}

MessagePtr unpack(PackedMessage& packed) {
  if (!packed.fault.empty()) {
    throw std::runtime_error(packed.fault);
  }
  const c10::MultiStreamGuard guard(packed.streams);
  return c10::make_intrusive<rpc::Message>(
      std::move(packed.payload), put_together(std::exchange(packed.parts, {})),
      static_cast<rpc::MessageType>(packed.header.type), packed.header.id);
}

}  // namespace tensorwire_torch
