#pragma once

#include <sys/types.h>

#include <functional>
#include <vector>

#include "tensorwire/group.h"

namespace tensorwire::perf {

/// Ranks 1 and up, as forked processes. Dropping it kills them, and so does this thread's end.
class ForkedRanks {
 public:
  /// `body` runs in each, and joins with the options that it is given. This process must have no
  /// other thread.
  ForkedRanks(int size, const std::function<void(const GroupOptions&)>& body);
  ForkedRanks(const ForkedRanks&) = delete;
  ForkedRanks& operator=(const ForkedRanks&) = delete;
  ~ForkedRanks();

  /// For this process, which is rank 0.
  [[nodiscard]] GroupOptions options() const { return options_for(0); }
  /// Waits for them to end, and throws if one failed.
  void finish();

 private:
  struct Board;
  [[nodiscard]] GroupOptions options_for(int rank) const;
  void kill_all() noexcept;

  const int size_;
  Board* board_ = nullptr;
  std::vector<pid_t> children_;
};

}  // namespace tensorwire::perf
