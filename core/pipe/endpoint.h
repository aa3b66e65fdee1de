#pragma once

#include <mutex>
#include <optional>
#include <string_view>

#include "core/pipe/request.h"

namespace tensorwire::detail {

class ContextCore;

/// One look at the times that an endpoint keeps, other than its calls' deadlines.
class TimerScan {
 public:
  explicit TimerScan(TimePoint now) noexcept : now_(now) {}

  [[nodiscard]] TimePoint now() const noexcept { return now_; }
  bool passed(TimePoint time) noexcept {
    next_ = time > now_ ? std::min(next_, time) : next_;
    return time <= now_;
  }
  /// The earliest time seen that is still to come.
  [[nodiscard]] TimePoint next() const noexcept { return next_; }

 private:
  TimePoint now_;
  TimePoint next_ = never;
};

/// What pipes, listeners, selectors and executors share: the life of their requests, and their own.
/// An endpoint deletes itself once its handle has gone, it has finished, and its last callback has
/// fired. Unless marked, calls come from the loop's holder.
class Endpoint {
 public:
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  virtual ~Endpoint() = default;

  [[nodiscard]] ContextCore& context() const noexcept { return context_; }

  /// Takes the memory that it will need for deadlines. Without this, it must finish at once.
  void make_timer();
  [[gnu::noinline]] void start(Request& request) noexcept;
  /// In place of `start`, for a request whose work is done already.
  void end_at_once(Request& request) noexcept {
    admit(request);
    queue_delivery(request);
  }
  void deliver(Request& request) noexcept;
  /// Has `check_times` called at `time`, if not before.
  void scan_at(TimePoint time) noexcept {
    if (time < next_scan_) {
      set_timer(time);
    }
  }
  /// From now on its callbacks are *eager*: see `Loop::call_eagerly`.
  void make_eager() noexcept { eager_ = true; }
  /// From any thread: a stop has been requested. `check_times` is called too.
  void note_stop(Request* request) noexcept;
  /// From any thread: the last handle has gone.
  void drop() noexcept;
  /// From any thread: has `cut_off` called.
  void request_cut_off() noexcept;

  /// Closes it, by force if that takes until `deadline`.
  virtual void shut_down(TimePoint deadline) noexcept = 0;
  virtual void forget(const RegionMemory& /*region*/) noexcept {}

 protected:
  using Requests = List<Request, IsPending>;

  /// With `urgent`, the loop is never left unattended while a callback is owed.
  Endpoint(ContextCore& context, bool urgent) noexcept;

  /// Must lead to `end_request`, now or later, also if the status is an error already.
  virtual void begin(Request& request) noexcept = 0;
  /// Takes in what has arrived. That counts, however late the loop comes to look at a deadline.
  virtual void catch_up() noexcept {}
  /// The request's deadline or stop request has come. If it does not end, this is called once more,
  /// after `give_up_time`.
  virtual void give_up(Request& request, Code code) noexcept = 0;
  /// Does what has become due, and shows `scan` every other time that matters.
  virtual void check_times(TimerScan& /*scan*/) noexcept {}
  /// Ends it without waiting, as the user has asked.
  virtual void cut_off() noexcept = 0;
  virtual void on_last_handle_gone() noexcept {}
  /// The caller of a `read_descriptor` is about to have its descriptor.
  virtual void note_shown() noexcept {}
  virtual void callback_threw(OpKind kind, std::string_view what) noexcept = 0;

  /// Those that have not ended, oldest first.
  [[nodiscard]] const Requests& pending_requests() const noexcept { return pending_; }
  /// Whether any has yet to be delivered.
  [[nodiscard]] bool has_requests() const noexcept { return requests_ != 0; }
  void end_request(Request& request) noexcept;
  /// Lets a blocked caller go. Its request goes on, and ends in `Outcome::rest`.
  void detach(Request& request) noexcept;
  /// It holds no socket, and every later request ends at once.
  void note_finished() noexcept;
  void on_dropped() noexcept;
  template <typename Argument>
  void call_back(OpKind kind, Callback<Argument>& callback, Argument&& argument) noexcept {
    try {
      callback(std::forward<Argument>(argument));
    } catch (...) {
      report_exception(kind);
    }
    loop_.count_callback();
    // What it captured goes here, where its destructors may call the library.
    callback = nullptr;
  }

  Loop& loop_;

 private:
  void admit(Request& request) noexcept {
    ++requests_;
    request.owed = urgent_ && request.outcome == nullptr && !is_eager(request);
    loop_.owe(request.owed ? 1 : 0);
  }
  /// The callback of an executor's `run` is its user's, and so an ordinary one.
  [[nodiscard]] bool is_eager(const Request& request) const noexcept {
    return eager_ && (request.kind != OpKind::run || !request.on_status);
  }
  /// A blocked thread goes on only when the round ends, after its bytes have been flushed.
  void queue_delivery(Request& request) noexcept {
    request.ended = true;
    if (request.on_status || request.on_descriptor || request.on_pipe) {
      is_eager(request) ? loop_.call_eagerly(request) : loop_.call(request);
    } else {
      loop_.defer(request);
    }
  }
  void watch(Request& request) noexcept;
  void forget_stop(Request& request) noexcept;
  void expire(Request& request, Code code) noexcept;
  /// Inside the handler for what a callback threw.
  [[gnu::noinline]] void report_exception(OpKind kind) noexcept;
  [[gnu::noinline]] void deliver_otherwise(Request& request) noexcept;
  void set_timer(TimePoint time) noexcept;
  void scan_now() noexcept;
  void on_stops() noexcept;
  [[gnu::noinline]] void end_if_unused() noexcept;
  void on_unused() noexcept;

  ContextCore& context_;
  const bool urgent_;
  bool eager_ = false;
  bool dropped_ = false;
  bool finished_ = false;
  bool unused_ = false;
  std::size_t requests_ = 0;
  Requests pending_;
  /// Of every bounded request that is pending, even if that is `never`.
  Deadlines deadlines_;
  TimePoint next_scan_ = never;
  std::optional<Timer> timer_;
  std::mutex stopped_mutex_;
  List<Request, IsStopped> stopped_;
  RequestedTask<Endpoint, &Endpoint::on_stops> stops_task_{*this};
  RequestedTask<Endpoint, &Endpoint::cut_off> cut_off_task_{*this};
  MemberTask<Endpoint, &Endpoint::on_dropped> drop_task_{*this};
  MemberTask<Endpoint, &Endpoint::on_unused> unused_task_{*this};
};

/// How long a call that has been given up may wait for the peer's word, or for a device. It
/// outlasts a round trip between continents.
inline constexpr Duration give_up_time = std::chrono::milliseconds(500);
/// How long `close` may take where the caller gives no deadline.
inline constexpr Duration default_close_time = std::chrono::seconds(30);

}  // namespace tensorwire::detail
