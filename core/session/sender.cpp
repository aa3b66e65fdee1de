#include "core/session/sender.h"

#include "core/wire/descriptor_codec.h"

namespace tensorwire::detail {
namespace {

/// Past this, one copy and a round trip beat two copies, so a tensor in a region is fetched.
constexpr std::size_t max_inline_from_region = std::size_t{16} << 10;

/// The codes with which a receiver may end one message.
bool ends_one_message(Code code) {
  return code == Code::ok || code == Code::discarded || code == Code::invalid_device ||
         code == Code::device_error || code == Code::unreachable || code == Code::revoked ||
         code == Code::invalid_argument;
}

}  // namespace

void Sender::stage() {
  Queue<Request>& queue = has_ready_write() ? waiting_ : waiting_puts_;
  Request& write = *queue.first();
  const bool is_put = write.kind == OpKind::put;
  const std::size_t descriptor_end = write.head.size();
  started_.make_room();
  // A device map is checked as a write is, and then has nothing to send.
  if (write.kind == OpKind::set_device_map || !write.status.ok() || !route(write)) [[unlikely]] {
    release_offers(write);
    host_.hand_back(*queue.pop());
    return;
  }
  const bool routed = write.head.size() != descriptor_end;
  write.acknowledged = routed || is_put || !write.targets.empty();
  const std::size_t head_bytes = write.head.size() - sizeof(FrameHeader);
  const FrameHeader header{
      .type = FrameType::message,
      .flags = static_cast<std::uint16_t>((routed ? message_flag::routed : 0) |
                                          (is_put ? message_flag::put : 0) |
                                          (write.acknowledged ? message_flag::acknowledged : 0)),
      .length = static_cast<std::uint32_t>(head_bytes + write.inline_bytes),
      .argument = message_argument(head_bytes, write.pieces.size()),
  };
  std::memcpy(write.head.data(), &header, sizeof header);

  queue.pop();
  write.id = first_id_ + started_.size();
  write.holds = write.acknowledged ? 2 : 1;
  started_.push(&write);
  staged_ = &write;
  staged_cost_ = cost_of(header.length, write.pieces.size());
  spent_ += staged_cost_;

  output_.add(write.head.data(), write.head.size());
  auto transfer = write.transfers.cbegin();
  for (std::size_t index = 0; index < write.pieces.size(); ++index) {
    if (transfer != write.transfers.cend() && transfer->index == index) {
      ++transfer;
    } else {
      output_.add(write.pieces[index].data, write.pieces[index].length);
    }
  }
}

/// Chooses a channel for each tensor. Routes are appended only if one is not inline.
bool Sender::route(Request& write) {
  const bool may_inline = paths_.usable(PathId::inlined);
  write.inline_bytes = 0;
  for (std::size_t index = 0; index < write.pieces.size(); ++index) {
    const Piece& piece = write.pieces[index];
    bool inlined = piece.length == 0 ||
                   (may_inline && piece.device.type == DeviceType::cpu &&
                    piece.length <= limits::max_inline_tensor_bytes &&
                    piece.length <= limits::max_inline_message_bytes - write.inline_bytes);
    if (inlined && piece.region != nullptr && piece.length > max_inline_from_region) {
      PathId best = PathId::none;
      inlined = paths_.best_fit(piece, 0, best) < Fit::fetched;
    }
    if (inlined) {
      write.inline_bytes += piece.length;
      if (!write.transfers.empty()) {
        write.head.put(PathId::inlined);
      }
      continue;
    }
    if (write.transfers.empty()) {
      // Channels keep pointers to transfers, so these must never move.
      write.transfers.reserve(write.pieces.size() - index);
      std::fill_n(write.head.room(index), index, static_cast<std::byte>(PathId::inlined));
      write.head.commit(index);
    }
    Transfer& transfer =
        write.transfers.emplace_back(Transfer{piece, &write, static_cast<std::uint32_t>(index)});
    if (!offer(transfer, write.head)) {
      write.status = fault_.describe(
          Code::unreachable, fmt::format("no permitted channel can carry tensor {}, of {} bytes{}",
                                         index, piece.length, paths_.explain_channels()));
      return false;
    }
  }
  return true;
}

bool Sender::offer(Transfer& source, ByteBuffer& to) {
  const bool offered = paths_.offer(source, to);
  backlog_ += offered && paths_.channel(source.channel)->spares_sender() ? source.length : 0;
  return offered;
}

void Sender::release(Transfer& source) {
  const Channel* channel = paths_.channel(source.channel);
  backlog_ -= channel != nullptr && channel->spares_sender() ? source.length : 0;
  paths_.release(source);
}

void Sender::release_offers(Request& write) {
  for (Transfer& transfer : write.transfers) {
    release(transfer);
  }
}

void Sender::on_credit(std::uint64_t amount) {
  if (amount > spent_ - (staged_ != nullptr && output_.untouched() ? staged_cost_ : 0)) {
    fault_.breach("it returned {} bytes of credit that were never spent", amount);
  } else {
    spent_ -= amount;
  }
}

Request* Sender::find_unanswered(std::uint64_t id) {
  Request* write = id - first_id_ < started_.size() ? started_[id - first_id_] : nullptr;
  if (write == nullptr || !write->acknowledged || (write == staged_ && output_.untouched())) {
    fault_.breach("it answered message {}, which awaits no answer", id);
    return nullptr;
  }
  return write;
}

void Sender::on_done(const FrameHeader& header, Bytes body) {
  Request* write = find_unanswered(header.argument);
  if (write == nullptr) {
    return;
  }
  const auto code = static_cast<Code>(header.flags);
  if (header.flags > 0xff || !ends_one_message(code)) {
    fault_.breach("it ended message {} with code {}", header.argument, header.flags);
    return;
  }
  if (code == Code::discarded) {
    write->status = fault_.describe(code, "the peer discarded the message");
  } else if (code != Code::ok) {
    write->status = fault_.describe(code, "at the peer: " + reason_text(body));
  }
  release_offers(*write);
  if (fault_) {
    return;
  }
  write->acknowledged = false;
  answered_ = true;
  drop_hold(*write);
}

void Sender::on_reroute(const FrameHeader& header, Bytes body) {
  Request* write = find_unanswered(header.argument);
  if (write == nullptr) {
    return;
  }
  ByteReader reader(body);
  const auto index = reader.get<std::uint32_t>();
  Transfer* transfer = write->find_transfer(index);
  if (!reader.ok() || transfer == nullptr || transfer->channel == PathId::none) {
    fault_.breach("it asked for another route for tensor {}, which has none", index);
    return;
  }
  release(*transfer);
  const PathId failed = std::exchange(transfer->channel, PathId::none);
  transfer->tried |= mask_of(failed);
  if (header.flags == passed_on_flag) {
    paths_.note_passed_on(failed, reason_text(reader.rest()));
  } else {
    paths_.note_fallback(failed, "at the peer: " + reason_text(reader.rest()));
  }
  ByteBuffer route;
  offer(*transfer, route);
  output_.control({.type = FrameType::route, .argument = write->id}, bytes_of(index), route.view());
}

void Sender::expire(ExpiryScan& scan) {
  const auto expire = [&](Request& write) {
    const Code code = scan.judge(write);
    if (code != Code::ok) {
      write.status = expiry_of(fault_, write.kind, code, " before it began");
      host_.hand_back(write);
    }
    return code != Code::ok;
  };
  waiting_.extract(expire);
  waiting_puts_.extract(expire);
  // Newest first: the newest may be taken back, if none of it has left.
  for (std::size_t index = started_.size(); index-- > 0;) {
    Request* write = started_[index];
    const Code code = write != nullptr ? scan.judge(*write) : Code::ok;
    if (code == Code::ok) {
      continue;
    }
    if (write == staged_ && output_.untouched()) {
      write->status = expiry_of(fault_, write->kind, code, " before it began");
      output_.abandon();
      release_offers(*write);
      spent_ -= staged_cost_;
      staged_ = nullptr;
      started_.pop_back();
      host_.hand_back(*write);
    } else {
      interrupt(*write, code, fault_);
    }
  }
}

void Sender::end(const Status& status) noexcept {
  const auto finish = [&](Request& write, bool whole) {
    if (!whole && write.status.ok()) {
      write.status = status;
    }
    host_.hand_back(write);
  };
  for (; !started_.empty(); started_.pop()) {
    if (Request* write = started_.front()) {
      finish(*write, write->holds == 0);
    }
  }
  for (Queue<Request>* queue : {&waiting_, &waiting_puts_}) {
    while (Request* write = queue->pop()) {
      finish(*write, false);
    }
  }
  staged_ = nullptr;
}

}  // namespace tensorwire::detail
