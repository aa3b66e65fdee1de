#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "channels/cuda/copy_batch.h"
#include "core/path/transfer.h"

namespace tensorwire::detail {

/// Fills fetches on a GPU from other device memory.
class DeviceCopier {
 public:
  /// Starts the copy. `keep` is held until it has ended. Gives its batch.
  const std::shared_ptr<CopyBatch>& add(Transfer& target, const std::byte* from, int source_device,
                                        std::shared_ptr<void> keep = nullptr) {
    if (open_ && (runs_.back().copies->device() != target.device.index ||
                  runs_.back().targets.size() == CopyBatch::max_copies)) {
      close();
    }
    if (!open_) {
      runs_.push_back(
          {std::make_shared<CopyBatch>(target.device.index, gpu::Direction::between_devices), {}});
      open_ = true;
    }
    Run& run = runs_.back();
    run.targets.emplace_back(&target, std::move(keep));
    if (!target.abandoned()) {
      run.copies->add(target.data, from, target.length, source_device);
    }
    return run.copies;
  }

  [[nodiscard]] bool fills(const Batch& filled) const {
    return std::any_of(runs_.begin(), runs_.end(), [&](const Run& run) {
      return std::any_of(run.targets.begin(), run.targets.end(),
                         [&](const auto& target) { return target.first->batch == &filled; });
    });
  }

  /// Follows a run of `add`.
  void close() {
    if (std::exchange(open_, false)) {
      runs_.back().copies->close();
    }
  }

  /// Ends the fetches whose copies have ended: with `verdict()`, asked after that, if they went
  /// well. Gives whether any are left.
  template <typename Verdict>
  bool collect(Verdict verdict) {
    close();
    while (!runs_.empty() && runs_.front().copies->poll()) {
      const Run run = std::move(runs_.front());
      runs_.pop_front();
      const Status status = run.copies->status() ? verdict() : run.copies->status();
      for (const auto& [target, keep] : run.targets) {
        target->moved = status ? target->length : 0;
        target->owner->fetched(*target, status);
      }
    }
    return !runs_.empty();
  }

 private:
  struct Run {
    std::shared_ptr<CopyBatch> copies;
    std::vector<std::pair<Transfer*, std::shared_ptr<void>>> targets;
  };

  std::deque<Run> runs_;
  bool open_ = false;
};

}  // namespace tensorwire::detail
