#pragma once

#include <atomic>
#include <memory>
#include <utility>

namespace tensorwire::detail {

/// Work that waits in one of the loop's queues. It disposes of itself when it has run.
class Task {
 public:
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  virtual void run() noexcept = 0;
  /// The loop has ended, and the task will never run.
  virtual void abandon() noexcept {}

  Task* next = nullptr;
};

/// A task that is part of its owner, so that queueing it cannot fail.
template <typename Owner, void (Owner::*Method)() noexcept>
class MemberTask final : public Task {
 public:
  explicit MemberTask(Owner& owner) noexcept : owner_(owner) {}
  void run() noexcept override { (owner_.*Method)(); }

 private:
  Owner& owner_;
};

/// A member task that any thread may ask for. It is queued once, however many ask before it runs.
template <typename Owner, void (Owner::*Method)() noexcept>
class RequestedTask final : public Task {
 public:
  explicit RequestedTask(Owner& owner) noexcept : owner_(owner) {}

  /// Gives whether the caller is the one to queue it.
  [[nodiscard]] bool request() noexcept { return !requested_.exchange(true); }
  [[nodiscard]] bool requested() const noexcept { return requested_.load(); }
  void run() noexcept override {
    requested_.exchange(false);
    (owner_.*Method)();
  }

 private:
  Owner& owner_;
  std::atomic<bool> requested_ = false;
};

/// A task that deletes itself when it has run. `function` must not throw.
template <typename Function>
std::unique_ptr<Task> make_task(Function function) {
  class Once final : public Task {
   public:
    explicit Once(Function&& body) : body_(std::move(body)) {}
    void run() noexcept override {
      const std::unique_ptr<Once> self(this);
      body_();
    }
    void abandon() noexcept override { delete this; }

   private:
    Function body_;
  };
  return std::make_unique<Once>(std::move(function));
}

}  // namespace tensorwire::detail
