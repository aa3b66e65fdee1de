#include "core/pipe/connector.h"

#include "core/path/lane_registry.h"
#include "core/pipe/listener_core.h"
#include "core/pipe/pipe_core.h"

namespace tensorwire::detail {
namespace {

/// For a handshake that has no deadline of its own. A poll-mode peer may take long over a turn.
constexpr std::chrono::seconds handshake_time(30);

std::optional<Nonce> make_nonce() {
  const Result<Token> first = make_token();
  const Result<Token> second = make_token();
  return first && second ? std::optional(std::bit_cast<Nonce>(std::array{*first, *second}))
                         : std::nullopt;
}

}  // namespace

void Connector::dial(std::vector<Address> targets, const CallOptions& options) {
  io_.connect_deadline = options.deadline.time();
  pipe_.scan_at(io_.connect_deadline);
  stop_ = options.stop;
  on_stop_.emplace(stop_, Request::StopRequest{&pipe_, nullptr});
  const bool is_unix = !targets.front().path.empty();
  dialer_.emplace(pipe_.context(), std::move(targets), !options.deadline.never(),
                  [this, is_unix](Result<Fd> socket) {
                    socket ? attach(std::move(*socket), is_unix)
                           : pipe_.abort(socket.status().code(), socket.status().message());
                  });
  dialer_->start();
}

void Connector::attach(Fd socket, bool is_unix) noexcept {
  hello_by_ = dialer_ ? dialer_->hello_deadline() : never;
  if (io_.connect_deadline == never) {
    io_.connect_deadline = Clock::now() + handshake_time;
  }
  pipe_.scan_at(std::min(hello_by_, io_.connect_deadline));
  io_.activate();
  try {
    io_.socket = make_socket_transport(io_, std::move(socket), is_unix);
    session_.attach(*io_.socket, pipe_.context().settings().key ? make_nonce() : std::nullopt);
  } catch (const std::bad_alloc&) {
    session_.abort(out_of_memory());
  }
}

Status Connector::admitted(std::chrono::milliseconds timeout) {
  if (listener_ != nullptr) {
    listener_->on_admitted(pipe_);
  }
  dialer_.reset();
  // Anyone in the middle can end the socket's input, so under TLS only the `close` frame is
  // answered.
  return io_.socket->start_beating(heartbeat_interval(timeout),
                                   session_.has(feature::receipts) && io_.socket->tls() == nullptr);
}

bool Connector::hand_over(const LaneOpening& opening) {
  const auto& hosts = io_.shared<LaneRegistry>().hosts;
  const auto host = hosts.find(opening.ticket);
  Fd socket = host != hosts.end() ? copy_socket(io_.socket->fd()) : Fd();
  return socket && host->second(opening.lane, std::move(socket));
}

void Connector::check_times(TimerScan& scan) {
  const bool is_greeting = session_.phase() == Phase::greeting;
  if (stop_.stop_requested()) {
    session_.give_up_connecting(Code::cancelled, "connect was cancelled");
  } else if (scan.passed(io_.connect_deadline)) {
    const Status why =
        dialer_ ? dialer_->give_up()
                : Status(Code::timed_out,
                         listener_ != nullptr
                             ? "the listener gave up waiting for the handshake"
                             : "connect timed out: the peer did not finish the handshake");
    session_.give_up_connecting(why.code(), why.message());
  } else if (is_greeting && scan.passed(hello_by_)) {
    session_.abort(Code::unreachable, "it accepted the connection, but did not answer");
  }
}

void Connector::observe() noexcept {
  if (session_.phase() == Phase::dialling && io_.socket != nullptr) {
    io_.socket.reset();
    dialer_->reject(rejection_);
  }
}

void Connector::note_connected() {
  on_stop_.reset();
  if (listener_ != nullptr) {
    listener_->on_connected(pipe_);
    listener_ = nullptr;
  }
}

bool Connector::note_ended() noexcept {
  on_stop_.reset();
  dialer_.reset();
  if (listener_ != nullptr) {
    listener_->on_failed(pipe_);
  }
  return std::exchange(listener_, nullptr) != nullptr;
}

}  // namespace tensorwire::detail
