#include "core/session/receiver.h"

#include "core/wire/layout.h"

namespace tensorwire::detail {

using Fate = DescriptorData::Fate;

Receiver::~Receiver() {
  for (Messages* messages : {&given_, &unasked_}) {
    while (DescriptorData* message = messages->first()) {
      retire(*message);
    }
  }
  if (heading_ != nullptr) {
    connection_.resources.incoming.give_back(*heading_);
  }
}

void Receiver::check_header() {
  const FrameHeader& header = connection_.input.header();
  const bool has_own_credit =
      (header.flags & message_flag::put) != 0 && connection_.has(feature::put_credit);
  if (!is_admissible(header)) {
    connection_.fault.breach("message {} claims {} tensors, {} bytes of descriptor and {} in all",
                             next_id_, tensor_count_of(header), head_bytes_of(header),
                             header.length);
  } else if ((has_own_credit ? credit_.held_by_puts : credit_.held) >= credit_.window) {
    connection_.fault.breach("it sent message {} without credit", next_id_);
  }
}

/// Gives whether the head is whole and good.
bool Receiver::read_head(DescriptorData& message) {
  Input& input = connection_.input;
  const FrameHeader& header = input.header();
  if (input.left() == header.length) {
    IncomingPool::prepare(message, header);
  }
  if (!input.gather(message.head, head_bytes_of(header))) {
    return false;
  }
  if (const std::string fault = decode_message(header, message); !fault.empty()) {
    connection_.fault.breach("message {}: {}", next_id_, fault);
    return false;
  }
  return check_routes(message);
}

void Receiver::read_inline_bytes() {
  Input& input = connection_.input;
  if (arriving_ != nullptr) {
    arriving_ = input.gather(arriving_->spill, arriving_->inline_bytes) ? nullptr : arriving_;
  } else if (reads_.is_filling()) {
    reads_.fill();
  } else if (!connection_.fault) {
    input.drop_body();
  }
}

bool Receiver::check_routes(const DescriptorData& message) {
  for (std::size_t index = 0; index < message.routes.size(); ++index) {
    if (!message.is_inline(index) && message.routes[index].channel != PathId::tied &&
        !connection_.paths.check(message.routes[index], message.tensors[index].length)) {
      connection_.fault.breach("message {}: tensor {} has a bad route, by path {}", next_id_, index,
                               index_of(message.routes[index].channel));
      return false;
    }
  }
  return true;
}

/// Gives whether the message is one for the callers. If not, it has been dealt with.
bool Receiver::screen(DescriptorData& message) {
  if (connection_.tracing) {
    std::uint64_t bytes = 0;
    for (const TensorInfo& tensor : message.tensors) {
      bytes += tensor.length;
    }
    connection_.host.log(
        LogLevel::debug,
        fmt::format("pipe to {}: message {} arrived ({} tensors, {} bytes)",
                    connection_.fault.peer(), message.id, message.tensors.size(), bytes));
  }
  if ((connection_.input.header().flags & message_flag::put) != 0) {
    land_put(message);
    return false;
  }
  if (const std::string fault = find_target_fault(message); !ended_.ok() || !fault.empty()) {
    credit_.held += message.cost;
    refuse(message, fault.empty() ? Code::discarded : Code::invalid_device, fault);
    retire(*std::exchange(heading_, nullptr));
    return false;
  }
  if (!message.routes.empty()) {
    routed_.emplace_hint(routed_.end(), message.id, &message);
  }
  return true;
}

std::string Receiver::find_target_fault(const DescriptorData& message) const {
  Device good{};
  for (std::size_t index = 0; message.has_device_target && index < message.tensors.size();
       ++index) {
    const Device target = message.tensors[index].target.value_or(Device{});
    if (target == Device{} || target == good) {
      continue;
    }
    const std::string fault = is_well_formed(target) ? connection_.host.find_device_fault(target)
                                                     : "that is not a device";
    if (!fault.empty()) {
      return fmt::format("tensor {} targets {}, but {}", index, to_string(target), fault);
    }
    good = target;
  }
  return {};
}

void Receiver::land_put(DescriptorData& put) {
  if (!connection_.is_read_by_peer()) {
    return;
  }
  Read& landing = connection_.resources.reads.take();
  landing.kind = OpKind::put;
  Status verdict(Code::discarded, {});
  if (ended_.ok()) {
    verdict = unless_out_of_memory([&] { return exposures_.accept_put(put, landing); });
  }
  const bool arriving = put.inline_bytes != 0;
  if (verdict && !reads_.begin(landing, put, arriving)) {
    verdict = out_of_memory();
  }
  landing.cost = std::exchange(put.cost, 0);
  credit_.hold_put(landing.cost, connection_.has(feature::put_credit));
  if (verdict) {
    retire(*std::exchange(heading_, nullptr));
    return arriving ? reads_.fill() : reads_.advance(landing);
  }
  credit_.free_put(landing.cost, connection_.has(feature::put_credit));
  connection_.spend(landing);
  if (verdict.code() == Code::resource_exhausted) {
    connection_.fault.raise(verdict);
  }
  refuse(put, verdict.code(), verdict.message());
  retire(*std::exchange(heading_, nullptr));
}

void Receiver::on_withdraw(std::uint64_t id) {
  if (id >= next_id_ || !connection_.has(feature::withdrawal)) {
    return connection_.fault.breach("it withdrew message {}, which it cannot", id);
  }
  connection_.paths.note_notice();
  const auto entry = routed_.extract(id);
  if (!entry) {
    return reads_.on_withdraw(id);
  }
  DescriptorData& message = *entry.mapped();
  refuse(message, Code::discarded);
  message.fate = Fate::withdrawn;
  // Messages are given in order. A selector may have promised this one to its caller.
  if (!selected_ && !unasked_.empty() && id >= unasked_.first()->id) {
    retire(message);
  }
}

std::uint64_t Receiver::whole_messages() const noexcept {
  const Input& input = connection_.input;
  const bool is_partial = input.header().type == FrameType::message && heading_ == nullptr &&
                          input.left() > input.at_hand().size();
  return next_id_ - (is_partial && next_id_ != 0 ? 1 : 0);
}

void Receiver::ask(Call& call) {
  if (!ended_.ok() && unasked_.empty()) {
    return connection_.end_call(call, ended_);
  }
  askers_.push(call);
  if (!unasked_.empty()) {
    serve_askers();
  }
}

void Receiver::serve_askers() {
  while (!askers_.empty() && !unasked_.empty()) {
    Call& call = *askers_.pop();
    if (call.kind == OpKind::read_descriptor) {
      call.descriptor = give(*unasked_.first());
      connection_.end_call(call, {});
    } else if (unasked_.first()->fate == Fate::withdrawn) {
      retire(*unasked_.first());
      connection_.end_call(call, withdrawn_status(connection_.fault));
    } else {
      begin_read(*unasked_.first(), call);
    }
  }
}

void Receiver::answer(Call& call) {
  DescriptorData* message = first_shown();
  if (message == nullptr) {
    const bool mistaken = ended_.ok() || !unasked_.empty();
    return connection_.end_call(
        call, mistaken ? error(Code::invalid_argument,
                               "{} has no descriptor to answer: each one from read_descriptor "
                               "takes exactly one read or discard",
                               name_of(call.kind))
                       : ended_);
  }
  if (call.kind == OpKind::read && message->fate == Fate::readable) [[likely]] {
    return begin_read(*message, call);
  }
  const Status outcome = message->fate == Fate::lost    ? ended_
                         : call.kind == OpKind::discard ? Status()
                                                        : withdrawn_status(connection_.fault);
  try {
    refuse(*message, Code::discarded);
  } catch (const std::bad_alloc&) {
    return connection_.end_call(call, out_of_memory());
  }
  --shown_;
  retire(*message);
  connection_.end_call(call, outcome);
}

/// If the call is refused, the message stays where it is.
void Receiver::begin_read(DescriptorData& message, Call& call) {
  auto& read = static_cast<Read&>(*call.operation);
  const bool arriving = &message == arriving_;
  const auto [piece, tensor] = std::mismatch(
      read.pieces.begin(), read.pieces.end(), message.tensors.begin(), message.tensors.end(),
      [](const Piece& own, const TensorInfo& sent) { return own.length == sent.length; });
  Status verdict;
  if (read.pieces.size() != message.tensor_count) {
    verdict = error(Code::invalid_argument, "{} was given {} buffers for a message of {} tensors",
                    name_of(call.kind), read.pieces.size(), message.tensor_count);
  } else if (piece != read.pieces.end()) {
    verdict = error(Code::invalid_argument, "buffer {} has {} bytes, but its tensor has {}",
                    piece - read.pieces.begin(), piece->length, tensor->length);
  } else if (const bool stopped = call.stop.stop_requested();
             call.kind == OpKind::read_into && (stopped || call.overdue) &&
             (message.acknowledged || read.on_device ||
              (arriving && connection_.input.at_hand().size() < connection_.input.left()))) {
    // It would be given up at once, and the message lost.
    call.expiry = stopped ? Code::cancelled : Code::timed_out;
    verdict = connection_.expiry_of(call, " before it began");
  } else if (!reads_.begin(read, message, arriving)) {
    verdict = out_of_memory();
  }
  if (!verdict) [[unlikely]] {
    return connection_.end_call(call, std::move(verdict));
  }
  if (call.kind == OpKind::read) {
    --shown_;
  } else {
    call.descriptor = Access::share(message);
  }
  retire(message);
  arriving ? reads_.fill() : reads_.advance(read);
}

void Receiver::refuse(DescriptorData& message, Code code, std::string_view why) {
  if (message.acknowledged && message.fate == Fate::readable && !connection_.fault) {
    connection_.output.control({.type = FrameType::done,
                                .flags = static_cast<std::uint16_t>(code),
                                .argument = message.id},
                               reason_bytes(why));
  }
}

void Receiver::close(const Status& status) {
  ended_ = status;
  while (Call* asker = askers_.first()) {
    connection_.end_call(*asker, status);
  }
  for (Messages* messages : {&given_, &unasked_}) {
    while (DescriptorData* message = messages->first()) {
      refuse(*message, Code::discarded);
      retire(*message);
    }
  }
}

void Receiver::end() noexcept {
  const Fault& fault = connection_.fault;
  ended_ = ended_.ok() ? fault.lasting_status() : ended_;
  // Once one message is lost, so are all after it.
  bool lost = reads_.end() || !fault.came_from_peer();
  while (Call* asker = askers_.first()) {
    connection_.end_call(*asker, fault.status());
  }
  for (Messages* messages : {&given_, &unasked_}) {
    for (DescriptorData& message : *messages) {
      if (message.fate == Fate::readable) {
        lost = lost || message.acknowledged || &message == arriving_;
        message.fate = lost ? Fate::lost : Fate::readable;
      }
      if (lost && messages == &unasked_) {
        retire(message);
      }
    }
  }
  arriving_ = nullptr;
}

}  // namespace tensorwire::detail
