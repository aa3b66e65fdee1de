#pragma once

#include <optional>

#include "platform/gpu.h"

namespace tensorwire::detail {

/// A failure of the driver, as the outcome of one message.
inline Status as_device_error(const Status& status) {
  return status.ok() ? status : Status(Code::device_error, status.message());
}

/// Copies in one direction on one device, which share the event that tells when all have ended.
class CopyBatch {
 public:
  /// At about 3 µs a call, more than this would hold up the loop.
  static constexpr std::size_t max_copies = 128;

  CopyBatch(int device, gpu::Direction direction) noexcept
      : device_(device), direction_(direction) {}

  [[nodiscard]] int device() const noexcept { return device_; }

  void add(void* to, const void* from, std::size_t size, int source_device = -1) {
    if (status_) {
      note(gpu::copy(device_, direction_, to, from, size,
                     source_device < 0 ? device_ : source_device));
    }
  }

  /// Follows the last `add`.
  void close() {
    Result<gpu::Event> event = gpu::Event::fence(device_, direction_);
    note(event.status());
    if (event) {
      event_.emplace(std::move(*event));
    }
  }

  /// Whether the device has finished with all of their memory. Any thread may ask.
  [[nodiscard]] bool is_idle() const {
    const Result<bool> reached = event_ ? event_->reached() : Result(true);
    return !reached || *reached;
  }

  /// The same, for its owner. Then `status` is final.
  bool poll() {
    const Result<bool> reached = event_ ? event_->reached() : Result(true);
    note(reached.status());
    return !reached || *reached;
  }
  [[nodiscard]] const Status& status() const noexcept { return status_; }

 private:
  void note(const Status& status) { status_ = status_ ? as_device_error(status) : status_; }

  int device_;
  gpu::Direction direction_;
  std::optional<gpu::Event> event_;
  Status status_;
};

}  // namespace tensorwire::detail
