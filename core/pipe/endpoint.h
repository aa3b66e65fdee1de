#pragma once

#include <optional>
#include <string_view>

#include "core/pipe/operation.h"

namespace tensorwire::detail {

class ContextCore;

/// What pipes, listeners and selectors share: the life of their operations, and their own. An
/// endpoint deletes itself once its handle has gone, it has finished, and its last callback has
/// fired. Unless marked, calls come from the loop's holder.
class Endpoint {
 public:
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  virtual ~Endpoint() = default;

  [[nodiscard]] ContextCore& context() const noexcept { return context_; }

  /// Takes the memory that it will need for deadlines. Without this, it must finish at once.
  void make_timer();
  void start(Operation& operation) noexcept;
  void deliver(Operation& operation) noexcept;
  /// From any thread: an operation's stop has been requested.
  void request_scan() noexcept;
  /// From any thread: the last handle has gone.
  void drop() noexcept;
  /// From any thread: has `cut_off` called.
  void request_cut_off() noexcept;

  /// Closes it, by force if that takes until `deadline`.
  virtual void shut_down(TimePoint deadline) noexcept = 0;
  virtual void forget(const struct RegionMemory& /*region*/) noexcept {}

 protected:
  /// With `urgent`, the loop is never left unattended while a callback is owed.
  Endpoint(ContextCore& context, bool urgent) noexcept : context_(context), urgent_(urgent) {}

  /// Must lead to `end_operation`, now or later, also if the status is an error already.
  virtual void begin(Operation& operation) noexcept = 0;
  /// Ends the operations that have expired, and shows `scan` every other time that matters.
  virtual void expire(ExpiryScan& scan) noexcept = 0;
  /// Ends it without waiting, as the user has asked.
  virtual void cut_off() noexcept = 0;
  virtual void on_last_handle_gone() noexcept {}
  virtual void note_shown() noexcept {}
  virtual void callback_threw(OpKind kind, std::string_view what) noexcept = 0;

  [[nodiscard]] bool has_operations() const noexcept { return operations_ != 0; }
  void note_submitted() noexcept { ++operations_; }
  void note_delivered() noexcept {
    if (--operations_ == 0 && dropped_) [[unlikely]] {
      end_if_unused();
    }
  }
  /// Inside the handler for what a callback threw.
  void report_exception(OpKind kind) noexcept;
  void end_operation(Operation& operation) noexcept;
  /// Lets a blocked caller go. Its operation goes on, and ends in `Outcome::rest`.
  void detach(Operation& operation) noexcept;
  /// Has `expire` called at `time`, if not before.
  void scan_at(TimePoint time) noexcept {
    if (time < next_scan_) {
      set_timer(time);
    }
  }
  void scan_now() noexcept;
  /// It holds no socket, and every later operation ends at once.
  void note_finished() noexcept;
  void on_dropped() noexcept;

 private:
  void watch(Operation& operation) noexcept;
  void call_back(Operation& operation) noexcept;
  void set_timer(TimePoint time) noexcept;
  void on_scan_requested() noexcept;
  void end_if_unused() noexcept;
  void on_unused() noexcept;

  ContextCore& context_;
  const bool urgent_;
  bool dropped_ = false;
  bool finished_ = false;
  bool unused_ = false;
  std::size_t operations_ = 0;
  TimePoint next_scan_ = never;
  std::optional<Timer> timer_;
  RequestedTask<Endpoint, &Endpoint::on_scan_requested> scan_task_{*this};
  RequestedTask<Endpoint, &Endpoint::cut_off> cut_off_task_{*this};
  MemberTask<Endpoint, &Endpoint::on_dropped> drop_task_{*this};
  MemberTask<Endpoint, &Endpoint::on_unused> unused_task_{*this};
};

/// How long `close` may take where the caller gives no deadline.
inline constexpr Duration default_close_time = std::chrono::seconds(30);

}  // namespace tensorwire::detail
