#pragma once

#include <c10/core/thread_pool.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <mutex>

#include "tensorwire/context.h"

namespace tensorwire_torch {

/// What a process's groups share. It is never destroyed, since its threads may use Python.
class Runtime {
 public:
  /// Throws if the environment has a bad option.
  Runtime() { TORCH_CHECK_VALUE(context_.status().ok(), context_.status().message()); }

  tensorwire::Context& context() noexcept { return context_; }
  [[nodiscard]] bool inherited() const noexcept { return process_ != ::getpid(); }

  /// The threads that complete the futures which this thread asks for. A future's callback may
  /// start a collective and wait for its future, so those of each depth have their own.
  c10::ThreadPool& completers() {
    const std::lock_guard lock(mutex_);
    std::size_t depth = 0;
    for (std::size_t outer = 0; outer + 1 < pools_.size() && pools_[outer] != nullptr; ++outer) {
      depth = pools_[outer]->inThreadPool() ? outer + 1 : depth;
    }
    if (pools_[depth] == nullptr) {
      pools_[depth] = std::make_unique<c10::ThreadPool>(threads_per_depth);
    }
    return *pools_[depth];
  }

  /// For the interpreter's exit. Every call ends, and every future's callbacks run.
  void close() {
    if (inherited()) {
      return;
    }
    context_.close();
    for (const std::unique_ptr<c10::ThreadPool>& slot : pools_) {
      std::unique_lock lock(mutex_);
      c10::ThreadPool* pool = slot.get();
      lock.unlock();
      if (pool != nullptr) {
        pool->waitWorkComplete();
      }
    }
  }

 private:
  /// As many as a gloo group has.
  static constexpr int threads_per_depth = 2;

  const pid_t process_ = ::getpid();
  tensorwire::Context context_;
  std::mutex mutex_;
  std::array<std::unique_ptr<c10::ThreadPool>, 8> pools_;
};

}  // namespace tensorwire_torch
