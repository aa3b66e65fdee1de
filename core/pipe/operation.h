#pragma once

#include <mutex>
#include <optional>
#include <stop_token>

#include "core/loop/driver.h"
#include "core/path/request.h"
#include "tensorwire/pipe.h"

namespace tensorwire::detail {

class Endpoint;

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

/// One call on a pipe, a listener or a selector, from its submission to its callback. It is run
/// twice as a task: once to start it, and once to deliver its outcome.
class Operation final : public Request {
 public:
  struct StopRequest {
    Endpoint* owner;
    void operator()() const noexcept;
  };

  void run() noexcept override;
  void abandon() noexcept override { delete this; }

  [[nodiscard]] bool bounded() const noexcept { return deadline != never || stop.stop_possible(); }
  [[nodiscard]] bool has_callback() const noexcept { return on_status || on_descriptor || on_pipe; }

  Endpoint* owner = nullptr;
  bool ended = false;
  /// It came from the pool that any thread may use, and through the mail.
  bool mailed = false;
  bool pinned = false;
  /// Null unless the call blocks.
  Outcome* outcome = nullptr;
  Pipe pipe;
  /// Where a selector's wait puts its keys.
  std::vector<std::uint64_t>* ready = nullptr;
  std::optional<std::stop_callback<StopRequest>> on_stop;
  Callback<Status> on_status;
  Callback<Result<Descriptor>> on_descriptor;
  Callback<Result<Pipe>> on_pipe;
};

/// Reuses a context's operations and their buffers.
class OperationPool {
 public:
  OperationPool() = default;
  ~OperationPool() { clear(); }
  OperationPool(const OperationPool&) = delete;
  OperationPool& operator=(const OperationPool&) = delete;

  /// For the loop's holder.
  Operation& take() { return own_.take(); }
  /// For the loop's holder. Frees what it keeps.
  void clear() noexcept;
  /// For any thread.
  Operation& take_for_mail();
  /// For the loop's holder. The callbacks must be empty.
  void give_back(Operation& operation) noexcept;

 private:
  struct Shelf {
    Operation& take() {
      if (free.empty()) [[unlikely]] {
        return *new Operation;
      }
      --count;
      return *free.pop();
    }
    void put(Operation& operation) noexcept;

    Queue<Operation> free;
    std::size_t count = 0;
  };

  Shelf own_;
  alignas(64) std::mutex mutex_;
  Shelf shared_;
};

}  // namespace tensorwire::detail
