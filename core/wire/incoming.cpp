#include "core/wire/incoming.h"

#include <algorithm>

namespace tensorwire::detail {
namespace {

/// Holds a whole allowance of unread messages, so that a slow reader costs no allocations either.
constexpr std::size_t max_free_bytes = 2 * limits::eager_allowance_bytes;
/// A message that needs more than this is so large that allocating for it costs little.
constexpr std::size_t max_reused_bytes = 2 * limits::max_inline_message_bytes;

std::size_t footprint(const DescriptorData& message) {
  return sizeof message + message.head.capacity() + message.spill.capacity() +
         message.tensors.capacity() * sizeof(TensorInfo) +
         message.extents.capacity() * sizeof(std::int64_t) +
         message.routes.capacity() * sizeof(Route);
}

bool is_shared(const DescriptorData& message) {
  return message.references.load(std::memory_order_acquire) != 1;
}

}  // namespace

void IncomingPool::clear() noexcept {
  for (DescriptorData* message : std::exchange(recent_, {})) {
    if (message != nullptr) {
      let_go(*message);
    }
  }
  while (DescriptorData* message = free_.pop()) {
    message->release();
  }
  std::for_each_n(lent_.begin(), std::exchange(lent_count_, 0),
                  [](DescriptorData* message) { let_go(*message); });
  free_bytes_ = 0;
}

void IncomingPool::prepare(DescriptorData& message, const FrameHeader& header) noexcept {
  // The user may keep a descriptor for long, so it is given little more memory than it needs.
  constexpr std::size_t max_spare_factor = 4;
  constexpr std::size_t spare_head_bytes = 512;
  constexpr std::size_t spare_tensors = 8;
  if (message.head.capacity() > max_spare_factor * head_bytes_of(header) + spare_head_bytes ||
      message.tensors.capacity() > max_spare_factor * tensor_count_of(header) + spare_tensors) {
    message.head.reset(0);
    message.tensors = std::vector<TensorInfo>();
    message.extents = std::vector<std::int64_t>();
    message.routes = std::vector<Route>();
  }
  message.head.truncate(0);
  message.repeatable = {};
}

/// The user's descriptor may live on, and has no use for the inline bytes.
void IncomingPool::let_go(DescriptorData& message) noexcept {
  message.spill.reset(0);
  message.release();
}

DescriptorData& IncomingPool::take_another() {
  if (recent_[0] != nullptr && recent_[1] != nullptr) {
    put_away(*std::exchange(recent_[0], std::exchange(recent_[1], nullptr)));
  }
  reclaim();
  DescriptorData* message = free_.pop();
  if (message == nullptr) {
    return *new DescriptorData;
  }
  free_bytes_ -= footprint(*message);
  return *message;
}

void IncomingPool::put_away(DescriptorData& message) noexcept {
  if (!is_shared(message)) {
    shelve(message);
    return;
  }
  if (footprint(message) > max_reused_bytes) {
    let_go(message);
    return;
  }
  if (lent_count_ == lent_.size()) {
    let_go(*lent_[0]);
    std::shift_left(lent_.begin(), lent_.end(), 1);
    --lent_count_;
  }
  lent_[lent_count_++] = &message;
}

void IncomingPool::reclaim() noexcept {
  std::size_t kept = 0;
  for (std::size_t index = 0; index < lent_count_; ++index) {
    if (is_shared(*lent_[index])) {
      lent_[kept++] = lent_[index];
    } else {
      shelve(*lent_[index]);
    }
  }
  lent_count_ = kept;
}

void IncomingPool::shelve(DescriptorData& message) noexcept {
  const std::size_t bytes = footprint(message);
  if (bytes > max_reused_bytes || free_bytes_ + bytes > max_free_bytes) {
    message.release();
  } else {
    free_bytes_ += bytes;
    free_.push_front(message);
  }
}

}  // namespace tensorwire::detail
