#pragma once

#include <memory>
#include <vector>

#include "channels/copy_channel.h"
#include "channels/stream/stream.h"
#include "tests/core/fake_wire.h"
#include "tests/core/plain_host.h"

namespace tensorwire::detail::testing {

/// A session whose peer is whatever bytes the test gives. Its one GPU is cuda:1.
class ScriptedPeer : public PlainHost {
 public:
  static constexpr PathMask plain_paths =
      mask_of(PathId::tcp) | mask_of(PathId::inlined) | mask_of(PathId::stream);

  /// Of the paths that it may `know`, `shm` stands for any transport that can fail, and `cma` for
  /// any channel whose receiver copies. Neither has a trial.
  explicit ScriptedPeer(Session::Setup setup = {.name = "server"}, PathMask known = plain_paths)
      : paths_(choose(known)), session(*this, resources, with_paths(std::move(setup))) {
    session.attach(socket_);
  }
  ~ScriptedPeer() override {
    // Calls under way give their operations back, but need no more attention.
    session.abort(Code::cancelled, "the test is over");
    session.poll();
  }

  /// Gives the session these bytes, and runs it until it has nothing to do.
  void feed(Bytes bytes) {
    deliver(socket_in, bytes);
    settle();
  }
  static void deliver(FakeWire& wire, Bytes bytes) {
    wire.bytes.insert(wire.bytes.end(), bytes.begin(), bytes.end());
    wire.arrived = wire.cut ? wire.arrived : wire.bytes.size();
  }
  bool turn() {
    turning = this;
    return session.poll();
  }
  void settle() {
    while (turn() || !session.arm()) {
    }
  }

  void feed_frame(FrameHeader header, Bytes body = {}) {
    header.length += static_cast<std::uint32_t>(body.size());
    ByteBuffer frame;
    frame.put(header);
    frame.append(body);
    feed(frame.view());
  }

  void feed_hello(std::uint16_t oldest = 1, std::uint16_t newest = 1, Bytes more_fields = {}) {
    PathMask known = 0;
    for (const PathChoice& path : paths_) {
      known |= mask_of(path.type->id);
    }
    ByteBuffer hello;
    hello.append("TNSRWIRE");
    hello.put(oldest);
    hello.put(newest);
    hello.put(static_cast<std::uint32_t>(20 + more_fields.size()));
    hello.put(std::array<std::uint16_t, 2>{2, 8});
    hello.put(std::uint64_t{limits::eager_allowance_bytes});
    hello.put(std::array<std::uint16_t, 2>{3, 4});
    hello.put(known);
    hello.append(more_fields);
    feed(hello.view());
  }

  void feed_verdicts() {
    for (const PathChoice& path : paths_) {
      feed_frame({.type = FrameType::verdict, .path = path.type->id, .flags = 1});
    }
  }

  void stop_reading() { socket_out.capacity = socket_out.bytes.size() - socket_out.read; }
  void hang_up() {
    socket_in.end_arrived = true;
    settle();
  }

  PlainCall& make(OpKind kind) { return *calls_.emplace_back(std::make_unique<PlainCall>(kind)); }

  std::string find_device_fault(Device device) override {
    return device == Device{DeviceType::cuda, 1} ? "" : "there is none";
  }

  [[nodiscard]] const Status& status() const { return session.fault().status(); }
  [[nodiscard]] Bytes sent() const { return socket_out.bytes; }

  FakeWire socket_in;
  FakeWire socket_out;
  FakeWire fast_in;
  FakeWire fast_out;
  FakeTransport fast{fast_in, fast_out};

 private:
  class Fast final : public TransportPath {
   public:
    using TransportPath::TransportPath;

    void start() override { host().accept(); }
    void on_control(std::uint64_t /*argument*/, Bytes /*body*/) override {}
    Transport& transport() noexcept override { return *transport_; }

   private:
    Transport* transport_ = &turning->fast;
  };

  /// An offer is one byte, with which the tensor is filled. A fetch of 0 fails, and of 1 is
  /// revoked. Any control frame makes it refuse.
  class Copying final : public CopyChannel {
   public:
    using CopyChannel::CopyChannel;

    void start() override { host().accept(); }
    void on_control(std::uint64_t /*argument*/, Bytes /*body*/) override { host().refuse("no"); }
    [[nodiscard]] Fit fit(const Piece& /*source*/) const noexcept override { return Fit::fetched; }
    bool offer(Transfer& source, ByteBuffer& to) override {
      to.put(source.data[0]);
      return true;
    }
    /// As if the peer had always just revoked something, so that each get must ask.
    std::uint64_t notices_due(const Batch& /*batch*/) override { return ~std::uint64_t{0}; }
    [[nodiscard]] bool check(Bytes offer, std::uint64_t /*length*/) const noexcept override {
      return offer.size() == 1;
    }

   private:
    [[nodiscard]] NoticeBoard& board(bool connecting) const noexcept override {
      return boards_[connecting];
    }
    std::size_t copy(std::span<const Slice> slices, std::string& failure) override {
      const auto value = ByteReader(slices[0].offer).get<std::uint8_t>();
      if (value == 0) {
        failure = "no";
      } else if (value == 1) {
        note_peer_ended();
      } else {
        std::memset(slices[0].to, value, slices[0].length);
      }
      return value > 1 ? 1 : 0;
    }

    mutable std::array<NoticeBoard, 2> boards_;
  };

  static std::vector<PathChoice> choose(PathMask known) {
    using enum PathRole;
    static constexpr std::array<PathType, 5> types{{
        {PathId::tcp, "tcp", transport},
        {PathId::shm, "fast", transport, PathId::none, PathId::none, make_path<Fast>},
        {PathId::inlined, "inline"},
        {PathId::stream, "stream", channel, PathId::none, PathId::none, make_stream_channel},
        {PathId::cma, "copying", channel, PathId::none, PathId::none, make_path<Copying>},
    }};
    std::vector<PathChoice> choices;
    for (const PathType& type : types) {
      if ((known & mask_of(type.id)) != 0) {
        choices.push_back({&type});
      }
    }
    return choices;
  }

  Session::Setup with_paths(Session::Setup setup) {
    setup.address = "there";
    setup.paths = paths_;
    return setup;
  }

  /// A path's instance is given no way to its session's host.
  static inline ScriptedPeer* turning = nullptr;

  FakeTransport socket_{socket_in, socket_out};
  std::vector<std::unique_ptr<PlainCall>> calls_;
  std::vector<PathChoice> paths_;

 public:
  Session session;
};

}  // namespace tensorwire::detail::testing
