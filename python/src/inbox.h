#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "message.h"
#include "operation.h"

namespace tensorwire::python {

/// The receiving side of a pipe. The library's `read` answers the oldest descriptor, whoever asked
/// for it, so callers take turns, and each is given the first message in line. One that a caller
/// leaves unclaimed waits for the next.
///
/// The holder of the turn may read ahead for the callers behind it, so that the round trips of
/// their messages overlap. Those reads fill the pool's memory, so a caller that gives up loses
/// nothing.
///
/// Each `into` is what `destination` gives.
class Inbox {
 public:
  Inbox(Pipe pipe, std::size_t max_message_bytes);
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox();

  Descriptor peek(Timeout timeout);
  Received receive(nb::handle into, Timeout timeout);
  void discard(Timeout timeout);

  /// The steps of those calls, for coroutines. All but `try_take_turn` and `first_read` need the
  /// turn.
  bool try_take_turn(bool reserved = false);
  void end_turn() noexcept;
  /// While any are reserved, only the calls that they are `reserved` for get the turn.
  void reserve_turns(int count);
  /// A small message that is there, or with `may_wait` comes in a moment. Otherwise it gives
  /// nothing, and the other steps go on from where it stopped.
  std::optional<Received> receive_at_once(nb::handle into, bool may_wait);
  /// Whether a message is in line, after skipping those that were withdrawn unseen.
  bool has_message();
  std::shared_ptr<Operation> start_peek(Timeout timeout);
  void finish_peek(const Operation& peek);
  /// The first message's descriptor, for the user. Its withdrawal is an error from then on.
  Descriptor show();
  /// The read of the first message, or null if none has been started.
  [[nodiscard]] std::shared_ptr<Operation> first_read() const noexcept;
  void start_read(nb::handle into, Timeout timeout);
  /// Needs the first read to have ended. Gives nothing if the message was withdrawn unseen.
  std::optional<Received> claim(nb::handle into);
  /// Gives the caller's buffers back. A read into the pool's memory goes on.
  void leave_read();
  void drop();

  /// The steps of reading ahead. `into` is that of the call whose message comes after those in
  /// line.
  [[nodiscard]] std::size_t length() const noexcept { return line_.size(); }
  bool may_read_ahead(nb::handle into);
  /// As `finish_peek`, for a peek that no user asked for. It stops one that is under way.
  void finish_peek_ahead(Operation& peek);
  /// Reads the last message in line, whose peek has just ended, unless it must wait for its call.
  void read_ahead(nb::handle into);

  /// A selector has said that the next message is there, so skipping it could block the caller.
  void note_selected() noexcept { selected_ = true; }

  /// Raises in a forked child, where the turn and the read may belong to threads that it lacks.
  void check_process() const;
  /// How long `recv` waits for a message that has begun to arrive, given the seconds that are left.
  static std::optional<double> transfer_time(Timeout timeout);

  /// Errors that the library has counted, but that only ended a slice of a wait, or a peek ahead.
  [[nodiscard]] std::uint64_t unseen_errors() const noexcept { return unseen_errors_; }

 private:
  class Turn;

  struct Incoming {
    Descriptor descriptor;
    bool shown = false;
    /// What `read` fills, and whether that is the caller's memory.
    std::vector<Array> landing{};
    bool landing_is_callers = false;
    /// Null while the descriptor is unanswered, and then so are those after it.
    std::shared_ptr<Operation> read{};
  };

  static Deadline transfer_deadline(Deadline deadline);
  /// Whether a read that failed has left its descriptor unanswered.
  static bool leaves_descriptor(const Status& status);

  bool take_turn_by(Deadline deadline);
  bool has_message_soon(bool may_wait);
  std::optional<Status> read_until(std::vector<Array>& arrays, Deadline until);
  void await_descriptor(Deadline deadline);
  void await_read(Deadline deadline);
  std::optional<Received> receive_into(nb::handle into, Deadline deadline);
  std::optional<Received> receive_fresh(nb::handle into, Deadline deadline);
  void submit_read(Incoming& message, std::vector<Array> arrays, Deadline deadline);
  std::optional<Received> finish(const Status& status, std::vector<Array> arrays);
  void note_failed_read(const Status& status);
  [[nodiscard]] bool is_first_known() const noexcept { return selected_ || line_.front().shown; }
  Incoming take_first();
  bool is_over_tcp();

  const Pipe pipe_;
  const std::size_t max_message_bytes_;
  const unsigned forks_ = fork_count();
  std::mutex turn_mutex_;
  /// A forked child must not destroy one on which its parent's threads waited.
  std::unique_ptr<std::condition_variable> turn_changed_ =
      std::make_unique<std::condition_variable>();
  bool turn_is_taken_ = false;
  int reservations_ = 0;
  int wait_backoff_ = 0;
  int waits_to_skip_ = 0;
  std::atomic<std::uint64_t> unseen_errors_ = 0;
  /// The messages whose descriptors the library has given, oldest first. It changes only under the
  /// GIL.
  std::deque<Incoming> line_;
  /// It becomes the first message's read if a blocking one outlasts its caller's wait.
  std::shared_ptr<Operation> spare_;
  bool selected_ = false;
  std::optional<bool> over_tcp_;
};

}  // namespace tensorwire::python
