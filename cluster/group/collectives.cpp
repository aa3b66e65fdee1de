#include "cluster/group/collectives.h"

#include <algorithm>

#include "cluster/base/errors.h"
#include "cluster/group/group_core.h"

namespace tensorwire::cluster {
namespace {

/// No rank finishes a collective before all have begun it. So what comes early is of one
/// collective: its agreement, and its one slice if it is eager. No schedule has this many messages
/// between two ranks.
constexpr std::ptrdiff_t max_early_messages = 16;

}  // namespace

void Collectives::add(std::shared_ptr<Call> call) {
  queue_.push_back(std::move(call));
  advance();
}

void Collectives::advance() noexcept {
  // A step may fail the group, which asks for this again.
  advance_again_ = true;
  if (std::exchange(advancing_, true)) {
    return;
  }
  while (std::exchange(advance_again_, false)) {
    try {
      while (!queue_.empty() && advance_first()) {
        queue_.pop_front();
        begun_ = false;
        ++ended_;
      }
    } catch (const std::bad_alloc&) {
      group_.fail({.from = ended_, .cause = no_memory()});
      advance_again_ = !execution_.is_transferring();
    }
  }
  advancing_ = false;
  group_.finish_closing();
}

bool Collectives::advance_first() {
  Call& call = *queue_.front();
  if (const Status& failure = group_.failure_of(ended_); !failure.ok()) [[unlikely]] {
    execution_.halt();
    if (execution_.is_transferring()) {
      return false;
    }
    call.end(explain(call, failure));
    return true;
  }
  if (timed_out_) [[unlikely]] {
    return false;
  }
  if (!std::exchange(begun_, true)) {
    execution_.begin(call, ended_);
  }
  if (!early_.empty()) {
    deliver_early();
  }
  if (!execution_.advance()) {
    return false;
  }
  call.end({});
  if (ended_ == 0) [[unlikely]] {
    group_.release_predecessor();
  }
  return true;
}

void Collectives::on_message(const Incoming& message) {
  const auto ahead =
      static_cast<std::int32_t>(message.header.collective - static_cast<std::uint32_t>(ended_));
  const std::uint64_t number = ended_ + ahead;
  if (ahead < 0 || !group_.failure_of(number).ok()) {
    return;
  }
  if (ahead == 0 && begun_) {
    execution_.on_message(message);
    advance();
  } else {
    keep_early(message, number);
  }
}

void Collectives::keep_early(const Incoming& message, std::uint64_t number) {
  std::size_t bytes = message.rest.size();
  buffers_.clear();
  for (const TensorInfo& tensor : message.tensors) {
    bytes += std::min(tensor.length, max_eager_bytes + 1);
    buffers_.push_back({.length = tensor.length});
  }
  const auto is_theirs = [&](const EarlyMessage& other) { return other.rank == message.rank; };
  if (message.header.type == MessageType::progress || number != ended_ + (begun_ ? 1 : 0) ||
      bytes > max_eager_bytes ||
      std::count_if(early_.begin(), early_.end(), is_theirs) >= max_early_messages) {
    return group_.links().breach(message.link, "it ran ahead of the collective under way");
  }
  if (spare_.empty()) {
    spare_.emplace_back();
  }
  EarlyMessage& early = spare_.front();
  early.rank = message.rank;
  early.header = message.header;
  early.landed = buffers_.empty();
  early.blocks = early.landed ? HeldBlocks{.bytes = message.rest, .descriptor = *message.descriptor}
                              : HeldBlocks::make_room(scratch_, buffers_, bytes);
  early_.splice(early_.end(), spare_, spare_.begin());
  if (!early.landed) {
    group_.links().read(message, buffers_, [this, &early, number](const Status& status) {
      early.landed = status.ok();
      status ? advance() : group_.on_failed_transfer(number, early.rank, status);
    });
  }
}

void Collectives::deliver_early() {
  for (auto next = early_.begin(); next != early_.end();) {
    if (const auto early = next++;
        early->header.collective == static_cast<std::uint32_t>(ended_) && early->landed) {
      execution_.on_message(early->rank, early->header, std::move(early->blocks));
      spare_.splice(spare_.begin(), early_, early);
    }
  }
}

void Collectives::scan() {
  std::optional<std::uint64_t> cancelled;
  bool late = false;
  for (std::size_t index = 0; index < queue_.size(); ++index) {
    Call& call = *queue_[index];
    call.waiters.scan(group_, "the wait for a collective");
    const Code expiry = call.expiry(group_);
    late = late || expiry == Code::timed_out;
    cancelled = expiry == Code::cancelled && !cancelled ? ended_ + index : cancelled;
  }
  if (cancelled) {
    const int own = group_.rank();
    group_.fail({.from = *cancelled,
                 .cause = failure(Code::cancelled, "{} cancelled collective {}",
                                  group_.name_ranks({&own, 1}), *cancelled + 1)});
  }
  if (late && !queue_.empty() && group_.failure_of(ended_).ok() &&
      !std::exchange(timed_out_, true)) {
    group_.roll_call().on_timeout(ended_);
  }
}

}  // namespace tensorwire::cluster
