#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <stop_token>

#include "errors.h"
#include "tensorwire/call.h"

// How a call waits: without the GIL, and on the main thread with an ear for signals.

namespace tensorwire::python {

using Clock = Deadline::Clock;
/// Seconds, a `timedelta`, or None for never.
using Timeout = nb::handle;

/// `argument` names it in errors.
std::optional<double> seconds_of(Timeout timeout, const char* argument = "timeout");
Deadline deadline_after(Timeout timeout);

/// Releases the GIL for a scope.
class Unlocked {
 public:
  Unlocked() noexcept : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  PyThreadState* state_;
};

template <typename Function>
auto without_gil(Function function) {
  const Unlocked unlocked;
  return function();
}

/// Call it once, at import.
void watch_main_thread();
/// How many forks lie between the process that imported the module and this one.
unsigned fork_count() noexcept;
/// Whether Python runs signal handlers on this thread.
bool on_main_thread() noexcept;
/// Whether one of the signals that are sent to a job, other than SIGINT, has a handler.
bool handles_other_signals() noexcept;

inline void run_signal_handlers() {
  if (PyErr_CheckSignals() != 0) {
    throw nb::python_error();
  }
}

/// A token that the next Ctrl-C stops, if that is sure to raise KeyboardInterrupt. Empty if the
/// program has a handler of its own, which may not want a transfer stopped, or if there is no
/// thread to make the request. For the main thread.
std::optional<std::stop_token> interrupt_token();

/// The longest that a signal's handler waits to be run. Each slice wakes an idle process.
inline constexpr std::chrono::milliseconds slice_length{100};

/// For a wait that a deadline does no harm. Calls `attempt(until)`, without the GIL, until it gives
/// true or the deadline has passed, and gives its last answer.
template <typename Attempt>
bool wait_in_slices(Deadline deadline, Attempt attempt) {
  if (!on_main_thread()) {
    return without_gil([&] { return attempt(deadline); });
  }
  for (;;) {
    const Deadline until = std::min(deadline.time(), Clock::now() + slice_length);
    if (without_gil([&] { return attempt(until); })) {
      return true;
    }
    if (until.time() == deadline.time()) {
      return false;
    }
    run_signal_handlers();
  }
}

}  // namespace tensorwire::python
