#pragma once

#include <cstdint>
#include <vector>

#include "cluster/base/timed.h"
#include "cluster/group/protocol.h"

namespace tensorwire::cluster {

class GroupCore;

/// Finds out who is to blame for a collective that has timed out, and then fails the group. A rank
/// that waits knows only its neighbour, which may be waiting too; so one rank asks all the others
/// how many collectives they have called. That is rank 0, which has a link to each. If it does not,
/// the rank that timed out does so itself.
class RollCall {
 public:
  explicit RollCall(GroupCore& group) noexcept : group_(group) {}

  void on_timeout(std::uint64_t number);
  void on_message(const Incoming& message);
  void on_link_ended(int rank);
  void scan();

 private:
  enum class Reply : std::uint8_t { none, arrived, absent, gone };

  void begin();
  void note(int rank, Reply reply);
  void conclude();
  [[nodiscard]] Clock::duration answer_time() const noexcept;

  GroupCore& group_;
  /// The collective in question, and a rank at which it timed out.
  std::uint64_t number_ = 0;
  int complainant_ = 0;
  TimePoint begin_at_ = never;
  TimePoint conclude_at_ = never;
  /// Empty until it has begun.
  std::vector<Reply> replies_;
  int awaited_ = 0;
};

}  // namespace tensorwire::cluster
