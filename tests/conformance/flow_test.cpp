// When a write completes: back-pressure, discards, and calls given up before they begin.

#include <thread>
#include <vector>

#include "conformance/giving_up.h"

namespace tensorwire::test {
namespace {

TEST_P(Conformance, OnlyAnEagerWriteCompletesBeforeThePeerReads) {
  const Sizes sizes{route().bulk_size()};
  converse(
      [&](Side& side) {
        const Operation write = side.write(sizes, 1);
        ASSERT_TRUE(side.receive({}, 2));
        if (route().channel.eager) {
          EXPECT_TRUE(is_ok(side.wait(write)));
        } else {
          EXPECT_FALSE(write->done());
        }
        side.notify();
        EXPECT_TRUE(is_ok(side.wait(write)));
      },
      [&](Side& side) {
        ASSERT_TRUE(is_ok(side.next().status()));
        ASSERT_TRUE(side.send({}, 2));
        side.await();
        EXPECT_TRUE(side.take(sizes, 1));
      });
}

TEST_P(Conformance, DiscardDropsOneMessageAndTellsTheWriteThatWaited) {
  const Sizes sizes{8, route().bulk_size()};
  converse(
      [&](Side& side) {
        const std::vector dropped{side.write(sizes, 1), side.write(sizes, 2), side.write(sizes, 3)};
        EXPECT_TRUE(side.send(sizes, 4));
        for (const Operation& write : dropped) {
          EXPECT_EQ(side.wait(write).code(), route().channel.eager ? Code::ok : Code::discarded);
        }
        EXPECT_EQ(side.pipe().stats().errors, 0U);
      },
      [&](Side& side) {
        ASSERT_TRUE(describes(*side.next(), sizes, 1));
        EXPECT_TRUE(is_ok(side.pipe().discard()));
        ASSERT_TRUE(describes(*side.next(), sizes, 2));
        EXPECT_TRUE(is_ok(side.wait(side.discard())));
        const Operation third = side.read_descriptor(
            {}, [&](const Outcome&) { EXPECT_TRUE(is_ok(side.pipe().discard())); });
        EXPECT_TRUE(is_ok(side.wait(third)));
        EXPECT_TRUE(side.receive(sizes, 4));
        EXPECT_EQ(side.pipe().stats().messages_received, 1U);
      });
}

TEST_P(Conformance, AReceiverThatDoesNotReadSlowsTheSenderButNotTheOtherDirection) {
  const std::size_t size = route().bulk_size();
  // Seeds of two digits, so that every message has two bytes of metadata.
  constexpr Seed first = 10;
  const Seed end = first + limits::eager_allowance_bytes / size + 4;
  converse(
      [&](Side& side) {
        std::vector<Operation> writes;
        for (Seed seed = first; seed < end; ++seed) {
          writes.push_back(side.write({size}, seed));
        }
        side.notify();
        for (Seed seed = 0; seed < 3; ++seed) {
          ASSERT_TRUE(side.receive({size}, seed));
        }
        std::size_t pending = 0;
        side.wait_until("stats() to count the pending writes", [&] {
          const Stats stats = side.pipe().stats();
          pending = 0;
          for (const Operation& write : writes) {
            pending += write->done() ? 0 : 1;
          }
          return stats.queued_messages == pending && stats.queued_bytes == pending * (size + 2);
        });
        EXPECT_LE((writes.size() - pending) * size, limits::eager_allowance_bytes);

        side.notify();
        EXPECT_TRUE(side.all_succeed(writes));
        EXPECT_EQ(side.pipe().stats().queued_messages, 0U);
        EXPECT_EQ(side.pipe().stats().queued_bytes, 0U);
      },
      [&](Side& side) {
        side.await();
        for (Seed seed = 0; seed < 3; ++seed) {
          ASSERT_TRUE(side.send({size}, seed));
        }
        side.await();
        for (Seed seed = first; seed < end; ++seed) {
          ASSERT_TRUE(side.receive({size}, seed));
        }
      });
}

TEST_P(Conformance, GivingUpOnADescriptorLeavesThePipeUsable) {
  converse(
      [](Side& side) {
        side.await();
        EXPECT_TRUE(side.send({100}, 1));
      },
      [](Side& side) {
        for (const Code code : both_ways) {
          GiveUp give_up(code);
          const Operation waiting = side.read_descriptor(give_up.later());
          give_up.now();
          EXPECT_TRUE(fails_with(side.wait(waiting), code));
          EXPECT_TRUE(fails_with(side.pipe().read_descriptor(give_up.already()).status(), code));

          GiveUp from_afar(code);
          const CallOptions options = from_afar.later();
          const std::jthread stopper([&] { from_afar.now(); });
          EXPECT_TRUE(fails_with(side.pipe().read_descriptor(options).status(), code));
        }
        side.notify();
        EXPECT_TRUE(side.receive({100}, 1));
      });
}

TEST_P(Conformance, ACallGivenUpBeforeItIsMadeMovesNothing) {
  const Sizes sizes{route().bulk_size()};
  converse(
      [&](Side& side) {
        for (const Code code : both_ways) {
          EXPECT_TRUE(fails_with(side.wait(side.write(sizes, 0, GiveUp(code).already())), code));
          EXPECT_TRUE(fails_with(side.pipe().write({"stray"}, GiveUp(code).already()), code));
        }
        EXPECT_TRUE(side.send(sizes, 1));
      },
      [&](Side& side) {
        ASSERT_TRUE(describes(*side.next(), sizes, 1));
        for (const Code code : both_ways) {
          EXPECT_TRUE(fails_with(side.wait(side.read(sizes, 1, GiveUp(code).already())), code));
        }
        EXPECT_TRUE(side.take(sizes, 1));
      });
}

TEST_P(Conformance, AWriteGivenUpInTheQueueIsNeverDeliveredAndThePipeGoesOn) {
  converse(
      [](Side& side) {
        std::vector<Operation> writes = write_fillers(side);
        for (const Code code : both_ways) {
          GiveUp give_up(code);
          const Operation queued = side.write({1000}, 0, give_up.later());
          writes.push_back(side.write({1000}, static_cast<Seed>(code)));
          give_up.now();
          EXPECT_TRUE(fails_with(side.wait(queued), code));
        }
        side.notify();
        EXPECT_TRUE(side.all_succeed(writes));
      },
      [](Side& side) {
        side.await();
        read_fillers(side);
        for (const Code code : both_ways) {
          EXPECT_TRUE(side.receive({1000}, static_cast<Seed>(code)));
        }
      });
}

TEST_P(Conformance, GivingUpAfterSuccessChangesNothing) {
  converse(
      [](Side& side) {
        GiveUp give_up(Code::cancelled);
        EXPECT_TRUE(is_ok(side.wait(side.write({100}, 1, give_up.later()))));
        give_up.now();
        EXPECT_TRUE(side.send({100}, 2));
      },
      [](Side& side) {
        GiveUp give_up(Code::cancelled);
        ASSERT_TRUE(is_ok(side.wait(side.read_descriptor(give_up.later()))));
        EXPECT_TRUE(is_ok(side.wait(side.read({100}, 1, give_up.later()))));
        give_up.now();
        EXPECT_TRUE(side.receive({100}, 2));
      });
}

}  // namespace
}  // namespace tensorwire::test
