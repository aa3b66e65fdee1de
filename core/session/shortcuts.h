#pragma once

#include "core/session/access.h"
#include "core/session/encoding.h"
#include "core/session/session.h"
#include "core/wire/descriptor_codec.h"
#include "core/wire/record.h"

// A small message on a pipe that has nothing queued needs no request: it is encoded straight into
// the transport, or copied straight out. Each shortcut either does all of its call, with the same
// checks and to the same effect as `Session::start`, or does nothing and gives false.

namespace tensorwire::detail {

/// Past this, the copy outweighs what a shortcut saves. A region's tensors are inline up to here.
inline constexpr std::size_t max_shortcut_bytes = std::size_t{16} << 10;

inline bool Session::try_write(const Message& message, std::size_t& tensor_bytes) {
  if (!is_clear() || !sender_.is_clear() || !output_.idle() || output_.has_control() ||
      link_.move_due() || !paths_.usable(PathId::inlined) ||
      (message.metadata.size() | message.tensors.size()) > max_shortcut_bytes ||
      (message.metadata.data() == nullptr && !message.metadata.empty())) {
    return false;
  }
  ByteCounter head{sizeof(std::uint32_t) + message.metadata.size() +
                   message.tensors.size() * min_record_bytes};
  std::size_t payload = 0;
  for (const Tensor& tensor : message.tensors) {
    if (!is_plain_host_memory(tensor) || tensor.length > max_shortcut_bytes) {
      return false;
    }
    payload += tensor.length;
    if (fields_of(tensor) != 0) {
      if (tensor.target.value_or(Device{}) != Device{} || !check_fields(tensor, 0)) {
        return false;
      }
      put_fields(tensor, head);
    }
  }
  const std::size_t length = head.size + payload;
  ByteCursor to{length <= max_shortcut_bytes ? link_.claim(sizeof(FrameHeader) + length) : nullptr};
  if (to.next == nullptr) {
    return false;
  }
  to.put(FrameHeader{.type = FrameType::message,
                     .length = static_cast<std::uint32_t>(length),
                     .argument = message_argument(head.size, message.tensors.size())});
  to.put(static_cast<std::uint32_t>(message.metadata.size()));
  to.append(message.metadata);
  for (const Tensor& tensor : message.tensors) {
    const std::uint8_t fields = fields_of(tensor);
    to.put(std::uint64_t{tensor.length});
    to.put(fields);
    if (fields != 0) {
      put_fields(tensor, to);
    }
  }
  for (const Tensor& tensor : message.tensors) {
    to.append({tensor.data, tensor.length});
  }
  sender_.count_sent(cost_of(length, message.tensors.size()));
  unflushed_ = true;
  tensor_bytes = payload;
  return true;
}

inline Session::Attempt Session::try_read_descriptor(Descriptor& descriptor) {
  if (!is_clear() || !receiver_.is_clear()) {
    return Attempt::unsuited;
  }
  Transport& in = link_.input();
  if (input_ == Input::header && gathered_ == 0) {
    const Bytes next = in.peek();
    if (next.empty()) {
      return Attempt::nothing_yet;
    }
    if (next.size() < sizeof header_) {
      return Attempt::unsuited;
    }
    std::memcpy(&header_, next.data(), sizeof header_);
    if (header_.type != FrameType::message || header_.flags != 0 ||
        head_bytes_of(header_) > next.size() - sizeof header_) {
      return Attempt::unsuited;
    }
    DescriptorData* message =
        receiver_.try_admit(header_, {next.data() + sizeof header_, head_bytes_of(header_)});
    if (message == nullptr) {
      return Attempt::unsuited;
    }
    in.skip(sizeof header_ + head_bytes_of(header_));
    input_ = message->inline_bytes != 0 ? Input::message : Input::header;
    polls_held_ = 0;
    descriptor = Access::descriptor(message);
    return Attempt::done;
  }
  return Attempt::unsuited;
}

/// A message that it does not like is left for the long way to refuse.
inline DescriptorData* Receiver::try_admit(const FrameHeader& header, Bytes head) {
  if (!is_admissible(header) || held_cost_ >= window_) [[unlikely]] {
    return nullptr;
  }
  DescriptorData& message = pool_.take(header);
  bool good = false;
  try {
    message.head.append(head);
    good = decode_plain_message(header, message) || decode_message(header, message).empty();
  } catch (const std::bad_alloc&) {
    good = false;
  }
  if (!good) [[unlikely]] {
    pool_.give_back(message);
    return nullptr;
  }
  message.id = next_id_++;
  message.cost = cost_of(header.length, tensor_count_of(header));
  message.references.store(2, std::memory_order_relaxed);
  held_cost_ += message.cost;
  inline_left_ = message.inline_bytes;
  arriving_ = inline_left_ != 0 ? &message : nullptr;
  given_.push(message);
  return &message;
}

inline bool Session::try_read(std::span<const Buffer> buffers, std::size_t& tensor_bytes) noexcept {
  if (!is_clear() || !receiver_.try_read(buffers, tensor_bytes)) {
    return false;
  }
  if (tensor_bytes != 0) {
    input_ = Input::header;
  }
  polls_held_ = 0;
  return true;
}

inline bool Receiver::try_read(std::span<const Buffer> buffers,
                               std::size_t& tensor_bytes) noexcept {
  DescriptorData* message = given_.first();
  Transport& in = link_.input();
  const Bytes next = in.peek_buffered();
  if (shown_ == 0 || message == nullptr || !reads_.empty() || message->acknowledged ||
      buffers.size() != message->tensors.size() ||
      (message->inline_bytes != 0 &&
       (message != arriving_ || !message->spill.empty() || next.size() < inline_left_))) {
    return false;
  }
  const TensorInfo* tensor = message->tensors.data();
  for (const Buffer& buffer : buffers) {
    if (!is_plain_host_memory(buffer) || buffer.length != (tensor++)->length) {
      return false;
    }
  }
  const std::byte* from = next.data();
  for (const Buffer& buffer : buffers) {
    copy_bytes(buffer.data, from, buffer.length);
    from += buffer.length;
  }
  tensor_bytes = message->inline_bytes;
  in.skip(tensor_bytes);
  inline_left_ -= tensor_bytes;
  --shown_;
  retire(*given_.pop());
  return true;
}

}  // namespace tensorwire::detail
