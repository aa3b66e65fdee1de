#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "caller.h"

namespace tensorwire_torch {

/// Finds, with every other worker, a moment when no call is under way anywhere.
///
/// In each round, each worker waits until it has no calls, and tells the *chair* whether it has
/// made any since its last vote. If none has, all were at rest when the round began. This goes over
/// the links and not through the store, so that a worker's death ends the wait, with its name.
class ShutdownBarrier : public std::enable_shared_from_this<ShutdownBarrier> {
 public:
  ShutdownBarrier(std::shared_ptr<const Group> group, std::shared_ptr<Caller> caller);

  /// Throws if a worker is lost, or at the deadline.
  void hold(Clock::time_point deadline);
  /// At the chair. The verdict is a reply that says whether another round is needed.
  void take_vote(bool was_busy, const FuturePtr& verdict);

 private:
  bool cast_vote(bool was_busy, Clock::time_point deadline);
  bool count_votes(bool was_busy, Clock::time_point deadline);
  void watch_chair();
  void abandon(const std::string& reason);

  const std::shared_ptr<const Group> group_;
  const std::shared_ptr<Caller> caller_;
  const Member& chair_;
  std::once_flag watching_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<FuturePtr> votes_;
  bool any_busy_ = false;
  std::exception_ptr failure_;
};

}  // namespace tensorwire_torch
