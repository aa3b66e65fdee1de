#include "tensorwire/listener.h"

#include "core/pipe/listener_core.h"
#include "core/pipe/submit.h"

namespace tensorwire {

std::string Listener::address() const { return handle_ ? handle_->core().address() : ""; }

std::vector<std::string> Listener::addresses() const {
  return handle_ ? handle_->core().addresses() : std::vector<std::string>();
}

void Listener::accept(Callback<Result<Pipe>> callback, const CallOptions& options) const {
  if (!detail::is_usable(handle_)) {
    detail::fail_elsewhere(callback, "Listener");
    return;
  }
  if (!callback) {
    // The pipe must still be dropped as a callback would drop it.
    callback = [](const Result<Pipe>&) {};
  }
  detail::Submission submission(handle_->core(), {handle_->core(), false}, detail::OpKind::accept);
  submission.bound(options);
  submission.request().on_pipe = std::move(callback);
  submission.send();
}

Result<Pipe> Listener::accept(const CallOptions& options) const try {
  if (!detail::is_usable(handle_)) {
    return detail::empty_handle("Listener");
  }
  if (detail::Loop::in_callback() != nullptr) {
    return detail::blocked_in_callback("accept");
  }
  detail::Outcome outcome;
  detail::Submission submission(handle_->core(), {handle_->core(), true}, detail::OpKind::accept);
  submission.bound(options);
  submission.wait(outcome);
  if (!outcome.status) {
    return std::move(outcome.status);
  }
  return std::move(outcome.pipe);
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

void Listener::close() const {
  if (detail::is_usable(handle_)) {
    detail::ListenerCore& listener = handle_->core();
    listener.stop_listening();
    listener.request_cut_off();
  }
}

}  // namespace tensorwire
