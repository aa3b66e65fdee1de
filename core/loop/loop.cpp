#include "core/loop/loop.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace tensorwire::detail {
namespace {

using namespace std::chrono_literals;

/// A run of the reactor takes about 0.5 µs, so a busy loop spends under 1% of its time there.
constexpr Duration check_interval = 100us;
constexpr std::uint32_t turns_per_clock = 16;
/// A poller that was idle this long leaves the polled set, and its next message costs a wake-up.
constexpr Duration pruning_interval = 2ms;
/// Callbacks between two polls. What they write shares packets and system calls.
constexpr int callbacks_per_turn = 64;

}  // namespace

[[gnu::tls_model("initial-exec")]] constinit thread_local Loop* Loop::calling_loop = nullptr;

Loop::~Loop() {
  for (Queue<Task>* queue : {&callbacks_, &eager_, &deferred_}) {
    while (Task* task = queue->pop()) {
      task->abandon();
    }
  }
}

void Loop::enrol(Poller& poller) {
  polled_.reserve(std::bit_ceil(enrolled_ + 1));
  ++enrolled_;
  poller.enrolled_ = true;
  poller.active_ = poller.flush_due_ = false;
}

void Loop::withdraw(Poller& poller) noexcept {
  std::erase(polled_, &poller);
  for (Queue<Poller> rest = std::exchange(unflushed_, {}); !rest.empty();) {
    if (Poller* other = rest.pop(); other != &poller) {
      unflushed_.push(*other);
    }
  }
  enrolled_ -= std::exchange(poller.enrolled_, false) ? 1 : 0;
  poller.active_ = poller.flush_due_ = true;
}

bool Loop::turn(bool run_callbacks) noexcept {
  if (reactor_due_ || ++turns_ % turns_per_clock == 0) {
    check_sockets_if_due(Clock::now());
  }
  bool worked = false;
  // A poller may activate another, so this goes by index.
  for (std::size_t index = 0; index < polled_.size(); ++index) {  // NOLINT(modernize-loop-convert)
    Poller& poller = *polled_[index];
    if (poller.poll()) {
      poller.worked_ = true;
      worked = true;
    }
  }
  if (!eager_.empty()) {
    dispatch(eager_);
    worked = true;
  }
  if (run_callbacks && !callbacks_.empty()) {
    dispatch(callbacks_);
    worked = true;
  }
  end_round();
  return worked;
}

void Loop::dispatch(Queue<Task>& queue) noexcept {
  Loop* const outer = std::exchange(calling_loop, this);
  for (int count = 0; count < callbacks_per_turn && !queue.empty(); ++count) {
    queue.pop()->run();
  }
  calling_loop = outer;
}

void Loop::run_round_end() noexcept {
  do {
    while (Poller* poller = unflushed_.pop()) {
      poller->flush_due_ = false;
      poller->flush();
    }
    while (Task* task = deferred_.pop()) {
      task->run();
    }
  } while (!unflushed_.empty());
}

void Loop::check_sockets(TimePoint now) noexcept {
  reactor_due_ = false;
  next_check_ = now + check_interval;
  checked_tick_ = coarse_tick();
  reactor_.run();
  if (now >= next_pruning_) {
    next_pruning_ = now + pruning_interval;
    arm_if([](Poller& poller) { return !std::exchange(poller.worked_, false); });
  }
}

template <typename Predicate>
bool Loop::arm_if(Predicate chosen) noexcept {
  for (std::size_t index = 0; index < polled_.size();) {
    Poller& poller = *polled_[index];
    if (chosen(poller) && poller.arm()) {
      poller.active_ = false;
      polled_[index] = polled_.back();
      polled_.pop_back();
    } else {
      ++index;
    }
  }
  return polled_.empty();
}

bool Loop::arm_all() noexcept {
  return arm_if([](Poller&) { return true; }) && round_is_over();
}

bool Loop::arm_awaited() noexcept {
  const auto is_awaited = [](const Poller* poller) { return poller->is_awaited(); };
  if (std::all_of(polled_.begin(), polled_.end(), is_awaited)) {
    return false;
  }
  arm_if([](Poller& poller) { return poller.is_awaited(); });
  for (Poller* poller : polled_) {
    poller->mute();
  }
  if (reactor_.changed_since_run()) {
    reactor_.run();
  }
  return !reactor_.changed_since_run() &&
         std::none_of(polled_.begin(), polled_.end(), is_awaited) && queues_are_empty();
}

bool Loop::begin_nap(Duration nap) noexcept {
  if (reactor_.changed_since_run() || !queues_are_empty()) {
    return false;
  }
  nap_until_ = Clock::now() + nap;
  return true;
}

bool Loop::prepare_sleep() noexcept {
  if (!arm_all()) {
    return false;
  }
  if (reactor_.changed_since_run()) {
    reactor_.run();
  }
  return !reactor_.changed_since_run() && polled_.empty() && queues_are_empty();
}

}  // namespace tensorwire::detail
