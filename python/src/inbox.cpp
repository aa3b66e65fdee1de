#include "inbox.h"

#include <algorithm>

#include "core/session/access.h"

namespace tensorwire::python {
namespace {

/// A message that has begun to arrive gets at least this long, so that polling with a short
/// time-out yields it. A deadline that hits a transfer into the caller's memory fails the pipe.
constexpr std::chrono::seconds least_transfer_time{1};

Deadline transfer_deadline(Deadline deadline) {
  return deadline.never() ? deadline
                          : Deadline(std::max(deadline.time(), Clock::now() + least_transfer_time));
}

std::vector<Buffer> buffers_of(const std::vector<Array>& arrays) {
  std::vector<Buffer> buffers;
  buffers.reserve(arrays.size());
  for (const Array& array : arrays) {
    buffers.push_back({array.data, array.nbytes, array.device});
  }
  return buffers;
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

bool take_by(sem_t& semaphore, Deadline deadline) {
  const std::chrono::nanoseconds time = deadline.time().time_since_epoch();
  const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
  const timespec until{seconds.count(), (time - seconds).count()};
  while (::sem_clockwait(&semaphore, CLOCK_MONOTONIC, &until) != 0) {
    if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

}  // namespace

class Inbox::Turn {
 public:
  Turn(Inbox& inbox, Deadline deadline) : inbox_(inbox) {
    if (!inbox.try_take_turn() &&
        !wait_in_slices(deadline, [&](Deadline until) { return take_by(inbox.turn_, until); })) {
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
    : pipe_(std::move(pipe)), max_message_bytes_(max_message_bytes) {
  ::sem_init(&turn_, 0, 1);
}

Inbox::~Inbox() {
  // Python may hold the operation for longer than its memory lasts.
  if (read_ != nullptr && read_->is_under_way()) {
    without_gil([this] { pipe_.abort(); });
    read_->stop();
  }
  ::sem_destroy(&turn_);
}

void Inbox::check_process() const {
  if (forks_ != fork_count()) [[unlikely]] {
    refuse("this Pipe was inherited by fork; make a Context and a pipe in this process");
  }
}

bool Inbox::try_take_turn() {
  check_process();
  return ::sem_trywait(&turn_) == 0;
}

std::optional<double> Inbox::transfer_time(Timeout timeout) {
  const std::optional<double> left = seconds_of(timeout);
  return left ? std::max<double>(*left, least_transfer_time.count()) : left;
}

void Inbox::await_descriptor(Deadline deadline) {
  if (next_) {
    return;
  }
  Status status;
  wait_in_slices(deadline, [&](Deadline until) {
    Result<Descriptor> descriptor = pipe_.read_descriptor({until});
    status = descriptor.status();
    if (descriptor) {
      next_ = std::move(*descriptor);
    } else if (until.time() != deadline.time() && status.code() == Code::timed_out) {
      ++slices_;
      return false;
    }
    return true;
  });
  check(status);
}

void Inbox::await_read(Deadline deadline) {
  if (!read_->wait(deadline)) {
    fail(Code::timed_out, "timed out while the message was still arriving; a later call gets it");
  }
}

void Inbox::note_failed_read(const Status& status) {
  // The descriptor is still unanswered after a refusal, and after an expiry that has left the pipe
  // open or closed in good order.
  const Code code = status.code();
  const Code end = pipe_.status().code();
  const bool refused = code == Code::invalid_argument || code == Code::invalid_device;
  const bool expired = code == Code::timed_out || code == Code::cancelled;
  if (!refused && !(expired && (end == Code::ok || end == Code::closed))) {
    next_.reset();
  }
}

Descriptor Inbox::peek(Timeout timeout) {
  const Deadline deadline = deadline_after(timeout);
  const Turn turn(*this, deadline);
  await_descriptor(deadline);
  return *next_;
}

Received Inbox::receive(nb::handle into, Timeout timeout) {
  const Deadline deadline = deadline_after(timeout);
  const Turn turn(*this, deadline);
  if (read_ != nullptr) [[unlikely]] {
    await_read(deadline);
    return claim(into);
  }
  await_descriptor(deadline);
  return into.is_none() ? receive_fresh(transfer_deadline(deadline))
                        : receive_into(into, transfer_deadline(deadline));
}

/// The memory is the library's, so the read goes on if the wait for it ends.
Received Inbox::receive_fresh(Deadline deadline) {
  std::vector<Array> arrays = allocate_for(*next_, max_message_bytes_);
  const std::vector<Buffer> buffers = buffers_of(arrays);
  if (spare_ == nullptr) {
    spare_ = std::make_shared<Operation>();
  }
  const Deadline until =
      on_main_thread() ? std::min(deadline.time(), Clock::now() + slice_length) : deadline;
  const std::optional<Status> status = without_gil(
      [&] { return detail::Access::read_or_detach(pipe_, buffers, until, spare_->callback()); });
  if (status) [[likely]] {
    return finish(*status, std::move(arrays));
  }
  read_ = std::move(spare_);
  read_->note_submitted();
  landing_ = std::move(arrays);
  landing_is_callers_ = false;
  run_signal_handlers();
  await_read(deadline);
  return claim(nb::none());
}

Received Inbox::receive_into(nb::handle into, Deadline deadline) {
  std::vector<Array> arrays = borrow_for(*next_, into);
  const std::vector<Buffer> buffers = buffers_of(arrays);
  std::shared_ptr<Operation> interrupted;
  Status status;
  try {
    status = transfer(
        deadline, pace_of(arrays),
        [&](auto&&... rest) { return pipe_.read(buffers, std::forward<decltype(rest)>(rest)...); },
        &interrupted);
  } catch (const nb::python_error&) {
    if (interrupted != nullptr) {
      read_ = std::move(interrupted);
      landing_ = std::move(arrays);
      landing_is_callers_ = true;
      leave_read();
    }
    throw;
  }
  return finish(status, std::move(arrays));
}

Received Inbox::finish(const Status& status, std::vector<Array> arrays) {
  if (!status) [[unlikely]] {
    note_failed_read(status);
    check(status);
  }
  return {*std::exchange(next_, std::nullopt), std::move(arrays)};
}

void Inbox::discard(Timeout timeout) {
  const Deadline deadline = deadline_after(timeout);
  const Turn turn(*this, deadline);
  await_descriptor(deadline);
  if (read_ != nullptr) {
    await_read(deadline);
  }
  drop();
}

void Inbox::drop() {
  next_.reset();
  if (const auto read = std::exchange(read_, nullptr)) {
    landing_.clear();
    check(read->status());
  } else {
    check(without_gil([this] { return pipe_.discard(); }));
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
    next_ = peek.descriptor();
  }
}

std::shared_ptr<Operation> Inbox::start_read(nb::handle into, Timeout timeout) {
  const Deadline deadline =
      into.is_none() ? Deadline() : transfer_deadline(deadline_after(timeout));
  std::vector<Array> arrays =
      into.is_none() ? allocate_for(*next_, max_message_bytes_) : borrow_for(*next_, into);
  const std::vector<Buffer> buffers = buffers_of(arrays);
  read_ = Operation::start(deadline, [&](auto callback, const CallOptions& options) {
    const Unlocked unlocked;
    pipe_.read(buffers, std::move(callback), options);
  });
  landing_ = std::move(arrays);
  landing_is_callers_ = !into.is_none();
  return read_;
}

Received Inbox::claim(nb::handle into) {
  if (const Status status = read_->status(); !status) {
    read_.reset();
    landing_.clear();
    note_failed_read(status);
    check(status);
  }
  if (!landing_is_callers_ && !into.is_none()) {
    std::vector<Array> arrays = borrow_for(*next_, into);
    if (!all_on_host(arrays)) {
      refuse("an earlier call has received this message on the host; take it without `into`");
    }
    copy_all(landing_, arrays);
    landing_ = std::move(arrays);
  }
  read_.reset();
  return {*std::exchange(next_, std::nullopt), std::exchange(landing_, {})};
}

void Inbox::leave_read() {
  if (read_ == nullptr || !landing_is_callers_) {
    return;
  }
  read_->stop();
  std::shared_ptr<Operation> read = std::exchange(read_, nullptr);
  const std::vector<Array> filled = std::exchange(landing_, {});
  if (!read->status()) {
    note_failed_read(read->status());
    return;
  }
  // The read won the race. Its message is kept; or else the pipe fails, so that none goes missing.
  try {
    if (all_on_host(filled)) {
      landing_ = allocate_for(*next_, SIZE_MAX);
      copy_all(filled, landing_);
      landing_is_callers_ = false;
      read_ = std::move(read);
    }
  } catch (const std::exception&) {
    landing_.clear();
  }
  if (read_ == nullptr) {
    next_.reset();
    pipe_.abort();
  }
}

}  // namespace tensorwire::python
