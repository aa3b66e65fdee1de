#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "tensorwire/call.h"
#include "tensorwire/export.h"
#include "tensorwire/pipe.h"
#include "tensorwire/status.h"

namespace tensorwire {

namespace detail {
class ExecutorHandle;
class Request;
}  // namespace detail

/// Ends one call of `Executor::run`. Use it, and destroy it, only in that context's tasks and
/// callbacks. One that is destroyed unused ends its call with `callback_failed`.
class Completion {
 public:
  Completion() noexcept = default;
  Completion(Completion&& other) noexcept : request_(std::exchange(other.request_, nullptr)) {}
  Completion& operator=(Completion other) noexcept {
    std::swap(request_, other.request_);
    return *this;
  }
  ~Completion() {
    if (request_ != nullptr) {
      finish(Status(Code::callback_failed, "a task dropped its completion"));
    }
  }

  /// Only the first call counts.
  TENSORWIRE_API void finish(Status status) noexcept;

 private:
  friend struct detail::Access;
  explicit Completion(detail::Request* request) noexcept : request_(request) {}

  detail::Request* request_ = nullptr;
};

/// Runs a protocol of your own on a context's loop, so that its blocking calls need no other
/// thread. `Node` and `Group` are built on it. It comes from `Context::executor`.
///
/// Its *tasks*, and the callbacks of the pipes that it has adopted, never overlap with each other
/// or with the context's callbacks, and must not block. Unlike those, they run on whichever thread
/// drives the loop, perhaps inside the call that submitted them. After a blocking call, they may
/// wait a few milliseconds for the context's thread, unless a callback is owed.
///
/// Copies and empty handles behave as `Pipe`'s.
class TENSORWIRE_API Executor {
 public:
  Executor() noexcept = default;
  explicit operator bool() const noexcept { return handle_ != nullptr; }

  /// Runs `task`, and ends when its completion is finished, with that status. Tasks start in the
  /// order of these calls, even once the context has closed. `callback` is an ordinary one.
  void run(Callback<Completion> task, Callback<Status> callback) const;
  Status run(Callback<Completion> task) const;

  /// Runs `task` at the deadline, or soon if there is none. It runs sooner, and is given
  /// `cancelled` or `closed`, after a stop request, the last copy's end or the context's.
  void post(Callback<Status> task, const CallOptions& options = {}) const;

  /// As `Context::connect`.
  [[nodiscard]] Pipe connect(std::string_view address, const CallOptions& options = {}) const;

  /// Makes the pipe's callbacks run as tasks do. Call it while none of them is pending.
  Status adopt(const Pipe& pipe) const;
  /// For tasks alone: whether a pipe of this context holds messages that can still be read.
  [[nodiscard]] bool has_unread(const Pipe& pipe) const noexcept;

 private:
  friend struct detail::Access;
  explicit Executor(std::shared_ptr<detail::ExecutorHandle> handle) noexcept
      : handle_(std::move(handle)) {}

  std::shared_ptr<detail::ExecutorHandle> handle_;
};

}  // namespace tensorwire
