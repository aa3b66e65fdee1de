#include "core/pipe/selector_core.h"

namespace tensorwire::detail {

void Selectable::tell_selectors() noexcept {
  if (is_selected() && is_ready()) {
    for (SelectorCore* selector : selectors_) {
      selector->note_ready(*this);
    }
  }
}

void Selectable::on_last_handle_gone() noexcept {
  while (is_selected()) {
    selectors_.back()->remove(*this);
  }
}

void SelectorCore::open() noexcept {
  if (const Status status = context().enrol(*this); !status) {
    end(status);
  }
}

void SelectorCore::add(Selectable& endpoint, std::uint64_t key) noexcept {
  if (!ended_.ok()) {
    return;
  }
  try {
    Members fresh{{&endpoint, key}};
    endpoint.selectors_.reserve(endpoint.selectors_.size() + 1);
    const auto [entry, is_new] = members_.try_emplace(&endpoint, fresh.begin());
    if (is_new) {
      idle_.splice(idle_.end(), fresh);
      endpoint.selectors_.push_back(this);
    }
    entry->second->key = key;
  } catch (const std::bad_alloc&) {
    return end(out_of_memory());  // A member that went missing would never be reported.
  }
  endpoint.on_selection_changed();
  endpoint.tell_selectors();
}

void SelectorCore::remove(Selectable& endpoint) noexcept {
  if (const auto entry = members_.extract(&endpoint)) {
    (entry.mapped()->is_candidate ? candidates_ : idle_).erase(entry.mapped());
    std::erase(endpoint.selectors_, this);
    endpoint.on_selection_changed();
  }
}

void SelectorCore::note_ready(Selectable& endpoint) noexcept {
  const Members::iterator member = members_.find(&endpoint)->second;
  if (!std::exchange(member->is_candidate, true)) {
    candidates_.splice(candidates_.end(), idle_, member);
  }
  // At the round's end, so that one wait gives all that the round has found.
  if (!waits_.empty() && answer_task_.request()) {
    loop_.defer(answer_task_);
  }
}

void SelectorCore::answer_waits() noexcept {
  for (auto next = candidates_.begin(); next != candidates_.end();) {
    if (const auto member = next++; !member->endpoint->is_ready()) {
      member->is_candidate = false;
      idle_.splice(idle_.end(), candidates_, member);
    }
  }
  while (!candidates_.empty() && !waits_.empty()) {
    Request& wait = *waits_.pop();
    wait.status = unless_out_of_memory([&] {
      wait.ready->reserve(candidates_.size());
      for (const Member& member : candidates_) {
        wait.ready->push_back(member.key);
      }
      return Status();
    });
    end_request(wait);
  }
}

void SelectorCore::begin(Request& request) noexcept {
  if (!ended_.ok() || request.stop.stop_requested()) {
    request.status = ended_.ok() ? expiry_of(request.kind, Code::cancelled) : ended_;
  }
  if (!request.status) {
    return end_request(request);
  }
  waits_.push(request);
  answer_waits();
}

void SelectorCore::give_up(Request& request, Code code) noexcept {
  waits_.remove(request);
  request.status = expiry_of(request.kind, code, ", with no member ready");
  end_request(request);
}

void SelectorCore::callback_threw(OpKind kind, std::string_view what) noexcept {
  const Status failure = error(Code::callback_failed, "the callback of a selector's {} threw: {}",
                               name_of(kind), what);
  context().log(LogLevel::error, failure.message());
}

void SelectorCore::shut_down(TimePoint /*deadline*/) noexcept { end(closed_status()); }

void SelectorCore::end(const Status& status) noexcept {
  if (!ended_.ok()) {
    return;
  }
  ended_ = status;
  closed_ = true;
  while (!members_.empty()) {
    remove(*members_.begin()->first);
  }
  while (Request* wait = waits_.pop()) {
    wait->status = status;
    end_request(*wait);
  }
  note_finished();
}

}  // namespace tensorwire::detail
