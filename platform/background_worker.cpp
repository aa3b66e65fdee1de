#include "platform/background_worker.h"

#include <poll.h>

#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>

#include "platform/fork.h"
#include "platform/thread.h"

namespace tensorwire::detail::background {
namespace {

/// Nothing waits for kept memory, and most peers let go at once.
constexpr std::chrono::milliseconds hang_up_interval(20);

/// A free waits for its device, which may be stuck.
constexpr std::chrono::seconds exit_patience(2);

struct Kept {
  Fd socket;
  std::shared_ptr<void> memory;

  [[nodiscard]] bool is_free() const noexcept {
    pollfd watched{socket.get(), POLLRDHUP, 0};
    return ::poll(&watched, 1, 0) > 0;
  }
};

class BackgroundWorker {
 public:
  static BackgroundWorker& get() {
    // Never destroyed, since its thread may outlive `main`.
    alignas(BackgroundWorker) static std::byte storage[sizeof(BackgroundWorker)];
    static auto* const worker = ::new (storage) BackgroundWorker;
    return *worker;
  }

  template <typename Add>
  void give(Add add) noexcept {
    if (process_.inherited()) {
      return;
    }
    try {
      const std::lock_guard lock(mutex_);
      add(*this);
      running_ = running_ || (!retired_ && start_detached("tensorwire-gpu", [this] { work(); }));
      changed_.notify_all();
    } catch (const std::bad_alloc&) {
      return;
    }
  }

  void retire() noexcept {
    if (!process_.inherited()) {
      std::unique_lock lock(mutex_);
      retired_ = true;
      changed_.notify_all();
      changed_.wait_for(lock, exit_patience, [this] { return !running_; });
    }
  }

  std::list<std::function<void()>> jobs;
  std::list<Kept> kept;

 private:
  void work() {
    std::unique_lock lock(mutex_);
    while (!retired_ && (!jobs.empty() || !kept.empty())) {
      {
        std::list<std::function<void()>> due = std::exchange(jobs, {});
        std::list<Kept> freed;
        for (auto next = kept.begin(); next != kept.end();) {
          if (const auto entry = next++; entry->is_free()) {
            freed.splice(freed.end(), kept, entry);
          }
        }
        // Running these, or dropping them, may bring more work.
        lock.unlock();
        for (; !due.empty(); due.pop_front()) {
          due.front()();
        }
      }
      lock.lock();
      if (!retired_ && jobs.empty() && !kept.empty()) {
        changed_.wait_for(lock, hang_up_interval);
      }
    }
    running_ = false;
    changed_.notify_all();
  }

  const ProcessMark process_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool running_ = false;
  bool retired_ = false;
};

}  // namespace

void run_function(std::function<void()> job) noexcept {
  BackgroundWorker::get().give(
      [&](BackgroundWorker& worker) { worker.jobs.push_back(std::move(job)); });
}

void retire() noexcept { BackgroundWorker::get().retire(); }

void keep_until_hang_up(Fd socket, std::shared_ptr<void> memory) noexcept {
  BackgroundWorker::get().give([&](BackgroundWorker& worker) {
    worker.kept.push_back({std::move(socket), std::move(memory)});
  });
}

}  // namespace tensorwire::detail::background
