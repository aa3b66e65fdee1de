// What a session makes of bytes that no honest peer would send.

#include <gtest/gtest.h>

#include <random>

#include "core/wire/descriptor_codec.h"
#include "tests/core/scripted_peer.h"

namespace tensorwire::detail::testing {
namespace {

::testing::AssertionResult ended_with(const ScriptedPeer& peer, Code code, std::string_view text) {
  if (peer.status().code() == code && peer.status().message().find(text) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << to_string(peer.status().code()) << ": " << peer.status().message();
}

TEST(Handshake, AStrangerIsRefusedAtItsFirstByteAndToldNothing) {
  ScriptedPeer peer;
  peer.feed("G\x1b");
  EXPECT_TRUE(ended_with(peer, Code::protocol_error, "began with \"G\\x1b\""));
  EXPECT_TRUE(peer.sent().empty());
}

TEST(Handshake, APeerWithNoVersionInCommonLearnsOursAndWeNameBoth) {
  ScriptedPeer peer;
  peer.feed_hello(7, 9);
  EXPECT_TRUE(ended_with(peer, Code::incompatible_version, "7 to 9, and this end 1 to 1"));
  EXPECT_TRUE(peer.sent().text().starts_with("TNSRWIRE"));
}

TEST(Handshake, ANewerPeersOptionalFeaturesAreIgnored) {
  ScriptedPeer peer;
  peer.feed_hello(1, 9, bytes_of(std::array<std::uint16_t, 3>{0x77, 2, 0xffff}));
  peer.feed_verdicts();
  EXPECT_EQ(peer.session.phase(), Phase::open);
}

TEST(Handshake, ARequiredFeatureThatIsUnknownIsNamed) {
  ScriptedPeer peer;
  peer.feed_hello(1, 1, bytes_of(std::array<std::uint16_t, 2>{0x8000 + 99, 0}));
  EXPECT_TRUE(ended_with(peer, Code::incompatible_version, "feature 99"));
}

TEST(Handshake, AMessageBeforeItEndsIsABreach) {
  ScriptedPeer peer;
  peer.feed_hello();
  peer.feed_frame({.type = FrameType::message, .argument = 4}, bytes_of(0));
  EXPECT_TRUE(ended_with(peer, Code::protocol_error, "during the handshake"));
}

class LyingPeer : public ::testing::Test {
 protected:
  LyingPeer() {
    // A field of the hello: its tag, its length and its value.
    peer.feed_hello(1, 1, bytes_of(std::array<std::uint16_t, 4>{6, 4, features, 0}));
    peer.feed_verdicts();
  }

  /// A message of one tensor, whose record ends with `rest`.
  template <typename... Rest>
  void feed_message(std::uint16_t flags, std::uint64_t length, const Rest&... rest) {
    ByteBuffer head;
    head.put(std::uint32_t{0});
    head.put(length);
    (head.put(rest), ...);
    peer.feed_frame(
        {.type = FrameType::message, .flags = flags, .argument = message_argument(head.size(), 1)},
        head.view());
  }

  /// Has the session offer a tensor by stream, under the handle 0.
  void offer_tensor() {
    PlainCall& write = peer.make(OpKind::write);
    const Tensor tensor{.data = memory.data(), .length = memory.size()};
    peer.fill_write(write, {.tensors = {&tensor, 1}});
    peer.session.start(write);
  }

  ::testing::AssertionResult breached(std::string_view text) {
    return ended_with(peer, Code::protocol_error, text);
  }

  static constexpr std::uint8_t no_fields = 0;
  static constexpr std::uint8_t typed_and_shaped = 6;
  static constexpr std::uint16_t routed = message_flag::routed | message_flag::acknowledged;
  std::vector<std::byte> memory = std::vector<std::byte>(std::size_t{1} << 20);
  static constexpr Features features = feature::all & ~feature::receipts;
  ScriptedPeer peer{{.name = "server", .features = features}};
};

TEST_F(LyingPeer, ACountPastTheLimitIsRefusedBeforeItsBytesCome) {
  peer.feed_frame({.type = FrameType::message,
                   .length = 1U << 30,
                   .argument = message_argument(1U << 30, 1U << 25)});
  EXPECT_TRUE(breached("33554432 tensors"));
}

TEST_F(LyingPeer, InlineLengthsMustMatchTheFrame) {
  feed_message(0, 100, no_fields);
  EXPECT_TRUE(breached("100 bytes, but its frame has 0"));
}

TEST_F(LyingPeer, AShapeThatOverflowsIsRefused) {
  feed_message(0, 0, typed_and_shaped, dtypes::float32, std::uint8_t{2}, std::int64_t{1} << 62,
               std::int64_t{4});
  EXPECT_TRUE(breached("overflows"));
}

TEST_F(LyingPeer, AnUnknownDtypeIsRefused) {
  feed_message(0, 0, std::uint8_t{2}, DType{2, 7});
  EXPECT_TRUE(breached("not one of DLPack's"));
}

TEST_F(LyingPeer, ARouteByAChannelThatWasNotAgreedIsRefused) {
  feed_message(routed, 8, no_fields, PathId::cma, std::uint8_t{8}, std::uint64_t{0});
  EXPECT_TRUE(breached("bad route"));
}

TEST_F(LyingPeer, ANegativeTargetFailsThatMessageAlone) {
  feed_message(message_flag::acknowledged, 0, std::uint8_t{16}, DeviceType::cuda, std::int32_t{-1});
  EXPECT_TRUE(peer.status().ok());
  EXPECT_NE(peer.sent().text().find("targets cuda:-1"), std::string_view::npos);
}

TEST_F(LyingPeer, MessagesPastTheCreditAreRefused) {
  std::size_t sent = 0;
  for (; sent < 100'000 && peer.status().ok(); ++sent) {
    feed_message(0, 0, no_fields);
  }
  EXPECT_TRUE(breached("without credit"));
  EXPECT_EQ(sent, limits::eager_allowance_bytes / cost_of(13, 1) + 2);
}

TEST_F(LyingPeer, CreditThatWasNeverSpentIsRefused) {
  peer.feed_frame({.type = FrameType::credit, .argument = 1});
  EXPECT_TRUE(breached("never spent"));
}

TEST_F(LyingPeer, AnAnswerToAnUnknownMessageIsRefused) {
  offer_tensor();
  peer.feed_frame({.type = FrameType::done, .argument = 1});
  EXPECT_TRUE(breached("awaits no answer"));
  ASSERT_EQ(peer.completed.size(), 1);
  EXPECT_EQ(peer.completed[0]->status.code(), Code::protocol_error);
}

TEST_F(LyingPeer, APullPastTheTensorIsRefused) {
  offer_tensor();
  peer.feed_frame({.type = FrameType::control, .path = PathId::stream},
                  bytes_of(std::array<std::uint64_t, 2>{1, memory.size()}));
  EXPECT_TRUE(breached("not offered"));
}

TEST_F(LyingPeer, BulkBytesThatNobodyAskedForAreRefused) {
  peer.feed_frame({.type = FrameType::bulk, .path = PathId::stream}, "data");
  EXPECT_TRUE(breached("nobody asked for"));
}

TEST_F(LyingPeer, WithdrawingAMessageThatNeverCameIsRefused) {
  peer.feed_frame({.type = FrameType::withdraw});
  EXPECT_TRUE(breached("withdrew message 0"));
}

TEST_F(LyingPeer, ProgressPastAMessagesEndCountsAsItsEnd) {
  offer_tensor();
  peer.feed_frame({.type = FrameType::progress}, bytes_of(~std::uint64_t{0}));
  peer.session.tick();
  EXPECT_EQ(peer.session.counters().sent.bytes[index_of(PathId::stream)].get(), memory.size());
}

TEST_F(LyingPeer, ProgressByAChannelThatCannotBeIsRefused) {
  peer.feed_frame({.type = FrameType::progress, .path = PathId{200}, .flags = progress_of_gets});
  EXPECT_TRUE(breached("report of progress"));
}

TEST_F(LyingPeer, ItsReasonForLeavingIsEscaped) {
  peer.feed_frame({.type = FrameType::fail}, "\x1b[2J\n");
  EXPECT_TRUE(ended_with(peer, Code::peer_lost, "\\x1b[2J\\x0a"));
}

TEST_F(LyingPeer, AnswersThatCannotLeaveDoNotSpoilAClose) {
  PlainCall& close = peer.make(OpKind::close);
  peer.session.start(close);
  peer.stop_reading();
  feed_message(routed, 8, no_fields, PathId::stream, std::uint8_t{8}, std::uint64_t{0});
  ASSERT_TRUE(peer.completed.empty());
  peer.hang_up();
  ASSERT_EQ(peer.completed.size(), 1);
  EXPECT_TRUE(close.status.ok()) << close.status.message();
}

/// The session has exposed the middle of `memory` twice: for writing, and for reading.
class LyingGuest : public LyingPeer {
 protected:
  static constexpr std::size_t margin = 64;
  static constexpr TokenFields writable{7, 1, 100, 64};
  static constexpr TokenFields read_only{7, 2, 200, 64};

  LyingGuest() {
    memory.resize(2 * margin + writable.size);
    for (const TokenFields& token : {writable, read_only}) {
      peer.session.expose(token, {memory.data() + margin, token.size}, token == writable);
    }
    peer.settle();
  }

  void revoke(const TokenFields& token) {
    PlainCall& call = peer.make(OpKind::revoke);
    call.token = token;
    peer.session.start(call);
    peer.settle();
  }

  /// Sends a put with a piece of 8 bytes at each offset, and gives the code of the answer.
  std::optional<Code> put(const TokenFields& token, const std::vector<std::uint64_t>& offsets) {
    ByteBuffer body;
    body.put(static_cast<std::uint32_t>(sizeof token + offsets.size() * sizeof offsets[0]));
    body.put(token);
    body.append({offsets.data(), offsets.size() * sizeof offsets[0]});
    for (std::size_t index = 0; index < offsets.size(); ++index) {
      body.put(std::uint64_t{8});
      body.put(no_fields);
    }
    const std::uint64_t argument = message_argument(body.size(), offsets.size());
    body.append(std::string(8 * offsets.size(), 'x'));
    const std::size_t seen = peer.sent().size();
    peer.feed_frame({.type = FrameType::message, .flags = put_flags, .argument = argument},
                    body.view());
    const auto answer = ByteReader(peer.sent().text().substr(seen)).get<FrameHeader>();
    return answer.type == FrameType::done ? std::optional(static_cast<Code>(answer.flags))
                                          : std::nullopt;
  }

  [[nodiscard]] std::size_t bytes_changed() const {
    return memory.size() - std::count(memory.begin(), memory.end(), std::byte{0});
  }

  void announce(const TokenFields& token, Bytes routes = {}, std::uint16_t flags = 0) {
    ByteBuffer body;
    body.put(token);
    body.append(routes);
    peer.feed_frame({.type = FrameType::exposed, .flags = flags}, body.view());
  }

  static constexpr std::uint16_t put_flags = message_flag::put | message_flag::acknowledged;
};

TEST_F(LyingGuest, BadPutsChangeNoByteAndThePipeGoesOn) {
  constexpr std::uint64_t most = ~std::uint64_t{0};
  for (const TokenFields& forged :
       {TokenFields{8, 1, 100, 64}, TokenFields{7, 1, 101, 64}, TokenFields{7, 1, 100, 128},
        TokenFields{7, 0, 100, 64}, TokenFields{7, 3, 100, 64}, TokenFields{}}) {
    EXPECT_EQ(put(forged, {0}), Code::invalid_argument);
  }
  for (const std::uint64_t outside : {std::uint64_t{57}, std::uint64_t{64}, most - 7, most}) {
    EXPECT_EQ(put(writable, {0, outside}), Code::invalid_argument) << outside;
  }
  EXPECT_EQ(put(read_only, {0}), Code::invalid_argument);
  EXPECT_EQ(bytes_changed(), 0);

  EXPECT_EQ(put(writable, {56}), Code::ok);
  EXPECT_EQ(Bytes(memory).text().substr(margin + 56, 8), "xxxxxxxx");
  EXPECT_EQ(bytes_changed(), 8);
}

TEST_F(LyingGuest, AStaleTokenIsRefusedBeforeAndAfterItsRelease) {
  revoke(writable);
  EXPECT_EQ(put(writable, {0}), Code::revoked);
  peer.feed_frame({.type = FrameType::released, .argument = writable.serial});
  EXPECT_EQ(put(writable, {0}), Code::revoked);
  EXPECT_EQ(bytes_changed(), 0);
  EXPECT_TRUE(peer.status().ok());
}

TEST_F(LyingGuest, PutsPastTheirOwnCreditAreRefused) {
  ByteBuffer head;
  head.put(static_cast<std::uint32_t>(sizeof writable + sizeof(std::uint64_t)));
  head.put(writable);
  head.put(std::array<std::uint64_t, 2>{0, 8});
  head.put(no_fields);
  head.append(std::string("\x09\x08") + std::string(8, '\0'));
  // None of them ever lands, since their pulls are not answered.
  std::size_t sent = 0;
  for (; sent < 100'000 && peer.status().ok(); ++sent) {
    peer.feed_frame({.type = FrameType::message,
                     .flags = put_flags | message_flag::routed,
                     .argument = message_argument(head.size(), 1)},
                    head.view());
  }
  EXPECT_TRUE(breached("without credit"));
  EXPECT_EQ(sent, limits::eager_allowance_bytes / cost_of(head.size(), 1) + 2);
}

TEST_F(LyingGuest, APutWithNoTokenIsABreach) {
  feed_message(put_flags, 0, no_fields);
  EXPECT_TRUE(breached("put 0 is malformed"));
}

TEST_F(LyingGuest, APullPastTheExposureIsABreach) {
  peer.feed_frame({.type = FrameType::control, .path = PathId::stream},
                  bytes_of(std::array<std::uint64_t, 2>{1, writable.size}));
  EXPECT_TRUE(breached("not offered"));
}

TEST_F(LyingGuest, ReleasingWhatWasNotRevokedIsABreach) {
  peer.feed_frame({.type = FrameType::released, .argument = writable.serial});
  EXPECT_TRUE(breached("was not revoked"));
}

TEST_F(LyingGuest, ReleasingTwiceIsABreach) {
  revoke(writable);
  peer.feed_frame({.type = FrameType::released, .argument = writable.serial});
  ASSERT_TRUE(peer.status().ok());
  peer.feed_frame({.type = FrameType::released, .argument = writable.serial});
  EXPECT_TRUE(breached("was not revoked"));
}

TEST_F(LyingGuest, RevokingTwiceIsABreach) {
  announce(writable);
  peer.feed_frame({.type = FrameType::revoked, .argument = writable.serial});
  ASSERT_TRUE(peer.status().ok());
  peer.feed_frame({.type = FrameType::revoked, .argument = writable.serial});
  EXPECT_TRUE(breached("which it does not have"));
}

TEST_F(LyingGuest, ASyncedThatNobodyAskedForIsABreach) {
  peer.feed_frame({.type = FrameType::synced});
  EXPECT_TRUE(breached("nobody asked"));
}

TEST_F(LyingGuest, AnotherTokenUnderTheSameSerialIsABreach) {
  announce(writable);
  announce(writable);
  ASSERT_TRUE(peer.status().ok());
  announce({7, 1, 100, 128});
  EXPECT_TRUE(breached("announced an exposure"));
}

TEST_F(LyingGuest, ExposuresPastTheLimitAreABreach) {
  std::uint64_t count = 0;
  while (count <= limits::max_exposures && peer.status().ok()) {
    announce({7, ++count, 100, 64});
  }
  EXPECT_TRUE(breached("one too many"));
  EXPECT_EQ(count, limits::max_exposures + 1);
}

TEST(MalformedExposure, IsABreach) {
  const auto with_size = [](std::uint64_t size) {
    return std::string(bytes_of(TokenFields{7, 1, 100, size}).text());
  };
  const std::string good = with_size(64);
  const std::string route = "\x09\x08" + std::string(8, '\0');
  std::string too_many = good;
  while (too_many.size() <= good.size() + max_standing_offer_bytes) {
    too_many += route;
  }
  const std::vector<std::tuple<const char*, std::string, std::uint16_t>> cases{
      {"a short token", good.substr(1), 0},
      {"an unknown flag", good + route, 2},
      {"a size past any memory", with_size(max_message_bytes + 1), 0},
      {"a route cut short", good + route.substr(0, 9), 0},
      {"an offer of the wrong length", good + "\x09\x01x", 0},
      {"an inline route", good + "\x08", 0},
      {"a channel that was not agreed", good + "\x0b\x01x", 0},
      {"a path that cannot be", good + "\xff\x01x", 0},
      {"too many routes", too_many, 0},
  };
  for (const auto& [name, body, flags] : cases) {
    ScriptedPeer peer;
    peer.feed_hello();
    peer.feed_verdicts();
    peer.feed_frame({.type = FrameType::exposed, .flags = flags}, body);
    EXPECT_TRUE(ended_with(peer, Code::protocol_error, "announced an exposure")) << name;
  }
}

TEST(DamagedDescriptor, IsRefusedOrHoldsTogether) {
  const std::array<std::int64_t, 2> shape{2, 3};
  const std::array<float, 6> values{};
  const Tensor tensor{values.data(), sizeof values, "weights", dtypes::float32, shape};
  const std::array tensors{tensor, tensor};
  const Message sent{"step", tensors};
  const Outline outline(sent);
  std::vector<std::byte> good(outline.head_bytes);
  outline.encode(good.data());
  const FrameHeader header{.type = FrameType::message,
                           .length = static_cast<std::uint32_t>(good.size() + 2 * sizeof values),
                           .argument = message_argument(good.size(), 2)};
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 20'000; ++round) {
    DescriptorData message;
    message.head.append(good);
    ASSERT_EQ(decode_message(header, message), "");
    std::vector<std::byte> damaged = good;
    const std::size_t at = random() % good.size();
    damaged[at] = static_cast<std::byte>(random());
    // Only the metadata may differ from what has been checked before.
    ASSERT_EQ(decode_repeat(damaged, message), damaged == good || (at >= 4 && at < 8));
    message.head.truncate(0);
    message.head.append(damaged);
    if (decode_message(header, message).empty()) {
      ++accepted;
      for (const TensorInfo& info : message.tensors) {
        ASSERT_EQ(info.length, (*info.shape)[0] * (*info.shape)[1] * info.dtype->bits / 8);
      }
    }
  }
  EXPECT_GT(accepted, 1000);
  EXPECT_LT(accepted, 10'000);
}

}  // namespace
}  // namespace tensorwire::detail::testing
