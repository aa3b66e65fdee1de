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
class Pulse {
 public:
  /// Both calls come from the pulse's thread, and must not block.
  class Heart {
   public:
    virtual void beat() noexcept = 0;
    /// The peer has ended its output, so all that it sent is in this host.
    virtual void send_receipt() noexcept = 0;

   protected:
    ~Heart() = default;
  };

  Pulse() = default;
  ~Pulse();
  Pulse(const Pulse&) = delete;
  Pulse& operator=(const Pulse&) = delete;

  Status open();
  /// Beats at this interval, or never if that is zero. Starts the thread, the first time.
  Status add(Heart& heart, const Fd& socket, Duration interval, bool gives_receipts);
  /// On return, it is not being called.
  void remove(Heart& heart) noexcept;

 private:
  struct Rhythm {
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
  std::unordered_map<Heart*, Rhythm> hearts_;
  TimePoint wake_at_ = never;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tensorwire::detail
