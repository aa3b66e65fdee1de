#include "inbox.h"

#include <algorithm>

#include "core/session/access.h"

namespace tensorwire::python {
namespace {

/// A message that has begun to arrive gets at least this long, so that polling with a short
/// time-out yields it. A deadline that hits a transfer into the caller's memory drops it.
constexpr std::chrono::seconds least_transfer_time{1};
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

/// Whether a read that failed has left its descriptor unanswered.
bool leaves_descriptor(const Status& status) {
  const Code code = status.code();
  const bool expired = code == Code::timed_out || code == Code::cancelled;
  return code == Code::invalid_argument || code == Code::invalid_device ||
         (expired && status.message().ends_with(" before it began"));
}

bool is_withdrawal(const Status& status) {
  return status.code() == Code::cancelled &&
         status.message().find("withdrawn") != std::string::npos;
}

std::size_t bytes_in(const std::vector<Array>& arrays) {
  std::size_t total = 0;
  for (const Array& array : arrays) {
    total += array.nbytes;
  }
  return total;
}

Deadline transfer_deadline(Deadline deadline) {
  return deadline.never() ? deadline
                          : Deadline(std::max(deadline.time(), Clock::now() + least_transfer_time));
}

bool all_on_host(const std::vector<Array>& arrays) {
  return std::all_of(arrays.begin(), arrays.end(),
                     [](const Array& array) { return array.device == Device{}; });
}

void copy_all(const std::vector<Array>& from, const std::vector<Array>& to) {
  const Unlocked unlocked;
  for (std::size_t i = 0; i < from.size(); ++i) {
    std::copy_n(from[i].data, from[i].nbytes, to[i].data);
  }
}

}  // namespace

class Inbox::Turn {
 public:
  Turn(Inbox& inbox, Deadline deadline) : inbox_(inbox) {
    if (!inbox.try_take_turn() &&
        !wait_in_slices(deadline, [&](Deadline until) { return inbox.take_turn_by(until); })) {
      fail(Code::timed_out, "timed out behind another call that receives from this pipe");
    }
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { inbox_.end_turn(); }

 private:
  Inbox& inbox_;
};

Inbox::Inbox(Pipe pipe, std::size_t max_message_bytes)
    : pipe_(std::move(pipe)), max_message_bytes_(max_message_bytes) {}

Inbox::~Inbox() {
  if (forks_ != fork_count()) {
    static_cast<void>(turn_changed_.release());
  }
  // Python may hold an operation for longer than its memory lasts. One that began as a blocking
  // read has no stop token, so only the pipe's end can stop it.
  for (const Incoming& message : line_) {
    if (message.read != nullptr && message.read->is_under_way()) {
      without_gil([this] { pipe_.abort(); });
      message.read->stop();
    }
  }
}

void Inbox::check_process() const {
  if (forks_ != fork_count()) [[unlikely]] {
    refuse("this Pipe was inherited by fork; make a Context and a pipe in this process");
  }
}

bool Inbox::try_take_turn(bool reserved) {
  check_process();
  const std::lock_guard lock(turn_mutex_);
  return (reserved || reservations_ == 0) && !std::exchange(turn_is_taken_, true);
}

bool Inbox::take_turn_by(Deadline deadline) {
  std::unique_lock lock(turn_mutex_);
  const auto take = [&] { return reservations_ == 0 && !std::exchange(turn_is_taken_, true); };
  if (deadline.never()) {
    turn_changed_->wait(lock, take);
    return true;
  }
  return turn_changed_->wait_until(lock, deadline.time(), take);
}

void Inbox::end_turn() noexcept {
  const std::lock_guard lock(turn_mutex_);
  turn_is_taken_ = false;
  turn_changed_->notify_one();
}

void Inbox::reserve_turns(int count) {
  check_process();
  const std::lock_guard lock(turn_mutex_);
  reservations_ += count;
  turn_changed_->notify_one();
}

std::optional<double> Inbox::transfer_time(Timeout timeout) {
  const std::optional<double> left = seconds_of(timeout);
  return left ? std::max<double>(*left, least_transfer_time.count()) : left;
}

bool Inbox::has_message() {
  while (!line_.empty()) {
    const Incoming& first = line_.front();
    if (is_first_known() || first.read == nullptr || first.read->is_under_way() ||
        !is_withdrawal(first.read->status())) {
      return true;
    }
    take_first();
  }
  return false;
}

/// Freeing its arrays may let another thread run, which must not find the line half changed.
Inbox::Incoming Inbox::take_first() {
  Incoming first = std::move(line_.front());
  line_.pop_front();
  selected_ = false;
  return first;
}

std::shared_ptr<Operation> Inbox::first_read() const noexcept {
  return line_.empty() ? nullptr : line_.front().read;
}

void Inbox::await_descriptor(Deadline deadline) {
  if (has_message()) {
    return;
  }
  Descriptor arrived;
  Status status;
  wait_in_slices(deadline, [&](Deadline until) {
    Result<Descriptor> descriptor = pipe_.read_descriptor({until});
    status = descriptor.status();
    if (descriptor) {
      arrived = std::move(*descriptor);
    } else if (until.time() != deadline.time() && status.code() == Code::timed_out) {
      ++unseen_errors_;
      return false;
    }
    return true;
  });
  check(status);
  line_.push_back({std::move(arrived)});
}

void Inbox::await_read(Deadline deadline) {
  if (!line_.front().read->wait(deadline)) {
    fail(Code::timed_out, "timed out while the message was still arriving; a later call gets it");
  }
}

void Inbox::note_failed_read(const Status& status) {
  if (leaves_descriptor(status)) {
    line_.front().read.reset();
    line_.front().landing.clear();
  } else {
    take_first();
  }
}

Descriptor Inbox::show() {
  line_.front().shown = true;
  return line_.front().descriptor;
}

Descriptor Inbox::peek(Timeout timeout) {
  const Deadline deadline = deadline_after(timeout);
  const Turn turn(*this, deadline);
  await_descriptor(deadline);
  return show();
}

Received Inbox::receive(nb::handle into, Timeout timeout) {
  const Deadline deadline = deadline_after(timeout);
  const Turn turn(*this, deadline);
  const auto receive_first = [&] {
    await_descriptor(deadline);
    if (line_.front().read != nullptr) [[unlikely]] {
      await_read(deadline);
      return claim(into);
    }
    return fresh_on(into) ? receive_fresh(into, transfer_deadline(deadline))
                          : receive_into(into, transfer_deadline(deadline));
  };
  for (;;) {
    if (std::optional<Received> message = receive_first()) [[likely]] {
      return *std::move(message);
    }
  }
}

/// Gives the read's status; or nothing once `until` has passed, and it is then the first's `read`.
std::optional<Status> Inbox::read_until(std::vector<Array>& arrays, Deadline until) {
  const std::vector<Buffer> buffers = buffers_of(arrays);
  if (spare_ == nullptr) {
    spare_ = std::make_shared<Operation>();
  }
  std::optional<Status> status = without_gil(
      [&] { return detail::Access::read_or_detach(pipe_, buffers, until, spare_->callback()); });
  if (!status) [[unlikely]] {
    Incoming& first = line_.front();
    first.read = std::move(spare_);
    first.read->note_submitted();
    first.landing = std::move(arrays);
    first.landing_is_callers = false;
  }
  return status;
}

/// The memory is the library's, so the read goes on if the wait for it ends.
std::optional<Received> Inbox::receive_fresh(nb::handle into, Deadline deadline) {
  std::vector<Array> arrays =
      make_room(line_.front().descriptor.tensors(), into, max_message_bytes_);
  const Deadline until =
      on_main_thread() ? std::min(deadline.time(), Clock::now() + slice_length) : deadline;
  if (const std::optional<Status> status = read_until(arrays, until)) [[likely]] {
    return finish(*status, std::move(arrays));
  }
  run_signal_handlers();
  await_read(deadline);
  return claim(into);
}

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

std::optional<Received> Inbox::receive_into(nb::handle into, Deadline deadline) {
  Incoming& first = line_.front();
  std::vector<Array> arrays = borrow_for(first.descriptor.tensors(), into, max_message_bytes_);
  const std::vector<Buffer> buffers = buffers_of(arrays);
  std::shared_ptr<Operation> interrupted;
  // Set here too, since a signal's handler may raise after the blocking form has failed.
  Status status;
  const auto read = [&](auto&&... rest) {
    if constexpr (sizeof...(rest) == 1) {
      return status = pipe_.read(buffers, rest...);
    } else {
      pipe_.read(buffers, std::forward<decltype(rest)>(rest)...);
    }
  };
  try {
    status = transfer(deadline, pace_of(arrays), read, &interrupted);
  } catch (const nb::python_error&) {
    if (interrupted != nullptr) {
      first.read = std::move(interrupted);
      first.landing = std::move(arrays);
      first.landing_is_callers = true;
      leave_read();
    } else if (!status) {
      note_failed_read(status);
    }
    throw;
  }
  return finish(status, std::move(arrays));
}

std::optional<Received> Inbox::finish(const Status& status, std::vector<Array> arrays) {
  if (status) [[likely]] {
    return Received(take_first().descriptor, std::move(arrays));
  }
  const bool skipped = is_withdrawal(status) && !is_first_known();
  note_failed_read(status);
  if (!skipped) {
    check(status);
  }
  return std::nullopt;
}

void Inbox::discard(Timeout timeout) {
  const Deadline deadline = deadline_after(timeout);
  const Turn turn(*this, deadline);
  await_descriptor(deadline);
  if (line_.front().read != nullptr) {
    await_read(deadline);
  }
  drop();
}

void Inbox::drop() {
  const Incoming first = take_first();
  if (first.read == nullptr || leaves_descriptor(first.read->status())) {
    check(without_gil([this] { return pipe_.discard(); }));
  } else if (!is_withdrawal(first.read->status())) {
    check(first.read->status());
  }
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

std::optional<Received> Inbox::claim(nb::handle into) {
  Incoming& first = line_.front();
  const Status status = first.read->status();
  const std::optional<Device> fresh = fresh_on(into);
  if (status && !first.landing_is_callers && count_leaves(first.descriptor.tensors()) != 0) {
    if (const Device landed = first.landing.front().device; landed != fresh.value_or(Device{})) {
      refuse("an earlier call has received this message on " + to_string(landed) +
             "; take it with device=\"" + to_string(landed) + "\"");
    }
  }
  if (!status || first.landing_is_callers || fresh) {
    return finish(status, std::move(first.landing));
  }
  std::vector<Array> arrays = borrow_for(first.descriptor.tensors(), into, max_message_bytes_);
  if (!all_on_host(arrays)) {
    refuse("an earlier call has received this message on the host; take it without `into`");
  }
  copy_all(first.landing, arrays);
  return finish(status, std::move(arrays));
}

void Inbox::leave_read() {
  if (first_read() == nullptr || !line_.front().landing_is_callers) {
    return;
  }
  Incoming& first = line_.front();
  first.read->stop();
  if (const Status status = first.read->status(); !status) {
    note_failed_read(status);
    return;
  }
  // The read won the race. Its message is kept if it can be copied, and is otherwise dropped, as it
  // would have been a moment sooner.
  const std::vector<Array> filled = std::exchange(first.landing, {});
  try {
    if (all_on_host(filled)) {
      first.landing = allocate_for(first.descriptor.tensors(), SIZE_MAX);
      copy_all(filled, first.landing);
      first.landing_is_callers = false;
    }
  } catch (const std::exception&) {
    first.landing.clear();
  }
  if (first.landing_is_callers) {
    take_first();
  }
}

}  // namespace tensorwire::python
