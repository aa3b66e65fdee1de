#include "channels/copy_channel.h"

#include <array>

#include "core/path/path_set.h"

namespace tensorwire::detail {
namespace {

/// About 100 µs of copying, after which other pipes get a turn.
constexpr std::size_t bytes_per_turn = std::size_t{2} << 20;

}  // namespace

void CopyChannel::fetch(std::span<Transfer> targets) noexcept {
  targets_.push_each(targets);
  host().wake();
}

Turn CopyChannel::work() {
  while (!targets_.empty() && targets_.first()->abandoned()) {
    Transfer& target = *targets_.pop();
    target.owner->fetched(target, {});
  }
  std::array<Slice, max_slices> slices;
  std::size_t count = 0;
  std::size_t room = bytes_per_turn;
  for (const Transfer* target = targets_.first();
       target != nullptr && !target->abandoned() && count < slices.size() && room != 0;
       target = target->next) {
    const std::size_t length = std::min(target->length - target->moved, room);
    slices[count++] = {target->offer, target->offset + target->moved, target->data + target->moved,
                       length, target->passes_cache()};
    room -= length;
  }
  if (count == 0 || peer_ended_) {
    return Turn::idle;
  }
  // A notice on its way may be that of these very bytes, which would then be the sender's again.
  std::atomic<std::uint64_t>& copying = board(host().connecting()).copying;
  copying.exchange(1);
  const bool must_wait =
      board(!host().connecting()).notices.load() > host().paths().notices_received();
  std::string failure;
  const std::size_t copied = must_wait ? 0 : copy({slices.data(), count}, failure);
  copying.store(0, std::memory_order_release);
  if (must_wait) {
    return Turn::idle;
  }
  if (copied == 0 && !host().fault() && !peer_ended_) {
    Transfer& target = *targets_.pop();
    target.owner->fetched(target, Status(Code::unreachable, failure));
  }
  for (std::size_t index = 0; index < copied; ++index) {
    Transfer& target = *targets_.first();
    target.moved += slices[index].length;
    if (target.moved == target.length) {
      targets_.pop();
      target.owner->fetched(target, {});
    }
  }
  return targets_.empty() ? Turn::idle : Turn::busy;
}

void CopyChannel::stop() noexcept {
  while (Transfer* target = targets_.pop()) {
    target->owner->fetched(*target, host().fault().status());
  }
}

// Each end writes to its own board and then reads the other's, so one of them sees the other. Not
// by plain loads, which the copy's own loads could pass.

Withdrawal CopyChannel::withdraw(Transfer& source, std::uint64_t notice) {
  board(host().connecting()).notices.exchange(notice);
  const std::uint64_t unjudged = board(!host().connecting()).unjudged.fetch_or(0);
  return source.batch != nullptr && source.batch->id >= unjudged ? Withdrawal::certain
                                                                 : Withdrawal::unsure;
}

// A get that races with a revocation fails, so only a message's source matters.
bool CopyChannel::still_touches(const Transfer& source) {
  return source.batch != nullptr && board(!host().connecting()).copying.fetch_or(0) != 0;
}

std::uint64_t CopyChannel::notices_due(const Batch& batch) {
  if (std::atomic<std::uint64_t>& unjudged = board(host().connecting()).unjudged;
      batch.is_message() && batch.id >= unjudged.load()) {
    unjudged.exchange(batch.id + 1);
  }
  return board(!host().connecting()).notices.fetch_or(0);
}

}  // namespace tensorwire::detail
