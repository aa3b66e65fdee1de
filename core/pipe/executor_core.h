#pragma once

#include "core/pipe/endpoint_handle.h"

namespace tensorwire::detail {

/// Everything behind an `Executor`. A request of the kind `run` lasts until its task finishes it,
/// and one of the kind `post` until its deadline.
class ExecutorCore final : public Endpoint {
 public:
  /// Any thread may make one. It does nothing until `open`.
  explicit ExecutorCore(ContextCore& context) noexcept : Endpoint(context, true) { make_eager(); }

  void open() noexcept;
  void finish(Request& run, Status status) noexcept {
    run.status = std::move(status);
    end_request(run);
  }
  void shut_down(TimePoint deadline) noexcept override;

 private:
  void begin(Request& request) noexcept override;
  void give_up(Request& post, Code code) noexcept override;
  void cut_off() noexcept override { shut_down(never); }
  void callback_threw(OpKind kind, std::string_view what) noexcept override;

  void start_tasks() noexcept;
  void end(const Status& status) noexcept;

  List<Request> unstarted_;
  List<Request> timers_;
  /// Why it has ended, once it has.
  Status ended_;
  bool start_queued_ = false;
  MemberTask<ExecutorCore, &ExecutorCore::start_tasks> start_task_{*this};
};

/// What the copies of one `Executor` share.
class ExecutorHandle : public EndpointHandle<ExecutorCore> {
 public:
  using EndpointHandle::EndpointHandle;
};

}  // namespace tensorwire::detail
