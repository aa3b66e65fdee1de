#pragma once

#include "core/path/transfer.h"

namespace tensorwire::detail {

/// Part of a fetch that a channel cuts up. The fetch ends when every byte of it has been settled,
/// so never while a part is still moving.
class FetchRange {
 public:
  FetchRange() = default;
  /// The whole of it.
  explicit FetchRange(Transfer& target) noexcept : target_(&target), length_(target.length) {
    target.unsettled = target.length;
    target.failure = Status();
  }

  [[nodiscard]] Transfer& target() const noexcept { return *target_; }
  /// From the start of the target.
  [[nodiscard]] std::size_t offset() const noexcept { return offset_; }
  [[nodiscard]] std::size_t length() const noexcept { return length_; }
  /// Where its bytes go.
  [[nodiscard]] std::byte* data() const noexcept { return target_->data + offset_; }
  /// Whether moving its bytes would be of no use.
  [[nodiscard]] bool is_futile() const noexcept {
    return !target_->failure.ok() || target_->abandoned();
  }
  /// Whether settling it ends the fetch.
  [[nodiscard]] bool is_last() const noexcept { return length_ == target_->unsettled; }

  /// Cuts off up to `length` bytes from its start.
  FetchRange take(std::size_t length) noexcept {
    FetchRange first = *this;
    first.length_ = std::min(length, length_);
    offset_ += first.length_;
    length_ -= first.length_;
    return first;
  }

  /// Its bytes have landed, or will not. The fetch ends with the first failure.
  void settle(const Status& status) const noexcept {
    Transfer& target = *target_;
    target.failure = target.failure.ok() ? status : target.failure;
    target.moved += target.failure.ok() ? length_ : 0;
    target.unsettled -= length_;
    if (target.unsettled == 0) {
      target.owner->fetched(target, Status(target.failure));
    }
  }

 private:
  Transfer* target_ = nullptr;
  std::size_t offset_ = 0;
  std::size_t length_ = 0;
};

/// A range, as another channel fetches it.
struct FetchPart : Transfer {
  FetchRange range;
  std::size_t slot = 0;
};

}  // namespace tensorwire::detail
