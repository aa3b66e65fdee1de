#pragma once

#include <memory>

#include "core/path/path.h"

namespace tensorwire::detail {

/// Part of a fetch that goes in pieces. The fetch ends when every byte of it has been settled, so
/// never while a piece is still moving.
class FetchRange {
 public:
  FetchRange() = default;
  /// The whole of it.
  explicit FetchRange(Transfer& target)
      : job_(std::make_shared<Job>(Job{&target, target.length, {}})), length_(target.length) {}

  [[nodiscard]] Transfer& target() const noexcept { return *job_->target; }
  [[nodiscard]] std::size_t offset() const noexcept { return offset_; }
  [[nodiscard]] std::size_t length() const noexcept { return length_; }
  /// Where its bytes go.
  [[nodiscard]] std::byte* data() const noexcept { return target().data + offset_; }
  [[nodiscard]] bool has_failed() const noexcept { return !job_->status.ok(); }

  /// Cuts off up to `length` bytes from its start.
  FetchRange take(std::size_t length) noexcept {
    FetchRange first = *this;
    first.length_ = std::min(length, length_);
    offset_ += first.length_;
    length_ -= first.length_;
    return first;
  }

  void settle(const Status& status) const {
    if (job_->status.ok()) {
      job_->status = status;
    }
    job_->left -= length_;
    if (job_->left == 0) {
      target().owner->fetched(target(), job_->status);
    }
  }

 private:
  struct Job {
    Transfer* target;
    std::size_t left;
    Status status;
  };

  std::shared_ptr<Job> job_;
  std::size_t offset_ = 0;
  std::size_t length_ = 0;
};

/// A piece of that, as another channel fetches it.
struct FetchPart : Transfer {
  FetchRange range;
  std::size_t slot = 0;
};

/// A failure of the driver, as the outcome of one message.
inline Status as_device_error(const Status& status) {
  return status.ok() ? status : Status(Code::device_error, status.message());
}

}  // namespace tensorwire::detail
