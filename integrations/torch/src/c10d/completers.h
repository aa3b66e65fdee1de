#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace tensorwire_torch {

/// The threads that complete futures. A future's callback may wait for any other future, so a task
/// that finds them all busy gets a new one. It must never be destroyed.
class Completers {
 public:
  void run(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    if (tasks_.size() > threads_ - busy_ && threads_ < max_threads) {
      std::thread(&Completers::serve, this).detach();
      ++threads_;
    }
    has_task_.notify_one();
  }

  void wait_until_idle() {
    std::unique_lock lock(mutex_);
    is_idle_.wait(lock, [&] { return tasks_.empty() && busy_ == 0; });
  }

 private:
  static constexpr std::size_t max_threads = 64;

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      has_task_.wait(lock, [&] { return !tasks_.empty(); });
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      ++busy_;
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
      if (--busy_ == 0) {
        is_idle_.notify_all();
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable has_task_;
  std::condition_variable is_idle_;
  std::deque<std::function<void()>> tasks_;
  std::size_t threads_ = 0;
  std::size_t busy_ = 0;
};

}  // namespace tensorwire_torch
