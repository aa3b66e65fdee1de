#include "tensorwire/executor.h"

#include "core/pipe/executor_core.h"
#include "core/pipe/pipe_core.h"
#include "core/pipe/submit.h"

namespace tensorwire {

void Completion::finish(Status status) noexcept {
  if (detail::Request* run = std::exchange(request_, nullptr)) {
    static_cast<detail::ExecutorCore*>(run->owner)->finish(*run, std::move(status));
  }
}

[[gnu::flatten]] void Executor::run(Callback<Completion> task, Callback<Status> callback) const {
  if (!detail::is_usable(handle_)) {
    return detail::fail_elsewhere(callback, "Executor");
  }
  detail::ExecutorCore& core = handle_->core();
  detail::Submission submission(core, detail::Entry(core, false), detail::OpKind::run);
  submission.request().task = std::move(task);
  submission.request().set_callback(callback);
  submission.send();
}

[[gnu::flatten]] Status Executor::run(Callback<Completion> task) const try {
  if (!detail::is_usable(handle_)) {
    return detail::empty_handle("Executor");
  }
  if (detail::Loop::in_callback() != nullptr) {
    return detail::blocked_in_callback("call");
  }
  detail::ExecutorCore& core = handle_->core();
  detail::Submission submission(core, detail::Entry(core, true), detail::OpKind::run);
  submission.request().task = std::move(task);
  detail::Outcome outcome;
  submission.wait(outcome);
  return std::move(outcome.status);
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

void Executor::post(Callback<Status> task, const CallOptions& options) const {
  if (!detail::is_usable(handle_)) {
    return detail::fail_elsewhere(task, "Executor");
  }
  detail::ExecutorCore& core = handle_->core();
  detail::Submission submission(core, detail::Entry(core, false), detail::OpKind::post);
  submission.request().set_callback(task);
  submission.bound(options);
  submission.send();
}

Pipe Executor::connect(std::string_view address, const CallOptions& options) const {
  return detail::is_usable(handle_) ? detail::dial(handle_->context(), address, options) : Pipe();
}

Status Executor::adopt(const Pipe& pipe) const try {
  const detail::PipeHandle* adopted = detail::Access::handle(pipe);
  if (!detail::is_usable(handle_) || !detail::is_usable(adopted)) {
    return detail::empty_handle(detail::is_usable(handle_) ? "Pipe" : "Executor");
  }
  if (adopted->context() != handle_->context()) {
    return {Code::invalid_argument, "an executor adopts only the pipes of its own context"};
  }
  handle_->context()->driver().submit(
      detail::make_task([&core = adopted->core()] { core.make_eager(); }));
  return {};
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

bool Executor::has_unread(const Pipe& pipe) const noexcept {
  const detail::PipeHandle* asked = detail::Access::handle(pipe);
  return detail::is_usable(handle_) && detail::is_usable(asked) &&
         asked->context() == handle_->context() && asked->core().has_messages();
}

}  // namespace tensorwire
