#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "tensorwire/diagnostics.h"
#include "tensorwire/gpu.h"
#include "tensorwire/status.h"

namespace tensorwire::detail {

/// What any thread may ask of a pipe without waiting for the loop.
class PipeView {
 public:
  struct Facts {
    Status status;
    std::string peer_name;
    std::vector<Path> paths;
    std::shared_ptr<const std::vector<DeviceMapping>> device_map;
  };

  template <typename T>
  [[nodiscard]] T get(T Facts::*fact) const {
    const std::lock_guard lock(mutex_);
    return facts_.*fact;
  }
  template <typename Change>
  void change(Change change) {
    const std::lock_guard lock(mutex_);
    change(facts_);
    has_device_map_ = facts_.device_map != nullptr && !facts_.device_map->empty();
  }
  /// Every write asks this, so it takes no lock.
  [[nodiscard]] bool has_device_map() const noexcept {
    return has_device_map_.load(std::memory_order_acquire);
  }

 private:
  std::atomic<bool> has_device_map_ = false;
  mutable std::mutex mutex_;
  Facts facts_;
};

}  // namespace tensorwire::detail
