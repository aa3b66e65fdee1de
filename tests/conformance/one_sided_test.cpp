// Get and put between live peers. The far side owns the memory.

#include <array>
#include <bit>
#include <numeric>
#include <stop_token>

#include "conformance/exposed.h"
#include "conformance/giving_up.h"

namespace tensorwire::test {
namespace {

ExposureToken offer(Side& side, const Exposable& owned, const ExposeOptions& options) {
  // An exposure that is not revoked outlasts the script.
  side.keep(owned.memory);
  const ExposureToken token = *side.pipe().expose(owned.region, options);
  require(side.pipe().write({token.bytes()}, patiently()), "sending the token");
  return token;
}

ExposureToken take_token(Side& side) {
  const Descriptor message = *side.next();
  require(side.pipe().read({}), "reading the token");
  return *ExposureToken::parse(message.metadata());
}

Status get(Side& side, const ExposureToken& token, const std::vector<GetPiece>& pieces) {
  return side.wait(side.start(
      "get", [&](Callback<Status> done) { side.pipe().get(token, pieces, std::move(done)); }));
}

Operation start_put(Side& side, const ExposureToken& token, const std::vector<PutPiece>& pieces) {
  return side.start(
      "put", [&](Callback<Status> done) { side.pipe().put(token, pieces, std::move(done)); });
}

Status put(Side& side, const ExposureToken& token, const std::vector<PutPiece>& pieces) {
  return side.wait(start_put(side, token, pieces));
}

Memory local(Side& side, std::size_t size, Seed seed) {
  return side.allocator().make(side.route().channel.source, {size}, seed).front();
}

TEST_P(OneSided, GetAndPutMoveTheirRangesAndNothingElse) {
  constexpr std::size_t margin = 4099;
  const std::size_t size = route().huge_size();
  converse(
      [&](Side& side) {
        const ExposureToken token = take_token(side);
        ASSERT_EQ(token.length(), size);
        const Memory copy = local(side, size, scribble);
        const GetPiece whole = into(copy);
        ASSERT_TRUE(is_ok(side.pipe().get(token, {&whole, 1}, patiently())));
        EXPECT_TRUE(copy.holds(1));
        if (!route().automatic()) {
          EXPECT_EQ(find_channel(side.pipe().stats(), route().channel.name).bytes_received, size);
        }
        EXPECT_TRUE(is_ok(get(side, token, {})));

        const Payload parts = side.allocator().make(route().channel.source, {1, size - 8, 7}, 2);
        const std::array pieces{from(parts[2], size - 7), from(parts[0]), from(parts[1], 1)};
        EXPECT_TRUE(is_ok(side.pipe().put(token, pieces, patiently())));
        side.meet();
      },
      [&](Side& side) {
        const Exposable owned(side.context(), route(), size + 2 * margin);
        const Memory& all = owned.memory;
        all.slice(margin, size).fill(1);
        const Payload margins{all.slice(0, margin), all.slice(margin + size, margin)};
        fill(margins, 9);
        ASSERT_TRUE(holds(margins, 9));
        const ExposureToken token = offer(side, owned, {margin, size, true});
        side.meet();
        ASSERT_TRUE(is_ok(side.pipe().revoke(token, patiently())));
        EXPECT_TRUE(holds({all.slice(margin, 1), all.slice(margin + 1, size - 8),
                           all.slice(margin + size - 7, 7)},
                          2));
        EXPECT_TRUE(holds(margins, 9));
      });
}

TEST_P(OneSided, ManyScatteredPiecesGoInOneCall) {
  const std::size_t count = route().gpu != nullptr ? scaled(2000) : scaled(scaled(100'000));
  const std::size_t size = count * 24;
  converse(
      [&](Side& side) {
        const ExposureToken token = take_token(side);
        const Memory copy = local(side, size, scribble);
        ASSERT_TRUE(is_ok(get(side, token, backwards(copy, count, into))));
        EXPECT_TRUE(copy.holds(1));
        copy.fill(2);
        EXPECT_TRUE(is_ok(put(side, token, backwards(copy, count, from))));
        side.meet();
      },
      [&](Side& side) {
        const Exposable owned(side.context(), route(), size);
        owned.fill(1);
        const ExposureToken token = offer(side, owned, {.writable = true});
        side.meet();
        ASSERT_TRUE(is_ok(side.pipe().revoke(token, patiently())));
        EXPECT_TRUE(owned.memory.holds(2));
      });
}

TEST_P(OneSided, AMessageWrittenAfterPutsArrivesAfterTheirBytes) {
  const Sizes sizes{route().huge_size(), 8, route().bulk_size()};
  const Sizes offsets{0, sizes[0], sizes[0] + sizes[1]};
  constexpr Seed rounds = 3;
  converse(
      [&](Side& side) {
        const ExposureToken token = take_token(side);
        for (Seed seed = 1; seed <= rounds; ++seed) {
          const Payload parts = side.source(sizes, seed);
          std::vector<Operation> puts;
          for (std::size_t index = 0; index < parts.size(); ++index) {
            puts.push_back(start_put(side, token, {from(parts[index], offsets[index])}));
          }
          ASSERT_TRUE(is_ok(side.pipe().write({"landed"}, patiently())));
          EXPECT_TRUE(side.all_succeed(puts));
          EXPECT_TRUE(puts[0]->rank < puts[1]->rank && puts[1]->rank < puts[2]->rank);
          side.meet();
        }
      },
      [&](Side& side) {
        const Exposable owned(side.context(), route(), offsets[2] + sizes[2]);
        offer(side, owned, {.writable = true});
        Payload parts;
        for (std::size_t index = 0; index < sizes.size(); ++index) {
          parts.push_back(owned.memory.slice(offsets[index], sizes[index]));
        }
        for (Seed seed = 1; seed <= rounds; ++seed) {
          ASSERT_TRUE(is_ok(side.next().status()));
          EXPECT_TRUE(holds(parts, seed));
          ASSERT_TRUE(is_ok(side.pipe().read({})));
          side.meet();
        }
      });
}

TEST_P(OneSided, GetsPutsAndRevocationsDoNotWaitBehindUnreadMessages) {
  const std::size_t size = route().bulk_size();
  converse(
      [&](Side& side) {
        const ExposureToken token = take_token(side);
        const std::vector<Operation> writes = write_fillers(side);
        await_state(side, "awaiting_credit");
        side.meet();
        const Memory memory = local(side, size, scribble);
        EXPECT_TRUE(is_ok(get(side, token, {into(memory)})));
        EXPECT_TRUE(memory.holds(1));
        EXPECT_TRUE(is_ok(put(side, token, {from(local(side, 8, 2))})));
        memory.fill(3);
        EXPECT_TRUE(is_ok(put(side, token, {from(memory)})));
        side.meet();
        side.await();
        EXPECT_TRUE(fails_with(put(side, token, {from(memory)}), Code::revoked));
        EXPECT_FALSE(writes.back()->done());
        side.notify();
        read_fillers(side);
        EXPECT_TRUE(side.all_succeed(writes));
      },
      [&](Side& side) {
        const Exposable owned(side.context(), route(), size);
        owned.fill(1);
        const ExposureToken token = offer(side, owned, {.writable = true});
        const std::vector<Operation> writes = write_fillers(side);
        await_state(side, "awaiting_credit");
        side.meet();
        side.meet();
        EXPECT_TRUE(is_ok(side.pipe().revoke(token, patiently())));
        EXPECT_TRUE(owned.memory.holds(3));
        side.meet();
        read_fillers(side);
        EXPECT_TRUE(side.all_succeed(writes));
      });
}

// Where it can, the owner stalls until the calls have ended and their buffers have been reused.
TEST_P(OneSided, AGetOrAPutThatIsGivenUpEndsAloneAndLeavesItsBuffer) {
  const std::size_t size = route().huge_size();
  converse(
      [&](Side& side) {
        const ExposureToken readable = take_token(side);
        const ExposureToken writable = take_token(side);
        const Payload memory{local(side, size, scribble), local(side, size, 2)};
        const GetPiece get_piece = into(memory[0]);
        const PutPiece put_piece = from(memory[1]);
        side.meet();
        GiveUp give_up(Code::cancelled);
        const std::vector calls{
            side.start(
                "get",
                [&](Callback<Status> done) {
                  side.pipe().get(readable, {&get_piece, 1}, std::move(done), give_up.later());
                },
                [&](const Outcome&) { memory[0].fill(scribble); }),
            side.start(
                "put",
                [&](Callback<Status> done) {
                  side.pipe().put(writable, {&put_piece, 1}, std::move(done), give_up.later());
                },
                [&](const Outcome&) { memory[1].fill(scribble); })};
        side.in_callback([] {});
        give_up.now();
        for (const Operation& call : calls) {
          EXPECT_TRUE(is_one_of(side.wait(call), {Code::ok, Code::cancelled})) << call->call;
        }
        side.notify();
        EXPECT_TRUE(side.send({8}, 3));
        const Memory again = local(side, route().bulk_size(), scribble);
        EXPECT_TRUE(is_ok(get(side, readable, {into(again)})));
        EXPECT_TRUE(again.holds(1));
        EXPECT_TRUE(memory[0].holds(scribble));
      },
      [&](Side& side) {
        const Exposable readable(side.context(), route(), size);
        const Exposable writable(side.context(), route(), size);
        readable.fill(1);
        writable.fill(1);
        offer(side, readable, {});
        offer(side, writable, {.writable = true});
        const auto wait_for_the_calls = [&] {
          side.meet();
          side.await();
        };
        needs_peers_word(route()) ? wait_for_the_calls() : side.in_callback(wait_for_the_calls);
        EXPECT_TRUE(side.receive({8}, 3));
        EXPECT_FALSE(writable.memory.slice(0, 4096).holds(scribble));
      });
}

TEST_P(OneSided, BadCallsAreRefusedWithNoByteChangedAndThePipeGoesOn) {
  constexpr std::size_t size = 4096;
  converse(
      [&](Side& side) {
        const ExposureToken writable = take_token(side);
        const ExposureToken read_only = take_token(side);
        const Memory memory = local(side, 16, 2);
        const auto both_fail = [&](const ExposureToken& token, std::uint64_t offset, Words words) {
          EXPECT_TRUE(fails_with(get(side, token, {into(memory), into(memory, offset)}),
                                 Code::invalid_argument, words));
          EXPECT_TRUE(fails_with(put(side, token, {from(memory), from(memory, offset)}),
                                 Code::invalid_argument, words));
        };
        both_fail(writable, size - 15, {"piece 1", "outside", "4096"});
        both_fail(writable, ~std::uint64_t{0} - 7, {"piece 1", "outside"});
        for (std::size_t word = 0; word < 4; ++word) {
          auto forged = std::bit_cast<std::array<std::uint64_t, 4>>(writable);
          forged[word] += 2;
          both_fail(std::bit_cast<ExposureToken>(forged), 16, {"forged"});
        }
        EXPECT_TRUE(fails_with(put(side, read_only, {from(memory)}), Code::invalid_argument,
                               {"read-only"}));
        EXPECT_TRUE(fails_with(side.pipe().revoke(writable), Code::invalid_argument));

        const PutPiece piece = from(memory);
        std::stop_source stop;
        stop.request_stop();
        EXPECT_TRUE(fails_with(side.pipe().put(writable, {&piece, 1}, {.stop = stop.get_token()}),
                               Code::cancelled));
        EXPECT_TRUE(fails_with(side.pipe().put(writable, {&piece, 1}, {std::chrono::seconds(0)}),
                               Code::timed_out));

        const Pipe first = std::exchange(side.pipe(), side.another_pipe());
        both_fail(writable, 16, {"another pipe"});
        side.pipe() = first;
        EXPECT_TRUE(memory.holds(2));
        EXPECT_TRUE(is_ok(get(side, read_only, {into(memory)})));
        EXPECT_TRUE(memory.holds(1));
        side.meet();
      },
      [&](Side& side) {
        const Exposable owned(side.context(), route(), size);
        owned.fill(1);
        offer(side, owned, {.writable = true});
        offer(side, owned, {});
        const Pipe other = side.another_pipe();
        side.meet();
        EXPECT_TRUE(owned.memory.holds(1));
      });
}

TEST_P(OneSided, ARevokedTokenSaysSoAndOthersStillWork) {
  const std::size_t size = route().bulk_size();
  converse(
      [&](Side& side) {
        const ExposureToken revoked = take_token(side);
        const ExposureToken kept = take_token(side);
        const Memory memory = local(side, size, scribble);
        ASSERT_TRUE(is_ok(get(side, revoked, {into(memory)})));
        side.meet();
        side.meet();
        for (int attempt = 0; attempt < 2; ++attempt) {
          EXPECT_TRUE(fails_with(put(side, revoked, {from(memory)}), Code::revoked, {"revoked"}));
          EXPECT_TRUE(fails_with(get(side, revoked, {into(memory)}), Code::revoked, {"revoked"}));
        }
        EXPECT_TRUE(is_ok(get(side, kept, {into(memory)})));
        EXPECT_TRUE(memory.holds(2));
        EXPECT_EQ(side.pipe().stats().fallbacks, 0U);
        side.meet();
      },
      [&](Side& side) {
        const Exposable owned(side.context(), route(), size);
        owned.fill(1);
        const ExposureToken token = offer(side, owned, {.writable = true});
        offer(side, owned, {});
        side.meet();
        EXPECT_TRUE(is_ok(side.pipe().revoke(token, patiently())));
        owned.fill(2);
        EXPECT_TRUE(is_ok(side.wait(side.start("revoke", [&](Callback<Status> done) {
          side.pipe().revoke(token, std::move(done));
        }))));
        side.meet();
        side.meet();
      });
}

TEST_P(OneSided, AMessageThatCameWholeOutlastsALaterPutThatFails) {
  const std::size_t size = route().huge_size();
  converse(
      [&](Side& side) {
        const ExposureToken token = take_token(side);
        const Memory memory = local(side, size, 2);
        ASSERT_TRUE(is_ok(side.pipe().write({"before"}, patiently())));
        side.await();
        Operation pending;
        side.in_callback([&] {
          pending = start_put(side, token, {from(memory)});
          side.pipe().abort();
        });
        EXPECT_TRUE(is_one_of(side.wait(pending), {Code::ok, Code::cancelled}));
      },
      [&](Side& side) {
        const Exposable owned(side.context(), route(), size);
        offer(side, owned, {.writable = true});
        ASSERT_TRUE(is_ok(side.next().status()));
        side.notify();
        EXPECT_TRUE(fails_with(side.next().status(), Code::peer_lost));
        EXPECT_TRUE(is_ok(side.pipe().read({})));
      });
}

TEST_P(OneSided, AnAbortEndsGetsAndPutsAndEveryExposure) {
  const std::size_t size = route().huge_size();
  converse(
      [&](Side& side) {
        const ExposureToken token = take_token(side);
        const Memory memory = local(side, size, 2);
        const Operation pending = start_put(side, token, {from(memory)});
        side.meet();
        EXPECT_TRUE(is_one_of(side.wait(pending), {Code::ok, Code::peer_lost, Code::revoked}));
        ASSERT_TRUE(fails_with(side.next().status(), Code::peer_lost));
        EXPECT_TRUE(fails_with(get(side, token, {into(memory)}), Code::peer_lost));
        side.meet();
      },
      [&](Side& side) {
        const Exposable owned(side.context(), route(), size);
        const ExposureToken token = offer(side, owned, {.writable = true});
        side.meet();
        side.pipe().abort();
        ASSERT_TRUE(is_ok(side.pipe().revoke(token, patiently())));
        owned.fill(3);
        side.meet();
        EXPECT_TRUE(owned.memory.holds(3));
      });
}

}  // namespace
}  // namespace tensorwire::test
