#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_set>

#include "core/loop/driver.h"
#include "core/path/pipe_io.h"
#include "core/pipe/endpoint.h"
#include "core/pipe/metrics.h"
#include "core/pipe/settings.h"
#include "core/pipe/tracer.h"
#include "platform/fork.h"

namespace tensorwire::detail {

/// Everything behind a `Context`. Handles keep it alive, so that their calls can fail cleanly.
class ContextCore : public std::enable_shared_from_this<ContextCore> {
 public:
  static std::shared_ptr<ContextCore> create(ContextOptions& options);
  explicit ContextCore(Settings settings);

  // From any thread.

  [[nodiscard]] const Settings& settings() const noexcept { return settings_; }
  /// This is a forked child, in which nothing else here may be used.
  [[nodiscard]] bool inherited() const noexcept { return process_.inherited(); }
  Driver& driver() noexcept { return driver_; }
  /// Only the loop's holder may do more with these two than take what it will mail.
  Pool<Request>& requests() noexcept { return requests_; }
  Resources& resources() noexcept { return resources_; }
  Metrics& metrics() noexcept { return metrics_; }
  std::string render_metrics(std::span<const Path> paths);
  /// Null unless it is being traced.
  [[nodiscard]] Tracer* tracer() const noexcept { return tracer_.get(); }
  /// Success, or why nothing new can be made.
  [[nodiscard]] Status status() const;
  /// Refuses a region that overlaps another. Gives what `remove_region` needs, so that that cannot
  /// fail.
  Result<std::unique_ptr<Task>> add_region(const std::shared_ptr<const RegionMemory>& memory);
  void remove_region(const void* start, std::unique_ptr<Task> removal) noexcept;
  void close() noexcept;
  /// The `Context` has gone.
  void release() noexcept;

  // From the loop's holder.

  Loop& loop() noexcept { return loop_; }
  Heartbeat& heartbeat() noexcept { return heartbeat_; }
  SharedObjects& shared() noexcept { return shared_; }
  /// Frees what the pools keep.
  void trim() noexcept {
    requests_.clear();
    resources_.trim();
  }
  /// Gives why the endpoint may not begin its work, if so.
  Status enrol(Endpoint& endpoint) noexcept;
  void note_finished(Endpoint& endpoint) noexcept;
  [[nodiscard]] bool logs(LogLevel level) const noexcept { return level >= settings_.log_level; }
  /// With no memory for it, the line is lost.
  void log(LogLevel level, std::string_view line) noexcept;
  /// Once for each context.
  void warn_of_open_port(std::string_view address) noexcept;

 private:
  /// A `close` that waits, on its caller's stack.
  struct CloseCall final : Task {
    explicit CloseCall(ContextCore& owner) noexcept : context(owner) {}
    void run() noexcept override {
      context.close_calls_.push(*this);
      context.begin_close();
    }

    ContextCore& context;
    Waiter waiter;
  };

  /// `visit` may end endpoints.
  template <typename Visit>
  void for_each_endpoint(Visit visit) noexcept {
    visited_.assign(live_.begin(), live_.end());
    std::for_each(visited_.begin(), visited_.end(), visit);
  }
  [[nodiscard]] bool may_block() const noexcept;
  void begin_close() noexcept;
  void finish_close() noexcept;
  void forget_regions() noexcept;
  void log_remarks() noexcept;

  const ProcessMark process_;
  Settings settings_;
  Metrics metrics_;
  std::unique_ptr<Tracer> tracer_;
  Loop loop_;
  Driver driver_{loop_};
  Heartbeat heartbeat_;
  Pool<Request> requests_;
  Resources resources_;
  SharedObjects shared_;
  /// The endpoints that have not finished.
  std::unordered_set<Endpoint*> live_;
  /// It always has room for them.
  std::vector<Endpoint*> visited_;

  std::atomic<bool> closed_ = false;
  bool closing_ = false;
  bool finish_queued_ = false;
  bool warned_of_open_port_ = false;
  Queue<CloseCall> close_calls_;
  RequestedTask<ContextCore, &ContextCore::begin_close> close_task_{*this};
  RequestedTask<ContextCore, &ContextCore::forget_regions> forget_task_{*this};
  MemberTask<ContextCore, &ContextCore::log_remarks> remarks_task_{*this};
  MemberTask<ContextCore, &ContextCore::finish_close> finish_task_{*this};

  std::mutex extents_mutex_;
  /// Each region's end, by its start, for callers that do not hold the loop.
  std::map<std::uintptr_t, std::uintptr_t> extents_;
};

}  // namespace tensorwire::detail
