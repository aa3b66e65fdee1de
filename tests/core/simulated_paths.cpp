#include "tests/core/simulated_paths.h"

#include "channels/copy_channel.h"
#include "channels/stream/stream.h"

namespace tensorwire::detail::testing {
namespace {

Network* network = nullptr;

class FastTransport final : public TransportPath {
 public:
  using TransportPath::TransportPath;

  void start() override { host().send(0, {}); }
  void on_control(std::uint64_t /*argument*/, Bytes /*body*/) override {
    if (network->one_in(8)) {
      host().refuse("the trial failed");
    } else {
      host().accept();
    }
  }
  Transport& transport() noexcept override { return network->fast[host().connecting()]; }
};

class Fetching final : public CopyChannel {
 public:
  using CopyChannel::CopyChannel;

  void start() override { host().accept(); }
  void on_control(std::uint64_t /*argument*/, Bytes /*body*/) override {}
  void stop() noexcept override {
    network->revoked[host().connecting()] = true;
    CopyChannel::stop();
  }
  [[nodiscard]] Fit fit(const Piece& source) const noexcept override {
    return source.length % 2 == 0 ? Fit::fetched : Fit::last_resort;
  }
  bool offer(Transfer& source, ByteBuffer& to) override {
    if (network->one_in(16)) {
      return false;
    }
    to.put(source.data);
    return true;
  }
  [[nodiscard]] bool check(Bytes offer, std::uint64_t /*length*/) const noexcept override {
    return offer.size() == sizeof(std::byte*);
  }
  std::uint64_t notices_due(const Batch& batch) override {
    const std::uint64_t due = CopyChannel::notices_due(batch);
    return network->one_in(4) ? ~std::uint64_t{0} : due;
  }

 private:
  [[nodiscard]] NoticeBoard& board(bool connecting) const noexcept override {
    return network->boards[connecting];
  }
  std::size_t copy(std::span<const Slice> slices, std::string& failure) override {
    if (network->revoked[!host().connecting()]) {
      note_peer_ended();
      return 0;
    }
    if (network->fetch_failure_odds != 0 && network->one_in(network->fetch_failure_odds)) {
      failure = "the fetch failed";
      if (network->one_in(4)) {
        host().refuse(failure);
      }
      return 0;
    }
    const Slice& slice = slices[0];
    std::memcpy(slice.to, ByteReader(slice.offer).get<std::byte*>() + slice.offset, slice.length);
    return 1;
  }
};

/// A key goes on working for a while after it is withdrawn, and a transfer that has begun to move
/// cannot be stopped.
class Keyed final : public Channel, public Revocable {
 public:
  explicit Keyed(PathHost& host) : Channel(host, {.can_store = true}) {}

  void start() override { host().accept(); }
  void on_control(std::uint64_t /*argument*/, Bytes /*body*/) override {}
  void stop() noexcept override {
    for (const std::uint64_t key : issued_) {
      network->keys[key] = nullptr;
    }
    while (Transfer* target = targets_.pop()) {
      target->owner->fetched(*target, host().fault().status());
    }
  }

  [[nodiscard]] Fit fit(const Piece& source) const noexcept override {
    return source.region != nullptr && source.length % 3 == 0 ? Fit::mapped : Fit::unable;
  }
  bool offer(Transfer& /*source*/, ByteBuffer& /*to*/) override { return false; }
  bool share(Transfer& source, ByteBuffer& to) override {
    source.handle = issued_.emplace_back(network->keys.size());
    network->keys.push_back(source.data);
    to.put(source.handle);
    return true;
  }
  Withdrawal withdraw(Transfer& source, std::uint64_t /*notice*/) override {
    withdrawn_.push_back(source.handle);
    host().wake();
    return Withdrawal::unsure;
  }
  bool still_touches(const Transfer& source) override {
    return network->keys[source.handle] != nullptr;
  }
  void release(Transfer& source) override { network->keys[source.handle] = nullptr; }

  bool still_fills(const Batch& batch) override {
    const Transfer* target = targets_.first();
    while (target != nullptr && (target->batch != &batch || target->moved == 0)) {
      target = target->next;
    }
    return target != nullptr;
  }
  [[nodiscard]] bool check(Bytes offer, std::uint64_t /*length*/) const noexcept override {
    return offer.size() == sizeof(std::uint64_t);
  }
  void fetch(std::span<Transfer> targets) noexcept override {
    targets_.push_each(targets);
    host().wake();
  }

  Turn work() override {
    std::erase_if(withdrawn_, [](std::uint64_t key) {
      const bool goes = network->one_in(6);
      network->keys[key] = goes ? nullptr : network->keys[key];
      return goes;
    });
    if (Transfer* target = targets_.pop()) {
      move_some(*target);
    }
    return withdrawn_.empty() && targets_.empty() ? Turn::idle : Turn::busy;
  }

 private:
  void move_some(Transfer& target) {
    if (target.abandoned() && target.moved == 0) {
      return target.owner->fetched(target, {});
    }
    std::byte* far = network->keys[ByteReader(target.offer).get<std::uint64_t>()];
    if (far == nullptr ||
        (network->fetch_failure_odds != 0 && network->one_in(4 * network->fetch_failure_odds))) {
      return target.owner->fetched(target, Status(Code::unreachable, "the key was refused"));
    }
    far += target.offset + target.moved;
    std::byte* near = target.data + target.moved;
    const std::size_t left = target.length - target.moved;
    const std::size_t count = network->one_in(3) ? network->below(left) : left;
    std::memcpy(target.writable ? far : near, target.writable ? near : far, count);
    target.moved += count;
    if (count == left) {
      target.owner->fetched(target, {});
    } else {
      targets_.push(target);
    }
  }

  std::vector<std::uint64_t> issued_;
  std::vector<std::uint64_t> withdrawn_;
  Queue<Transfer> targets_;
};

}  // namespace

Network::Network(std::uint64_t seed)
    : random(seed),
      sockets{FakeTransport(socket_wires[1], socket_wires[0]),
              FakeTransport(socket_wires[0], socket_wires[1])},
      fast{FakeTransport(fast_wires[1], fast_wires[0]),
           FakeTransport(fast_wires[0], fast_wires[1])} {
  network = this;
}

Network::~Network() { network = nullptr; }

std::vector<PathChoice> simulated_paths() {
  using enum PathRole;
  static constexpr auto types = std::to_array<PathType>({
      {PathId::tcp, "tcp", transport, PathId::none, PathId::none, nullptr},
      {PathId::shm, "fast", transport, PathId::none, PathId::none, make_path<FastTransport>},
      {PathId::inlined, "inline", channel, PathId::none, PathId::none, nullptr},
      {PathId::stream, "stream", channel, PathId::none, PathId::none, make_stream_channel},
      {PathId::cma, "fetching", channel, PathId::none, PathId::none, make_path<Fetching>},
      {PathId::verbs_channel, "keyed", channel, PathId::none, PathId::none, make_path<Keyed>},
  });
  std::vector<PathChoice> choices;
  for (const PathType& type : types) {
    choices.push_back({&type});
  }
  return choices;
}

}  // namespace tensorwire::detail::testing
