// The receiver's side that faces the stream: it checks each message before a caller can see it.

#include "core/session/receiver.h"
#include "core/wire/descriptor_codec.h"
#include "core/wire/layout.h"

namespace tensorwire::detail {
namespace {

/// Memory for a long head is taken in steps, as its bytes really come.
constexpr std::size_t head_step = std::size_t{256} << 10;

}  // namespace

void Receiver::begin_message(const FrameHeader& header) {
  if (!is_admissible(header)) [[unlikely]] {
    fault_.breach("message {} claims {} tensors, {} bytes of descriptor and {} in all", next_id_,
                  tensor_count_of(header), head_bytes_of(header), header.length);
  } else if (held_cost_ >= window_) [[unlikely]] {
    fault_.breach("it sent message {} without credit", next_id_);
  } else {
    heading_ = &pool_.take(header);
  }
}

Receiver::Progress Receiver::continue_message(const FrameHeader& header, bool patient,
                                              bool& worked) {
  if (heading_ != nullptr) {
    if (patient && askers_.empty() && !selected_ && ended_.ok() &&
        (header.flags & message_flag::put) == 0) {
      return Progress::held;
    }
    if (!read_head(header, worked)) {
      return Progress::starved;
    }
    admit(header);
  }
  if (inline_left_ == 0) {
    return Progress::finished;
  }
  if (filling_ != nullptr && filling_->abandoned) [[unlikely]] {
    drop_hold(*std::exchange(filling_, nullptr));
  }
  if (filling_ != nullptr) {
    return fill(worked) ? Progress::finished : Progress::starved;
  }
  if (patient && arriving_ != nullptr) {
    return Progress::held;
  }
  return spill_or_skip(worked) ? Progress::finished : Progress::starved;
}

bool Receiver::read_head(const FrameHeader& header, bool& worked) {
  ByteBuffer& head = heading_->head;
  while (head.size() < head_bytes_of(header)) {
    const std::size_t wanted = std::min(head_bytes_of(header) - head.size(), head_step);
    const std::size_t count = link_.read(head.room(wanted), wanted);
    head.commit(count);
    worked = worked || count != 0;
    if (count < wanted) {
      return false;
    }
  }
  return true;
}

void Receiver::admit(const FrameHeader& header) {
  DescriptorData& message = *heading_;
  message.id = next_id_++;
  if (const std::string fault = decode_message(header, message); !fault.empty()) [[unlikely]] {
    fault_.breach("message {}: {}", message.id, fault);
    return;
  }
  if (!message.routes.empty() && !check_routes(message)) {
    return;
  }
  message.cost = cost_of(header.length, message.tensors.size());
  held_cost_ += message.cost;
  inline_left_ = message.inline_bytes;
  if (!ended_.ok() || message.has_device_target) [[unlikely]] {
    const std::string fault = find_target_fault(message);
    if (!ended_.ok() || !fault.empty()) {
      refuse(message, fault.empty() ? Code::discarded : Code::invalid_device, fault);
      retire(*std::exchange(heading_, nullptr));
      return;
    }
  }
  if ((header.flags & message_flag::put) != 0) {
    return land_put(message);
  }
  heading_ = nullptr;
  arriving_ = inline_left_ != 0 ? &message : nullptr;
  if (Request* asker = askers_.pop()) {
    give(message, *asker);
  } else {
    unasked_.push(message);
  }
}

void Receiver::land_put(DescriptorData& put) {
  Status refusal;
  Request* landing = exposures_.accept_put(put, refusal);
  if (landing == nullptr) {
    if (!fault_) {
      refuse(put, refusal.code(), refusal.message());
    }
    return retire(*std::exchange(heading_, nullptr));
  }
  prepare_read(put, *landing);
  heading_ = nullptr;
  arriving_ = inline_left_ != 0 ? &put : nullptr;
  landing->credit = std::exchange(put.cost, 0);
  begin_read(put, *landing);
  drop_hold(*landing);
}

bool Receiver::check_routes(const DescriptorData& message) {
  for (std::size_t index = 0; index < message.routes.size(); ++index) {
    if (!message.is_inline(index) &&
        !paths_.check(message.routes[index], message.tensors[index].length)) {
      fault_.breach("message {}: tensor {} has a bad route, by path {}", message.id, index,
                    index_of(message.routes[index].channel));
      return false;
    }
  }
  return true;
}

std::string Receiver::find_target_fault(const DescriptorData& message) const {
  Device good{};
  for (std::size_t index = 0; index < message.tensors.size(); ++index) {
    const Device target = message.tensors[index].target.value_or(Device{});
    if (target == Device{} || target == good) {
      continue;
    }
    const std::string fault =
        is_well_formed(target) ? host_.find_device_fault(target) : "that is not a device";
    if (!fault.empty()) {
      return fmt::format("tensor {} targets {}, but {}", index, to_string(target), fault);
    }
    good = target;
  }
  return {};
}

bool Receiver::fill(bool& worked) {
  const std::size_t count =
      scatter(*filling_, cursor_, inline_left_,
              [this](std::byte* to, std::size_t size) { return link_.read(to, size); });
  worked = worked || count != 0;
  inline_left_ -= count;
  if (inline_left_ == 0) {
    drop_hold(*std::exchange(filling_, nullptr));
  }
  return inline_left_ == 0;
}

bool Receiver::spill_or_skip(bool& worked) {
  std::size_t count = 0;
  do {
    if (arriving_ != nullptr) {
      count = link_.read(arriving_->spill.room(inline_left_), inline_left_);
      arriving_->spill.commit(count);
    } else {
      std::array<std::byte, 4096> bin;
      count = link_.read(bin.data(), std::min(bin.size(), inline_left_));
    }
    worked = worked || count != 0;
    inline_left_ -= count;
  } while (count != 0 && inline_left_ != 0);
  if (inline_left_ == 0) {
    arriving_ = nullptr;
  }
  return inline_left_ == 0;
}

void Receiver::return_credit() {
  output_.control({.type = FrameType::credit, .argument = answered_cost_});
  held_cost_ -= std::exchange(answered_cost_, 0);
}

}  // namespace tensorwire::detail
