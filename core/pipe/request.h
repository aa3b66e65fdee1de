#pragma once

#include <map>
#include <optional>
#include <stop_token>

#include "core/loop/driver.h"
#include "core/session/operation.h"
#include "tensorwire/executor.h"
#include "tensorwire/pipe.h"

namespace tensorwire::detail {

class Endpoint;
class Request;

/// Where a blocking call's outcome goes.
struct Outcome : Waiter {
  Status status;
  Descriptor descriptor;
  Pipe pipe;
  /// For a read that may outlast its caller's wait: when that ends, and the callback that the read
  /// then takes. It is null once taken.
  TimePoint detach_at = never;
  Callback<Status>* rest = nullptr;
};

struct IsPending;
struct IsStopped;
using Deadlines = std::pmr::multimap<TimePoint, Request*>;

/// One call on an endpoint, from its submission to its callback. It is run as
/// a task to deliver its outcome, and before that to start it, if it was mailed.
class Request final : public Call,
                      public Task,
                      public ListHook<IsPending>,
                      public ListHook<IsStopped> {
 public:
  struct StopRequest {
    Endpoint* owner;
    /// Null for the stop request of `connect`.
    Request* request;
    void operator()() const noexcept;
  };

  void run() noexcept override;
  void abandon() noexcept override {
    delete operation;
    delete this;
  }

  [[nodiscard]] bool bounded() const noexcept {
    return timer || deadline != never || stop != std::stop_token();
  }
  void set_callback(Callback<Status>& callback) noexcept { on_status = std::move(callback); }
  void set_callback(Callback<Result<Descriptor>>& callback) noexcept {
    on_descriptor = std::move(callback);
  }

  Endpoint* owner = nullptr;
  bool ended = false;
  bool mailed = false;
  /// It counts in `Loop::owes_callbacks`.
  bool owed = false;
  /// When it began to wait, as `coarse_tick`.
  std::int64_t since = 0;
  /// The same, exactly, if it moves tensors.
  TimePoint began{};
  /// Null unless the call blocks.
  Outcome* outcome = nullptr;
  /// At most one of these three is set.
  Callback<Status> on_status;
  Callback<Result<Descriptor>> on_descriptor;
  Callback<Result<Pipe>> on_pipe;
  /// Only a bounded one has these two.
  std::optional<Deadlines::iterator> timer;
  std::optional<std::stop_callback<StopRequest>> on_stop;

  /// What `accept` gives, and where a selector's wait puts its keys.
  Pipe pipe;
  std::vector<std::uint64_t>* ready = nullptr;
  /// What an executor's `run` starts.
  Callback<Completion> task;
  /// What a write adds to `Stats::queued_bytes`.
  std::uint64_t queued_bytes = 0;
  std::shared_ptr<const std::vector<DeviceMapping>> device_map;
};

}  // namespace tensorwire::detail
