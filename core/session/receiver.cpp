// The receiver's side that faces the caller.

#include "core/session/receiver.h"

#include "core/session/access.h"
#include "core/wire/descriptor_codec.h"

namespace tensorwire::detail {

void Receiver::read_descriptor(Request& request) noexcept {
  if (DescriptorData* message = unasked_.pop()) {
    give(*message, request);
  } else if (ended_.ok()) {
    askers_.push(request);
  } else {
    request.status = ended_;
    host_.complete(request);
  }
}

void Receiver::give(DescriptorData& message, Request& request) noexcept {
  // Nobody else knows of it yet, so this needs no atomic addition.
  message.references.store(2, std::memory_order_relaxed);
  request.descriptor = Access::descriptor(&message);
  given_.push(message);
  host_.complete(request);
}

/// The oldest unanswered message. If there is none to be had, it ends the request.
DescriptorData* Receiver::find_answerable(Request& request) {
  DescriptorData* message = shown_ != 0 ? given_.first() : nullptr;
  if (message != nullptr && !message->lost) [[likely]] {
    return message;
  }
  if (message != nullptr) {
    --shown_;
    retire(*given_.pop());
  }
  const bool mistaken = ended_.ok() || (message == nullptr && !unasked_.empty());
  request.status = mistaken ? error(Code::invalid_argument,
                                    "{} has no descriptor to answer: each one from read_descriptor "
                                    "takes exactly one read or discard",
                                    name_of(request.kind))
                            : ended_;
  host_.complete(request);
  return nullptr;
}

Status Receiver::check_buffers(const DescriptorData& message, const Request& read) const {
  if (read.pieces.size() != message.tensors.size()) [[unlikely]] {
    return error(Code::invalid_argument, "read was given {} buffers for a message of {} tensors",
                 read.pieces.size(), message.tensors.size());
  }
  for (std::size_t index = 0; index < read.pieces.size(); ++index) {
    if (read.pieces[index].length != message.tensors[index].length) [[unlikely]] {
      return error(Code::invalid_argument, "buffer {} has {} bytes, but its tensor has {}", index,
                   read.pieces[index].length, message.tensors[index].length);
    }
  }
  return {};
}

void Receiver::read(Request& request) {
  DescriptorData* message = find_answerable(request);
  if (message == nullptr) {
    return;
  }
  if (Status status = check_buffers(*message, request); !status) [[unlikely]] {
    request.status = std::move(status);
    host_.complete(request);
    return;
  }
  prepare_read(*message, request);
  --shown_;
  begin_read(*given_.pop(), request);
  drop_hold(request);
}

/// Does all that can throw.
void Receiver::prepare_read(const DescriptorData& message, Request& read) {
  if (!message.routes.empty()) {
    read.transfers.reserve(message.routes.size());
  }
  if (read.wait != DeviceWait::none) {
    read.head.room(message.inline_bytes);
    read.device_copies.reserve(read.pieces.size());
    gated_.push_back(&read);
  }
}

/// Leaves the read with one hold for the caller to drop.
void Receiver::begin_read(DescriptorData& message, Request& read) noexcept {
  read.id = message.id;
  read.acknowledged = message.acknowledged;
  read.inline_bytes = message.inline_bytes;
  read.holds = 1;
  (read.keeper != nullptr ? landings_ : reads_).push(read);
  for (std::size_t index = 0; index < message.routes.size(); ++index) {
    if (const Route& route = message.routes[index]; route.channel != PathId::inlined) {
      read.transfers.push_back({read.pieces[index], &read, static_cast<std::uint32_t>(index),
                                route.channel, 0, route.offer, 0, this});
    }
  }
  if (!read.transfers.empty()) {
    // The offers lie in the message's head.
    message.references.fetch_add(1, std::memory_order_relaxed);
    read.descriptor = Access::descriptor(&message);
  }
  if (read.wait != DeviceWait::none) {
    divert_inline(message, read);
    ++read.holds;
  } else {
    start_fetches(read);
  }
  Cursor cursor;
  scatter(read, cursor, message.spill.size(),
          [from = message.spill.data()](std::byte* to, std::size_t size) mutable {
            copy_bytes(to, std::exchange(from, from + size), size);
            return size;
          });
  if (arriving_ == &message) {
    filling_ = &read;
    cursor_ = cursor;
    ++read.holds;
  }
  retire(message);
}

void Receiver::start_fetches(Request& read) noexcept {
  for (std::vector<Transfer>* transfers : {&read.transfers, &read.device_copies}) {
    read.holds += transfers->size();
    for (Transfer& transfer : *transfers) {
      paths_.fetch(transfer);
    }
  }
}

void Receiver::discard(Request& request) {
  if (DescriptorData* message = find_answerable(request)) {
    refuse(*message, Code::discarded, {});
    --shown_;
    retire(*given_.pop());
    host_.complete(request);
  }
}

void Receiver::refuse(DescriptorData& message, Code code, std::string_view why) {
  if (message.acknowledged && !stream_ended_) {
    output_.control({.type = FrameType::done,
                     .flags = static_cast<std::uint16_t>(code),
                     .argument = message.id},
                    reason_bytes(why));
  }
}

void Receiver::fetched(Transfer& transfer, const Status& status) {
  Request& read = *transfer.request;
  const bool passed_on = status.code() == Code::discarded;
  if ((status.code() == Code::unreachable || passed_on) && !fault_ && !read.abandoned) {
    const PathId failed = std::exchange(transfer.channel, PathId::none);
    transfer.tried |= mask_of(failed);
    // The peer warns once too, so it needs the reason once.
    const bool is_news = passed_on ? paths_.note_passed_on(failed, status.message())
                                   : paths_.note_fallback(failed, status.message());
    output_.control({.type = FrameType::reroute,
                     .flags = passed_on ? passed_on_flag : std::uint16_t{0},
                     .argument = read.id},
                    bytes_of(transfer.index), is_news ? reason_bytes(status.message()) : Bytes());
    return;
  }
  if (!status && read.status.ok()) {
    read.status = fault_ ? fault_.status() : status;
    read_lost_ = read_lost_ || (fault_ && read.keeper == nullptr);
  }
  drop_hold(read);
}

void Receiver::on_route(const FrameHeader& header, Bytes body) {
  const auto find_in = [&](const Queue<Request>& queue) {
    Request* found = queue.first();
    while (found != nullptr && found->id != header.argument) {
      found = Queue<Request>::after(*found);
    }
    return found;
  };
  Request* read = find_in(reads_);
  read = read != nullptr ? read : find_in(landings_);
  ByteReader reader(body);
  const auto index = reader.get<std::uint32_t>();
  Transfer* transfer = read != nullptr && reader.ok() ? read->find_transfer(index) : nullptr;
  if (transfer == nullptr || transfer->channel != PathId::none || transfer->owner == nullptr) {
    fault_.breach("it sent a route that nobody asked for");
    return;
  }
  if (reader.left() == 0) {
    const Status status = fault_.describe(
        Code::unreachable,
        fmt::format("tensor {} has no permitted channel left{}", index, paths_.explain_channels()));
    read->status = read->status.ok() ? status : read->status;
    transfer->owner = nullptr;
    drop_hold(*read);
    return;
  }
  const Route route = read_route(reader);
  if (!reader.finished() || !paths_.check(route, transfer->length) ||
      (transfer->tried & mask_of(route.channel)) != 0) {
    fault_.breach("message {}: tensor {} has a bad route", read->id, index);
    return;
  }
  ByteBuffer& offer = read->late_offers.emplace_back();
  offer.append(route.offer);
  transfer->channel = route.channel;
  transfer->offer = offer.view();
  paths_.fetch(*transfer);
}

void Receiver::drop_hold(Request& read) noexcept {
  if (--read.holds != 0) {
    return;
  }
  if (read.acknowledged && !fault_) {
    try {
      output_.control({.type = FrameType::done,
                       .flags = static_cast<std::uint16_t>(read.status.code()),
                       .argument = read.id},
                      reason_bytes(read.status.message()));
    } catch (const std::bad_alloc&) {
      fault_.raise(out_of_memory());
    }
  }
  finish_in_order();
}

void Receiver::finish_in_order() noexcept {
  while (!reads_.empty() && reads_.first()->holds == 0) {
    host_.complete(*reads_.pop());
  }
  while (!landings_.empty() && landings_.first()->holds == 0) {
    answered_cost_ += landings_.first()->credit;
    host_.hand_back(*landings_.pop());
  }
}

void Receiver::expire(ExpiryScan& scan) {
  askers_.extract([&](Request& asker) {
    const Code code = scan.judge(asker);
    if (code != Code::ok) {
      asker.status = expiry_of(fault_, asker.kind, code);
      host_.complete(asker);
    }
    return code != Code::ok;
  });
  for (Request* read = reads_.first(); read != nullptr; read = Queue<Request>::after(*read)) {
    if (const Code code = scan.judge(*read); code != Code::ok) {
      if (stream_ended_) {
        if (std::erase(gated_, read) != 0) {
          read->status = expiry_of(fault_, read->kind, code);
          --read->holds;
        }
        continue;
      }
      interrupt(*read, code, fault_);
    }
  }
  finish_in_order();
}

void Receiver::close(const Status& status) {
  ended_ = status;
  while (Request* asker = askers_.pop()) {
    asker->status = status;
    host_.complete(*asker);
  }
  for (Queue<DescriptorData>* queue : {&given_, &unasked_}) {
    while (!queue->empty()) {
      refuse(*queue->first(), Code::discarded, {});
      retire(*queue->pop());
    }
  }
}

/// Drops the holds that only the peer could have ended.
void Receiver::cut_short(Request& read, const Status& status, bool keep_whole) noexcept {
  // A message that came whole can still be copied to a GPU.
  if (read.holds != 0 && read.status.ok() &&
      (!keep_whole || read.acknowledged || &read == filling_)) {
    read.status = status;
  }
  read.holds -= read.status.ok() ? 0 : std::erase(gated_, &read);
  read.holds -= &read == filling_ ? 1 : 0;
  for (Transfer& transfer : read.transfers) {
    if (transfer.channel == PathId::none && std::exchange(transfer.owner, nullptr) != nullptr) {
      --read.holds;
    }
  }
}

void Receiver::end() noexcept {
  const Status& status = fault_.status();
  const bool keep_whole = fault_.came_from_peer();
  stream_ended_ = true;
  ended_ = ended_.ok() ? fault_.lasting_status() : ended_;
  // Once one message is lost, so are all after it.
  bool lost = !keep_whole || read_lost_;
  for (Request* read = reads_.first(); read != nullptr; read = Queue<Request>::after(*read)) {
    cut_short(*read, status, keep_whole);
    lost = lost || !read->status.ok();
  }
  for (Request* put = landings_.first(); put != nullptr; put = Queue<Request>::after(*put)) {
    cut_short(*put, status, false);
  }
  filling_ = nullptr;
  finish_in_order();
  while (Request* asker = askers_.pop()) {
    asker->status = status;
    host_.complete(*asker);
  }
  const auto is_lost = [&](DescriptorData& message) {
    lost = lost || message.acknowledged || &message == arriving_;
    return message.lost = lost;
  };
  for (DescriptorData* message = given_.first(); message != nullptr; message = message->next) {
    is_lost(*message);
  }
  unasked_.extract([&](DescriptorData& message) {
    const bool dropped = is_lost(message);
    if (dropped) {
      retire(message);
    }
    return dropped;
  });
  arriving_ = nullptr;
}

void Receiver::drop_all() noexcept {
  for (Queue<DescriptorData>* queue : {&given_, &unasked_}) {
    while (DescriptorData* message = queue->pop()) {
      retire(*message);
    }
  }
  if (heading_ != nullptr) {
    pool_.give_back(*std::exchange(heading_, nullptr));
  }
}

}  // namespace tensorwire::detail
