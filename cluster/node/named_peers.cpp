#include "cluster/node/named_peers.h"

#include "cluster/base/errors.h"
#include "tensorwire/limits.h"

namespace tensorwire::cluster {
namespace {

/// Between tries of a peer that does not answer.
constexpr std::chrono::milliseconds retry_pause(50);
/// For a peer that still has a pipe to this name, in case it is about to find that one dead.
constexpr std::chrono::seconds name_patience(2);
/// Of one peer. Past this, the oldest is dropped.
constexpr std::size_t max_unread_pipes = 16;

bool is_open(const Pipe& pipe) { return pipe && pipe.status().ok(); }

}  // namespace

Status NamedPeers::add(std::string_view name, std::string_view address) {
  if (name.empty() || name.size() > max_name_bytes || name == name_ || address.empty()) {
    return mistake("a peer needs an address, and a name of 1 to {} bytes that is not this node's",
                   max_name_bytes);
  }
  {
    const std::lock_guard lock(mutex_);
    if (directory_.size() >= limits::max_peers && !directory_.contains(name)) {
      return failure(Code::resource_exhausted, "a node has at most {} peers", limits::max_peers);
    }
    directory_[std::string(name)] = {std::string(address), true};
  }
  scan_soon();
  return {};
}

std::vector<std::string> NamedPeers::names() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> names;
  for (const auto& [name, entry] : directory_) {
    names.push_back(name);
  }
  return names;
}

std::string NamedPeers::address_of(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const auto found = directory_.find(name);
  return found != directory_.end() ? found->second.address : "";
}

void NamedPeers::find(const std::string& name, const std::shared_ptr<Pipe>& pipe,
                      Completion completion, const CallOptions& options) {
  if (!closed_.ok() || name == name_) {
    return completion.finish(closed_.ok() ? mistake("{} is this node's own name", escape(name))
                                          : closed_);
  }
  Peer& peer = peers_[name];
  retire(peer);
  if (!peer.unread.empty() || peer.pipe) {
    *pipe = peer.unread.empty() ? peer.pipe : peer.unread.front();
    return completion.finish({});
  }
  std::erase_if(peer.results, [](const std::weak_ptr<Pipe>& result) { return result.expired(); });
  peer.results.push_back(pipe);
  peer.waiters.add(*this, std::move(completion), options);
  dial(name, peer);
}

void NamedPeers::retire(Peer& peer) {
  if (peer.pipe && !is_open(peer.pipe)) {
    peer.unread.push_back(std::exchange(peer.pipe, {}));
  }
  std::erase_if(peer.unread, [&](const Pipe& pipe) {
    return pipe.status().code() != Code::closed || !executor().has_unread(pipe);
  });
  if (peer.unread.size() > max_unread_pipes) {
    peer.unread.erase(peer.unread.begin());
  }
}

void NamedPeers::dial(const std::string& name, Peer& peer) {
  std::string address = address_of(name);
  if ((peer.pairing != nullptr && address == peer.dialled) || address.empty()) {
    return;
  }
  peer.dialled = address;
  peer.redial_at = never;
  peer.pairing = Pairing::dial(
      executor(),
      {.address = std::move(address),
       .greeting = {.service = id, .name = name_, .address = address_, .detail = name},
       .precedence = name_ < name,
       .give_up_at = Clock::now() + name_patience},
      [this, name](const Result<Pipe>& pipe) { on_dialled(name, pipe); });
}

void NamedPeers::on_dialled(const std::string& name, const Result<Pipe>& pipe) {
  Peer& peer = peers_.at(name);
  if (pipe) {
    return connect(peer, *pipe);
  }
  const Status& status = peer.last_failure = pipe.status();
  const Status outcome = failure(status.code(), "peer {}: {}", escape(name), status.message());
  if (status.code() == Code::unreachable || status.code() == Code::peer_lost) {
    peer.waiters.finish_unbounded(outcome);
    scan_at(peer.redial_at = Clock::now() + retry_pause);
  } else {
    peer.waiters.finish(outcome);
  }
  peer.pairing = nullptr;
}

void NamedPeers::connect(Peer& peer, const Pipe& pipe) {
  retire(peer);
  peer.pipe = pipe;
  peer.last_failure = {};
  for (const std::weak_ptr<Pipe>& wanted : std::exchange(peer.results, {})) {
    if (const std::shared_ptr<Pipe> result = wanted.lock()) {
      *result = pipe;
    }
  }
  peer.waiters.finish({});
  peer.pairing = nullptr;
}

/// A full directory forgets the peers that came by themselves, and have gone.
bool NamedPeers::make_room(const std::string& name) {
  const auto has_room = [&] {
    const std::lock_guard lock(mutex_);
    return directory_.size() < limits::max_peers || directory_.contains(name);
  };
  if (!has_room()) {
    forget_idle();
    const std::lock_guard lock(mutex_);
    std::erase_if(directory_, [&](const auto& entry) {
      return !entry.second.added && !peers_.contains(entry.first);
    });
  }
  return has_room();
}

void NamedPeers::forget_idle() {
  for (auto& [name, peer] : peers_) {
    retire(peer);
  }
  std::erase_if(peers_, [](const auto& entry) {
    const Peer& peer = entry.second;
    return peer.waiters.empty() && peer.pairing == nullptr && !peer.pipe && peer.unread.empty();
  });
}

void NamedPeers::on_greeting(const Greeting& greeting, const Pipe& pipe) {
  const auto refuse = [&](std::string why) {
    Answer{.verdict = Answer::Verdict::refused, .detail = std::move(why)}.send(pipe);
  };
  if (greeting.detail != name_ || greeting.name == name_) {
    return refuse("its name is " + name_);
  }
  if (!make_room(greeting.name)) {
    return refuse("it has as many peers as a node may");
  }
  Peer& peer = peers_[greeting.name];
  // If the peer has lost a pipe that still looks open here, it asks again until this end knows.
  if (is_open(peer.pipe) || (peer.pairing != nullptr && !peer.pairing->yields())) {
    return Answer{.verdict = Answer::Verdict::later,
                  .detail = "it already has a peer named " + greeting.name}
        .send(pipe);
  }
  {
    const std::lock_guard lock(mutex_);
    Entry& entry = directory_[greeting.name];
    entry.address = entry.added ? entry.address : greeting.address;
  }
  Answer().send(pipe);
  connect(peer, pipe);
}

void NamedPeers::scan() {
  forget_idle();
  for (auto& [name, peer] : peers_) {
    if (peer.waiters.empty()) {
      continue;
    }
    const std::string hint = !peer.last_failure.ok()    ? " (" + peer.last_failure.message() + ")"
                             : address_of(name).empty() ? ", whose address is unknown,"
                                                        : "";
    peer.waiters.scan(*this, fmt::format("the wait for peer {}{}", escape(name), hint));
    if (!peer.waiters.empty() && (peer.redial_at == never || is_due(peer.redial_at))) {
      dial(name, peer);
    }
  }
}

void NamedPeers::close(const Status& why) {
  closed_ = failure(why.code(), "the node cannot be used: {}", why.message());
  for (auto& [name, peer] : std::exchange(peers_, {})) {
    peer.waiters.finish(closed_);
    peer.pipe.close(nullptr);
  }
}

}  // namespace tensorwire::cluster
