#pragma once

#include <mutex>
#include <thread>
#include <unordered_map>

#include "platform/clock.h"
#include "platform/fd.h"
#include "tensorwire/status.h"

namespace tensorwire::detail {

/// The thread that sends a context's heartbeats, and the receipts for closing peers. The loop
/// cannot: a callback may hold it for long, and in poll mode nobody turns it while the program
/// computes.
class Heartbeat {
 public:
  /// Both calls come from the heartbeat thread, and must not block.
  class Target {
   public:
    virtual void beat() noexcept = 0;
    /// The peer has ended its output, so all that it sent is in this host.
    virtual void send_receipt() noexcept = 0;

   protected:
    ~Target() = default;
  };

  Heartbeat() = default;
  ~Heartbeat();
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;

  Status open();
  /// Beats at this interval, or never if that is zero. Starts the thread, the first time.
  Status add(Target& target, const Fd& socket, Duration interval, bool gives_receipts);
  /// On return, it is not being called.
  void remove(Target& target) noexcept;

 private:
  struct Schedule {
    Duration interval;
    TimePoint next;
    int socket;
  };

  void wake_at(TimePoint time) noexcept;
  void run() noexcept;
  void send_receipts() noexcept;
  void send_beats() noexcept;

  std::mutex mutex_;
  /// A timerfd, since a wait for a duration would start again after the process had been stopped.
  Fd alarm_;
  /// An epoll set of that, and of each socket until its input ends.
  Fd events_;
  std::unordered_map<Target*, Schedule> targets_;
  TimePoint wake_at_ = never;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tensorwire::detail
