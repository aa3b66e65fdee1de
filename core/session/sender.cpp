#include "core/session/sender.h"

#include <algorithm>

namespace tensorwire::detail {
namespace {

constexpr std::string_view was_withdrawn = ", and was withdrawn";

/// The codes with which a receiver may end one message.
bool ends_one_message(Code code) {
  return code == Code::ok || code == Code::discarded || code == Code::invalid_device ||
         code == Code::device_error || code == Code::unreachable || code == Code::revoked ||
         code == Code::invalid_argument;
}

}  // namespace

void Sender::add(Write& write) noexcept {
  writes_.add(write);
  queued_writes_.push(write);
  connection_.trace(write, name_of(write.state));
}

void Sender::take_over(OneSided& put) {
  Write& write = connection_.resources.writes.take();
  // From here on it has the call, the memory and the put's place in the order.
  write.kind = put.kind;
  write.number = put.number;
  write.resumed = put.tried != 0;
  write.bytes = put.bytes;
  write.pinned = std::exchange(put.pinned, false);
  write.call = std::exchange(put.call, nullptr);
  write.call->operation = &write;
  write.pieces.swap(put.pieces);
  OperationList::Members::insert_before(put, write);
  OperationList::Members::remove(put);
  OperationQueue::remove(put);
  connection_.spend(put);
  queued_puts_.push(write);

  const Bytes offsets(put.offsets.data(), put.offsets.size() * sizeof(std::uint64_t));
  write.head.put(FrameHeader{});
  write.head.put(static_cast<std::uint32_t>(sizeof put.token + offsets.size()));
  write.head.put(put.token);
  write.head.append(offsets);
  for (const Piece& piece : write.pieces) {
    write.head.put(std::uint64_t{piece.length});
    write.head.put(std::uint8_t{0});
  }
}

Write* Sender::find_ready() {
  for (const OperationQueue* queue : {&queued_writes_, &queued_puts_}) {
    if (auto* write = static_cast<Write*>(queue->first()); write != nullptr && is_ready(*write)) {
      return write;
    }
  }
  return nullptr;
}

bool Sender::is_ready(Write& write) {
  const Operation* put = puts_.live.first();
  if (spent_by(write) >= window_) {
    connection_.set_state(write, OpState::awaiting_credit);
  } else if (write.kind != OpKind::put &&
             ((put != nullptr && put->number < write.number) || !puts_.draining.empty())) {
    connection_.set_state(write, OpState::awaiting_puts);
  } else if (write.wait != DeviceWait::none && !connection_.paths.is_ready(write)) {
    connection_.set_state(write, OpState::awaiting_device);
  } else {
    return true;
  }
  return false;
}

void Sender::stage(Write& write) {
  TENSORWIRE_ASSERT(staged_ == nullptr && connection_.output.idle());
  const bool is_put = write.kind == OpKind::put;
  if (!write.ties.empty()) [[unlikely]] {
    put_ties(write);
  }
  if (write.kind == OpKind::set_device_map || !write.status || !route(write)) [[unlikely]] {
    release_offers(write);
    list_of(write).end_call(write);
    return list_of(write).finish(write);
  }
  const bool routed = !write.transfers.empty();
  const bool acknowledged = routed || is_put || !write.targets.empty();
  const FrameHeader header =
      header_of(static_cast<std::uint16_t>((routed ? message_flag::routed : 0) |
                                           (is_put ? message_flag::put : 0) |
                                           (write.ties.empty() ? 0 : message_flag::tied) |
                                           (acknowledged ? message_flag::acknowledged : 0)),
                write.head.size() - sizeof(FrameHeader), write.inline_bytes, write.pieces.size());
  std::memcpy(write.head.data(), &header, sizeof header);
  if (acknowledged) {
    unanswered_.emplace_hint(unanswered_.end(), messages_, &write);
  }
  OperationQueue::remove(write);
  write.id = messages_++;
  write.holds = acknowledged ? 2 : 1;
  write.cost = cost_of(header.length, write.pieces.size());
  spent_by(write) += write.cost;
  staged_ = &write;
  connection_.set_state(write, OpState::sending);

  connection_.output.add(write.head.data(), write.head.size());
  auto transfer = write.transfers.cbegin();
  for (std::size_t index = 0; index < write.pieces.size(); ++index) {
    if (transfer != write.transfers.cend() && transfer->index == index) {
      ++transfer;
    } else {
      connection_.output.add(write.pieces[index].data, write.pieces[index].length);
    }
  }
}

/// Drops them if the peer knows none, or the descriptor has no room.
void Sender::put_ties(Write& write) const {
  const Bytes ties(write.ties.data(), write.ties.size() * sizeof(Tie));
  if (!connection_.has(feature::ties) ||
      write.head.size() + ties.size() > limits::max_descriptor_bytes) {
    return write.ties.clear();
  }
  write.head.put(static_cast<std::uint32_t>(write.ties.size()));
  write.head.append(ties);
}

/// Chooses a channel for each tensor. Routes are appended only if one is not inline.
bool Sender::route(Write& write) {
  const PathSet& paths = connection_.paths;
  const bool may_inline = paths.usable(PathId::inlined);
  for (std::size_t index = 0; index < write.pieces.size(); ++index) {
    const Piece& piece = write.pieces[index];
    bool inlined = piece.length == 0 ||
                   (may_inline && piece.device.type == DeviceType::cpu &&
                    piece.length <= limits::max_inline_tensor_bytes &&
                    piece.length <= limits::max_inline_message_bytes - write.inline_bytes);
    if (inlined && piece.region != nullptr && piece.length > max_inline_from_region) {
      PathId best = PathId::none;
      inlined = paths.best_fit(piece, 0, best) < Fit::fetched;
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
    if (std::ranges::binary_search(write.ties, index, {}, &Tie::tensor)) {
      write.head.put(transfer.channel = PathId::tied);
      write.head.put(std::uint8_t{0});
    } else if (!offer(transfer, write.head)) {
      write.status = connection_.fault.describe(
          Code::unreachable, fmt::format("no permitted channel can carry tensor {}, of {} bytes{}",
                                         index, piece.length, paths.explain_channels()));
      return false;
    }
  }
  return true;
}

bool Sender::offer(Transfer& source, ByteBuffer& to) {
  const bool offered = connection_.paths.offer(source, to);
  if (offered && connection_.paths.channel(source.channel)->traits.spares_sender) {
    backlog_ += source.length;
  }
  return offered;
}

void Sender::release(Transfer& source) {
  const Channel* channel = connection_.paths.channel(source.channel);
  backlog_ -= channel != nullptr && channel->traits.spares_sender ? source.length : 0;
  connection_.paths.release(source);
}

void Sender::release_offers(Write& write) {
  for (Transfer& transfer : write.transfers) {
    release(transfer);
  }
}

/// Advances a write that has been staged: its frame has left, or its answer has come.
void Sender::drop_hold(Write& write) noexcept {
  if (--write.holds == 0) {
    promised_ -= write.promised ? 1 : 0;
    list_of(write).finish(write);
  } else if (write.state == OpState::sending) {
    connection_.set_state(write, OpState::awaiting_peer);
  }
}

void Sender::give_up(Write& write) {
  OperationList& list = list_of(write);
  if (!write.is_message() || is_untouched(write)) {
    write.status =
        connection_.expiry_of(*write.call, write.resumed ? " while under way" : " before it began");
    if (&write == staged_) {
      unstage(write);
    }
    list.finish(write);
  } else if (write.state == OpState::awaiting_turn) {
    list.end_call(write);
  } else if (write.state != OpState::withdrawing) {
    withdraw(write);
  } else if (write.withdrawn) {
    write.status = connection_.expiry_of(
        *write.call,
        ", and the peer has not said whether it read the message: the peer may have it");
    list.end_call(write);
  } else {
    connection_.interrupt(write);
  }
}

/// No byte of it has left, so it was never a message.
void Sender::unstage(Write& write) {
  connection_.output.abandon();
  staged_ = nullptr;
  write.holds = 0;
  spent_by(write) -= write.cost;
  unanswered_.erase(--messages_);
  release_offers(write);
}

void Sender::withdraw(Write& write) {
  const bool offered = unanswered_.contains(write.id) && !write.transfers.empty();
  if (offered && !connection_.has(feature::withdrawal)) {
    return connection_.interrupt(write);
  }
  // Should memory run out from here on, the pipe ends, and the write with this.
  const Status outcome =
      std::exchange(write.status, connection_.expiry_of(*write.call, " while under way"));
  if (&write == staged_) {
    connection_.output.detach();
  }
  Withdrawal result = Withdrawal::too_late;
  write.withdrawn = true;
  for (Transfer& source : offered ? write.transfers : std::span<Transfer>()) {
    if (source.channel == PathId::tied) {
      // The peer may have no need of it, or be about to ask for it.
      result = std::max(result, Withdrawal::unsure);
    } else if (const Channel* channel = connection_.paths.channel(source.channel);
               channel == nullptr) {
      result = Withdrawal::certain;
    } else if (channel->traits.withdraws_messages) {
      Revocable& offering = *connection_.paths.revocable(source.channel);
      result = std::max(result, offering.withdraw(source, connection_.notices_sent + 1));
      // A read that copies the memory's later content fails, but an exposure would keep it.
      write.withdrawn &= write.kind != OpKind::put || !offering.still_touches(source);
    } else {
      result = std::max(result, Withdrawal::unsure);
      write.withdrawn = false;
    }
  }
  if (result != Withdrawal::too_late) {
    connection_.output.control({.type = FrameType::withdraw, .argument = write.id});
    ++connection_.notices_sent;
    write.abandoned = true;
  }
  // A put that fails may have landed in part, so it need not be sure.
  if (!write.withdrawn || (result == Withdrawal::unsure && write.kind != OpKind::put)) {
    return connection_.set_state(write, OpState::withdrawing);
  }
  if (write.kind != OpKind::put) {
    write.promised = result == Withdrawal::too_late;
    write.status = write.promised ? outcome : connection_.expiry_of(*write.call, was_withdrawn);
    promised_ += write.promised ? 1 : 0;
  }
  list_of(write).end_call(write);
}

void Sender::on_credit(std::uint64_t amount) {
  const bool unsent = staged_ != nullptr && is_untouched(*staged_) && !has_own_credit(*staged_);
  if (amount > spent_ - (unsent ? staged_->cost : 0)) {
    connection_.fault.breach("it returned {} bytes of credit that were never spent", amount);
  } else {
    spent_ -= amount;
  }
}

Write* Sender::find_unanswered(std::uint64_t id) {
  const auto found = unanswered_.find(id);
  if (found == unanswered_.end() || is_untouched(*found->second)) {
    connection_.fault.breach("it answered message {}, which awaits no answer", id);
    return nullptr;
  }
  return found->second;
}

void Sender::on_done(const FrameHeader& header, Bytes body) {
  Fault& fault = connection_.fault;
  Write* write = find_unanswered(header.argument);
  if (write == nullptr) {
    return;
  }
  const auto code = static_cast<Code>(header.flags);
  if (header.flags > 0xff || !ends_one_message(code)) {
    return fault.breach("it ended message {} with code {}", header.argument, header.flags);
  }
  if (code != Code::ok && write->status) {
    write->status =
        fault.describe(code, code == Code::discarded ? "the peer discarded the message"
                                                     : "at the peer: " + reason_text(body));
  }
  release_offers(*write);
  if (fault) {
    return;
  }
  unanswered_.erase(write->id);
  spent_on_puts_ -= has_own_credit(*write) ? write->cost : 0;
  answered_ = true;
  if (write->state == OpState::withdrawing) {
    // The peer was quicker than the withdrawal, or else has heeded it.
    if (code == Code::ok || write->kind != OpKind::put) {
      write->status =
          code == Code::ok ? Status() : connection_.expiry_of(*write->call, was_withdrawn);
    }
    list_of(*write).end_call(*write);
  }
  drop_hold(*write);
}

void Sender::on_reroute(const FrameHeader& header, Bytes body) {
  Write* write = find_unanswered(header.argument);
  if (write == nullptr) {
    return;
  }
  ByteReader reader(body);
  const auto index = reader.get<std::uint32_t>();
  Transfer* transfer = write->find_transfer(index);
  if (!reader.ok() || transfer == nullptr || transfer->channel == PathId::none) {
    return connection_.fault.breach("it asked for another route for tensor {}, which has none",
                                    index);
  }
  release(*transfer);
  const bool is_offered = write->call != nullptr && !write->abandoned;
  if (write->call != nullptr) {
    connection_.progress.count(*write, *transfer, 0);
  }
  const PathId failed = std::exchange(transfer->channel, PathId::none);
  transfer->tried |= mask_of(failed);
  ByteBuffer route;
  if (is_offered) {
    if (header.flags == passed_on_flag || failed == PathId::tied) {
      connection_.paths.note_passed_on(failed, reason_text(reader.rest()));
    } else {
      connection_.paths.note_fallback(failed, "at the peer: " + reason_text(reader.rest()));
    }
    offer(*transfer, route);
  }
  connection_.output.control({.type = FrameType::route, .argument = write->id}, bytes_of(index),
                             route.view());
}

void Sender::on_progress(const FrameHeader& header, Bytes body) {
  if (Write* write = find_unanswered(header.argument)) {
    write->moved_at_peer =
        std::min(ByteReader(body).get<std::uint64_t>(), write->bytes - write->inline_bytes);
  }
}

/// The peer gives one figure for a message, so its tensors are taken to move in order.
void Sender::tick() noexcept {
  for (const auto& [id, write] : unanswered_) {
    std::uint64_t rest = write->moved_at_peer;
    for (Transfer& transfer : write->call != nullptr ? write->transfers : std::span<Transfer>()) {
      const std::size_t moved =
          transfer.channel != PathId::tied ? std::min<std::uint64_t>(rest, transfer.length) : 0;
      connection_.progress.count(*write, transfer, transfer.channel != PathId::none ? moved : 0);
      rest -= moved;
    }
  }
}

std::uint64_t Sender::bytes_done(const Write& write) const noexcept {
  const std::uint64_t unsent = &write == staged_ ? connection_.output.left() : 0;
  return write.inline_bytes - std::min(unsent, write.inline_bytes) + write.moved_at_peer;
}

void Sender::end() noexcept {
  staged_ = nullptr;
  unanswered_.clear();
  promised_ = 0;
  for (OperationList* list : {&writes_, &puts_}) {
    for (OperationList::Members* members : {&list->live, &list->draining}) {
      // What is first never awaits its turn.
      while (Operation* write = members->first()) {
        write->status = write->status ? connection_.fault.status() : write->status;
        write->holds = 0;
        list->finish(*write);
      }
    }
  }
}

}  // namespace tensorwire::detail
