#include "core/pipe/endpoint.h"

#include <exception>

#include "core/pipe/context_core.h"

namespace tensorwire::detail {
namespace {

template <typename T>
Result<T> result_of(const Status& status, T& value) {
  return status.ok() ? Result<T>(std::move(value)) : Result<T>(status);
}

}  // namespace

void Endpoint::start(Operation& operation) noexcept {
  note_submitted();
  if (urgent_ && operation.outcome == nullptr) {
    context_.loop().owe(1);
  }
  begin(operation);
  if (operation.bounded() && !operation.ended) [[unlikely]] {
    watch(operation);
  }
}

void Endpoint::watch(Operation& operation) noexcept {
  if (operation.stop.stop_requested() ||
      (operation.deadline != never && operation.deadline <= Clock::now())) {
    scan_now();
  }
  if (!operation.ended) {
    scan_at(operation.deadline);
    if (operation.stop.stop_possible()) {
      operation.on_stop.emplace(operation.stop, Operation::StopRequest{this});
    }
  }
}

void Endpoint::end_operation(Operation& operation) noexcept {
  operation.ended = true;
  operation.on_stop.reset();
  // A blocked thread goes on only when the round ends, after its bytes have been flushed.
  if (operation.has_callback()) {
    context_.loop().call(operation);
  } else {
    context_.loop().defer(operation);
  }
}

void Endpoint::detach(Operation& operation) noexcept {
  Outcome& outcome = *std::exchange(operation.outcome, nullptr);
  operation.on_status = std::move(*std::exchange(outcome.rest, nullptr));
  context_.loop().owe(urgent_ ? 1 : 0);
  context_.driver().finish(outcome);
}

void Endpoint::deliver(Operation& operation) noexcept {
  if (operation.kind == OpKind::read_descriptor && operation.status.ok()) {
    note_shown();
  }
  if (Outcome* outcome = operation.outcome) {
    outcome->status = operation.status;
    if (operation.kind == OpKind::read_descriptor) {
      outcome->descriptor = std::move(operation.descriptor);
    } else if (operation.kind == OpKind::accept) {
      outcome->pipe = std::move(operation.pipe);
    }
    context_.driver().finish(*outcome);
  } else {
    call_back(operation);
    context_.loop().owe(urgent_ ? -1 : 0);
  }
  context_.operations().give_back(operation);
  note_delivered();
}

void Endpoint::report_exception(OpKind kind) noexcept {
  try {
    throw;
  } catch (const std::exception& exception) {
    const Status what = unless_out_of_memory(
        [&] { return Status(Code::callback_failed, escape(exception.what())); });
    callback_threw(kind, what.message());
  } catch (...) {
    callback_threw(kind, "something that is not a std::exception");
  }
}

void Endpoint::call_back(Operation& operation) noexcept {
  try {
    if (operation.kind == OpKind::read_descriptor) {
      operation.on_descriptor(result_of(operation.status, operation.descriptor));
    } else if (operation.kind == OpKind::accept) {
      operation.on_pipe(result_of(operation.status, operation.pipe));
    } else {
      operation.on_status(Status(operation.status));
    }
  } catch (...) {
    report_exception(operation.kind);
  }
  if (operation.has_callback()) {
    context_.loop().count_callback();
  }
  // What a callback captured goes here, where its destructors may call the library.
  if (operation.kind == OpKind::read_descriptor) {
    operation.on_descriptor = nullptr;
  } else if (operation.kind == OpKind::accept) {
    operation.on_pipe = nullptr;
  } else {
    operation.on_status = nullptr;
  }
}

void Endpoint::make_timer() {
  timer_.emplace(context_.loop().reactor(), [this] {
    next_scan_ = never;
    scan_now();
  });
}

void Endpoint::set_timer(TimePoint time) noexcept {
  if (timer_) {
    next_scan_ = time;
    timer_->set(time);
  }
}

void Endpoint::scan_now() noexcept {
  ExpiryScan pass(Clock::now());
  expire(pass);
  scan_at(pass.next());
}

void Endpoint::request_scan() noexcept {
  if (scan_task_.request()) {
    context_.driver().post(scan_task_);
  }
}

void Endpoint::on_scan_requested() noexcept {
  scan_now();
  end_if_unused();
}

void Endpoint::drop() noexcept { context_.driver().submit(drop_task_); }

void Endpoint::request_cut_off() noexcept {
  if (cut_off_task_.request()) {
    context_.driver().submit(cut_off_task_);
  }
}

void Endpoint::on_dropped() noexcept {
  dropped_ = true;
  on_last_handle_gone();
  shut_down(Clock::now() + default_close_time);
  end_if_unused();
}

void Endpoint::note_finished() noexcept {
  if (!std::exchange(finished_, true)) {
    timer_.reset();
    context_.note_finished(*this);
    end_if_unused();
  }
}

void Endpoint::end_if_unused() noexcept {
  if (dropped_ && finished_ && operations_ == 0 && !scan_task_.requested() &&
      !std::exchange(unused_, true)) {
    context_.loop().defer(unused_task_);
  }
}

void Endpoint::on_unused() noexcept { delete this; }

}  // namespace tensorwire::detail
