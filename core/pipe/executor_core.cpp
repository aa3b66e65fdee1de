#include "core/pipe/executor_core.h"

#include "core/session/access.h"

namespace tensorwire::detail {

void ExecutorCore::open() noexcept {
  if (const Status status = context().enrol(*this); !status) {
    end(status);
  }
}

void ExecutorCore::begin(Request& request) noexcept {
  if (request.kind == OpKind::run) {
    unstarted_.push(request);
    if (!std::exchange(start_queued_, true)) {
      loop_.call_eagerly(start_task_);
    }
  } else if (request.status && ended_.ok() && request.deadline != never) {
    timers_.push(request);
  } else {
    request.status = request.status ? ended_ : request.status;
    end_request(request);
  }
}

void ExecutorCore::start_tasks() noexcept {
  Request& run = *unstarted_.pop();
  start_queued_ = !unstarted_.empty();
  if (start_queued_) {
    loop_.call_eagerly(start_task_);
  }
  // The request is delivered only after this task, even if it is finished inside it.
  call_back(run.kind, run.task, Access::completion(run));
}

void ExecutorCore::give_up(Request& post, Code code) noexcept {
  timers_.remove(post);
  post.status = code == Code::timed_out ? Status() : expiry_of(post.kind, code);
  end_request(post);
}

void ExecutorCore::callback_threw(OpKind kind, std::string_view what) noexcept {
  const Status failure = error(
      Code::callback_failed, "a function given to an executor's {} threw: {}", name_of(kind), what);
  context().log(LogLevel::error, failure.message());
}

void ExecutorCore::shut_down(TimePoint /*deadline*/) noexcept {
  end({Code::closed, "the executor's context has been closed, or its last handle has gone"});
}

void ExecutorCore::end(const Status& status) noexcept {
  if (ended_.ok()) {
    ended_ = status;
    while (Request* post = timers_.pop()) {
      post->status = status;
      end_request(*post);
    }
    note_finished();
  }
}

}  // namespace tensorwire::detail
