#include "core/session/connection.h"

namespace tensorwire::detail {

Connection::Connection(SessionHost& owner, Resources& shared, const SessionSetup& setup)
    : host(owner),
      resources(shared),
      tracing(setup.tracing),
      link(fault, [this](const Status& why) { return paths.leave_transport(why); }),
      input(link),
      output(link),
      peer_credit{setup.window},
      paths(setup.paths, setup.connecting, owner, setup.io, link, output, fault) {
  fault.set_peer(setup.address);
}

void Connection::log_trace(OpKind kind, std::uint64_t id, std::uint64_t bytes,
                           std::string_view event, const Status& status,
                           std::uint64_t number) const noexcept try {
  host.trace({kind, status.code(), number, id, bytes, event});
  host.log(LogLevel::debug,
           fmt::format("pipe to {}: {}{} ({} bytes): {}{}{}", fault.peer(), name_of(kind),
                       id != Batch::no_message ? fmt::format(" of message {}", id) : "", bytes,
                       event, status ? "" : ": ", status.message()));
} catch (const std::bad_alloc&) {
  return;  // The line is lost.
}

void Connection::end_call(Call& call, Status status) noexcept {
  List<Call>::remove(call);
  if (Operation* unused = std::exchange(call.operation, nullptr)) {
    spend(*unused);
  }
  call.status = std::move(status);
  ++changes;
  host.complete(call);
}

void Connection::recycle_spent() noexcept {
  while (Operation* operation = spent.pop()) {
    TENSORWIRE_ASSERT(!OperationQueue::is_listed(*operation));
    TENSORWIRE_ASSERT(!OperationList::Members::is_listed(*operation));
    for (const Piece& piece : operation->pinned ? operation->pieces : std::span<Piece>()) {
      if (piece.region != nullptr) {
        resources.regions.unpin(*piece.region);
      }
    }
    operation->call = nullptr;
    operation->recycle(resources);
  }
}

Status Connection::expiry_of(const Call& call, std::string_view detail) const noexcept {
  return fault.describe(call.expiry, detail::expiry_of(call.kind, call.expiry, detail).message());
}

void Connection::interrupt(Operation& operation) noexcept {
  const Call& call = *operation.call;
  operation.status = expiry_of(call, " while under way, which ends the pipe");
  const Status cause = error(call.expiry, "it ended because a {} while under way",
                             detail::expiry_of(call.kind, call.expiry).message());
  fault.give_up(Code::peer_lost, Code::peer_lost, cause.message());
}

bool Connection::is_read_by_peer() noexcept {
  // More than an honest peer can be owed, even if every tensor of the largest message changes
  // route.
  constexpr std::size_t max_queued_control = std::size_t{128} << 20;
  if (output.control_bytes() > max_queued_control) {
    fault.breach("it keeps asking, and never reads the answers");
  }
  return !fault;
}

bool Connection::is_synced(Confirmation& wait) {
  if (wait.sync == 0) {
    output.control({.type = FrameType::sync});
    wait.sync = ++syncs_sent;
  }
  return syncs_answered >= wait.sync;
}

void OperationList::add(Operation& operation) noexcept {
  operation.number = ++connection_.operations;
  live.push(operation);
}

/// Counts it, ends its call if it has one, and takes it out of `live`.
void OperationList::leave(Operation& operation) noexcept {
  connection_.progress.settle(operation);
  connection_.trace(operation, "ended");
  Members::remove(operation);
  operation.state = OpState::draining;
  if (Call* call = std::exchange(operation.call, nullptr)) {
    call->operation = nullptr;
    connection_.end_call(*call, operation.status);
  }
}

void OperationList::report_successes() noexcept {
  for (Operation* first = live.first(); first != nullptr && first->state == OpState::awaiting_turn;
       first = live.first()) {
    leave(*first);
    connection_.spend(*first);
  }
}

void OperationList::finish(Operation& operation) noexcept {
  TENSORWIRE_ASSERT(operation.holds == 0 && Members::is_listed(operation));
  OperationQueue::remove(operation);
  if (operation.call != nullptr && operation.status && live.first() != &operation) {
    return connection_.set_state(operation, OpState::awaiting_turn);
  }
  operation.state == OpState::draining ? Members::remove(operation) : leave(operation);
  ++connection_.changes;
  connection_.spend(operation);
  report_successes();
}

void OperationList::end_call(Operation& operation) noexcept {
  TENSORWIRE_ASSERT(operation.state != OpState::draining);
  const bool is_over = operation.state == OpState::awaiting_turn;
  leave(operation);
  is_over ? connection_.spend(operation) : draining.push(operation);
  report_successes();
}

void OperationList::stop(Operation& operation) noexcept {
  operation.abandoned = true;
  if (operation.holds != 0 && connection_.paths.still_fills(operation)) {
    connection_.set_state(operation, OpState::stopping);
  } else {
    end_call(operation);
  }
}

}  // namespace tensorwire::detail
