#include "core/session/operation.h"

#include <algorithm>
#include <numeric>

namespace tensorwire::detail {
namespace {

/// Each of an operation's buffers keeps this much, enough for a few hundred tensors.
constexpr std::size_t kept_bytes = std::size_t{16} << 10;

template <typename T>
void empty(std::vector<T>& items) noexcept {
  items.clear();
  if (items.capacity() > kept_bytes / sizeof(T)) [[unlikely]] {
    items = std::vector<T>();
  }
}

}  // namespace

std::string_view name_of(OpState state) noexcept {
  constexpr std::array names{
      "connecting", "queued",        "awaiting_credit", "awaiting_puts",    "awaiting_device",
      "sending",    "awaiting_peer", "withdrawing",     "awaiting_message", "awaiting_token",
      "moving",     "confirming",    "awaiting_turn",   "stopping",         "draining",
      "revoking",   "closing"};
  return names[static_cast<std::size_t>(state)];
}

Transfer* Operation::find_transfer(std::uint32_t index) noexcept {
  const auto found = std::partition_point(transfers.begin(), transfers.end(),
                                          [&](const Transfer& one) { return one.index < index; });
  return found != transfers.end() && found->index == index ? &*found : nullptr;
}

std::uint64_t Operation::moved() const noexcept {
  return std::accumulate(transfers.begin(), transfers.end(), std::uint64_t{0},
                         [](std::uint64_t sum, const Transfer& one) { return sum + one.moved; });
}

void Operation::reset() noexcept {
  id = no_message;
  bytes = inline_bytes = holds = 0;
  status = Status();
  state = OpState::queued;
  abandoned = on_device = pinned = false;
  wait = DeviceWait::none;
  gates.clear();
  targets.clear();
  empty(pieces);
  empty(transfers);
}

void Write::fill(const Outline& outline) {
  const std::size_t size = sizeof(FrameHeader) + outline.head_bytes;
  outline.encode(head.room(size) + sizeof(FrameHeader));
  head.commit(size);
  bytes = outline.tensor_bytes;
  pieces.reserve(outline.message.tensors.size());
  for (const Tensor& tensor : outline.message.tensors) {
    if (tensor.tied_to) {
      ties.push_back({static_cast<std::uint32_t>(pieces.size()), *tensor.tied_to});
    }
    if (outline.uses_devices) {
      on_device = on_device || tensor.device != Device{};
      note_target(pieces.size(), tensor.target.value_or(Device{}));
    }
    pieces.push_back({static_cast<std::byte*>(const_cast<void*>(tensor.data)), tensor.length,
                      tensor.device, tensor.stream});
  }
}

void Write::note_target(std::size_t index, Device target) {
  // A GPU past the last that any peer lists fails the write, so one such is enough to keep.
  constexpr std::size_t most = 256;
  const auto is_same = [&](const auto& other) { return other.second == target; };
  if (target != Device{} && targets.size() < most &&
      std::none_of(targets.begin(), targets.end(), is_same)) {
    targets.emplace_back(index, target);
    wait = DeviceWait::due;
  }
}

void Write::recycle(Resources& resources) noexcept {
  reset();
  head.reset(kept_bytes);
  empty(ties);
  moved_at_peer = 0;
  resumed = withdrawn = promised = false;
  resources.writes.give_back(*this);
}

Status Read::fill(std::span<const Buffer> buffers) {
  if (buffers.size() > limits::max_tensors) [[unlikely]] {
    return error(Code::invalid_argument, "{} buffers are more than any message has tensors",
                 buffers.size());
  }
  pieces.reserve(buffers.size());
  for (const Buffer& buffer : buffers) {
    if (!is_plain_host_memory(buffer)) [[unlikely]] {
      if (Status fault = check_memory(buffer, "buffer", pieces.size()); !fault) {
        return fault;
      }
      on_device = true;
    }
    bytes += buffer.length;
    pieces.push_back(
        {static_cast<std::byte*>(buffer.data), buffer.length, buffer.device, buffer.stream});
  }
  return {};
}

void Read::recycle(Resources& resources) noexcept {
  reset();
  offers = Descriptor();
  empty(late_offers);
  empty(device_copies);
  staging.reset(kept_bytes);
  exposure = cost = 0;
  resources.reads.give_back(*this);
}

void OneSided::recycle(Resources& resources) noexcept {
  reset();
  empty(offsets);
  confirmation = {};
  tried = 0;
  setback = Status();
  resources.one_sided.give_back(*this);
}

}  // namespace tensorwire::detail
