// The steps of an `Inbox` that only coroutines take: receiving at once, starting a call that is
// awaited, and reading ahead.

#include <algorithm>

#include "inbox.h"

namespace tensorwire::python {
namespace {

/// With the smallest tensors that wait for a read, this many fill 5 GB/s at 50 ms a round trip.
constexpr std::size_t longest_line = 1024;
/// A call with `into` has not asked for the pool's memory, so only this much is read ahead for
/// such.
constexpr std::size_t most_bytes_to_copy = std::size_t{64} << 20;
/// How long a coroutine may block its event loop, to spare two threads' wake-ups; and for how large
/// a message.
constexpr std::chrono::microseconds moment{100};
constexpr std::size_t most_bytes_at_once = std::size_t{64} << 10;
constexpr int most_waits_skipped = 255;

std::size_t bytes_in(const std::vector<Array>& arrays) {
  std::size_t total = 0;
  for (const Array& array : arrays) {
    total += array.nbytes;
  }
  return total;
}

}  // namespace

/// A wait that finds nothing is tried half as often from then on.
bool Inbox::has_message_soon(bool may_wait) {
  if (has_message()) {
    return true;
  }
  const bool waits =
      may_wait && std::exchange(waits_to_skip_, std::max(waits_to_skip_ - 1, 0)) == 0;
  Result<Descriptor> descriptor = without_gil(
      [&] { return pipe_.read_descriptor({waits ? moment : std::chrono::microseconds(0)}); });
  if (waits) {
    waits_to_skip_ = wait_backoff_ =
        descriptor ? 0 : std::min(2 * wait_backoff_ + 1, most_waits_skipped);
  }
  if (descriptor) {
    line_.push_back({*std::move(descriptor)});
  } else if (descriptor.status().code() != Code::closed) {
    ++unseen_errors_;
  }
  return !line_.empty();
}

std::optional<Received> Inbox::receive_at_once(nb::handle into, bool may_wait) {
  if (fresh_on(into).value_or(Device{}) != Device{} || !has_message_soon(may_wait) ||
      line_.front().read != nullptr) {
    return std::nullopt;
  }
  const TensorInfos tensors = line_.front().descriptor.tensors();
  std::size_t bytes = 0;
  for (const TensorInfo& tensor : tensors) {
    bytes += tensor.length;
  }
  if (bytes > std::min(most_bytes_at_once, max_message_bytes_)) {
    return std::nullopt;
  }
  // The pool's memory comes first, so that a read which stalls can be left to go on.
  std::vector<Array> targets =
      into.is_none() ? std::vector<Array>() : make_room(tensors, into, bytes);
  if (!all_on_host(targets)) {
    return std::nullopt;
  }
  std::vector<Array> arrays = allocate_for(tensors, bytes);
  const std::optional<Status> status = read_until(arrays, moment);
  if (status && *status && !into.is_none()) {
    copy_all(arrays, targets);
    arrays.swap(targets);
  }
  return status ? finish(*status, std::move(arrays)) : std::nullopt;
}

std::shared_ptr<Operation> Inbox::start_peek(Timeout timeout) {
  return Operation::start<Result<Descriptor>>(deadline_after(timeout),
                                              [this](auto callback, const CallOptions& options) {
                                                pipe_.read_descriptor(std::move(callback), options);
                                              });
}

void Inbox::finish_peek(const Operation& peek) {
  if (peek.status()) {
    line_.push_back({peek.descriptor()});
  }
}

void Inbox::submit_read(Incoming& message, std::vector<Array> arrays, Deadline deadline) {
  const std::vector<Buffer> buffers = buffers_of(arrays);
  message.read = Operation::start(deadline, [&](auto callback, const CallOptions& options) {
    const Unlocked unlocked;
    pipe_.read(buffers, std::move(callback), options);
  });
  message.landing = std::move(arrays);
}

void Inbox::start_read(nb::handle into, Timeout timeout) {
  Incoming& first = line_.front();
  const std::optional<Device> fresh = fresh_on(into);
  first.landing_is_callers = !fresh;
  if (fresh) {
    submit_read(first, allocate_for(first.descriptor.tensors(), max_message_bytes_, *fresh), {});
  } else {
    const Deadline deadline = transfer_deadline(deadline_after(timeout));
    submit_read(first, borrow_for(first.descriptor.tensors(), into, max_message_bytes_), deadline);
  }
}

bool Inbox::is_over_tcp() {
  if (!over_tcp_) {
    over_tcp_ =
        std::ranges::any_of(without_gil([this] { return pipe_.paths(); }),
                            [](const Path& path) { return path.active && path.name == "tcp"; });
  }
  return *over_tcp_;
}

bool Inbox::may_read_ahead(nb::handle into) {
  // A small message has come whole, so there is no round trip to overlap with.
  if (line_.back().read == nullptr || line_.size() >= longest_line ||
      (line_.size() == 1 && pace_of(line_.front().landing) == Pace::brief)) {
    return false;
  }
  if (fresh_on(into)) {
    return true;
  }
  // On other transports the copy to `into` would cost more than the round trip.
  if (!is_over_tcp()) {
    return false;
  }
  std::size_t pooled = 0;
  for (const Incoming& message : line_) {
    pooled += message.landing_is_callers ? 0 : bytes_in(message.landing);
  }
  return pooled < most_bytes_to_copy;
}

void Inbox::finish_peek_ahead(Operation& peek) {
  peek.stop();
  finish_peek(peek);
  if (!peek.status() && peek.status().code() != Code::closed) {
    ++unseen_errors_;
  }
}

void Inbox::read_ahead(nb::handle into) {
  // A refusal of the read before was reported ahead of this descriptor. After one, a read would
  // answer the wrong descriptor.
  Operation& before = *line_[line_.size() - 2].read;
  if (!before.is_under_way() && leaves_descriptor(before.status())) {
    return;
  }
  Incoming& last = line_.back();
  const std::optional<Device> fresh = fresh_on(into);
  if (!fresh) {
    const std::vector<Array> arrays =
        borrow_for(last.descriptor.tensors(), into, max_message_bytes_);
    if (!all_on_host(arrays) || bytes_in(arrays) > most_bytes_to_copy) {
      return;
    }
  }
  submit_read(last,
              allocate_for(last.descriptor.tensors(), max_message_bytes_, fresh.value_or(Device{})),
              {});
}

}  // namespace tensorwire::python
