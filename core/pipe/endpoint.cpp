#include "core/pipe/endpoint.h"

#include <algorithm>
#include <exception>

#include "core/pipe/context_core.h"

namespace tensorwire::detail {

void Request::StopRequest::operator()() const noexcept { owner->note_stop(request); }

[[gnu::flatten]] void Request::run() noexcept {
  ended ? owner->deliver(*this) : owner->start(*this);
}

Endpoint::Endpoint(ContextCore& context, bool urgent) noexcept
    : loop_(context.loop()),
      context_(context),
      urgent_(urgent),
      deadlines_(&context.resources().nodes) {}

void Endpoint::start(Request& request) noexcept {
  admit(request);
  pending_.push(request);
  request.since = coarse_tick();
  if (!request.bounded()) [[likely]] {
    return begin(request);
  }
  try {
    request.timer = deadlines_.emplace_hint(deadlines_.end(), request.deadline, &request);
  } catch (const std::bad_alloc&) {
    request.status = out_of_memory();
  }
  request.overdue = request.deadline != never && request.deadline <= Clock::now();
  begin(request);
  if (!request.ended) {
    watch(request);
  }
}

void Endpoint::watch(Request& request) noexcept {
  const bool stopped = request.stop.stop_requested();
  if (stopped || request.overdue) {
    catch_up();
    return request.ended ? void() : expire(request, stopped ? Code::cancelled : Code::timed_out);
  }
  scan_at(request.deadline);
  if (request.stop.stop_possible()) {
    request.on_stop.emplace(request.stop, Request::StopRequest{this, &request});
  }
}

void Endpoint::forget_stop(Request& request) noexcept {
  if (request.on_stop) {
    request.on_stop.reset();
    const std::lock_guard lock(stopped_mutex_);
    stopped_.remove(request);
  }
}

void Endpoint::expire(Request& request, Code code) noexcept {
  forget_stop(request);
  const TimePoint again = request.expiry == Code::ok ? Clock::now() + give_up_time : never;
  give_up(request, code);
  if (!request.ended) {
    Deadlines::node_type entry = deadlines_.extract(*request.timer);
    entry.key() = again;
    request.timer = deadlines_.insert(std::move(entry));
    scan_at(again);
  }
}

void Endpoint::end_request(Request& request) noexcept {
  TENSORWIRE_ASSERT(!request.ended && request.operation == nullptr);
  Requests::remove(request);
  if (request.bounded()) {
    if (request.timer) {
      deadlines_.erase(*std::exchange(request.timer, std::nullopt));
    }
    forget_stop(request);
    request.expiry = Code::ok;
    request.overdue = false;
    request.deadline = never;
    request.stop = std::stop_token();
  }
  queue_delivery(request);
}

void Endpoint::detach(Request& request) noexcept {
  Outcome& outcome = *std::exchange(request.outcome, nullptr);
  request.on_status = std::move(*std::exchange(outcome.rest, nullptr));
  request.owed = urgent_;
  loop_.owe(urgent_ ? 1 : 0);
  context_.driver().finish(outcome);
}

void Endpoint::report_exception(OpKind kind) noexcept try {
  throw;
} catch (const std::exception& exception) {
  const Status what =
      unless_out_of_memory([&] { return Status(Code::callback_failed, escape(exception.what())); });
  callback_threw(kind, what.message());
} catch (...) {
  callback_threw(kind, "something that is not a std::exception");
}

void Endpoint::deliver(Request& request) noexcept {
  if (request.kind == OpKind::read_descriptor && request.status) {
    note_shown();
  }
  if (request.on_status && request.status) [[likely]] {
    call_back(request.kind, request.on_status, Status());
  } else if (request.on_descriptor && request.status) {
    call_back(request.kind, request.on_descriptor, Result(std::move(request.descriptor)));
  } else {
    deliver_otherwise(request);
  }
  loop_.owe(request.owed ? -1 : 0);
  request.ended = false;
  context_.requests().give_back(request);
  if (--requests_ == 0 && dropped_) [[unlikely]] {
    end_if_unused();
  }
}

void Endpoint::deliver_otherwise(Request& request) noexcept {
  Status status = std::exchange(request.status, {});
  Descriptor descriptor = std::move(request.descriptor);
  if (request.on_status) {
    call_back(request.kind, request.on_status, std::move(status));
  } else if (request.on_descriptor) {
    call_back(request.kind, request.on_descriptor, Result<Descriptor>(status));
  } else if (request.on_pipe) {
    call_back(request.kind, request.on_pipe, status ? Result(std::move(request.pipe)) : status);
  } else if (Outcome* outcome = std::exchange(request.outcome, nullptr)) {
    outcome->status = std::move(status);
    outcome->descriptor = std::move(descriptor);
    outcome->pipe = std::move(request.pipe);
    context_.driver().finish(*outcome);
  }
}

void Endpoint::make_timer() {
  timer_.emplace(loop_.reactor(), [this] {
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
  TimerScan scan(Clock::now());
  const auto is_due = [&] { return !deadlines_.empty() && scan.passed(deadlines_.begin()->first); };
  if (is_due()) {
    std::for_each(deadlines_.begin(), deadlines_.upper_bound(scan.now()),
                  [](auto& entry) { entry.second->overdue = true; });
    catch_up();
  }
  while (is_due()) {
    expire(*deadlines_.begin()->second, Code::timed_out);
  }
  check_times(scan);
  scan_at(scan.next());
}

void Endpoint::note_stop(Request* request) noexcept {
  if (request != nullptr) {
    const std::lock_guard lock(stopped_mutex_);
    stopped_.push(*request);
  }
  if (stops_task_.request()) {
    context_.driver().post(stops_task_);
  }
}

void Endpoint::on_stops() noexcept {
  const auto next_stopped = [this] {
    const std::lock_guard lock(stopped_mutex_);
    return stopped_.pop();
  };
  catch_up();
  while (Request* request = next_stopped()) {
    expire(*request, Code::cancelled);
  }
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
  if (dropped_ && finished_ && requests_ == 0 && !stops_task_.requested() &&
      !std::exchange(unused_, true)) {
    loop_.defer(unused_task_);
  }
}

void Endpoint::on_unused() noexcept { delete this; }

}  // namespace tensorwire::detail
