#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "platform/clock.h"
#include "transport/shared/rails/ports.h"

namespace tensorwire::detail {

/// The dialling end's choice of which ports to try to join, and when. Each port is in one rail at
/// most. The likeliest pairs go first, and one that has worked keeps its ports while it is down.
class RailPlan {
 public:
  struct Pair {
    enum class State : std::uint8_t { waiting, trying, up, hopeless };

    std::size_t own = 0;
    std::size_t peer = 0;
    int affinity = 0;
    State state = State::waiting;
    bool suits_manager = false;
    bool by_manager = false;
    bool has_worked = false;
    std::uint32_t rail = 0;
    /// When waiting, the next try; when trying, the deadline.
    TimePoint due{};
    Duration pause{};
  };

  void make(std::span<const PortAddress> own, std::span<const PortAddress> peer,
            const RdmaOptions& options);

  /// A pair to try now, marked as being tried, with a new rail number; or null.
  Pair* begin_next(TimePoint now) noexcept;
  /// The rail of an attempt whose deadline has passed, or 0.
  [[nodiscard]] std::uint32_t overdue(TimePoint now) const noexcept;
  void note_up(std::uint32_t rail) noexcept;
  void note_down(std::uint32_t rail, TimePoint now, bool no_route = false) noexcept;
  /// A link has come up, so waiting pairs need wait no longer.
  void hurry() noexcept;

  [[nodiscard]] bool is_trying() const noexcept;
  [[nodiscard]] TimePoint next_due() const noexcept;

 private:
  Pair* find(std::uint32_t rail) noexcept;

  std::vector<Pair> pairs_;
  std::uint32_t last_rail_ = 0;
};

}  // namespace tensorwire::detail
