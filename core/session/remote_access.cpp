#include "core/session/remote_access.h"

#include "core/wire/descriptor_codec.h"

namespace tensorwire::detail {

void RemoteAccess::start(OneSided& call) {
  list_of(call).add(call);
  polled_.push(call);
  if (polled_.first() == &call) {
    advance(call);
  }
  connection_.want_tick();
}

void RemoteAccess::poll() {
  if (connection_.phase != Phase::open && !connection_.fault) {
    return;
  }
  for (Operation& call : polled_) {
    advance(static_cast<OneSided&>(call));
  }
}

/// For a call that is in `polled_`. It stays there if it must wait, or if this throws.
void RemoteAccess::advance(OneSided& call) {
  if (call.state == OpState::stopping) {
    list_of(call).stop(call);
  }
  if (call.holds != 0) {
    return call.state == OpState::stopping ? void() : OperationQueue::remove(call);
  }
  if (connection_.fault) {
    Users::remove(call);
    call.status = call.status ? connection_.fault.status() : call.status;
    return list_of(call).finish(call);
  }
  if (!Users::is_listed(call)) {
    return connection_.phase == Phase::open ? begin(call) : void();
  }
  // A channel has finished with it.
  if (call.status && !connection_.is_confirmed(call.confirmation)) {
    return connection_.set_state(call, OpState::confirming);
  }
  Users::remove(call);
  release_if_unused(known_.at(call.token.serial));
  if (call.status && call.failed) {
    for (Transfer& transfer : call.transfers) {
      connection_.progress.count(call, transfer, 0);
    }
    call.transfers.clear();
    call.confirmation = {};
    return begin(call);
  }
  // Only now is it clear that the channel was at fault, and not a revocation.
  if (call.status && call.setback.code() == Code::unreachable) {
    connection_.paths.note_fallback(call.setback_channel, call.setback.message());
  }
  list_of(call).finish(call);
}

void RemoteAccess::begin(OneSided& call) {
  const TokenFields& token = call.token;
  const auto found = known_.find(token.serial);
  Known* known = found != known_.end() && found->second.token == token ? &found->second : nullptr;
  if (known != nullptr ? known->revoked
                       : found == known_.end() && token.is_no_later_than(newest_revoked_)) {
    fail(call, Code::revoked, token_was_revoked);
  } else if (known == nullptr) {
    // A token that came by another way may have overtaken the news of it.
    connection_.is_synced(call.confirmation) ? fail(call, Code::invalid_argument, token_is_unknown)
                                             : connection_.set_state(call, OpState::awaiting_token);
  } else if (call.kind == OpKind::put && !known->writable) {
    fail(call, Code::invalid_argument, token_is_read_only);
  } else if (call.wait != DeviceWait::none && !connection_.paths.is_ready(call)) {
    connection_.set_state(call, OpState::awaiting_device);
  } else if (!call.status || call.pieces.empty()) {
    list_of(call).finish(call);
  } else if (move(call, *known)) {
    OperationQueue::remove(call);
  } else if (call.kind == OpKind::put) {
    sender_.take_over(call);
  } else if (known->routes.empty() && !connection_.is_synced(call.confirmation)) {
    // One that was revoked before the pipe had connected has none, and its notice follows.
    connection_.set_state(call, OpState::awaiting_token);
  } else {
    fail(call, Code::unreachable,
         "no permitted channel can carry the get" +
             (call.setback ? "" : "; " + call.setback.message()) +
             connection_.paths.explain_channels());
  }
}

/// Gives the whole call to the best offer that has not failed it, if there is one.
bool RemoteAccess::move(OneSided& call, Known& known) {
  const bool storing = call.kind == OpKind::put;
  Route route{.channel = PathId::none};
  for (ByteReader reader(known.routes.view()); reader.left() != 0;) {
    const Route candidate = read_route(reader);
    const ChannelTraits& traits = connection_.paths.channel(candidate.channel)->traits;
    if (connection_.paths.usable(candidate.channel) &&
        (call.tried & mask_of(candidate.channel)) == 0 &&
        (!storing || (traits.can_store && !call.on_device))) {
      route = candidate;
      if (call.bytes >= traits.least_get_bytes) {
        break;
      }
    }
  }
  if (route.channel == PathId::none) {
    return false;
  }
  call.offer.truncate(0);
  call.offer.append(route.offer);
  call.transfers.reserve(call.pieces.size());
  for (std::size_t index = 0; index < call.pieces.size(); ++index) {
    call.transfers.push_back({call.pieces[index], &call, static_cast<std::uint32_t>(index),
                              route.channel, 0, call.offer.view(), call.offsets[index], this});
    call.transfers.back().writable = storing;
  }
  call.failed = false;
  call.tried |= mask_of(route.channel);
  call.holds = call.transfers.size();
  known.users.push(call);
  ++moving_;
  connection_.set_state(call, OpState::moving);
  connection_.paths.fetch(call.transfers);
  return true;
}

void RemoteAccess::fetched(Transfer& transfer, const Status& status) noexcept {
  auto& call = static_cast<OneSided&>(*transfer.batch);
  if (!status && call.status) [[unlikely]] {
    if (status.code() == Code::unreachable || status.code() == Code::discarded) {
      call.failed = true;
      call.setback = status;
      call.setback_channel = transfer.channel;
    } else {
      call.status = connection_.fault ? connection_.fault.status() : status;
    }
  }
  if (--call.holds == 0) {
    --moving_;
    call.confirmation = {connection_.fault ? 0 : connection_.paths.notices_due(call)};
    OperationQueue::remove(call);
    polled_.push(call);
  }
}

void RemoteAccess::give_up(OneSided& call, bool again) {
  OperationList& list = list_of(call);
  if (call.state == OpState::awaiting_turn) {
    list.end_call(call);
  } else if (again) {
    connection_.interrupt(call);
  } else if (Users::is_listed(call)) {
    call.status = connection_.expiry_of(*call.call, " while under way");
    list.stop(call);
    OperationQueue::remove(call);
    polled_.push(call);
  } else {
    call.status = connection_.expiry_of(*call.call,
                                        call.tried != 0 ? " while under way" : " before it began");
    list.finish(call);
  }
}

void RemoteAccess::tick() noexcept {
  for (const OperationList* list : {&gets_, &sender_.puts()}) {
    for (Operation& call : list->live) {
      if (!call.is_message()) {
        connection_.progress.sample(call);
      }
    }
  }
}

void RemoteAccess::release_if_unused(const Known& known) {
  if (known.revoked && known.users.empty()) {
    const std::uint64_t serial = known.token.serial;
    connection_.output.control({.type = FrameType::released, .argument = serial});
    known_.erase(serial);
  }
}

void RemoteAccess::fail(OneSided& call, Code code, std::string_view why) {
  call.status = connection_.fault.describe(code, why);
  list_of(call).finish(call);
}

void RemoteAccess::on_exposed(const FrameHeader& header, Bytes body) {
  ByteReader reader(body);
  const auto token = reader.get<TokenFields>();
  const Bytes routes(body.end() - reader.left(), reader.left());
  bool good = reader.ok() && header.flags <= writable_flag && token.size <= max_message_bytes &&
              routes.size() <= max_standing_offer_bytes;
  while (good && reader.left() != 0) {
    good = connection_.paths.check(read_route(reader), token.size) && reader.ok();
  }
  const auto found = known_.find(token.serial);
  if (!good || (found != known_.end() ? found->second.token != token || found->second.revoked
                                      : known_.size() >= limits::max_exposures)) {
    return connection_.fault.breach("it announced an exposure that is malformed, or one too many");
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
    return connection_.fault.breach("it revoked exposure {}, which it does not have", serial);
  }
  connection_.paths.note_notice();
  const Known& known = found->second;
  newest_revoked_ = serial > newest_revoked_.serial ? known.token : newest_revoked_;
  for (OneSided& call : known.users) {
    if (!std::exchange(call.abandoned, true)) {
      call.status = connection_.fault.describe(Code::revoked, token_was_revoked);
    }
  }
  release_if_unused(known);
}

}  // namespace tensorwire::detail
