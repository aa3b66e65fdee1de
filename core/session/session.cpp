#include "core/session/session.h"

#include "platform/wait.h"

namespace tensorwire::detail {
namespace {

/// A reader that is keeping up comes for a message within this many polls. After that it is copied
/// aside, so that the frames behind it keep flowing.
constexpr std::uint32_t max_polls_held = 4;
/// A sender whose peer is busy fetching this much sleeps through many answers at a time, for less
/// long than the peer can take.
constexpr std::uint64_t min_nap_backlog = std::uint64_t{8} << 20;
constexpr std::uint64_t fetched_bytes_per_ns = 56;
constexpr Duration longest_nap = std::chrono::microseconds(600);

}  // namespace

void Session::attach(Transport& socket, const std::optional<Nonce>& nonce) noexcept {
  guarded([&] { opening.attach(socket, nonce); });
}

void Session::start(Call& call) noexcept {
  guarded([&] {
    if (Operation* operation = call.operation) {
      operation->call = &call;
      operation->kind = call.kind;
      operation->pinned = connection.resources.regions.pin(operation->pieces);
    }
    call.status ? begin(call) : connection.end_call(call, call.status);
  });
}

/// The call is in a list, or has ended, before anything can throw.
void Session::begin(Call& call) {
  const Fault& fault = connection.fault;
  switch (call.kind) {
    case OpKind::read_descriptor:
    case OpKind::read_into:
    case OpKind::read:
    case OpKind::discard:
      polls_held = 0;
      return call.kind == OpKind::read || call.kind == OpKind::discard ? receiver.answer(call)
                                                                       : receiver.ask(call);
    case OpKind::wait_connected:
      return opening.wait(call);
    case OpKind::close:
      closing.wait(call);
      connection.want_tick();
      return begin_close();
    case OpKind::revoke:
      exposures.revoke(call);
      break;
    default:
      if (fault || connection.is_closing) [[unlikely]] {
        return connection.end_call(
            call, fault ? fault.lasting_status() : fault.describe(Code::closed, closed_here));
      }
      if (call.kind == OpKind::get || call.kind == OpKind::put) {
        remote.start(static_cast<OneSided&>(*call.operation));
      } else {
        sender.add(static_cast<Write&>(*call.operation));
      }
  }
  if (connection.running()) {
    writer.pump();
  }
  if (call.operation != nullptr) {
    connection.want_tick();
  }
}

void Session::give_up(Call& call, Code code) noexcept {
  const bool again = call.expiry != Code::ok;
  call.expiry = again ? call.expiry : code;
  guarded([&] {
    if (call.kind == OpKind::close) {
      give_up_closing(call);
    } else if (List<Call>::is_listed(call)) {
      constexpr std::string_view goes_on =
          ", so bytes may still land; it goes on, and another call waits for it again";
      connection.end_call(call,
                          connection.expiry_of(call, call.kind == OpKind::revoke ? goes_on : ""));
    } else if (auto* read = dynamic_cast<Read*>(call.operation)) {
      reads.give_up(*read, again);
    } else if (connection.fault) {
      return;  // It ends as soon as the devices let go.
    } else if (auto* write = dynamic_cast<Write*>(call.operation)) {
      sender.give_up(*write);
    } else {
      remote.give_up(static_cast<OneSided&>(*call.operation), again);
    }
  });
}

void Session::give_up_closing(Call& call) noexcept {
  if (phase() != Phase::ended) {
    const Status expiry = expiry_of(call.kind, call.expiry,
                                    " before its transfers had ended and the peer had all that "
                                    "was written, so it was aborted");
    call.status = connection.fault.describe(call.expiry, expiry.message());
    connection.fault.give_up(Code::cancelled, Code::peer_lost, expiry.message());
  } else if (const Status expiry = connection.expiry_of(call); reads.fail_waiting(expiry)) {
    call.status = expiry;
  }
}

OpState Session::state_of(const Call& call) const noexcept {
  return call.kind == OpKind::close    ? OpState::closing
         : call.kind == OpKind::revoke ? OpState::revoking
         : !connected()                ? OpState::connecting
         : List<Call>::is_listed(call) ? OpState::awaiting_message
                                       : call.operation->state;
}

std::uint64_t Session::bytes_done(const Call& call) const noexcept {
  const Operation* operation = call.operation;
  const auto* write = dynamic_cast<const Write*>(operation);
  return operation == nullptr                         ? 0
         : operation->state == OpState::awaiting_turn ? operation->bytes
         : write != nullptr                           ? sender.bytes_done(*write)
                                                      : reads.bytes_done(*operation);
}

void Session::expose(const TokenFields& token, const Piece& memory, bool writable) noexcept {
  guarded([&] { exposures.expose(token, memory, writable); });
}

void Session::forget(const RegionMemory& region) noexcept {
  if (phase() == Phase::open) {
    guarded([&] { connection.paths.forget(region); });
  }
}

void Session::close() noexcept {
  guarded([&] { begin_close(); });
}

void Session::begin_close() {
  if (const Fault& fault = connection.fault; !connection.is_closing) {
    connection.is_closing = true;
    connection.is_in_service = false;
    const bool failed = fault && fault.status().code() != Code::closed;
    receiver.close(failed ? fault.lasting_status() : fault.describe(Code::closed, closed_here));
  }
}

void Session::abort(Code code, std::string_view cause) noexcept {
  guarded([&] {
    connection.fault.raise(code, cause);
    if (phase() == Phase::ended) {
      reads.fail_waiting(connection.fault.describe(code, cause));
    }
  });
}

void Session::abort(Status status) noexcept {
  guarded([&] { connection.fault.raise(std::move(status)); });
}

void Session::give_up_connecting(Code code, std::string_view cause) noexcept {
  guarded([&] { connection.fault.give_up(code, Code::unreachable, cause); });
}

[[gnu::flatten]] bool Session::poll() noexcept {
  bool worked = true;
  guarded([&] {
    worked = pump(polls_held < max_polls_held ? Patience::leave_it : Patience::take_all);
  });
  return worked;
}

/// One turn of every part that has work. Gives whether any had.
bool Session::pump(Patience patience) {
  PathSet& paths = connection.paths;
  const std::uint64_t before = connection.input.position() + connection.changes;
  bool worked = false;
  if (paths.has_watching()) {
    worked = paths.work_watching();
    opening.negotiate();
  }
  if (connection.running()) [[likely]] {
    worked |= connection.link.poll();
    worked |= !opening.expects_frames() && opening.advance();
    if (opening.expects_frames()) [[likely]] {
      worked |= read_frames(patience);
    }
  }
  if (paths.has_woken() || reads.wants_turn() || remote.wants_turn() || exposures.wants_turn() ||
      writer.has_work()) {
    worked |= do_chores();
  }
  return worked || connection.input.position() + connection.changes != before ||
         (connection.fault && phase() != Phase::ended);
}

/// All of a turn that follows the input.
bool Session::do_chores() {
  PathSet& paths = connection.paths;
  bool worked = paths.has_woken();
  if (!connection.fault || phase() == Phase::ended) {
    paths.work_woken();
    opening.negotiate();
    reads.poll();
    remote.poll();
    exposures.poll();
  }
  if (connection.running()) {
    worked |= writer.pump();
    writer.flush();
  }
  return worked || paths.has_woken();
}

void Session::flush() noexcept {
  if (connection.running()) {
    guarded([&] {
      writer.pump();
      writer.flush();
    });
  }
}

Duration Session::nap() noexcept {
  const std::uint64_t backlog = sender.take_backlog();
  if (backlog < min_nap_backlog || !is_steady() || !connection.output.idle() ||
      connection.paths.wants_output() || connection.paths.has_watching() || !reads.empty() ||
      std::exchange(messages_at_nap_, receiver.messages()) != receiver.messages()) {
    return {};
  }
  return std::min<Duration>(std::chrono::nanoseconds(backlog / fetched_bytes_per_ns), longest_nap);
}

bool Session::arm() noexcept {
  bool armed = false;
  guarded([&] {
    armed = !pump(Patience::take_all) &&
            (!connection.running() ||
             (connection.paths.arm() && connection.link.arm(!connection.output.idle())));
  });
  return armed && !connection.paths.has_woken();
}

void Session::disarm() noexcept {
  if (connection.running()) {
    connection.link.disarm();
  }
}

void Session::tick() noexcept {
  connection.ticking = false;
  guarded([&] {
    sender.tick();
    remote.tick();
    if (phase() == Phase::open && !closing.lingering()) {
      reads.tick();
      if (connection.has(feature::progress)) {
        connection.progress.report(connection.output);
      }
    }
    if (phase() != Phase::ended && (!idle() || exposures.has_calls() || connection.is_closing)) {
      connection.want_tick();
    }
  });
}

bool Session::spin(Transport& in) noexcept {
  // About two microseconds, for which nothing else on the loop is polled.
  for (int looks = 96; looks != 0; --looks) {
    if (!in.peek().empty()) {
      return true;
    }
    // Without this, the processor runs many looks ahead, and must undo them when the bytes come.
    cpu_relax();
  }
  return false;
}

void Session::after_step() noexcept {
  if (connection.is_closing && phase() == Phase::open && !connection.fault && idle()) {
    connection.fault.attempt([this] { closing.advance(); });
  }
  if (connection.fault && phase() != Phase::ended && !opening.reject_connection()) {
    end();
  }
  if (phase() == Phase::ended) {
    wind_down();
  }
  connection.recycle_spent();
}

void Session::end() noexcept {
  if (connection.running()) {
    writer.say_farewell(receiver.whole_messages());
  }
  closing.excuse_lost_peer();
  connection.phase = Phase::ended;
  connection.output.abandon();
  // The channels go first: until they have stopped, no buffer is the caller's.
  connection.paths.stop();
  receiver.end();
  opening.end();
}

/// Follows the end, and each step after it. A device may still be using the caller's memory.
void Session::wind_down() noexcept {
  remote.poll();
  if (!connection.paths.reads_sources() && !remote.is_moving()) {
    sender.end();
    if (reads.empty()) {
      exposures.end();
    }
  }
  if (finished()) {
    connection.paths.clear();
    closing.end();
  }
}

}  // namespace tensorwire::detail
