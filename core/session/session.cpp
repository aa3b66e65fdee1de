// A session's calls and its life. session_frames.cpp has its stream.

#include "core/session/session.h"

namespace tensorwire::detail {
namespace {

constexpr std::string_view closed_here = "it was closed at this end";

/// Whether a handshake's failure is the connection's, so that another address may do better.
bool is_rejection(Code code) {
  return code == Code::peer_lost || code == Code::unreachable || code == Code::protocol_error ||
         code == Code::incompatible_version || code == Code::unauthenticated;
}

}  // namespace

Session::Session(SessionHost& host, IncomingPool& pool, const Setup& setup)
    : host_(host),
      link_(fault_, [this](const Status& why) { return paths_.leave_transport(why); }),
      output_(link_),
      paths_(setup.paths, setup.connecting, host, link_, output_, fault_),
      sender_(host, paths_, output_, fault_),
      remote_(host, paths_, sender_, output_, fault_),
      exposures_(host, paths_, output_, fault_),
      receiver_(host, paths_, link_, output_, fault_, exposures_, pool, setup.window),
      connecting_(setup.connecting),
      key_(setup.key),
      hello_{.name = std::string(setup.name),
             .window = setup.window,
             .paths = paths_.known(),
             .peer_timeout = setup.peer_timeout,
             .nonce = setup.key != nullptr ? setup.nonce : std::nullopt,
             .features = setup.features} {
  fault_.set_peer(setup.address);
}

void Session::attach(Transport& socket) noexcept {
  guarded([&] {
    link_.attach(socket);
    phase_ = Phase::greeting;
    if (key_ != nullptr && !hello_.nonce) {
      return fault_.raise(Code::resource_exhausted, "the system gave no random bytes for a nonce");
    }
    handshake_.emplace(connecting_, hello_, key_, link_, output_, fault_);
    pump_output();
  });
}

void Session::negotiate() {
  if (!paths_.settle() || fault_) {
    return;
  }
  phase_ = Phase::open;
  connected_ = true;
  remote_.open();
  exposures_.open();
  while (Request* waiter = connect_waiters_.pop()) {
    host_.complete(*waiter);
  }
}

void Session::start(Request& request) noexcept {
  guarded([&] {
    try {
      begin(request);
    } catch (const std::bad_alloc&) {
      if (request.holds != 0) {
        throw;
      }
      refuse(request, out_of_memory());
    }
    if (!running()) {
      return;
    }
    if (request.kind == OpKind::write || request.kind >= OpKind::set_device_map) {
      pump_output();
    } else {
      polls_held_ = 0;
      if (receiver_.hungry()) {
        pump_input(true);
      }
    }
  });
}

/// If this throws, the request has holds or is in no queue.
void Session::begin(Request& request) {
  switch (request.kind) {
    case OpKind::write:
    case OpKind::set_device_map:
    case OpKind::get:
    case OpKind::put:
      if (fault_ || closing_ != Closing::no) [[unlikely]] {
        refuse(request,
               fault_ ? fault_.lasting_status() : fault_.describe(Code::closed, closed_here));
      } else if (request.kind == OpKind::get || request.kind == OpKind::put) {
        remote_.start(request);
      } else {
        sender_.add(request);
      }
      break;
    case OpKind::expose:
      exposures_.expose(request);
      break;
    case OpKind::revoke:
      exposures_.revoke(request);
      break;
    case OpKind::read_descriptor:
      receiver_.read_descriptor(request);
      break;
    case OpKind::read:
      receiver_.read(request);
      break;
    case OpKind::discard:
      receiver_.discard(request);
      break;
    case OpKind::wait_connected:
      if (connected_ || fault_) {
        refuse(request, handshake_outcome(request));
      } else {
        connect_waiters_.push(request);
      }
      break;
    case OpKind::close:
      begin_close();
      close_waiters_.push(request);
      break;
    case OpKind::accept:
    case OpKind::select:
      refuse(request, error(Code::invalid_argument, "a pipe cannot {}", name_of(request.kind)));
      break;
  }
}

/// The expiry of `connect` is that outcome, unless the call could take it for its own.
Status Session::handshake_outcome(const Request& waiter) const noexcept {
  if (connected_) {
    return {};
  }
  const Code code = fault_.status().code();
  const bool ambiguous = (code == Code::timed_out && waiter.deadline != never) ||
                         (code == Code::cancelled && waiter.stop.stop_possible());
  return ambiguous ? fault_.lasting_status() : fault_.status();
}

void Session::refuse(Request& request, Status status) noexcept {
  request.status = std::move(status);
  host_.complete(request);
}

void Session::close() noexcept {
  guarded([&] { begin_close(); });
}

void Session::begin_close() {
  if (closing_ == Closing::no) {
    const bool failed = fault_ && fault_.status().code() != Code::closed;
    receiver_.close(failed ? fault_.lasting_status() : fault_.describe(Code::closed, closed_here));
    closing_ = Closing::finishing;
  }
}

void Session::advance_close() {
  if (phase_ != Phase::open || !sender_.idle() || !receiver_.idle() || !remote_.idle()) {
    return;
  }
  if (closing_ == Closing::finishing) {
    output_.control({.type = FrameType::close});
    link_.socket().begin_closing();
    closing_ = Closing::queued;
  }
  pump_output();
  link_.flush();
  if (closing_ == Closing::left && link_.finish_output(needs_receipt())) {
    closing_ = Closing::sent;
  }
  if (closing_ == Closing::sent && (needs_receipt() ? link_.has_receipt() : link_.delivered())) {
    fault_.raise(Code::closed, closed_here);
  }
}

/// Without one, a frozen or dying peer cannot be told from one that holds the messages.
bool Session::needs_receipt() const noexcept {
  return has(feature::receipts) && sender_.messages() != 0;
}

/// For a peer that is lost after the `close` frame has left: whether it had done what that asks.
bool Session::peer_took_all() noexcept {
  if (link_.has_receipt() || peer_saw_all_) {
    return true;
  }
  const Transport& socket = link_.socket();
  if (!closed_on_socket_ || sender_.messages() == 0) {
    return !needs_receipt() && !socket.failure().ok();
  }
  // A peer cannot put a receipt inside a frame of its own, and then its clean end speaks for it.
  return socket.ended_cleanly() && link_.delivered();
}

void Session::abort(Code code, std::string_view cause) noexcept {
  guarded([&] {
    fault_.raise(code, cause);
    if (phase_ == Phase::ended && receiver_.has_gated()) {
      receiver_.fail_gated(fault_.describe(code, cause));
    }
  });
}

void Session::abort(Status status) noexcept {
  guarded([&] { fault_.raise(std::move(status)); });
}

void Session::give_up_connecting(Code code, std::string_view cause) noexcept {
  guarded([&] { fault_.give_up(code, Code::unreachable, cause); });
}

void Session::forget(const RegionMemory& region) noexcept {
  if (phase_ == Phase::open) {
    guarded([&] { paths_.forget(region); });
  }
}

void Session::expire(ExpiryScan& scan) noexcept {
  guarded([&] {
    connect_waiters_.extract([&](Request& waiter) {
      const Code code = scan.judge(waiter);
      if (code != Code::ok) {
        refuse(waiter, expiry_of(fault_, waiter.kind, code));
      }
      return code != Code::ok;
    });
    for (Request* waiter = close_waiters_.first(); waiter != nullptr;
         waiter = Queue<Request>::after(*waiter)) {
      const Code code = scan.judge(*waiter);
      if (code != Code::ok && phase_ == Phase::ended && receiver_.has_gated()) {
        waiter->status = expiry_of(fault_, waiter->kind, code);
        receiver_.fail_gated(waiter->status);
      } else if (code != Code::ok && phase_ != Phase::ended) {
        const Status expiry = expiry_of(waiter->kind, code,
                                        " before its transfers had ended and the peer had all that "
                                        "was written, so it was aborted");
        waiter->status = fault_.describe(code, expiry.message());
        fault_.give_up(Code::cancelled, Code::peer_lost, expiry.message());
      }
    }
    receiver_.expire(scan);
    exposures_.expire(scan);
    if (phase_ != Phase::ended) {
      remote_.expire(scan);
      sender_.expire(scan);
    }
  });
}

/// Gives whether the fault has ended only the connection, and left the session dialling again.
bool Session::reject_connection() noexcept {
  if ((phase_ != Phase::greeting && phase_ != Phase::proving) || fault_.was_given_up() ||
      !is_rejection(fault_.status().code()) ||
      !host_.take_rejection({fault_.status().code(), fault_.cause()})) {
    return false;
  }
  say_farewell();
  fault_.clear();
  output_.clear();
  handshake_.reset();
  phase_ = Phase::dialling;
  input_ = Input::header;
  gathered_ = 0;
  return true;
}

void Session::end() noexcept {
  const Status& status = fault_.status();
  if (running()) {
    say_farewell();
  }
  if (fault_.came_from_peer() && status.code() == Code::peer_lost && closing_ >= Closing::left &&
      peer_took_all()) {
    fault_.replace(Code::closed, closed_here);
  }
  phase_ = Phase::ended;
  output_.abandon();
  // The channels go first: until they have stopped, no buffer is the caller's.
  paths_.stop();
  receiver_.end();
  while (Request* waiter = connect_waiters_.pop()) {
    refuse(*waiter, status);
  }
}

/// Follows the end, and each step after it. A device may still be using the caller's memory.
void Session::wind_down() noexcept {
  remote_.wind_down();
  if (!paths_.reads_sources()) {
    sender_.end(fault_.status());
    if (receiver_.idle()) {
      exposures_.end();
    }
  }
  if (finished()) {
    paths_.clear();
    while (Request* waiter = close_waiters_.pop()) {
      const bool has_own = fault_.status().code() == Code::closed || !waiter->status.ok();
      refuse(*waiter, has_own ? waiter->status : fault_.lasting_status());
    }
  }
}

/// Sends what is ready, and the reason for the end, as far as that takes no waiting.
void Session::say_farewell() noexcept {
  const Status& status = fault_.status();
  if (fault_.came_from_peer()) {
    return;
  }
  try {
    if (!output_.idle() && (batch_ == Batch::other || batch_ == Batch::close)) {
      output_.drain();
    }
    if (output_.idle() && phase_ != Phase::greeting) {
      output_.control({.type = FrameType::fail,
                       .flags = static_cast<std::uint16_t>(status.code()),
                       .argument = receiver_.whole_messages()},
                      reason_bytes(fault_.cause()));
      output_.stage_control();
      output_.drain();
    }
    link_.flush();
  } catch (const std::bad_alloc&) {
    return;  // The peer learns of the end from the socket.
  }
}

}  // namespace tensorwire::detail
