// Each recording is checked both ways: it is understood, and it is still what is written.

#include <gtest/gtest.h>

#include <map>

#include "tests/core/recorded_v1.h"
#include "tests/core/scripted_peer.h"
#include "transport/shm/ring.h"

namespace tensorwire::detail::testing {
namespace {

/// Notes what a handshake tells its host.
struct HandshakeRecord : HandshakeHost {
  virtual ~HandshakeRecord() = default;
  bool take_rejection(const Status& /*why*/) noexcept override { return false; }
  Status start_tls(const Proof& /*key*/) override { return {Code::unreachable, "no socket"}; }
  Result<bool> finish_tls() override { return false; }
  bool hand_over(const LaneOpening& opening) override { return (lane = opening).has_value(); }

  Session::Setup hosting(Session::Setup setup) {
    setup.handshake_host = this;
    return setup;
  }

  std::optional<std::chrono::milliseconds> peer_timeout;
  std::optional<LaneOpening> lane;
  std::string sent_before_beats;
};

/// One end, with blocking calls as far as its peer's bytes allow.
class End : public HandshakeRecord, public ScriptedPeer {
 public:
  explicit End(Session::Setup setup = {.name = "server"}, PathMask known = plain_paths)
      : ScriptedPeer(hosting(std::move(setup)), known) {}

  void open() {
    feed_hello();
    feed_verdicts();
    ASSERT_EQ(session.phase(), Phase::open) << status().message();
    output();
  }

  /// What it has written to the socket since the last look.
  std::string output() {
    settle();
    return std::string(sent().text().substr(std::exchange(seen_, sent().size())));
  }

  PlainCall& call(OpKind kind) { return run(make(kind)); }
  PlainCall& write(const Message& message) {
    PlainCall& request = make(OpKind::write);
    fill_write(request, message);
    return run(request);
  }
  /// A revoke, a get or a put, with the recorded token.
  PlainCall& reach(OpKind kind, std::span<char> memory = {}, std::uint64_t offset = 0) {
    PlainCall& request = make(kind);
    request.token = token;
    if (kind != OpKind::revoke) {
      fill_one_sided(request, token,
                     {{{.offset = offset, .data = memory.data(), .length = memory.size()}}});
    }
    return run(request);
  }
  Descriptor describe() {
    PlainCall& request = call(OpKind::read_descriptor);
    EXPECT_TRUE(ended_with(request, Code::ok));
    session.note_shown();
    return request.descriptor;
  }
  /// Reads the next message into `tensors`.
  PlainCall& read() {
    const Descriptor descriptor = describe();
    PlainCall& request = make(OpKind::read);
    tensors.assign(descriptor.tensors().size(), {});
    std::vector<Buffer> buffers;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      tensors[index].resize(descriptor.tensors()[index].length);
      buffers.push_back({tensors[index].data(), tensors[index].size()});
    }
    fill_read(request, buffers);
    return run(request);
  }

  [[nodiscard]] ::testing::AssertionResult ended_with(const Call& request, Code code) const {
    const bool ended = std::count(completed.begin(), completed.end(), &request) == 1;
    return ::testing::AssertionResult(ended && request.status.code() == code)
           << (ended ? request.status.message() : "it has not ended");
  }

  Status admitted(std::chrono::milliseconds timeout) override {
    peer_timeout = timeout;
    sent_before_beats = sent().text();
    return {};
  }

  static constexpr TokenFields token{0x11, 1, 0x22, 8};
  std::vector<std::string> tensors;

 private:
  PlainCall& run(PlainCall& request) {
    session.start(request);
    settle();
    return request;
  }

  std::size_t seen_ = 0;
};

struct ParsedHello {
  explicit ParsedHello(std::string_view stream) {
    ByteReader reader(stream);
    magic = reader.take(8).text();
    versions = reader.get<std::array<std::uint16_t, 2>>();
    ByteReader rest(reader.take(reader.get<std::uint32_t>()));
    while (rest.left() != 0) {
      const auto tag = rest.get<std::uint16_t>();
      fields[tag] = rest.take(rest.get<std::uint16_t>()).text();
    }
    EXPECT_TRUE(reader.ok() && rest.ok());
    bytes = stream.substr(0, stream.size() - reader.left());
    frames = reader.rest().text();
  }

  /// A later release may speak newer versions, know more paths, and add optional fields.
  void expect_like(const ParsedHello& recorded) const {
    EXPECT_EQ(magic, recorded.magic);
    EXPECT_TRUE(versions[0] <= 1 && versions[1] >= 1);
    for (const auto& [tag, value] : recorded.fields) {
      ASSERT_TRUE(fields.contains(tag)) << tag;
      std::string own = fields.at(tag);
      for (std::size_t at = 0; tag == 3 && at < std::min(own.size(), value.size()); ++at) {
        own[at] = static_cast<char>(own[at] & value[at]);
      }
      EXPECT_EQ(own, value) << tag;
    }
    for (const auto& [tag, value] : fields) {
      EXPECT_TRUE(recorded.fields.contains(tag) || (tag > 5 && tag < 0x8000)) << tag;
    }
  }

  std::string magic;
  std::array<std::uint16_t, 2> versions{};
  std::map<int, std::string> fields;
  std::string bytes;
  std::string frames;
};

Session::Setup recorded_setup(bool dials, const SecretKey* key = nullptr) {
  Nonce nonce{};
  nonce.fill(dials ? 0xdd : 0x11);
  return {.name = dials ? "D" : "L",
          .connecting = dials,
          .peer_timeout = std::chrono::seconds(30),
          .key = key,
          .nonce = nonce};
}

const Tensor abc{"abc", 3};
const Message plain{"hi", {&abc, 1}};

TEST(WireVersion1, Hellos) {
  for (const bool dials : {false, true}) {
    End end(recorded_setup(dials));
    end.feed((dials ? v1::listener : v1::dialler) + v1::verdicts);
    EXPECT_EQ(end.session.phase(), Phase::open) << end.status().message();
    EXPECT_EQ(end.session.peer_name(), dials ? "L" : "D");
    EXPECT_EQ(end.peer_timeout, std::chrono::seconds(30));
    const ParsedHello own(end.output());
    own.expect_like(ParsedHello(dials ? v1::dialler : v1::listener));
    EXPECT_EQ(own.frames, v1::verdicts);
  }
}

TEST(WireVersion1, AHelloWithoutATimeOutAsksForNoBeats) {
  End end;
  end.feed(v1::without_timeout + v1::verdicts);
  EXPECT_EQ(end.session.phase(), Phase::open) << end.status().message();
  EXPECT_EQ(end.peer_timeout, std::chrono::seconds(0));
}

TEST(WireVersion1, HellosWithASecretAndTheirProofs) {
  const SecretKey key("open sesame");
  const auto prove = [&](bool by_dialler, std::string_view dialler, std::string_view listener) {
    return std::string(
        bytes_of(key.prove(by_dialler ? KeyUse::diallers_proof : KeyUse::listeners_proof, dialler,
                           listener))
            .text());
  };
  EXPECT_EQ(prove(true, v1::secret_dialler, v1::secret_listener), v1::dialler_proof);
  EXPECT_EQ(prove(false, v1::secret_dialler, v1::secret_listener), v1::listener_proof);

  // A proof covers both hellos as they were sent, so it changes with any new field in ours.
  for (const bool dials : {false, true}) {
    End end(recorded_setup(dials, &key));
    end.feed(dials ? v1::secret_listener : v1::secret_dialler);
    const ParsedHello own(end.output());
    own.expect_like(ParsedHello(dials ? v1::secret_dialler : v1::secret_listener));
    const std::string& dialler = dials ? own.bytes : v1::secret_dialler;
    const std::string& listener = dials ? v1::secret_listener : own.bytes;
    EXPECT_EQ(own.frames.empty(), !dials) << "the dialling end proves itself first";
    end.feed(v1::proof + prove(!dials, dialler, listener) + v1::verdicts);
    EXPECT_EQ(end.session.phase(), Phase::open) << end.status().message();
    EXPECT_EQ(own.frames + end.output(),
              v1::proof + prove(dials, dialler, listener) + v1::verdicts);
    EXPECT_TRUE(end.sent_before_beats.ends_with(prove(dials, dialler, listener)));
  }
}

TEST(WireVersion1, ALanesOpening) {
  End end;
  end.feed(v1::lane);
  ASSERT_TRUE(end.lane);
  EXPECT_EQ(end.lane->ticket, (Token{1, 2}));
  EXPECT_EQ(end.lane->lane, 3);
  EXPECT_EQ(bytes_of(LaneOpening{.ticket = {1, 2}, .lane = 3}).text(), v1::lane);
}

TEST(WireVersion1, TheNumbersOfPathsAndCodes) {
  std::map<std::size_t, std::string_view> paths;
  for (const PathType& type : builtin_paths()) {
    paths[index_of(type.id)] = type.name;
  }
  const auto numbered = [](std::size_t first, std::size_t last, auto name_of_number) {
    std::string names;
    for (std::size_t number = first; number <= last; ++number) {
      names += std::string(name_of_number(number)) + ' ';
    }
    return names;
  };
  const auto path = [&](std::size_t number) { return paths[number]; };
  EXPECT_EQ(numbered(0, 5, path), "tcp local_peer shm rails verbs devices ");
  EXPECT_EQ(
      numbered(8, 18, path),
      "inline stream local cma mapped verbs cuda_local cuda_ipc gpudirect cuda_staged lanes ");
  EXPECT_EQ(
      numbered(0, 16, [](std::size_t number) { return to_string(static_cast<Code>(number)); }),
      "ok closed peer_lost unreachable timed_out cancelled discarded invalid_argument "
      "invalid_device device_error protocol_error incompatible_version unauthenticated "
      "resource_exhausted address_in_use callback_failed revoked ");
}

/// `sender` writes what was recorded, and `receiver` reads it.
class WireVersion1Frames : public ::testing::Test {
 protected:
  explicit WireVersion1Frames(PathMask paths = ScriptedPeer::plain_paths)
      : sender({}, paths), receiver({}, paths) {
    sender.open();
    receiver.open();
  }

  /// By an operation, and at once.
  void expect_written(const Message& message, const std::string& recorded) {
    sender.write(message);
    EXPECT_EQ(sender.output(), recorded);
    ASSERT_TRUE(sender.session.write_at_once(Outline(message)));
    EXPECT_EQ(sender.output(), recorded);
  }

  static void pass(End& from, const std::string& recorded, End& to) {
    EXPECT_TRUE(from.output() == recorded) << escape(recorded.substr(0, 64));
    to.feed(recorded);
  }

  const std::string large = '\0' + std::string(v1::large - 1, 'x');
  const Tensor large_tensor{large.data(), large.size()};
  End sender;
  End receiver;
};

TEST_F(WireVersion1Frames, PlainMessagesBetweenBeats) {
  expect_written({}, v1::empty_message);
  expect_written(plain, v1::plain_message);
  receiver.feed(v1::beat + v1::empty_message + v1::beat + v1::plain_message + v1::plain_message);
  EXPECT_TRUE(receiver.ended_with(receiver.read(), Code::ok));
  EXPECT_TRUE(receiver.tensors.empty());
  EXPECT_TRUE(receiver.ended_with(receiver.read(), Code::ok));
  EXPECT_EQ(receiver.tensors, std::vector<std::string>{"abc"});
  EXPECT_EQ(receiver.describe().metadata().text(), "hi");
  EXPECT_EQ(receiver.output(), "");
}

TEST_F(WireVersion1Frames, ANameADtypeAndAShape) {
  const std::vector<std::int64_t> shape{1, 2};
  const Tensor tensor{"abcd", 4, "w", dtypes::float16, shape};
  expect_written({.tensors = {&tensor, 1}}, v1::described_message);
  receiver.feed(v1::described_message);
  const Descriptor descriptor = receiver.describe();
  ASSERT_EQ(descriptor.tensors().size(), 1);
  const TensorInfo& info = descriptor.tensors()[0];
  EXPECT_EQ(info.name, "w");
  EXPECT_TRUE(info.dtype == dtypes::float16 && info.source == Device{} && !info.target);
  EXPECT_EQ(std::vector(info.shape.value().begin(), info.shape.value().end()), shape);
}

TEST_F(WireVersion1Frames, ASourceAndATargetDevice) {
  Tensor tensor{.target = Device{DeviceType::cuda, 1}};
  sender.write({.tensors = {&tensor, 1}});
  EXPECT_EQ(sender.output(), v1::targeted_message);

  // With no GPU behind it, this one can be encoded but not sent.
  tensor.device = {DeviceType::cuda, 2};
  Write write;
  write.fill(Outline({.tensors = {&tensor, 1}}));
  EXPECT_EQ(write.head.view().text().substr(sizeof(FrameHeader)), v1::devices_head);

  receiver.feed(v1::devices_header + v1::devices_head);
  const Descriptor descriptor = receiver.describe();
  ASSERT_EQ(descriptor.tensors().size(), 1);
  EXPECT_TRUE(descriptor.tensors()[0].source == tensor.device);
  EXPECT_TRUE(descriptor.tensors()[0].target == tensor.target);
}

TEST_F(WireVersion1Frames, ATensorIsPulledAndTheNextDiscarded) {
  const std::array tensors{abc, large_tensor};
  const Call& write = sender.write({.tensors = tensors});
  pass(sender, v1::streamed_message, receiver);
  const Call& read = receiver.read();
  pass(receiver, v1::pull, sender);
  pass(sender, v1::bulk + large, receiver);
  pass(receiver, v1::done, sender);
  EXPECT_TRUE(sender.ended_with(write, Code::ok));
  EXPECT_TRUE(receiver.ended_with(read, Code::ok));
  EXPECT_TRUE(receiver.tensors == (std::vector<std::string>{"abc", large}));

  const Call& second = sender.write({.tensors = tensors});
  receiver.feed(sender.output());
  receiver.describe();
  receiver.call(OpKind::discard);
  pass(receiver, v1::second_discarded, sender);
  EXPECT_TRUE(sender.ended_with(second, Code::discarded));
}

TEST_F(WireVersion1Frames, AnExposureTakesAPutAndAGetAndIsRevoked) {
  std::string exposed = "........";
  std::string put_bytes = "abc";
  std::string got_bytes = "????";
  sender.session.expose(End::token, {reinterpret_cast<std::byte*>(exposed.data()), exposed.size()},
                        true);
  pass(sender, v1::exposed, receiver);
  const Call& put = receiver.reach(OpKind::put, put_bytes, 2);
  pass(receiver, v1::put, sender);
  pass(sender, v1::done, receiver);
  EXPECT_TRUE(receiver.ended_with(put, Code::ok));
  EXPECT_EQ(exposed, "..abc...");

  const Call& get = receiver.reach(OpKind::get, got_bytes, 1);
  pass(receiver, v1::get, sender);
  pass(sender, v1::got, receiver);
  EXPECT_TRUE(receiver.ended_with(get, Code::ok));
  EXPECT_EQ(got_bytes, ".abc");

  const Call& late = receiver.reach(OpKind::get, got_bytes, 1);
  EXPECT_TRUE(sender.ended_with(sender.reach(OpKind::revoke), Code::ok));
  pass(sender, v1::revoked, receiver);
  pass(receiver, v1::get, sender);
  pass(sender, v1::withdrawn, receiver);
  EXPECT_TRUE(receiver.ended_with(late, Code::revoked));
  pass(receiver, v1::released, sender);
  EXPECT_TRUE(sender.status().ok()) << sender.status().message();
}

TEST_F(WireVersion1Frames, AnUnknownTokenIsAskedAbout) {
  std::string bytes = "????";
  const Call& get = receiver.reach(OpKind::get, bytes);
  pass(receiver, v1::sync, sender);
  pass(sender, v1::synced, receiver);
  EXPECT_TRUE(receiver.ended_with(get, Code::invalid_argument));
}

TEST_F(WireVersion1Frames, Close) {
  sender.call(OpKind::close);
  pass(sender, v1::close, receiver);
  EXPECT_EQ(receiver.status().code(), Code::closed);
}

TEST_F(WireVersion1Frames, Fail) {
  sender.session.abort(Code::cancelled, "bye");
  pass(sender, v1::fail, receiver);
  EXPECT_EQ(receiver.status().code(), Code::peer_lost);
  EXPECT_TRUE(receiver.status().message().ends_with("bye"));
}

class WireVersion1Routes : public WireVersion1Frames {
 protected:
  WireVersion1Routes() : WireVersion1Frames(ScriptedPeer::plain_paths | mask_of(PathId::cma)) {}
};

TEST_F(WireVersion1Routes, AFailedFetchIsRerouted) {
  sender.write({.tensors = {&large_tensor, 1}});
  pass(sender, v1::copied_message, receiver);
  receiver.read();
  pass(receiver, v1::reroute, sender);
  pass(sender, v1::route, receiver);
  EXPECT_EQ(receiver.output(), v1::pull);
  sender.feed(v1::passed_on);
  EXPECT_EQ(sender.output(), v1::no_route);
  EXPECT_EQ(sender.session.paths().fallbacks(), 1);
}

TEST_F(WireVersion1Routes, NoRouteLeftFailsTheRead) {
  receiver.feed(v1::copied_message);
  const Call& read = receiver.read();
  receiver.feed(v1::no_route);
  EXPECT_TRUE(receiver.ended_with(read, Code::unreachable));
}

TEST_F(WireVersion1Routes, ARefusalTakesAChannelOutOfUse) {
  receiver.feed_frame({.type = FrameType::control, .path = PathId::cma});
  pass(receiver, v1::refusal, sender);
  const Path path = sender.session.paths().report().back();
  EXPECT_TRUE(!path.active && path.reason.ends_with("no")) << path.reason;
}

TEST(WireVersion1, Credit) {
  End receiver({.window = 256});
  End sender({.connecting = true});
  for (int round = 0; round < 2; ++round) {
    receiver.feed(sender.output());
    sender.feed(receiver.output());
  }
  sender.write(plain);
  sender.write(plain);
  EXPECT_EQ(sender.output(), v1::plain_message);
  receiver.feed(v1::plain_message);
  receiver.read();
  EXPECT_EQ(receiver.output(), v1::credit);
  sender.feed(v1::credit);
  EXPECT_EQ(sender.output(), v1::plain_message);
}

TEST(WireVersion1, WithdrawalAndProgress) {
  End sender({.connecting = true, .features = feature::all});
  End receiver({.features = feature::all});
  for (int round = 0; round < 2; ++round) {
    receiver.feed(sender.output());
    sender.feed(receiver.output());
  }
  const std::string large(std::size_t{1} << 20, 'x');
  const Tensor tensor{large.data(), large.size()};
  Call& write = sender.write({.tensors = {&tensor, 1}});
  receiver.feed(sender.output());
  const Call& read = receiver.read();
  // The pull is answered with one run of 512 KiB, and then the wire is full.
  sender.socket_out.capacity = sender.sent().size() + sizeof(FrameHeader) + (512 << 10);
  sender.feed(receiver.output());
  receiver.feed(sender.output());
  receiver.session.tick();
  EXPECT_EQ(receiver.output(), hex("16 00 0000 08000000 0000000000000000 0000080000000000"));

  sender.session.give_up(write, Code::cancelled);
  EXPECT_TRUE(sender.ended_with(write, Code::ok)) << "its last run had been staged";

  sender.socket_out.capacity = ~std::size_t{0};
  receiver.feed(sender.output());
  sender.feed(receiver.output());
  EXPECT_TRUE(receiver.ended_with(read, Code::ok));
  Call& second = sender.write({.tensors = {&tensor, 1}});
  receiver.feed(sender.output());
  sender.session.give_up(second, Code::cancelled);
  EXPECT_TRUE(sender.ended_with(second, Code::cancelled));
  const std::string withdraw = hex("15 00 0000 00000000 0100000000000000");
  EXPECT_EQ(sender.output(), withdraw);
  receiver.feed(withdraw);
  EXPECT_EQ(receiver.output(), hex("03 00 0600 00000000 0100000000000000"));
  EXPECT_FALSE(receiver.session.has_messages());
}

TEST(WireVersion1, MovingAndResumingInMidFrame) {
  End end({}, ScriptedPeer::plain_paths | mask_of(PathId::shm));
  end.open();
  EXPECT_TRUE(end.sent().text().ends_with(v1::move));
  end.feed(v1::move + v1::beat);
  end.write(plain);
  EXPECT_EQ(Bytes(end.fast_out.bytes).text(), v1::plain_message);
  End::deliver(end.fast_in, v1::plain_message);
  EXPECT_TRUE(end.ended_with(end.read(), Code::ok));

  end.feed(v1::resume_after_30 + v1::beat + v1::replay + v1::empty_message);
  EXPECT_EQ(end.output(), v1::resume_after_34 + v1::replay + v1::plain_message.substr(30));
  EXPECT_TRUE(end.ended_with(end.read(), Code::ok));
}

TEST(WireVersion1, ShmPackets) {
  EXPECT_EQ(ring_bytes, 2 << 20);
  EXPECT_EQ(packet::turn_back, 1U << 30);
  EXPECT_EQ(sizeof(RingControl), 384);
  EXPECT_EQ(offsetof(RingControl, consumed), 0);
  EXPECT_EQ(offsetof(RingControl, reader_sleeps), 128);
  EXPECT_EQ(offsetof(RingControl, writer_sleeps), 256);

  // A short packet on line 1, one that spills from line 2, and from line 4 one that is aligned.
  const std::array<std::string, 3> packets{"abc", std::string(57, 'y'), std::string(8192, 'z')};
  const auto in_lines = [](const std::string& bytes) {
    return bytes + std::string(-bytes.size() % 64, '\0');
  };
  std::string recorded = in_lines(hex("03000000 01000000") + packets[0]) +
                         in_lines(hex("39000000 02000000") + packets[1]) +
                         in_lines(hex("00200080 04000000")) + packets[2];
  recorded.resize(ring_bytes);
  std::string written(ring_bytes, '\0');

  RingControl control{};
  RingWriter writer;
  RingReader reader;
  writer.attach({&control, reinterpret_cast<std::byte*>(written.data())});
  reader.attach({&control, reinterpret_cast<std::byte*>(recorded.data())});
  for (const std::string& packet : packets) {
    const iovec part{const_cast<char*>(packet.data()), packet.size()};
    writer.write({&part, 1});
    writer.publish();
    EXPECT_EQ(reader.next().text(), packet);
  }
  EXPECT_TRUE(written == recorded);
}

}  // namespace
}  // namespace tensorwire::detail::testing
