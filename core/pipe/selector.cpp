#include "tensorwire/selector.h"

#include "core/pipe/listener_core.h"
#include "core/pipe/pipe_core.h"
#include "core/pipe/selector_core.h"
#include "core/pipe/submit.h"
#include "core/session/access.h"

namespace tensorwire {
namespace {

using Keys = std::vector<Selector::Key>;

/// Adds the member under the key, or removes it if there is none.
template <typename Member>
Status change(detail::SelectorHandle* handle, const Member& member,
              std::optional<Selector::Key> key) try {
  const auto* members_handle = detail::Access::handle(member);
  if (!detail::is_usable(handle)) {
    return detail::empty_handle("Selector");
  }
  if (!detail::is_usable(members_handle)) {
    return detail::empty_handle(std::is_same_v<Member, Pipe> ? "Pipe" : "Listener");
  }
  detail::SelectorCore& selector = handle->core();
  detail::Selectable& endpoint = members_handle->core();
  if (&endpoint.context() != &selector.context()) {
    return {Code::invalid_argument,
            "a selector takes only the pipes and listeners of its own context"};
  }
  if (key && selector.is_closed()) {
    return detail::SelectorCore::closed_status();
  }
  selector.context().driver().submit(detail::make_task([&selector, &endpoint, key] {
    key ? selector.add(endpoint, *key) : selector.remove(endpoint);
  }));
  return {};
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

/// It looks at the pipes first, so that one which stays ready does not hide the others.
detail::Submission begin_wait(detail::SelectorCore& selector, bool blocking,
                              const CallOptions& options) {
  const detail::Entry entry(selector, blocking);
  entry.catch_up(!options.deadline.never() && options.deadline.time() <= detail::Clock::now());
  const detail::Submission submission(selector, entry, detail::OpKind::select);
  submission.bound(options);
  return submission;
}

}  // namespace

Status Selector::add(const Pipe& pipe, Key key) const { return change(handle_.get(), pipe, key); }

Status Selector::add(const Listener& listener, Key key) const {
  return change(handle_.get(), listener, key);
}

Status Selector::remove(const Pipe& pipe) const { return change(handle_.get(), pipe, {}); }

Status Selector::remove(const Listener& listener) const {
  return change(handle_.get(), listener, {});
}

void Selector::wait(Callback<Result<Keys>> callback, const CallOptions& options) const {
  if (!detail::is_usable(handle_)) {
    detail::fail_elsewhere(callback, "Selector");
    return;
  }
  auto keys = std::make_unique<Keys>();
  Keys* const ready = keys.get();
  Callback<Status> on_status = [keys = std::move(keys),
                                callback = std::move(callback)](const Status& status) mutable {
    callback(status ? Result<Keys>(std::move(*keys)) : Result<Keys>(status));
  };
  detail::Submission submission = begin_wait(handle_->core(), false, options);
  submission.request().ready = ready;
  submission.request().on_status = std::move(on_status);
  submission.send();
}

Result<Keys> Selector::wait(const CallOptions& options) const try {
  if (!detail::is_usable(handle_)) {
    return detail::empty_handle("Selector");
  }
  if (detail::Loop::in_callback() != nullptr) {
    return detail::blocked_in_callback("wait");
  }
  Keys keys;
  detail::Submission submission = begin_wait(handle_->core(), true, options);
  submission.request().ready = &keys;
  detail::Outcome outcome;
  submission.wait(outcome);
  if (!outcome.status) {
    return outcome.status;
  }
  return keys;
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

void Selector::close() const {
  if (detail::is_usable(handle_)) {
    handle_->core().request_close();
  }
}

}  // namespace tensorwire
