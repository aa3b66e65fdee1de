#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "platform/epoll_set.h"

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
    virtual void on_input_end() noexcept = 0;

   protected:
    ~Target() = default;
  };

  Heartbeat() = default;
  ~Heartbeat();
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;

  Status open() { return events_.open(); }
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

  void run() noexcept;
  void send_receipts() noexcept;
  void send_beats(std::unique_lock<std::mutex>& lock) noexcept;
  std::unique_lock<std::mutex> lock_ahead_of_beats() noexcept;

  std::mutex mutex_;
  /// For the mutex, in `add` or `remove`.
  std::atomic<int> waiting_ = 0;
  /// Its alarm is the next beat, and its members the sockets whose input has yet to end.
  EpollSet events_;
  std::map<Target*, Schedule> targets_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tensorwire::detail
