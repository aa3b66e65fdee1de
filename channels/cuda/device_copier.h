#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "channels/cuda/copy_batch.h"
#include "core/path/request.h"

namespace tensorwire::detail {

/// Fills fetches on a GPU from other device memory.
class DeviceCopier {
 public:
  /// Starts the copy. `keep` is held until it has ended. Gives its batch.
  const std::shared_ptr<CopyBatch>& add(Transfer& target, const std::byte* from, int source_device,
                                        std::shared_ptr<void> keep = nullptr) {
    if (open_ && (batches_.back().copies->device() != target.device.index ||
                  batches_.back().targets.size() == CopyBatch::max_copies)) {
      close();
    }
    if (!open_) {
      batches_.push_back(
          {std::make_shared<CopyBatch>(target.device.index, gpu::Direction::between_devices), {}});
      open_ = true;
    }
    Batch& batch = batches_.back();
    batch.targets.emplace_back(&target, std::move(keep));
    if (!target.abandoned()) {
      batch.copies->add(target.data, from, target.length, source_device);
    }
    return batch.copies;
  }

  [[nodiscard]] bool fills(const Request& request) const {
    return std::any_of(batches_.begin(), batches_.end(), [&](const Batch& batch) {
      return std::any_of(batch.targets.begin(), batch.targets.end(),
                         [&](const auto& target) { return target.first->request == &request; });
    });
  }

  /// Follows a run of `add`.
  void close() {
    if (std::exchange(open_, false)) {
      batches_.back().copies->close();
    }
  }

  /// Ends the fetches whose copies have ended: with `verdict()`, asked after that, if they went
  /// well. Gives whether any are left.
  template <typename Verdict>
  bool collect(Verdict verdict) {
    close();
    while (!batches_.empty() && batches_.front().copies->poll()) {
      const Batch batch = std::move(batches_.front());
      batches_.pop_front();
      const Status status = batch.copies->status() ? verdict() : batch.copies->status();
      for (const auto& [target, keep] : batch.targets) {
        target->owner->fetched(*target, status);
      }
    }
    return !batches_.empty();
  }

 private:
  struct Batch {
    std::shared_ptr<CopyBatch> copies;
    std::vector<std::pair<Transfer*, std::shared_ptr<void>>> targets;
  };

  std::deque<Batch> batches_;
  bool open_ = false;
};

}  // namespace tensorwire::detail
