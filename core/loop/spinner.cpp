#include "core/loop/spinner.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <utility>

#include "platform/wait.h"

namespace tensorwire::detail {
namespace {

using namespace std::chrono_literals;

/// Outlasts a sleeping peer's wake-up (about 35 µs), so that two peers do not sleep by turns.
constexpr Duration spin_limit = 100us;
/// Longer than a round trip on loopback TCP, which a yield would delay.
constexpr Duration yield_interval = 30us;
/// Under the spin's limit, or else one slow yield would be the last, and a shared core go
/// unnoticed.
constexpr Duration longest_yield_interval = 80us;
constexpr int waits_per_yield = 16;
/// A yield that took less than this ran no other thread.
constexpr Duration context_switch = 1200ns;
/// While a core stays shared, that is checked ever less often, up to once in this many yields.
constexpr long most_unchecked_yields = 32;
/// A yield this long went to a thread that uses whole time slices. A sleeper would pre-empt it.
constexpr Duration time_slice = 750us;
constexpr Duration rest_after_time_slice = 20ms;
/// After this many sleeps in a row that no spin would have saved, traffic counts as sparse.
constexpr std::uint32_t sparse_after = 4;

}  // namespace

Spinner::Advice Spinner::consider() noexcept {
  // Not on every turn: a pause lasts a quarter as long as a hop between cores.
  cpu_relax();
  const TimePoint now = Clock::now();
  if (idle_since_ == never) {
    idle_since_ = now;
    next_yield_ = now + std::max(interval_, yield_interval);
  }
  const bool futile = long_sleeps_ >= sparse_after || now < no_spin_until_;
  wary_ = futile || core_is_shared_;
  if (futile || now - idle_since_ > spin_limit) {
    return Advice::sleep;
  }
  const bool due = now >= next_yield_;
  if (due || core_is_shared_) {
    ::sched_yield();
    const TimePoint back = Clock::now();
    core_is_shared_ = back - now > context_switch && others_ran();
    wary_ = core_is_shared_;
    if (back - now > time_slice && core_is_shared_) {
      no_spin_until_ = back + rest_after_time_slice;
    }
    if (due) {
      // Where system calls are slow, they must still take a small share of the wait.
      interval_ = core_is_shared_ ? yield_interval
                                  : std::clamp(waits_per_yield * (back - now), yield_interval,
                                               longest_yield_interval);
      next_yield_ = back + interval_;
    }
  }
  return due ? Advice::check_sockets : Advice::spin;
}

/// On some machines a yield is slow even if it finds nothing else to run, so the kernel is asked.
bool Spinner::others_ran() noexcept {
  if (++unchecked_yields_ < yields_per_check_ && core_is_shared_) {
    return true;
  }
  // Any thread may hold the loop, and each has its own count.
  static thread_local long switches_seen = 0;
  rusage usage{};
  ::getrusage(RUSAGE_THREAD, &usage);
  const long switches = usage.ru_nivcsw - std::exchange(switches_seen, usage.ru_nivcsw);
  const bool ran = 2 * switches >= std::exchange(unchecked_yields_, 0);
  yields_per_check_ =
      ran && core_is_shared_ ? std::min(2 * yields_per_check_, most_unchecked_yields) : 1;
  return ran;
}

void Spinner::woke_after(Duration sleep) noexcept {
  slept_ = true;
  if (sleep <= 2 * spin_limit) {
    long_sleeps_ = 0;
  } else if (long_sleeps_ < sparse_after) {
    ++long_sleeps_;
  }
  wary_ = wary_ || long_sleeps_ >= sparse_after;
}

}  // namespace tensorwire::detail
