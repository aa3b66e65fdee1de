#include "core/session/reads.h"

#include "core/session/access.h"
#include "core/wire/descriptor_codec.h"

namespace tensorwire::detail {

Status withdrawn_status(const Fault& pipe) noexcept {
  return pipe.describe(Code::cancelled, "the message was withdrawn by its sender");
}

/// Copies up to `size` bytes from `source(to, count)` into the read's inline pieces.
template <typename Source>
void Reads::scatter(Read& read, Cursor& cursor, std::size_t size, Source source) {
  while (size != 0) {
    if (cursor.transfer < read.transfers.size() &&
        read.transfers[cursor.transfer].index == cursor.piece) {
      ++cursor.transfer;
      ++cursor.piece;
      continue;
    }
    const Piece& piece = read.pieces[cursor.piece];
    const std::size_t wanted = std::min(piece.length - cursor.offset, size);
    const std::size_t count = source(piece.data + cursor.offset, wanted);
    size -= count;
    cursor.offset += count;
    if (cursor.offset == piece.length) {
      ++cursor.piece;
      cursor.offset = 0;
    } else if (count < wanted) {
      break;
    }
  }
}

bool Reads::begin(Read& read, DescriptorData& message, bool arriving) noexcept {
  try {
    if (read.wait != DeviceWait::none) {
      read.staging.room(message.inline_bytes);
      read.device_copies.reserve(read.pieces.size());
    }
    if (!message.routes.empty()) {
      read.transfers.reserve(message.routes.size());
      routed_.emplace(message.id, &read);
    }
  } catch (const std::bad_alloc&) {
    return false;
  }
  read.id = message.id;
  read.acknowledged = message.acknowledged;
  read.inline_bytes = message.inline_bytes;
  list_of(read).add(read);
  for (std::size_t index = 0; index < message.routes.size(); ++index) {
    const Route& route = message.routes[index];
    if (route.channel == PathId::tied &&
        read.pieces[index].data == read.pieces[*message.tensors[index].tied_to].data) {
      read.pieces[index].length = 0;
    } else if (route.channel != PathId::inlined) {
      read.transfers.push_back({read.pieces[index], &read, static_cast<std::uint32_t>(index),
                                route.channel, 0, route.offer, 0, this});
    }
  }
  if (!read.transfers.empty()) {
    read.offers = Access::share(message);
  }
  if (read.wait != DeviceWait::none) {
    divert_inline(message, read);
    connection_.set_state(read, OpState::awaiting_device);
  } else {
    start_fetches(read);
  }
  Cursor cursor;
  scatter(read, cursor, message.spill.size(),
          [from = message.spill.data()](std::byte* to, std::size_t size) mutable {
            copy_bytes(to, std::exchange(from, from + size), size);
            return size;
          });
  if (arriving) {
    TENSORWIRE_ASSERT(filling_ == nullptr);
    filling_ = &read;
    cursor_ = cursor;
    ++read.holds;
  }
  return true;
}

/// Points the inline pieces that are on a GPU at host memory, from which they will be landed.
void Reads::divert_inline(const DescriptorData& message, Read& read) noexcept {
  std::byte* next = read.staging.data();
  for (std::size_t index = 0; index < read.pieces.size(); ++index) {
    Piece& piece = read.pieces[index];
    if (message.is_inline(index) && piece.device.type != DeviceType::cpu && piece.length != 0) {
      read.device_copies.push_back({piece, &read, static_cast<std::uint32_t>(index),
                                    PathId::inlined, 0, Bytes(next, piece.length), 0, this});
      piece.data = std::exchange(next, next + piece.length);
    }
  }
}

void Reads::start_fetches(Read& read) noexcept {
  connection_.set_state(read, OpState::moving);
  read.holds += read.transfers.size() + read.device_copies.size();
  connection_.paths.fetch(read.transfers);
  connection_.paths.fetch(read.device_copies);
}

void Reads::fill() {
  Input& input = connection_.input;
  scatter(*filling_, cursor_, input.left(),
          [&input](std::byte* to, std::size_t size) { return input.read(to, size); });
  if (input.left() == 0) {
    --filling_->holds;
    advance(*std::exchange(filling_, nullptr));
  } else {
    connection_.want_tick();
  }
}

void Reads::advance(Read& read) {
  OperationQueue::remove(read);
  if (read.state == OpState::awaiting_device && read.status) {
    TENSORWIRE_ASSERT(&read != filling_);
    if (!connection_.paths.is_ready(read)) {
      return poll_later(read);
    }
    if (read.status) {
      start_fetches(read);
    }
  }
  if (read.state == OpState::stopping) {
    list_of(read).stop(read);
  }
  if (read.holds != 0) {
    return read.state == OpState::stopping ? poll_later(read) : connection_.want_tick();
  }
  if (read.status && !read.transfers.empty() && connection_.has(feature::withdrawal)) {
    if (read.state == OpState::moving) {
      read.confirmation = {connection_.paths.notices_due(read)};
    }
    if (connection_.fault && connection_.paths.notices_received() < read.confirmation.notices_due) {
      read.status = connection_.fault.status();
    } else if (!connection_.is_confirmed(read.confirmation)) {
      connection_.set_state(read, OpState::confirming);
      return poll_later(read);
    }
  }
  answer(read);
}

void Reads::poll_later(Read& read) noexcept {
  polled_.push(read);
  connection_.want_tick();
}

void Reads::poll() {
  // Those that must wait on go to the back.
  const Operation* first_kept = nullptr;
  for (Operation* read = polled_.first(); read != first_kept; read = polled_.first()) {
    advance(static_cast<Read&>(*read));
    first_kept = first_kept == nullptr && OperationQueue::is_listed(*read) ? read : first_kept;
  }
}

void Reads::answer(Read& read) {
  if (read.acknowledged) {
    routed_.erase(read.id);
  }
  connection_.peer_credit.free_put(read.cost, connection_.has(feature::put_credit));
  list_of(read).finish(read);
  if (read.acknowledged && !connection_.fault) {
    // This end's deadlines are nothing to the peer.
    const Code code = read.status.code();
    const bool dropped = code == Code::timed_out || code == Code::cancelled;
    connection_.output.control(
        {.type = FrameType::done,
         .flags = static_cast<std::uint16_t>(dropped ? Code::discarded : code),
         .argument = read.id},
        dropped ? Bytes() : reason_bytes(read.status.message()));
  }
}

void Reads::fetched(Transfer& transfer, const Status& status) noexcept try {
  auto& read = static_cast<Read&>(*transfer.batch);
  const Fault& fault = connection_.fault;
  PathSet& paths = connection_.paths;
  if ((status.code() == Code::unreachable || status.code() == Code::discarded) && !fault &&
      !read.abandoned) {
    // A channel is not to blame for memory that its sender may have taken back.
    const bool suspect = connection_.has(feature::withdrawal) &&
                         paths.notices_due(read) > connection_.paths.notices_received();
    const bool passed_on = suspect || status.code() == Code::discarded;
    connection_.progress.count(read, transfer, transfer.moved = 0);
    const PathId failed = std::exchange(transfer.channel, PathId::none);
    transfer.tried |= mask_of(failed);
    // The peer warns once too, so it needs the reason once.
    const bool is_news = passed_on ? !suspect && paths.note_passed_on(failed, status.message())
                                   : paths.note_fallback(failed, status.message());
    return connection_.output.control({.type = FrameType::reroute,
                                       .flags = passed_on ? passed_on_flag : no_flags,
                                       .argument = read.id},
                                      bytes_of(transfer.index),
                                      is_news ? reason_bytes(status.message()) : Bytes());
  }
  if (!status && read.status) {
    read.status = fault ? fault.status() : status;
    lost_ = lost_ || (fault && read.kind != OpKind::put);
  }
  if (--read.holds == 0) {
    advance(read);
  }
} catch (const std::bad_alloc&) {
  connection_.fault.raise(out_of_memory());  // `end` takes the read from there.
}

void Reads::on_route(const FrameHeader& header, Bytes body) {
  Fault& fault = connection_.fault;
  const auto found = routed_.find(header.argument);
  ByteReader reader(body);
  const auto index = reader.get<std::uint32_t>();
  Transfer* transfer =
      found != routed_.end() && reader.ok() ? found->second->find_transfer(index) : nullptr;
  if (transfer == nullptr || transfer->channel != PathId::none || transfer->owner == nullptr) {
    return fault.breach("it sent a route that nobody asked for");
  }
  Read& read = *found->second;
  if (reader.left() == 0) {
    if (read.status) {
      read.status = fault.describe(Code::unreachable,
                                   fmt::format("tensor {} has no permitted channel left{}", index,
                                               connection_.paths.explain_channels()));
    }
    transfer->owner = nullptr;
    --read.holds;
    return advance(read);
  }
  const Route route = read_route(reader);
  if (!reader.finished() || !connection_.paths.check(route, transfer->length) ||
      (transfer->tried & mask_of(route.channel)) != 0) {
    return fault.breach("message {}: tensor {} has a bad route", read.id, index);
  }
  ByteBuffer& offer = read.late_offers.emplace_back();
  offer.append(route.offer);
  transfer->channel = route.channel;
  transfer->offer = offer.view();
  connection_.paths.fetch({transfer, 1});
}

/// Its call ends as soon as no device is writing to its memory. The channels drain it later.
void Reads::abandon(Read& read, Status status) {
  if (!read.abandoned) {
    read.status = std::move(status);
    read.holds -= &read == filling_ ? 1 : 0;
    filling_ = &read == filling_ ? nullptr : filling_;
    list_of(read).stop(read);
    advance(read);
  }
}

void Reads::on_withdraw(std::uint64_t id) {
  if (const auto found = routed_.find(id); found != routed_.end()) {
    abandon(*found->second, withdrawn_status(connection_.fault));
  }
}

void Reads::give_up(Read& read, bool again) {
  if (read.state == OpState::awaiting_turn) {
    reads_.end_call(read);
  } else if (again) {
    connection_.interrupt(read);
  } else {
    abandon(read,
            connection_.expiry_of(*read.call, " while under way, so the message was dropped"));
  }
}

void Reads::abandon_landings(std::uint64_t serial) {
  for (Operation& landing : landings_.live) {
    if (static_cast<Read&>(landing).exposure == serial) {
      abandon(static_cast<Read&>(landing), Status(Code::revoked, token_was_revoked));
    }
  }
}

bool Reads::lands_in(std::uint64_t serial, bool touching) const {
  for (const OperationList::Members* members : {&landings_.live, &landings_.draining}) {
    for (Operation& landing : *members) {
      if (static_cast<Read&>(landing).exposure == serial &&
          (!touching || landing.state != OpState::draining)) {
        return true;
      }
    }
  }
  return false;
}

void Reads::tick() {
  for (const auto& [id, read] : routed_) {
    if (read->state != OpState::draining && connection_.progress.sample(*read) &&
        connection_.has(feature::progress)) {
      connection_.output.control({.type = FrameType::progress, .argument = id},
                                 bytes_of(read->moved()));
    }
  }
}

bool Reads::end() noexcept {
  const Fault& fault = connection_.fault;
  for (OperationList::Members* members :
       {&reads_.live, &reads_.draining, &landings_.live, &landings_.draining}) {
    for (Operation& operation : *members) {
      auto& read = static_cast<Read&>(operation);
      if (read.state == OpState::awaiting_turn) {
        continue;
      }
      if (read.status && (!fault.came_from_peer() || read.acknowledged || &read == filling_)) {
        read.status = fault.status();
        lost_ = lost_ || read.kind != OpKind::put;
      }
      // These holds only the peer could have ended.
      read.holds -= &read == filling_ ? 1 : 0;
      for (Transfer& transfer : read.transfers) {
        if (transfer.channel == PathId::none && std::exchange(transfer.owner, nullptr) != nullptr) {
          --read.holds;
        }
      }
      OperationQueue::remove(read);
      polled_.push(read);
    }
  }
  filling_ = nullptr;
  fail_waiting({});
  return lost_;
}

/// Only those that have failed are advanced, so nothing here throws.
bool Reads::fail_waiting(const Status& status) noexcept {
  const bool any = !polled_.empty();
  for (Operation& read : polled_) {
    read.status = read.status ? status : read.status;
    if (!read.status && read.holds == 0) {
      advance(static_cast<Read&>(read));
    }
  }
  return any;
}

}  // namespace tensorwire::detail
