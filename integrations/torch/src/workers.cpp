#include "workers.h"

#include <Python.h>
#include <c10/util/Logging.h>
#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "error_text.h"
#include "thread_state.h"

namespace tensorwire_torch {
namespace {

using namespace std::chrono_literals;

/// The longest that one task holds up the others. The watch wakes this often while tasks come.
constexpr Clock::duration longest_hold = 1ms;
/// Tasks that take longer than this are worth a thread's wake-up each.
constexpr Clock::duration slow_pace = 200us;
/// One long task does not count for more than this, so the average soon forgets it.
constexpr Clock::duration slowest_pace = 3 * slow_pace;
/// How long tasks wait for a thread to come free when none can be started. Most handlers end
/// sooner, so a worker that is only short of threads refuses nothing.
constexpr Clock::duration longest_shortage = 1s;

/// Without this, Python makes and destroys a thread state each time that the thread takes the GIL.
class PythonThread {
 public:
  PythonThread() : state_(PyThreadState_New(PyInterpreterState_Main())) {}

  /// Not a destructor: in an interpreter that is ending, taking the GIL may unwind the thread.
  void end() {
    if (state_ != nullptr && Py_IsInitialized() != 0) {
      PyEval_RestoreThread(state_);
      PyThreadState_Clear(state_);
      PyThreadState_DeleteCurrent();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace

thread_local Workers::Worker* Workers::current = nullptr;

void Workers::start(Task on_alarm) {
  const Lock lock(mutex_);
  on_alarm_ = std::move(on_alarm);
  try {
    watch_ = std::thread([self = shared_from_this()] { self->watch(); });
  } catch (const std::system_error& error) {
    shortage_ = error.code();
  }
  TORCH_CHECK(watch_.joinable() && rouse(), describe_shortage());
}

void Workers::post(Kind kind, Task task) {
  const Lock lock(mutex_);
  if (finished_) {
    return;
  }
  lanes_[kind].tasks.push_back(std::move(task));
  // A holder that posts is inside a poll, which therefore ends.
  if (!holder_looks_soon() && (!polling_ || current != holder_)) {
    rouse();
  }
}

void Workers::set_alarm(Clock::time_point time) {
  const Lock lock(mutex_);
  if (time < alarm_) {
    alarm_ = time;
    watch_wake_.notify_one();
  }
}

void Workers::expect_to_block() {
  if (current != nullptr) {
    const Lock lock(mutex_);
    if (current == holder_) {
      pass_baton();
    }
  }
}

void Workers::check_may_block() {
  if (standing_in()) [[unlikely]] {
    const Lock lock(mutex_);
    TORCH_CHECK(false, describe_shortage());
  }
}

std::string Workers::describe_shortage() const {
  return c10::str("cannot start a thread for RPC beside the ", workers_.size(),
                  " in use: ", shortage_.message(),
                  ". Raise this host's limit on threads or on memory");
}

void Workers::stop_polling() {
  const Lock lock(mutex_);
  polling_ = false;
  if (next_lane() != nullptr) {
    rouse();
  }
}

void Workers::finish(Clock::time_point deadline) {
  Lock lock(mutex_);
  const bool drained = drained_.wait_until(lock, deadline, [this] {
    std::size_t tasks = 0;
    for (const Lane& lane : lanes_) {
      tasks += lane.running;
    }
    return tasks == (current != nullptr ? 1 : 0) && next_lane() == nullptr;
  });
  finished_ = true;
  const Task on_alarm = std::exchange(on_alarm_, nullptr);
  watch_wake_.notify_one();
  for (Worker& worker : workers_) {
    worker.wake.notify_one();
  }
  lock.unlock();
  if (watch_.joinable()) {
    if (drained && !standing_in()) {
      watch_.join();
    } else {
      watch_.detach();
    }
  }
  for (Worker& worker : workers_) {
    if (drained && &worker != current) {
      worker.thread.join();
    } else {
      worker.thread.detach();
    }
  }
}

std::size_t Workers::running(Kind kind) {
  const Lock lock(mutex_);
  return lanes_[kind].running;
}

void Workers::work(Worker& self) {
  current = &self;
  ::pthread_setname_np(::pthread_self(), "tensorwire-rpc");
  PythonThread python;
  const CleanThreadState clean(floating_point_);
  self.clean = &clean;
  Lock lock(mutex_);
  while (!finished_) {
    if (holder_ == nullptr) {
      holder_ = &self;
    }
    const bool holds = polling_ && holder_ == &self;
    if (holds) {
      holder_sleeps_ = next_lane() == nullptr;
      const tensorwire::Deadline until(holder_sleeps_ ? never : Clock::time_point());
      lock.unlock();
      static_cast<void>(context_->poll(until));
      lock.lock();
      holder_sleeps_ = false;
    }
    if (Lane* lane = holds || !holder_looks_soon() ? next_lane() : nullptr) {
      run(lock, self, *lane);
    } else if (!holds) {
      self.parked = true;
      parked_.push_back(&self);
      self.wake.wait(lock, [&] { return !self.parked || finished_; });
    }
  }
  lock.unlock();
  python.end();
}

void Workers::run(Lock& lock, Worker& self, Lane& lane) {
  Task task = std::move(lane.tasks.front());
  lane.tasks.pop_front();
  ++lane.running;
  last_lane_ = static_cast<std::size_t>(&lane - lanes_.data());
  const Clock::time_point start = Clock::now();
  if (polling_ && holder_ == &self) {
    holder_lane_ = &lane;
    holder_began_ = start;
    if (lane.pace > slow_pace) {
      pass_baton();
    } else if (std::exchange(watch_dormant_, false)) {
      watch_wake_.notify_one();
    }
  } else if (next_lane() != nullptr) {
    rouse();
  }

  lock.unlock();
  try {
    task();
  } catch (const std::exception& error) {
    LOG(ERROR) << "an RPC callback threw: " << tensorwire::escape(what(error));
  }
  task = nullptr;
  self.clean->restore();
  lock.lock();
  if (!standing_in()) {
    short_since_ = never;
  }

  // Tasks that queue for the GIL are each slow, yet end in quick succession. More threads would
  // not help those, so only the time since the last end counts.
  const Clock::time_point end = Clock::now();
  lane.note(std::min(end - std::max(start, std::exchange(lane.last_end, end)), slowest_pace));
  --lane.running;
  if (holder_ == &self) {
    holder_lane_ = nullptr;
  }
  if (!polling_) {
    drained_.notify_all();
  }
}

void Workers::watch() {
  ::pthread_setname_np(::pthread_self(), "tensorwire-wait");
  const CleanThreadState clean(floating_point_);
  stand_in_.clean = &clean;
  current = &stand_in_;
  Lock lock(mutex_);
  while (!finished_) {
    if (short_since_ != never) {
      cover_shortage(lock);
      if (finished_) {
        break;
      }
    }
    const Clock::time_point now = Clock::now();
    if (alarm_ <= now) {
      ring_alarm();
    }
    if (holder_lane_ != nullptr && now >= holder_began_ + longest_hold) {
      holder_lane_->note(slowest_pace);
      holder_began_ = now;  // If no thread can be had, this is tried again.
      pass_baton();
    }
    // Later tasks begin later, so none can overstay before this.
    const Clock::time_point look = (holder_lane_ != nullptr ? holder_began_ : now) + longest_hold;
    watch_dormant_ =
        holder_lane_ == nullptr && now >= holder_began_ + longest_hold && short_since_ == never;
    watch_wake_.wait_until(lock, watch_dormant_ ? alarm_ : std::min(alarm_, look));
  }
}

void Workers::ring_alarm() {
  try {
    lanes_[chore].tasks.push_back(on_alarm_);
  } catch (const std::bad_alloc&) {
    alarm_ = Clock::now() + longest_hold;
    return;
  }
  alarm_ = never;
  if (!holder_looks_soon()) {
    rouse();
  }
}

void Workers::cover_shortage(Lock& lock) {
  const bool unpolled = polling_ && holder_lane_ != nullptr;
  if (!unpolled && next_lane() == nullptr) {
    short_since_ = never;
    return;
  }
  if (rouse() || finished_ || Clock::now() - short_since_ < longest_shortage) {
    return;
  }
  if (unpolled) {
    lock.unlock();
    static_cast<void>(context_->poll());
    lock.lock();
  }
  while (Lane* lane = short_since_ != never ? next_lane() : nullptr) {
    run(lock, stand_in_, *lane);
  }
}

/// The kinds take turns.
Workers::Lane* Workers::next_lane() {
  for (std::size_t step = 1; step <= lanes_.size(); ++step) {
    Lane& lane = lanes_[(last_lane_ + step) % lanes_.size()];
    if (!lane.tasks.empty() && lane.running < share_) {
      return &lane;
    }
  }
  return nullptr;
}

/// Sees that a thread with no task will look for work. Gives false if none can be started.
bool Workers::rouse() {
  if (finished_) {
    return false;
  }
  if (wake_worker() || start_worker()) {
    short_since_ = never;
    return true;
  }
  if (short_since_ == never) {
    short_since_ = Clock::now();
    watch_wake_.notify_one();
  }
  return false;
}

bool Workers::wake_worker() {
  if (!parked_.empty()) {
    parked_.back()->parked = false;
    parked_.back()->wake.notify_one();
    parked_.pop_back();
    return true;
  }
  // One that is neither parked, in a task nor polling is on its way already.
  std::size_t occupied = holder_sleeps_ ? 1 : 0;
  for (const Lane& lane : lanes_) {
    occupied += lane.running;
  }
  return workers_.size() > occupied;
}

bool Workers::start_worker() {
  const std::size_t before = workers_.size();
  try {
    Worker& worker = workers_.emplace_back();
    parked_.reserve(workers_.size());
    worker.thread = std::thread([self = shared_from_this(), &worker] { self->work(worker); });
    return true;
  } catch (const std::system_error& error) {
    shortage_ = error.code();
  } catch (const std::bad_alloc&) {
    shortage_ = std::make_error_code(std::errc::not_enough_memory);
  }
  if (workers_.size() > before) {
    workers_.pop_back();
  }
  return false;
}

void Workers::pass_baton() {
  if (rouse()) {
    holder_ = nullptr;
    holder_lane_ = nullptr;
  }
}

}  // namespace tensorwire_torch
