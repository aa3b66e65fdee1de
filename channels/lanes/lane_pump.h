#pragma once

#include <mutex>
#include <vector>

#include "channels/fetch_range.h"
#include "core/loop/reactor.h"
#include "platform/tls.h"
#include "platform/workers.h"
#include "transport/shared/ring_queue.h"

namespace tensorwire::detail {

/// Moves the bytes of one lane: in each direction, the stripes that were pulled on it, in their
/// order. A worker does that, or else the loop. All other calls are the loop's, which alone looks
/// at a transfer.
///
/// A worker touches a caller's memory only during a *step*, which never waits. A call that takes
/// memory away from it lets the step end first.
class LanePump final : public Workers::Job, public std::enable_shared_from_this<LanePump> {
 public:
  /// For the loop alone, until `hand_to`; but its descriptor stays as it is.
  Connected socket;

  /// Gives whether workers take the steps from now on. They ring the bell when there is news.
  bool hand_to(Workers& workers, std::shared_ptr<const Bell> bell);
  /// Moves a bounded amount each way, and gives whether more could move at once.
  bool step() noexcept;
  /// What the next step waits for.
  [[nodiscard]] Events wanted() noexcept;
  /// The `errno` that ended it, or 0 if the far end closed it.
  [[nodiscard]] std::optional<int> failure() noexcept;
  /// No step follows.
  void close() noexcept;

  /// `from` is null for zeros.
  void owe(std::uint64_t handle, const std::byte* from, std::size_t length);
  /// Zeros take the place of that source, but wait for `allow_zeros`. Gives whether any was unsent.
  bool withdraw(std::uint64_t handle, bool allows_zeros) noexcept;
  void allow_zeros(bool allowed) noexcept;
  /// The handle of the oldest stripe, if that has been sent. With `surely`, it counts even if the
  /// step that sent it has yet to end. After `close`, all count.
  std::optional<std::uint64_t> take_sent(bool surely) noexcept;
  [[nodiscard]] std::size_t owed() noexcept;

  /// After this, the next `expect` cannot throw.
  void make_room();
  void expect(const FetchRange& stripe);
  /// What is still to come for abandoned targets goes into a bin.
  void drop_abandoned() noexcept;
  /// What has landed of the oldest stripe, if anything. After `close`, all of it, landed or not.
  std::optional<FetchRange> take_received() noexcept;

  /// These two count until they have been taken.
  [[nodiscard]] std::size_t expected() const noexcept { return in_.size(); }
  [[nodiscard]] std::size_t expected_bytes() const noexcept { return expected_bytes_; }

 private:
  struct Stripe {
    /// What one system call moves: up to `room` bytes, which are `filler`'s if `next` is null.
    [[nodiscard]] iovec part(std::size_t room, Bytes filler) const noexcept;
    /// Gives whether that was the last of it.
    bool advance(std::size_t count) noexcept;

    /// Null for zeros, or for the bin.
    std::byte* next = nullptr;
    std::size_t left = 0;
    std::uint64_t handle = 0;
    /// All of it that has not been taken.
    FetchRange range{};
    const void* target = nullptr;
  };

  void run() noexcept override;
  bool send() noexcept;
  bool receive() noexcept;
  /// These three need `mutex_`. The first takes a system call's outcome, and gives the bytes moved.
  std::size_t count_of(ssize_t outcome, int number) noexcept;
  [[nodiscard]] Events wanted_now() noexcept;
  void arm() noexcept;

  /// Held for a step. It is taken first.
  std::mutex stepping_;
  std::mutex mutex_;
  RingQueue<Stripe> out_;
  RingQueue<Stripe> in_;
  /// How many at the front of each are done.
  std::size_t sent_ = 0;
  std::size_t received_ = 0;
  std::size_t expected_bytes_ = 0;
  bool allows_zeros_ = true;
  bool is_closed_ = false;
  std::optional<int> failure_;

  Workers* workers_ = nullptr;
  std::shared_ptr<const Bell> bell_;
  Events armed_;
  bool is_running_ = false;
  bool may_hold_input_ = false;
  bool has_news_ = false;
  std::size_t untold_bytes_ = 0;
  TimePoint told_at_{};
};

}  // namespace tensorwire::detail
