#include "core/session/opening.h"

namespace tensorwire::detail {
namespace {

/// Whether a handshake's failure is the connection's, so that another address may do better.
bool is_rejection(Code code) {
  return code == Code::peer_lost || code == Code::unreachable || code == Code::protocol_error ||
         code == Code::incompatible_version || code == Code::unauthenticated;
}

}  // namespace

Opening::Opening(Connection& connection, Sender& sender, Exposures& exposures, FrameWriter& writer,
                 const SessionSetup& setup)
    : connection_(connection),
      sender_(sender),
      exposures_(exposures),
      writer_(writer),
      host_(setup.handshake_host),
      connecting_(setup.connecting),
      key_(setup.key),
      hello_{.name = std::string(setup.name),
             .window = setup.window,
             .paths = connection.paths.known(),
             .peer_timeout = setup.peer_timeout,
             .nonce = setup.key != nullptr ? setup.nonce : std::nullopt,
             .features = setup.features,
             .encryption = setup.encryption,
             .trace_id = setup.trace_id} {}

void Opening::attach(Transport& socket, const std::optional<Nonce>& nonce) {
  connection_.link.attach(socket);
  connection_.phase = Phase::greeting;
  hello_.nonce = nonce ? nonce : hello_.nonce;
  if (key_ != nullptr && !hello_.nonce) {
    return connection_.fault.raise(Code::resource_exhausted,
                                   "the system gave no random bytes for a nonce");
  }
  handshake_.emplace(connecting_, hello_, key_, connection_.link, connection_.output,
                     connection_.fault);
  // It must never serve twice.
  hello_.nonce.reset();
  writer_.pump();
}

bool Opening::advance() {
  if (connection_.phase == Phase::greeting) {
    return read_hello();
  }
  const Result<bool> done = host_->finish_tls();
  if (!done) {
    connection_.fault.raise(done.status().code(), done.status().message());
  } else if (*done) {
    is_encrypted_ = true;
    if (hello_.encryption == Encryption::required) {
      connection_.output.control({.type = FrameType::name}, hello_.name);
    }
    admit_peer();
  }
  return done && *done;
}

void Opening::on_name(Bytes name) {
  if (!is_encrypted_ || connected_ || !peer_name_.empty()) {
    return connection_.fault.breach("it told its name out of turn");
  }
  set_peer_name(escape(name.text().substr(0, max_context_name_bytes)));
}

void Opening::set_peer_name(std::string name) {
  peer_name_ = std::move(name);
  if (!peer_name_.empty()) {
    connection_.fault.set_peer(fmt::format("{} at {}", peer_name_, connection_.fault.peer()));
  }
}

bool Opening::read_hello() {
  Fault& fault = connection_.fault;
  if (handshake_->read()) {
    key_ != nullptr ? void(connection_.phase = Phase::proving) : admit_peer();
    return true;
  }
  if (handshake_->unanswered() && connection_.link.socket().failure().code() == Code::peer_lost) {
    fault.raise(Code::peer_lost, "it hung up without a hello");
  } else if (!handshake_->lane()) {
    connection_.link.starved();
  } else if (host_ != nullptr && host_->hand_over(*handshake_->lane())) {
    fault.raise(Code::closed, "it became a lane of another pipe");
  } else {
    fault.breach("it opened a lane that no pipe expects");
  }
  return false;
}

void Opening::on_proof(const FrameHeader& header, Bytes body) {
  if (handshake_->check_proof(header, body)) {
    // This end's own proof must leave before its first heartbeat can.
    writer_.pump();
    writer_.flush();
    const std::optional<Proof> key = handshake_->tls_key();
    if (!key) {
      return admit_peer();
    }
    connection_.phase = Phase::securing;
    const Status status = host_->start_tls(*key);
    status ? void(advance()) : connection_.fault.raise(status.code(), status.message());
  }
}

void Opening::admit_peer() {
  Fault& fault = connection_.fault;
  const Hello& peer = handshake_->peer();
  set_peer_name(peer.name);
  hello_.trace_id = connecting_ ? hello_.trace_id : peer.trace_id;
  connection_.phase = Phase::negotiating;
  connection_.features = hello_.features & peer.features;
  sender_.open(peer.window);
  if (const Status status = host_ != nullptr ? host_->admitted(peer.peer_timeout) : Status();
      !status) {
    return fault.raise(status.code(), status.message());
  }
  connection_.paths.start(peer.paths, connection_.features);
  negotiate();
}

void Opening::negotiate() {
  if (connection_.phase != Phase::negotiating || connection_.fault || !connection_.paths.settle() ||
      connection_.fault) {
    return;
  }
  if (is_encrypted_ && connection_.paths.transport() == PathId::tcp) {
    connection_.paths.note_passed_on(PathId::tcp, "encrypted by TLS 1.3");
  }
  connection_.phase = Phase::open;
  connection_.is_in_service = !connection_.is_closing;
  connected_ = true;
  exposures_.open();
  while (Call* waiter = waiters_.first()) {
    connection_.end_call(*waiter, {});
  }
}

void Opening::wait(Call& call) noexcept {
  const Fault& fault = connection_.fault;
  if (!connected_ && !fault) {
    return waiters_.push(call);
  }
  // The expiry of `connect` is the outcome, unless the call could take it for its own.
  const Code code = fault.status().code();
  const bool ambiguous = (code == Code::timed_out && call.deadline != never) ||
                         (code == Code::cancelled && call.stop.stop_possible());
  connection_.end_call(call, connected_  ? Status()
                             : ambiguous ? fault.lasting_status()
                                         : fault.status());
}

bool Opening::reject_connection() noexcept {
  Fault& fault = connection_.fault;
  if (connection_.phase < Phase::greeting || connection_.phase > Phase::securing ||
      fault.was_given_up() || !is_rejection(fault.status().code()) || host_ == nullptr ||
      !host_->take_rejection({fault.status().code(), fault.cause()})) {
    return false;
  }
  writer_.say_farewell(0);
  fault.clear();
  connection_.output.clear();
  connection_.input.clear();
  handshake_.reset();
  connection_.phase = Phase::dialling;
  return true;
}

void Opening::end() noexcept {
  while (Call* waiter = waiters_.first()) {
    connection_.end_call(*waiter, connection_.fault.status());
  }
}

}  // namespace tensorwire::detail
