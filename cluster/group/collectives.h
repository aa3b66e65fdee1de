#pragma once

#include <deque>
#include <list>
#include <memory>

#include "cluster/group/execution.h"

namespace tensorwire::cluster {

/// A group's collectives, which are numbered as they are called, and run in that order.
class Collectives {
 public:
  Collectives(GroupCore& group, Scratch& scratch)
      : group_(group), scratch_(scratch), execution_(group, scratch) {}

  void add(std::shared_ptr<Call> call);
  void on_message(const Incoming& message);
  /// Follows anything that may let the first one go on, or that has failed it.
  void advance() noexcept;
  void scan();

  [[nodiscard]] std::uint64_t called() const noexcept { return ended_ + queue_.size(); }
  /// That of the one under way, or of the next.
  [[nodiscard]] std::uint64_t current() const noexcept { return ended_; }
  [[nodiscard]] bool idle() const noexcept { return queue_.empty(); }

 private:
  /// A message that came before its collective had begun here.
  struct EarlyMessage {
    int rank = 0;
    Header header{};
    HeldBlocks blocks{};
    bool landed = false;
  };

  /// Gives whether the first one has ended.
  bool advance_first();
  void keep_early(const Incoming& message, std::uint64_t number);
  void deliver_early();

  GroupCore& group_;
  Scratch& scratch_;
  Execution execution_;
  std::deque<std::shared_ptr<Call>> queue_;
  std::uint64_t ended_ = 0;
  /// The first has begun; and has timed out, and waits to learn who is to blame.
  bool begun_ = false;
  bool timed_out_ = false;
  bool advancing_ = false;
  bool advance_again_ = false;
  std::list<EarlyMessage> early_;
  /// Nodes for it, which spare a small collective an allocation.
  std::list<EarlyMessage> spare_;
  std::vector<Buffer> buffers_;
};

}  // namespace tensorwire::cluster
