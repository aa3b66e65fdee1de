#pragma once

#include <semaphore.h>

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "message.h"
#include "operation.h"

namespace tensorwire::python {

/// The receiving side of a pipe. The library's `read` answers the oldest descriptor, whoever asked
/// for it, so callers take turns. A message that a caller leaves unclaimed waits for the next.
class Inbox {
 public:
  Inbox(Pipe pipe, std::size_t max_message_bytes);
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox();

  Descriptor peek(Timeout timeout);
  Received receive(nb::handle into, Timeout timeout);
  void discard(Timeout timeout);

  /// The steps of those calls, for coroutines. All but the first need the turn.
  bool try_take_turn();
  void end_turn() noexcept { ::sem_post(&turn_); }
  [[nodiscard]] const std::optional<Descriptor>& next() const noexcept { return next_; }
  std::shared_ptr<Operation> start_peek(Timeout timeout);
  void finish_peek(const Operation& peek);
  /// The read of `next()` that an earlier caller left, or null.
  [[nodiscard]] const std::shared_ptr<Operation>& unclaimed_read() const noexcept { return read_; }
  std::shared_ptr<Operation> start_read(nb::handle into, Timeout timeout);
  /// Needs the read to have ended.
  Received claim(nb::handle into);
  /// Gives the caller's buffers back. A read into the pool's memory goes on.
  void leave_read();
  void drop();

  /// Raises in a forked child, where the turn and the read may belong to threads that it lacks.
  void check_process() const;
  /// How long `recv` waits for a message that has begun to arrive, given the seconds that are left.
  static std::optional<double> transfer_time(Timeout timeout);

  /// Time-outs that the library has counted as errors, but that only ended a slice of a wait.
  [[nodiscard]] std::uint64_t slices() const noexcept { return slices_; }

 private:
  class Turn;
  void await_descriptor(Deadline deadline);
  void await_read(Deadline deadline);
  Received receive_into(nb::handle into, Deadline deadline);
  Received receive_fresh(Deadline deadline);
  Received finish(const Status& status, std::vector<Array> arrays);
  void note_failed_read(const Status& status);

  const Pipe pipe_;
  const std::size_t max_message_bytes_;
  const unsigned forks_ = fork_count();
  sem_t turn_{};
  std::atomic<std::uint64_t> slices_ = 0;
  std::optional<Descriptor> next_;
  /// What `read_` fills, and whether that is the caller's memory.
  std::vector<Array> landing_;
  bool landing_is_callers_ = false;
  std::shared_ptr<Operation> read_;
  /// It becomes `read_` if a blocking read into fresh memory outlasts its caller's wait.
  std::shared_ptr<Operation> spare_;
};

}  // namespace tensorwire::python
