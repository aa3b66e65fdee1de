#pragma once

#include <deque>
#include <map>

#include "channels/handle_table.h"
#include "channels/verbs/rail_memory.h"

namespace tensorwire::detail {

/// The sender's side of the verbs channel. A tensor in a region is open to the peer as soon as it
/// is offered. Any other pins nothing until the peer asks for a segment of it.
class Exposer {
 public:
  Exposer(PathHost& host, Rails& rails) : host_(host), rails_(rails) {}

  void offer(Transfer& source, ByteBuffer& to);
  void release(const Transfer& source) noexcept;
  bool share(Transfer& source, ByteBuffer& to);
  void withdraw(const Transfer& source);
  [[nodiscard]] bool has_keys(const Transfer& source) const;
  void on_want(const Want& want);
  void forget(const RegionMemory& region) noexcept;
  void on_rail_down(const Rail& rail) noexcept { rail_states_.erase(rail.id()); }
  void stop() noexcept {
    rail_states_.clear();
    timer_.reset();
  }

 private:
  struct Source {
    Piece piece;
    bool granted = false;
    /// The address by which the peer knows a standing offer; otherwise 0.
    std::uint64_t alias = 0;
  };

  struct RailState {
    RailState(PathHost& host, Rails& rails, Rail& rail)
        : memory(host, rails, rail, IBV_ACCESS_REMOTE_READ) {}

    RailMemory memory;
    /// The source that each slot last served.
    std::array<std::uint64_t, segment_slots> handles{};
    /// Those of standing offers, by handle.
    std::unordered_map<std::uint64_t, MemoryKey> keys{};
  };

  void drop_keys(std::uint64_t handle) noexcept;
  void end_graces() noexcept;
  RailState& lane_of(Rail& rail) {
    return rail_states_.try_emplace(rail.id(), host_, rails_, rail).first->second;
  }

  PathHost& host_;
  Rails& rails_;
  HandleTable<Source> sources_;
  std::map<std::uint32_t, RailState> rail_states_;
  /// When each withdrawn source loses its keys, in order.
  std::deque<std::pair<TimePoint, std::uint64_t>> graces_;
  std::optional<Timer> timer_;
};

}  // namespace tensorwire::detail
