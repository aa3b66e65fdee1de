#include "core/session/remote_access.h"

#include "core/wire/descriptor_codec.h"

namespace tensorwire::detail {

using Stage = RmaState::Stage;

void RemoteAccess::start(Request& call) {
  Ring<Request*>& order = call.kind == OpKind::get ? gets_ : puts_;
  order.push(&call);
  if (call.kind == OpKind::put) {
    sender_.note_put_begun();
  }
  call.rma.stage = Stage::waiting;
  call.rma.sync = 0;
  call.rma.tried = 0;
  call.rma.setback = Status();
  call.inline_bytes = 0;
  call.holds = 1;
  pending_.push(call);
  if (pending_.first() == &call) {
    advance();
  }
}

bool RemoteAccess::advance() {
  bool worked = false;
  Queue<Request> calls = std::exchange(pending_, {});
  while (Request* call = calls.pop()) {
    bool went_on = false;
    try {
      went_on = open_ && !fault_ && step(*call);
    } catch (const std::bad_alloc&) {
      fault_.raise(out_of_memory());
    }
    if (!went_on) {
      pending_.push(*call);
    }
    worked = worked || went_on;
  }
  return worked;
}

/// If this throws, the call is still with nobody else.
bool RemoteAccess::step(Request& call) {
  return call.rma.stage == Stage::waiting ? begin(call) : judge(call);
}

/// Whether all that the peer had sent, when this was first asked, has arrived.
bool RemoteAccess::is_synced(Request& call) {
  if (call.rma.sync == 0) {
    output_.control({.type = FrameType::sync});
    call.rma.sync = ++syncs_sent_;
  }
  return syncs_answered_ >= call.rma.sync;
}

bool RemoteAccess::begin(Request& call) {
  const TokenFields& token = call.rma.token;
  const auto found = known_.find(token.serial);
  Known* known = found != known_.end() && found->second.token == token ? &found->second : nullptr;
  if (known != nullptr ? known->revoked
                       : found == known_.end() && token.is_no_later_than(newest_revoked_)) {
    fail(call, Code::revoked, token_was_revoked);
  } else if (known == nullptr) {
    // A token that came by another way may have overtaken the news of it.
    if (!is_synced(call)) {
      return false;
    }
    fail(call, Code::invalid_argument, token_is_unknown);
  } else if (call.kind == OpKind::put && !known->writable) {
    fail(call, Code::invalid_argument, token_is_read_only);
  } else if (call.wait != DeviceWait::none && !paths_.is_ready(call)) {
    return false;
  } else if (!call.status || call.pieces.empty()) {
    finish(call);
  } else if (move(call, *known)) {
    ++known->users;
  } else if (call.kind == OpKind::put) {
    send(call);
  } else {
    fail(call, Code::unreachable,
         "no permitted channel can carry the get" +
             (call.rma.setback ? "" : "; " + call.rma.setback.message()) +
             paths_.explain_channels());
  }
  return true;
}

/// Gives the whole call to the best offer that has not failed it, if there is one.
bool RemoteAccess::move(Request& call, const Known& known) {
  const bool storing = call.kind == OpKind::put;
  Route route{.channel = PathId::none};
  for (ByteReader reader(known.routes.view()); reader.left() != 0;) {
    const Route candidate = read_route(reader);
    const Channel& channel = *paths_.channel(candidate.channel);
    if (paths_.usable(candidate.channel) && (call.rma.tried & mask_of(candidate.channel)) == 0 &&
        (!storing || (channel.can_store() && !call.on_device))) {
      route = candidate;
      if (call.bytes >= channel.least_worthwhile_bytes()) {
        break;
      }
    }
  }
  if (route.channel == PathId::none) {
    return false;
  }
  // The peer may replace its offers while these are in use.
  call.head.truncate(0);
  call.head.append(route.offer);
  call.transfers.clear();
  call.transfers.reserve(call.pieces.size());
  call.rma.stage = Stage::moving;
  call.rma.sync = 0;
  call.rma.failed = false;
  call.rma.tried |= mask_of(route.channel);
  call.holds = call.pieces.size();
  for (std::size_t index = 0; index < call.pieces.size(); ++index) {
    Transfer& transfer = call.transfers.emplace_back(
        Transfer{call.pieces[index], &call, static_cast<std::uint32_t>(index), route.channel, 0,
                 call.head.view(), call.rma.offsets[index], this});
    transfer.writable = storing;
    paths_.fetch(transfer);
  }
  return true;
}

void RemoteAccess::fetched(Transfer& transfer, const Status& status) {
  Request& call = *transfer.request;
  if (!status && call.status.ok()) [[unlikely]] {
    if (status.code() == Code::unreachable || status.code() == Code::discarded) {
      call.rma.failed = true;
      call.rma.setback = status;
      call.rma.setback_channel = transfer.channel;
    } else {
      call.status = fault_ ? fault_.status() : status;
    }
  }
  if (--call.holds == 0) {
    call.holds = 1;
    call.rma.stage = Stage::confirming;
    call.rma.notices_due = fault_ ? 0 : paths_.channel(transfer.channel)->notices_due();
    pending_.push(call);
  }
}

/// The channel has finished with the call.
bool RemoteAccess::judge(Request& call) {
  RmaState& rma = call.rma;
  if (call.status && notices_ < rma.notices_due && !is_synced(call)) {
    return false;
  }
  leave(call);
  if (call.status && rma.failed) {
    rma.stage = Stage::waiting;
    rma.sync = 0;
    return begin(call);
  }
  // Only now is it clear that the channel was at fault, and not a revocation.
  if (call.status && rma.setback.code() == Code::unreachable) {
    paths_.note_fallback(rma.setback_channel, rma.setback.message());
  }
  finish(call);
  return true;
}

void RemoteAccess::send(Request& put) {
  put.transfers.clear();
  ByteBuffer& head = put.head;
  head.truncate(0);
  head.put(FrameHeader{});
  const Bytes offsets(put.rma.offsets.data(), put.rma.offsets.size() * sizeof(std::uint64_t));
  head.put(static_cast<std::uint32_t>(sizeof(TokenFields) + offsets.size()));
  head.put(put.rma.token);
  head.append(offsets);
  for (const Piece& piece : put.pieces) {
    head.put(std::uint64_t{piece.length});
    head.put(std::uint8_t{0});
  }
  put.rma.stage = Stage::sent;
  put.keeper = this;
  sender_.add_put(put);
}

void RemoteAccess::leave(Request& call) {
  Known& known = known_.at(call.rma.token.serial);
  --known.users;
  release_if_unused(known);
}

void RemoteAccess::release_if_unused(const Known& known) {
  if (known.revoked && known.users == 0) {
    const std::uint64_t serial = known.token.serial;
    output_.control({.type = FrameType::released, .argument = serial});
    known_.erase(serial);
  }
}

void RemoteAccess::fail(Request& call, Code code, std::string_view why) {
  call.status = fault_.describe(code, why);
  finish(call);
}

void RemoteAccess::finish(Request& call) noexcept {
  call.rma.stage = Stage::ended;
  call.keeper = nullptr;
  Ring<Request*>& order = call.kind == OpKind::get ? gets_ : puts_;
  // Only successes have to wait for their turn.
  for (std::size_t index = 0; !call.status && index < order.size(); ++index) {
    if (order[index] == &call) {
      order[index] = nullptr;
      host_.complete(call);
      break;
    }
  }
  for (; !order.empty() && (order.front() == nullptr || order.front()->rma.stage == Stage::ended);
       order.pop()) {
    if (order.front() != nullptr) {
      host_.complete(*order.front());
    }
    if (&order == &puts_) {
      sender_.note_put_ended();
    }
  }
}

void RemoteAccess::on_exposed(const FrameHeader& header, Bytes body) {
  ByteReader reader(body);
  const auto token = reader.get<TokenFields>();
  const Bytes routes(body.end() - reader.left(), reader.left());
  bool good = reader.ok() && header.flags <= writable_flag && token.size <= max_message_bytes &&
              routes.size() <= max_standing_offer_bytes;
  while (good && reader.left() != 0) {
    good = paths_.check(read_route(reader), token.size) && reader.ok();
  }
  const auto found = known_.find(token.serial);
  if (!good || (found != known_.end() ? found->second.token != token || found->second.revoked
                                      : known_.size() >= limits::max_exposures)) {
    return fault_.breach("it announced an exposure that is malformed, or one too many");
  }
  Known& known = known_[token.serial];
  known.token = token;
  known.writable = header.flags == writable_flag;
  known.routes.truncate(0);
  known.routes.append(routes);
}

void RemoteAccess::on_revoked(std::uint64_t serial) {
  const auto found = known_.find(serial);
  if (found == known_.end() || std::exchange(found->second.revoked, true)) {
    return fault_.breach("it revoked exposure {}, which it does not have", serial);
  }
  ++notices_;
  const Known& known = found->second;
  newest_revoked_ = serial > newest_revoked_.serial ? known.token : newest_revoked_;
  for (Ring<Request*>* order : {&gets_, &puts_}) {
    for (std::size_t index = 0; known.users != 0 && index < order->size(); ++index) {
      Request* call = (*order)[index];
      if (call != nullptr && call->rma.token == known.token &&
          (call->rma.stage == Stage::moving || call->rma.stage == Stage::confirming)) {
        call->status = fault_.describe(Code::revoked, token_was_revoked);
        call->abandoned = true;
      }
    }
  }
  release_if_unused(known);
}

void RemoteAccess::on_synced() {
  if (++syncs_answered_ > syncs_sent_) {
    fault_.breach("it answered a question that nobody asked");
  }
}

void RemoteAccess::expire(ExpiryScan& scan) {
  pending_.extract([&](Request& call) {
    const Code code = scan.judge(call);
    if (code == Code::ok) {
      return false;
    }
    const bool began = call.rma.stage != Stage::waiting;
    call.status = expiry_of(fault_, call.kind, code, began ? "" : " before it began");
    if (fault_) {
      return false;
    }
    if (began) {
      leave(call);
    }
    finish(call);
    return true;
  });
  for (Ring<Request*>* order : {&gets_, &puts_}) {
    for (std::size_t index = 0; index < order->size(); ++index) {
      Request* call = (*order)[index];
      const Code code =
          call != nullptr && call->rma.stage == Stage::moving ? scan.judge(*call) : Code::ok;
      if (code != Code::ok) {
        interrupt(*call, code, fault_);
      }
    }
  }
}

void RemoteAccess::wind_down() noexcept {
  while (Request* call = pending_.pop()) {
    call->status = call->status ? fault_.status() : call->status;
    finish(*call);
  }
}

}  // namespace tensorwire::detail
