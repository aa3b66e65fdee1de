#include "platform/workers.h"

#include <sched.h>

#include <algorithm>

#include "platform/thread.h"

namespace tensorwire::detail {

Workers::~Workers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  if (is_open_) {
    stop_.ring();
  }
  for (std::thread& thread : threads_) {
    thread.join();
  }
}

bool Workers::add(const std::shared_ptr<Job>& job, const Fd& socket) {
  const std::lock_guard lock(mutex_);
  threads_.reserve(most_);
  is_open_ = is_open_ || (most_ != 0 && events_.open() && stop_.open() == 0 &&
                          events_.add(stop_.fd(), EPOLLIN));
  if (is_open_ && threads_.empty()) {
    start_another();
  }
  if (threads_.empty()) {
    return false;
  }
  jobs_.emplace(job.get(), job);
  const bool added = events_.add(socket.get(), EPOLLONESHOT, job.get()).ok();
  if (!added) {
    jobs_.erase(job.get());
  }
  return added;
}

void Workers::arm(Job& job, const Fd& socket, std::uint32_t events) const noexcept {
  events_.change(socket.get(), events | EPOLLONESHOT, &job);
}

void Workers::remove(Job& job, const Fd& socket) noexcept {
  events_.remove(socket.get());
  const std::lock_guard lock(mutex_);
  jobs_.erase(&job);
}

void Workers::start_another() noexcept {
  if (std::thread thread = start_thread("tensorwire-io", [this] { serve(); }); thread.joinable()) {
    threads_.push_back(std::move(thread));
  }
}

void Workers::serve() noexcept {
  for (;;) {
    void* const tag = events_.wait_for_one();
    std::unique_lock lock(mutex_);
    if (stopping_) {
      return;
    }
    if (const auto found = jobs_.find(tag); found != jobs_.end()) {
      const std::shared_ptr<Job> job = found->second;
      if (++busy_ == threads_.size() && busy_ < most_) {
        start_another();
      }
      lock.unlock();
      job->run();
      lock.lock();
      --busy_;
    }
  }
}

int default_workers() noexcept {
  constexpr int most = 8;
  cpu_set_t cores;
  // This fails on a host with more cores than the set can hold.
  const int half = ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) / 2 : most;
  return half >= 2 ? std::min(half, most) : 0;
}

}  // namespace tensorwire::detail
