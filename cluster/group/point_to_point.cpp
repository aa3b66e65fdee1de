#include "cluster/group/point_to_point.h"

#include <algorithm>
#include <cstring>

#include "cluster/base/errors.h"
#include "cluster/group/group_core.h"
#include "tensorwire/limits.h"

namespace tensorwire::cluster {
namespace {

/// What one rank may have waiting at another. Each message counts for its bytes and some more.
constexpr std::size_t send_allowance = std::size_t{1} << 20;

std::size_t cost_of(const Signature& send) noexcept { return send.bytes + 256; }

bool fits(const Signature& sent, const Signature& wanted) noexcept {
  return sent.bytes == wanted.bytes && sent.has_dtype_of(wanted);
}

bool has_bytes_of(const Incoming& message, const Signature& send) noexcept {
  return message.tensors.size() == 1 && message.tensors[0].length == send.bytes;
}

}  // namespace

/// `visit` may end any call.
template <typename Visit>
void PointToPoint::for_each_call(Visit visit) {
  for (auto entry = calls_.begin(); entry != calls_.end();) {
    const std::uint64_t id = entry->first;
    visit(entry);
    entry = calls_.upper_bound(id);
  }
}

void PointToPoint::add(std::shared_ptr<Call> call) {
  const int peer = call->peer;
  const bool sends = call->kind() == Kind::send;
  const auto entry = calls_.emplace_hint(calls_.end(), next_id_++,
                                         Pending{.call = std::move(call), .wanted = peer});
  if (!sends) {
    post_receive(entry);
  } else if (++peers_[peer].sends > limits::max_pending_sends) {
    end(entry, failure(Code::resource_exhausted, "{} sends to that rank are waiting already",
                       limits::max_pending_sends));
  } else {
    start_send(entry);
  }
}

/// Why a call could never end, if that is so.
Status PointToPoint::find_obstacle(int peer) const {
  if (const Status& cause = group_.failure_of(UINT64_MAX); !cause.ok()) {
    return cause;
  }
  if (peer != any_rank) {
    return group_.links().ending(peer).ok() ? Status() : group_.explain_loss(peer);
  }
  return group_.is_deserted() ? Status(Code::closed, "every other rank has left the group")
                              : Status();
}

Header PointToPoint::header_for(MessageType type, std::uint64_t number,
                                const Signature& call) const noexcept {
  return {.type = type, .call = call, .number = number, .origin = group_.rank()};
}

// The sender's side.

void PointToPoint::start_send(Calls::iterator send) {
  const Call& call = *send->second.call;
  if (const Status obstacle = find_obstacle(call.peer); !obstacle) {
    return end(send, obstacle);
  }
  if (!group_.links().reach(call.peer)) {
    return;
  }
  std::size_t& spent = peers_[call.peer].spent;
  if (call.signature.bytes <= max_eager_bytes && !call.on_device &&
      spent + cost_of(call.signature) <= send_allowance) {
    spent += cost_of(call.signature);
    write(send, MessageType::eager);
  } else {
    send->second.state = Pending::State::matched;
    group_.links().notify(call.peer, header_for(MessageType::offer, send->first, call.signature));
  }
}

void PointToPoint::write(Calls::iterator send, MessageType type) {
  auto& [id, pending] = *send;
  const Tensor tensor = tensor_of(pending.call->buffers[0]);
  pending.stop = std::stop_source();
  group_.links().write(
      pending.call->peer, header_for(type, id, pending.call->signature), {&tensor, 1},
      [self = group_.shared_from_this(), this, id = id, type](const Status& status) {
        if (const Call& call = *calls_.at(id).call; !status && type == MessageType::eager) {
          peers_[call.peer].spent -= std::min(peers_[call.peer].spent, cost_of(call.signature));
        }
        on_moved(id, status);
      },
      {.stop = pending.stop.get_token()});
  pending.state = Pending::State::moving;
}

/// An answer to an offer that has been retracted is no news.
void PointToPoint::on_answer(const Incoming& message) {
  const auto send = calls_.find(message.header.number);
  if (send == calls_.end() || send->second.state != Pending::State::matched ||
      send->second.call->kind() != Kind::send || send->second.call->peer != message.rank) {
    return;
  }
  if (message.header.type == MessageType::decline) {
    end(send,
        mismatch(group_.rank(), send->second.call->signature, message.rank, message.header.call));
  } else if (group_.links().is_ready(message.rank)) {
    write(send, MessageType::payload);
  }
}

// The receiver's side.

void PointToPoint::post_receive(Calls::iterator receive) {
  Pending& pending = receive->second;
  const Status obstacle = find_obstacle(pending.call->peer = pending.wanted);
  Tagged& tagged = tags_[pending.call->signature.label];
  // What has arrived whole can be had whatever has become of its sender.
  const auto found =
      std::find_if(tagged.messages.begin(), tagged.messages.end(), [&](const auto& message) {
        return (pending.wanted == any_rank || pending.wanted == message->rank) &&
               (obstacle.ok() || message->landed);
      });
  if (found != tagged.messages.end()) {
    const std::shared_ptr<Unclaimed> message = *found;
    tagged.messages.erase(found);
    if (claim(receive, message) && message->landed) {
      deliver(receive);
    }
  } else if (!obstacle) {
    end(receive, obstacle);
  } else {
    // One that had taken a message which was then retracted keeps its place.
    tagged.receives.insert(std::find_if(tagged.receives.rbegin(), tagged.receives.rend(),
                                        [&](std::uint64_t id) { return id < receive->first; })
                               .base(),
                           receive->first);
    if (pending.wanted != any_rank) {
      group_.links().reach(pending.wanted);
    }
  }
}

void PointToPoint::on_new_message(const Incoming& message) {
  const Header& header = message.header;
  const bool is_eager = header.type == MessageType::eager;
  Peer& peer = peers_[message.rank];
  if (is_eager ? header.call.bytes > max_eager_bytes || !has_bytes_of(message, header.call) ||
                     (peer.held += cost_of(header.call)) > send_allowance
               : ++peer.unclaimed > limits::max_pending_sends) {
    return group_.links().breach(message.link, "it sent more than a rank may before a recv");
  }
  const auto unclaimed = std::make_shared<Unclaimed>(Unclaimed{message.rank, header, {}});
  Tagged& tagged = tags_[header.call.label];
  const auto found =
      std::find_if(tagged.receives.begin(), tagged.receives.end(), [&](std::uint64_t id) {
        const int wanted = calls_.at(id).wanted;
        return wanted == any_rank || wanted == message.rank;
      });
  if (found == tagged.receives.end()) {
    tagged.messages.push_back(unclaimed);
    return is_eager ? keep(message, unclaimed) : void();
  }
  const auto receive = calls_.find(*found);
  tagged.receives.erase(found);
  if (claim(receive, unclaimed) && is_eager) {
    read(receive, message);
  }
}

void PointToPoint::keep(const Incoming& message, const std::shared_ptr<Unclaimed>& unclaimed) {
  unclaimed->memory = scratch_.lend(message.header.call.bytes);
  const Buffer buffer{unclaimed->memory.data(), message.header.call.bytes};
  group_.links().read(message, {&buffer, 1}, [this, unclaimed](const Status& status) {
    unclaimed->landed = status.ok();
    const auto receive = unclaimed->claimant ? calls_.find(*unclaimed->claimant) : calls_.end();
    if (receive != calls_.end()) {
      status ? deliver(receive) : end(receive, status);
    }
  });
}

/// Gives whether the two fit. Either way, the message has been taken.
bool PointToPoint::claim(Calls::iterator receive, const std::shared_ptr<Unclaimed>& message) {
  Call& call = *receive->second.call;
  const Header& header = message->header;
  const bool fit = fits(header.call, call.signature);
  call.peer = message->rank;
  message->claimant = receive->first;
  receive->second.state = Pending::State::matched;
  receive->second.message = message;
  accepted_[{message->rank, header.number}] = receive->first;
  release(*message);
  if (header.type == MessageType::offer) {
    group_.links().notify(
        message->rank, header_for(fit ? MessageType::accept : MessageType::decline, header.number,
                                  call.signature));
  }
  if (!fit) {
    end(receive, mismatch(message->rank, header.call, group_.rank(), call.signature));
  }
  return fit;
}

void PointToPoint::release(const Unclaimed& message) {
  Peer& peer = peers_[message.rank];
  if (message.header.type == MessageType::offer) {
    --peer.unclaimed;
  } else if ((peer.freed += cost_of(message.header.call)) >= send_allowance / 4) {
    peer.held -= peer.freed;
    group_.links().notify(message.rank,
                          header_for(MessageType::credit, std::exchange(peer.freed, 0)));
  }
}

/// For a message that has landed in scratch memory. It reaches a GPU by this rank's own link.
void PointToPoint::deliver(Calls::iterator receive) {
  const std::shared_ptr<Unclaimed> message = receive->second.message;
  const Buffer& buffer = receive->second.call->buffers[0];
  if (buffer.device == Device{} || buffer.length == 0) {
    std::copy_n(message->memory.data(), buffer.length, static_cast<std::byte*>(buffer.data));
    end(receive, {});
  } else if (group_.links().reach(group_.rank())) {
    Header header = header_for(MessageType::payload, message->header.number);
    header.origin = message->rank;
    const Tensor tensor{.data = message->memory.data(), .length = buffer.length};
    group_.links().write(group_.rank(), header, {&tensor, 1},
                         [self = group_.shared_from_this(), message](const Status&) {}, {});
  } else if (!group_.links().ending(group_.rank()).ok()) {
    end(receive, group_.explain_loss(group_.rank()));
  }
}

void PointToPoint::read(Calls::iterator receive, const Incoming& message) {
  Pending& pending = receive->second;
  pending.stop = std::stop_source();
  group_.links().read(message, pending.call->buffers,
                      [this, id = receive->first](const Status& status) { on_moved(id, status); },
                      {.stop = pending.stop.get_token()});
  pending.state = Pending::State::moving;
}

/// One whose `recv` has given up is dropped.
void PointToPoint::on_payload(const Incoming& message) {
  const auto found = accepted_.find({message.rank, message.header.number});
  if (found == accepted_.end()) {
    return;
  }
  const auto receive = calls_.find(found->second);
  if (receive->second.state != Pending::State::matched ||
      !has_bytes_of(message, receive->second.call->signature)) {
    return group_.links().breach(message.link, "it sent a message twice, or of the wrong length");
  }
  read(receive, message);
}

void PointToPoint::on_retraction(const Incoming& message) {
  const Header& header = message.header;
  const auto is_meant = [&](const std::shared_ptr<Unclaimed>& other) {
    return other->rank == message.rank && other->header.number == header.number &&
           other->header.type == MessageType::offer;
  };
  if (const auto found = accepted_.find({message.rank, header.number}); found != accepted_.end()) {
    const auto receive = calls_.find(found->second);
    if (Pending& pending = receive->second;
        pending.state == Pending::State::matched && is_meant(pending.message)) {
      accepted_.erase(found);
      pending.state = Pending::State::queued;
      pending.message = nullptr;
      post_receive(receive);
    }
  } else if (const auto tagged = tags_.find(header.call.label); tagged != tags_.end()) {
    peers_[message.rank].unclaimed -= tagged->second.messages.remove_if(is_meant);
    if (tagged->second.messages.empty() && tagged->second.receives.empty()) {
      tags_.erase(tagged);
    }
  }
}

// Both sides.

void PointToPoint::on_message(const Incoming& message) {
  switch (message.header.type) {
    case MessageType::eager:
    case MessageType::offer:
      return on_new_message(message);
    case MessageType::accept:
    case MessageType::decline:
      return on_answer(message);
    case MessageType::payload:
      return on_payload(message);
    case MessageType::retract:
      return on_retraction(message);
    default:
      std::size_t& spent = peers_[message.rank].spent;
      spent -= std::min<std::uint64_t>(spent, message.header.number);
  }
}

void PointToPoint::on_link_ready(int rank) {
  for_each_call([&](Calls::iterator entry) {
    const Pending& pending = entry->second;
    if (pending.call->kind() == Kind::send) {
      if (pending.state == Pending::State::queued && pending.call->peer == rank) {
        start_send(entry);
      }
    } else if (rank == group_.rank() && pending.state == Pending::State::matched &&
               pending.message->landed) {
      deliver(entry);
    }
  });
}

void PointToPoint::on_link_ended(int rank) {
  for (auto& [tag, tagged] : tags_) {
    tagged.messages.remove_if(
        [&](const auto& message) { return message->rank == rank && !message->landed; });
  }
  for_each_call([&](Calls::iterator entry) {
    const Pending& pending = entry->second;
    const bool is_here = pending.message != nullptr && pending.message->landed;
    const Status obstacle = find_obstacle(is_here ? group_.rank() : pending.call->peer);
    // A transfer on that link ends by itself, and may have succeeded.
    if (!obstacle && pending.state != Pending::State::moving) {
      give_up(entry, obstacle);
    }
  });
}

void PointToPoint::fail(const Status& cause) {
  for_each_call([&](Calls::iterator entry) { give_up(entry, cause); });
}

void PointToPoint::scan() {
  for_each_call([&](Calls::iterator entry) {
    Call& call = *entry->second.call;
    call.waiters.scan(group_, "the wait for a send or a recv");
    if (const Code expiry = call.expiry(group_); expiry != Code::ok) {
      const bool is_unmet = entry->second.state != Pending::State::moving && call.peer != any_rank;
      give_up(entry,
              failure(expiry, "it {}{}", expiry == Code::timed_out ? "timed out" : "was cancelled",
                      is_unmet ? " while waiting for " + group_.name_ranks({&call.peer, 1}) : ""));
    }
  });
}

Status PointToPoint::mismatch(int sender, const Signature& sent, int receiver,
                              const Signature& wanted) const {
  return mistake("ranks disagree: {} called {}, but {} called {}", group_.name_ranks({&sender, 1}),
                 describe(sent), group_.name_ranks({&receiver, 1}), describe(wanted));
}

void PointToPoint::on_moved(std::uint64_t id, const Status& status) {
  const auto entry = calls_.find(id);
  const Pending& pending = entry->second;
  if (status || !pending.ending.ok()) {
    return end(entry, status ? status : pending.ending);
  }
  end(entry, failure(status.code(), "{}: {}", group_.name_ranks({&pending.call->peer, 1}),
                     status.message()));
}

void PointToPoint::give_up(Calls::iterator entry, const Status& cause) {
  if (Pending& pending = entry->second; pending.state != Pending::State::moving) {
    end(entry, cause);
  } else if (pending.ending.ok()) {
    pending.ending = cause;
    pending.stop.request_stop();
  }
}

void PointToPoint::end(Calls::iterator entry, const Status& cause) {
  const auto node = calls_.extract(entry);
  const Pending& pending = node.mapped();
  Call& call = *pending.call;
  call.end(cause ? cause : explain(call, cause));
  if (call.kind() == Kind::send) {
    --peers_[call.peer].sends;
    if (!cause && pending.state != Pending::State::queued) {
      group_.links().notify(call.peer,
                            header_for(MessageType::retract, node.key(), call.signature));
    }
  } else {
    if (pending.message != nullptr) {
      accepted_.erase({pending.message->rank, pending.message->header.number});
    }
    if (const auto tagged = tags_.find(call.signature.label); tagged != tags_.end()) {
      if (pending.state == Pending::State::queued) {
        tagged->second.receives.remove(node.key());
      }
      if (tagged->second.messages.empty() && tagged->second.receives.empty()) {
        tags_.erase(tagged);
      }
    }
  }
  group_.finish_closing();
}

}  // namespace tensorwire::cluster
