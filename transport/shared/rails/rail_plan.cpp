#include "transport/shared/rails/rail_plan.h"

#include <algorithm>

#include "transport/shared/rails/rail.h"

namespace tensorwire::detail {
namespace {

using namespace std::chrono_literals;
using State = RailPlan::Pair::State;

/// The connection manager retries for much longer than this between ports that cannot talk.
constexpr Duration attempt_time = 3s;
/// A rail that failed rests for this long, doubling, so that a flapping link costs little.
constexpr Duration first_retrial_pause = 500ms;
constexpr Duration longest_retrial_pause = 4s;

}  // namespace

void RailPlan::make(std::span<const PortAddress> own, std::span<const PortAddress> peer,
                    const RdmaOptions& options) {
  for (std::size_t mine = 0; mine < own.size(); ++mine) {
    for (std::size_t theirs = 0; theirs < peer.size(); ++theirs) {
      if (const int likelihood = affinity(own[mine], peer[theirs]); likelihood != 0) {
        pairs_.push_back({.own = mine,
                          .peer = theirs,
                          .affinity = likelihood,
                          .suits_manager = suits_manager(own[mine], options),
                          .by_manager = suits_manager(own[mine], options)});
      }
    }
  }
  // Among equals, ports at the same place in their lists are usually cabled to the same switch.
  const auto rank = [](const Pair& pair) {
    return std::pair(-pair.affinity, std::max(pair.own, pair.peer) - std::min(pair.own, pair.peer));
  };
  std::stable_sort(pairs_.begin(), pairs_.end(),
                   [&](const Pair& one, const Pair& other) { return rank(one) < rank(other); });
}

RailPlan::Pair* RailPlan::begin_next(TimePoint now) noexcept {
  for (Pair& pair : pairs_) {
    const auto holds_its_ports = [&](const Pair& other) {
      return &other != &pair && (other.own == pair.own || other.peer == pair.peer) &&
             (other.state == State::trying || other.has_worked);
    };
    if (pair.state == State::waiting && pair.due <= now &&
        std::none_of(pairs_.begin(), pairs_.end(), holds_its_ports)) {
      pair.state = State::trying;
      pair.rail = ++last_rail_;
      pair.due = now + attempt_time;
      return &pair;
    }
  }
  return nullptr;
}

std::uint32_t RailPlan::overdue(TimePoint now) const noexcept {
  const auto late = std::find_if(pairs_.begin(), pairs_.end(), [&](const Pair& pair) {
    return pair.state == State::trying && pair.due <= now;
  });
  return late != pairs_.end() ? late->rail : 0;
}

RailPlan::Pair* RailPlan::find(std::uint32_t rail) noexcept {
  const auto found = std::find_if(pairs_.begin(), pairs_.end(),
                                  [&](const Pair& pair) { return pair.rail == rail; });
  return found != pairs_.end() ? &*found : nullptr;
}

void RailPlan::note_up(std::uint32_t rail) noexcept {
  if (Pair* pair = find(rail)) {
    pair->state = State::up;
    pair->has_worked = true;
    pair->pause = first_retrial_pause;
  }
}

void RailPlan::note_down(std::uint32_t rail, TimePoint now, bool no_route) noexcept {
  Pair* pair = find(rail);
  if (pair == nullptr) {
    return;
  }
  pair->due = now + pair->pause;
  pair->pause = std::min(2 * pair->pause, longest_retrial_pause);
  // What the manager could not connect is tried without it. But not if the peer's address went
  // unanswered: the kernel would ask again, and block the loop while it waited.
  const bool directly = pair->state == State::trying && pair->by_manager && !no_route;
  if (pair->state == State::trying) {
    pair->by_manager = pair->suits_manager && !directly;
  }
  pair->due = directly ? now : pair->due;
  pair->state = directly || pair->has_worked ? State::waiting : State::hopeless;
}

void RailPlan::hurry() noexcept {
  for (Pair& pair : pairs_) {
    if (pair.state == State::waiting && pair.has_worked) {
      pair.due = {};
      pair.pause = first_retrial_pause;
    }
  }
}

bool RailPlan::is_trying() const noexcept {
  return std::any_of(pairs_.begin(), pairs_.end(),
                     [](const Pair& pair) { return pair.state == State::trying; });
}

TimePoint RailPlan::next_due() const noexcept {
  TimePoint next = never;
  for (const Pair& pair : pairs_) {
    if (pair.state == State::trying || (pair.state == State::waiting && pair.has_worked)) {
      next = std::min(next, pair.due);
    }
  }
  return next;
}

}  // namespace tensorwire::detail
