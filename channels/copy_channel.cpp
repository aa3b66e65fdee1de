#include "channels/copy_channel.h"

#include <array>

namespace tensorwire::detail {
namespace {

/// About 100 µs of copying, after which other pipes get a turn.
constexpr std::size_t bytes_per_turn = std::size_t{2} << 20;

}  // namespace

void CopyChannel::fetch(Transfer& target) noexcept {
  target.moved = 0;
  targets_.push(target);
  host().want_work();
}

bool CopyChannel::work() {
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
  if (count == 0) {
    return false;
  }
  std::string failure;
  const std::size_t copied = copy({slices.data(), count}, failure);
  if (std::exchange(peer_ended_, false)) {
    return false;
  }
  if (copied == 0 && !host().fault()) {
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
  return !targets_.empty();
}

void CopyChannel::stop() noexcept {
  while (Transfer* target = targets_.pop()) {
    target->owner->fetched(*target, host().fault().status());
  }
}

void CopyChannel::note_revoked() {
  // A close does not wait for the peer's gets, so messages and its frame may still be on their way.
  // The get waits for the stream to end the pipe.
  if (const Request* call = targets_.first()->request;
      call != nullptr && call->kind == OpKind::get) {
    peer_ended_ = true;
    return;
  }
  host().fault().raise(Code::peer_lost, "the peer was lost, or took its tensor back, in mid-read");
}

}  // namespace tensorwire::detail
