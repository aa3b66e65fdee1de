// Drives two state machines through seeded calls, delays and failures, and checks the contract.

#include <gtest/gtest.h>

#include <cstdlib>

#include "tests/core/simulated_end.h"

namespace tensorwire::detail::testing {
namespace {

/// TENSORWIRE_TEST_SEEDS asks for a longer search.
std::uint64_t seed_count() {
  const char* given = std::getenv("TENSORWIRE_TEST_SEEDS");
  return given != nullptr ? std::strtoull(given, nullptr, 10) : 300;
}

struct Hazards {
  bool cancels = false;
  bool closes = false;
  bool aborts = false;
  bool path_failures = false;
};

class Simulation {
 public:
  Simulation(std::uint64_t seed, Hazards hazards) : hazards_(hazards), network_(seed) {
    network_.fetch_failure_odds = hazards.path_failures ? 5 : 0;
    for (auto* wires : {&network_.socket_wires, &network_.fast_wires}) {
      for (FakeWire& wire : *wires) {
        wire.capacity = std::size_t{700} << network_.below(10);
      }
    }
    // The fake wires give no receipts. Some runs have a peer with none of the features.
    const Features features = network_.one_in(6) ? 0 : feature::all & ~feature::receipts;
    for (const bool connecting : {false, true}) {
      std::vector<PathChoice> paths = simulated_paths();
      for (PathChoice& path : paths) {
        const bool optional = path.type->id != PathId::tcp && path.type->id != PathId::stream;
        path.refusal = optional && network_.one_in(5) ? "the test rules it out" : "";
      }
      ends[connecting] = std::make_unique<SimulatedEnd>(network_, connecting, std::move(paths),
                                                        std::uint64_t{1000} << network_.below(12),
                                                        connecting ? features : feature::all);
    }
    ends[0]->peer = ends[1].get();
    ends[1]->peer = ends[0].get();
    // Some runs have only messages, which a put then never holds up.
    one_sided_ = !network_.one_in(5);
  }

  void act_at_random(int steps) {
    for (int step = 0; step < steps; ++step) {
      const std::size_t side = network_.below(2);
      SimulatedEnd& end = *ends[side];
      if (one_sided_ && network_.one_in(6)) {
        act_one_sided(end);
      }
      const std::size_t roll = network_.below(1000);
      if (roll < 100) {
        end.write();
      } else if (roll < 180) {
        end.read_descriptor();
      } else if (roll < 200) {
        end.read_into();
      } else if (roll < 330) {
        end.answer(false);
      } else if (roll < 640) {
        end.turn();
      } else if (roll < 650) {
        end.tick();
      } else if (roll < 940) {
        advance(side, std::size_t{1} << network_.below(20));
      } else if (roll < 990 && hazards_.cancels) {
        end.cancel_something();
      } else if (roll < 994 && roll >= 990 && hazards_.path_failures) {
        // An end finds that the transport has failed only once it has set it up.
        if (end.session().connected()) {
          network_.fast[side].break_down();
        }
      } else if (roll == 994 && hazards_.closes) {
        end.close();
      } else if (roll == 995 && hazards_.aborts) {
        end.abort();
      }
    }
  }

  /// Runs, with the ends reading all that comes, until nothing more happens.
  void settle() {
    for (bool busy = true; busy;) {
      busy = false;
      for (std::size_t side = 0; side < 2; ++side) {
        SimulatedEnd& end = *ends[side];
        if (!end.is_asking() && !end.saw_end) {
          end.read_descriptor();
          busy = true;
        }
        busy |= end.answer(true);
        busy |= end.turn();
        busy |= advance(side, ~std::size_t{0});
      }
    }
  }

  void finish() {
    settle();
    for (const auto& end : ends) {
      EXPECT_EQ(end->pending_calls(), 0) << "a call hangs although the peer reads";
      end->check_exposures();
      end->check_counters();
    }
    ends[network_.below(2)]->close();
    settle();
    for (std::size_t side = 0; side < 2; ++side) {
      EXPECT_TRUE(ends[side]->session().finished());
      ends[side]->check_all_ended();
      ends[side]->check_exposures();
      check_delivery(*ends[side], *ends[1 - side]);
    }
  }

  std::array<std::unique_ptr<SimulatedEnd>, 2> ends;

 private:
  void act_one_sided(SimulatedEnd& end) {
    const std::size_t roll = network_.below(12);
    if (roll < 2) {
      end.expose();
    } else if (roll < 4) {
      end.revoke();
    } else {
      end.reach(roll < 8 ? OpKind::get : OpKind::put);
    }
  }

  bool advance(std::size_t side, std::size_t count) {
    const bool socket = network_.socket_wires[side].advance(count);
    return network_.fast_wires[side].advance(count) || socket;
  }

  static void check_delivery(const SimulatedEnd& sender, const SimulatedEnd& receiver) {
    const bool whole = !sender.broke_pipe && !receiver.broke_pipe;
    for (const auto& [number, code] : sender.written) {
      SCOPED_TRACE("message " + std::to_string(number) + ": " + std::string(to_string(code)));
      if (code == Code::ok && whole && !receiver.closing) {
        EXPECT_TRUE(receiver.described.contains(number));
      } else if (code == Code::invalid_device) {
        EXPECT_FALSE(receiver.described.contains(number));
      } else if (code == Code::discarded || sender.withdrawn.contains(number)) {
        EXPECT_FALSE(receiver.read.contains(number));
      }
    }
    if (whole) {
      EXPECT_EQ(sender.session().fault().status().code(), Code::closed)
          << sender.session().fault().status().message();
      EXPECT_EQ(sender.closed.value_or(Code::ok), Code::ok);
    }
  }

  Hazards hazards_;
  Network network_;
  bool one_sided_ = false;
};

struct Totals {
  std::size_t reads = 0;
  std::size_t fallbacks = 0;
  std::size_t withdrawn = 0;
  std::map<OpKind, std::size_t> ended_at_once;
  std::map<std::pair<OpKind, Code>, std::size_t> outcomes;

  std::size_t count(OpKind kind, Code code) { return outcomes[{kind, code}]; }
};

Totals simulate(Hazards hazards) {
  Totals totals;
  for (std::uint64_t seed = 0; seed < seed_count() && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Simulation simulation(seed, hazards);
    simulation.act_at_random(600);
    simulation.finish();
    for (const auto& end : simulation.ends) {
      totals.reads += end->read.size();
      totals.fallbacks += end->session().paths().fallbacks();
      totals.withdrawn += end->withdrawn.size();
      for (const auto& [kind, count] : end->ended_at_once) {
        totals.ended_at_once[kind] += count;
      }
      for (const auto& [outcome, count] : end->outcomes) {
        totals.outcomes[outcome] += count;
      }
    }
  }
  return totals;
}

TEST(Simulator, MessagesGetsAndPutsArriveWholeAndInOrderUnderAnyDelay) {
  Totals totals = simulate({});
  EXPECT_GT(totals.reads, 30 * seed_count());
  for (const OpKind kind :
       {OpKind::write, OpKind::read_descriptor, OpKind::read, OpKind::read_into}) {
    EXPECT_GT(totals.ended_at_once[kind], 0) << name_of(kind);
  }
  EXPECT_GT(totals.count(OpKind::write, Code::discarded), 0);
  EXPECT_GT(totals.count(OpKind::write, Code::invalid_device), 0);
  for (const OpKind kind : {OpKind::get, OpKind::put}) {
    for (const Code code : {Code::ok, Code::revoked, Code::invalid_argument}) {
      EXPECT_GT(totals.count(kind, code), seed_count() / 5)
          << name_of(kind) << ": " << to_string(code);
    }
  }
}

TEST(Simulator, FailingTransportsAndChannelsLoseAndRepeatNothing) {
  Totals totals = simulate({.path_failures = true});
  EXPECT_GT(totals.fallbacks, seed_count());
  EXPECT_EQ(totals.count(OpKind::write, Code::peer_lost), 0);
}

TEST(Simulator, CloseDeliversWhatWasWritten) {
  EXPECT_GT(simulate({.closes = true, .path_failures = true}).count(OpKind::write, Code::closed),
            0);
}

TEST(Simulator, ACancelEndsOneCallAndAWithdrawnMessageIsNeverRead) {
  Totals totals = simulate({.cancels = true, .path_failures = true});
  EXPECT_GT(totals.withdrawn, seed_count());
  for (const OpKind kind : {OpKind::read, OpKind::read_into, OpKind::get, OpKind::put}) {
    EXPECT_GT(totals.count(kind, Code::cancelled), seed_count() / 10) << name_of(kind);
  }
}

TEST(Simulator, EveryCallEndsOnceUnderCancelsAndAborts) {
  Totals totals =
      simulate({.cancels = true, .closes = true, .aborts = true, .path_failures = true});
  for (const OpKind kind : {OpKind::write, OpKind::get, OpKind::put}) {
    EXPECT_GT(totals.count(kind, Code::cancelled), 0) << name_of(kind);
  }
  EXPECT_GT(totals.count(OpKind::write, Code::peer_lost), 0);
}

}  // namespace
}  // namespace tensorwire::detail::testing
