#include "inbox.h"

#include <algorithm>

#include "core/session/access.h"

namespace tensorwire::python {
namespace {

/// A message that has begun to arrive gets at least this long, so that polling with a short
/// time-out yields it. A deadline that hits a transfer into the caller's memory drops it.
constexpr std::chrono::seconds least_transfer_time{1};

bool is_withdrawal(const Status& status) {
  return status.code() == Code::cancelled &&
         status.message().find("withdrawn") != std::string::npos;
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

Deadline Inbox::transfer_deadline(Deadline deadline) {
  return deadline.never() ? deadline
                          : Deadline(std::max(deadline.time(), Clock::now() + least_transfer_time));
}

bool Inbox::leaves_descriptor(const Status& status) {
  const Code code = status.code();
  const bool expired = code == Code::timed_out || code == Code::cancelled;
  return code == Code::invalid_argument || code == Code::invalid_device ||
         (expired && status.message().ends_with(" before it began"));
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
