#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "cluster/base/timed.h"
#include "cluster/group/protocol.h"

namespace tensorwire::cluster {

class GroupCore;

/// How the survivors of a group agree on the next.
///
/// Each rank has a growing set of ranks that are *out*, which it sends with every message and
/// merges from every message. The lowest rank that is not out coordinates: once each of the others
/// has called, it decides. If it dies first, the next asks everyone again, and takes the decision
/// of any that has one. Nobody listens to a rank that is out, so an old decision cannot overtake a
/// new one.
///
/// A rank that is *excluded* is left out of the decision, but is not out: it may still coordinate,
/// so that ranks which exclude each other do not follow two leaders. Only silence puts it out.
///
/// A rank that has the decision must be there to tell it, so a group stays open until the next has
/// finished a collective.
class Shrinking {
 public:
  Shrinking(GroupCore& group, int size)
      : group_(group), standing_(size, Standing::unheard), excluded_(size) {}

  /// Once `completion` has succeeded, `take_successor` gives the new group.
  void call(std::span<const int> exclude, Completion completion, const CallOptions& options);
  /// Null if it has been taken.
  std::shared_ptr<GroupCore> take_successor();

  void on_message(const Incoming& message);
  void on_link_ended(int rank);
  /// These did not answer a roll call, so they are not waited for long.
  void note_silent(std::span<const int> ranks);
  void scan();
  void cancel(const Status& why) noexcept { waiters_.finish(why); }

 private:
  enum class Standing : std::uint8_t { unheard, silent, called, out };

  /// An excluded rank takes part without having called.
  [[nodiscard]] bool takes_part() const;
  void hear(int rank, std::span<const int> exclusions);
  void put_out(int rank);
  void advance();
  void adopt(const Key& token, std::vector<int> members);
  void tell(int rank);
  [[nodiscard]] std::vector<int> ranks_that_are(Standing standing) const;
  /// Those that this rank needs to hear from.
  [[nodiscard]] std::vector<int> awaited() const;
  [[nodiscard]] Status outcome() const;

  GroupCore& group_;
  std::vector<Standing> standing_;
  std::vector<bool> excluded_;
  /// Those that this rank was told to exclude, in rising order.
  std::vector<int> exclusions_;
  Waiters waiters_;
  bool called_ = false;
  /// As this rank last acted on it.
  int coordinator_ = -1;
  TimePoint patience_ends_ = never;

  std::optional<Key> token_;
  std::vector<int> members_;
  bool taken_ = false;
};

}  // namespace tensorwire::cluster
