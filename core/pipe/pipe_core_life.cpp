// How a pipe begins and ends.

#include "core/path/lane_registry.h"
#include "core/pipe/listener_core.h"
#include "core/pipe/pipe_core.h"

namespace tensorwire::detail {
namespace {

/// For a handshake that has no deadline of its own. A poll-mode peer may take long over a turn.
constexpr std::chrono::seconds handshake_time(30);
/// How often a closing pipe asks whether its last bytes have reached a peer that is not polling.
constexpr Duration linger_interval = std::chrono::milliseconds(5);
constexpr std::string_view aborted = "it was aborted";
/// Enough to recognise a malformed address by.
constexpr std::size_t max_address_shown = 300;

std::optional<Nonce> make_nonce() {
  const Result<Token> first = make_token();
  const Result<Token> second = make_token();
  return first && second ? std::optional(std::bit_cast<Nonce>(std::array{*first, *second}))
                         : std::nullopt;
}

Session::Setup make_setup(const Settings& settings, std::string_view address, bool connecting) {
  return {.name = settings.name,
          .address = escape(address.substr(0, max_address_shown)),
          .connecting = connecting,
          .paths = settings.paths,
          .peer_timeout = settings.options.peer_timeout.value_or(std::chrono::seconds(0)),
          .key = settings.key ? &*settings.key : nullptr,
          .features = feature::all};
}

}  // namespace

PipeCore::PipeCore(ContextCore& context, std::string address, bool connecting)
    : Selectable(context, true),
      loop_(context.loop()),
      address_(std::move(address)),
      session_(*this, context.incoming(), make_setup(context.settings(), address_, connecting)),
      paths_(session_.paths()) {}

bool PipeCore::enrol() noexcept {
  Status status = context().enrol(*this);
  try {
    if (status) {
      loop_.enrol();
      enrolled_ = true;
    }
  } catch (const std::bad_alloc&) {
    status = out_of_memory();
  }
  if (!status) {
    session_.abort(std::move(status));
  }
  return enrolled_;
}

void PipeCore::dial(const CallOptions& options) noexcept {
  try {
    Result<std::vector<Address>> address = parse_addresses(address_);
    if (!enrol() || !address) {
      session_.abort(address.status());
    } else {
      connect_by_ = options.deadline.time();
      connect_stop_ = options.stop;
      scan_at(connect_by_);
      on_connect_stop_.emplace(connect_stop_, Operation::StopRequest{this});
      const bool is_unix = !address->front().path.empty();
      dialer_.emplace(context(), std::move(*address), !options.deadline.never(),
                      [this, is_unix](Result<Fd> socket) {
                        if (socket) {
                          attach(std::move(*socket), is_unix);
                        } else {
                          abort(socket.status().code(), socket.status().message());
                        }
                      });
      dialer_->start();
    }
  } catch (const std::bad_alloc&) {
    session_.abort(out_of_memory());
  }
  observe();
}

void PipeCore::adopt(ListenerCore& listener, Fd socket, bool is_unix) noexcept {
  listener_ = &listener;
  if (enrol()) {
    attach(std::move(socket), is_unix);
  }
  observe();
}

void PipeCore::attach(Fd socket, bool is_unix) noexcept {
  hello_by_ = dialer_ ? dialer_->hello_deadline() : never;
  scan_at(hello_by_);
  try {
    socket_ = make_socket_transport(*this, std::move(socket), is_unix);
    session_.set_nonce(context().settings().key ? make_nonce() : std::nullopt);
    session_.attach(*socket_);
  } catch (const std::bad_alloc&) {
    session_.abort(out_of_memory());
  }
  if (connect_by_ == never) {
    connect_by_ = Clock::now() + handshake_time;
    scan_at(connect_by_);
  }
  activate();
  observe();
}

Status PipeCore::admitted(std::chrono::milliseconds timeout) {
  if (listener_ != nullptr) {
    listener_->on_admitted(*this);
  }
  dialer_.reset();
  return socket_->start_beating(heartbeat_interval(timeout), session_.has(feature::receipts));
}

bool PipeCore::hand_over(const LaneOpening& opening) {
  const auto& hosts = shared<LaneRegistry>().hosts;
  const auto host = hosts.find(opening.ticket);
  Fd socket = host != hosts.end() ? copy_socket(socket_->fd()) : Fd();
  return socket && host->second(opening.lane, std::move(socket));
}

void PipeCore::orphan() noexcept {
  listener_ = nullptr;
  abort(Code::cancelled, "its listener closed before accepting it");
  on_dropped();
}

void PipeCore::abort(Code code, std::string_view cause) noexcept {
  activate();
  session_.abort(code, cause);
  observe();
}

void PipeCore::request_abort() noexcept {
  // The loop may be busy, and the caller may ask for the status at once.
  if (const std::lock_guard lock(view_mutex_); status_.ok()) {
    status_ = error(Code::cancelled, "the pipe is ending: {}", aborted);
  }
  request_cut_off();
}

void PipeCore::cut_off() noexcept { abort(Code::cancelled, aborted); }

void PipeCore::shut_down(TimePoint deadline) noexcept {
  activate();
  session_.close();
  abort_at_ = std::min(abort_at_, deadline);
  scan_at(abort_at_);
  observe();
}

void PipeCore::expire_handshake(ExpiryScan& scan) {
  if (connect_stop_.stop_requested()) {
    session_.give_up_connecting(Code::cancelled, "connect was cancelled");
  } else if (scan.passed(connect_by_)) {
    const Status why =
        dialer_ ? dialer_->give_up()
                : Status(Code::timed_out,
                         listener_ != nullptr
                             ? "the listener gave up waiting for the handshake"
                             : "connect timed out: the peer did not finish the handshake");
    session_.give_up_connecting(why.code(), why.message());
  } else if (session_.phase() == Session::Phase::greeting && scan.passed(hello_by_)) {
    session_.abort(Code::unreachable, "it accepted the connection, but did not answer");
  }
}

void PipeCore::expire_connection(ExpiryScan& scan) {
  if (session_.finished()) {
    return;
  }
  if (!session_.connected()) {
    expire_handshake(scan);
  }
  if (scan.passed(abort_at_)) {
    session_.abort(Code::cancelled,
                   "it was aborted, since it did not close in time after its context or its last "
                   "handle had gone");
  } else if (session_.phase() == Session::Phase::open &&
             peer_timeout_.has_lost(scan, session_.arrivals() + socket_->bytes_received())) {
    session_.abort(Code::peer_lost,
                   fmt::format("the peer was lost: it showed no sign of life within the peer "
                               "time-out of {} s, so it is frozen or cut off",
                               std::chrono::duration<double>(peer_timeout()).count()));
  }
}

void PipeCore::observe_change() noexcept {
  if (session_.phase() == Session::Phase::dialling && socket_ != nullptr) {
    socket_.reset();
    dialer_->reject(rejection_);
  }
  if (session_.connected() && !std::exchange(steady_, true)) {
    note_connected();
  }
  if (session_.phase() == Session::Phase::ended && !std::exchange(ended_, true)) {
    note_ended();
  }
  if (session_.lingering()) {
    scan_at(Clock::now() + linger_interval);
  }
  if (session_.finished() && (socket_ != nullptr || session_.exhausted()) &&
      !std::exchange(releasing_, true)) {
    loop_.defer(release_task_);
  }
}

void PipeCore::note_connected() noexcept try {
  scan_at(peer_timeout_.start(peer_timeout()));
  on_connect_stop_.reset();
  if (context().logs(LogLevel::info)) {
    std::string active;
    for (const Path& path : session_.paths()) {
      active += path.active ? " " + path.name : "";
    }
    context().log(LogLevel::info,
                  fmt::format("pipe to {}: connected by{}", session_.fault().peer(), active));
  }
  if (listener_ != nullptr) {
    listener_->on_connected(*this);
    listener_ = nullptr;
  }
} catch (const std::bad_alloc&) {
  session_.abort(out_of_memory());
}

void PipeCore::note_ended() noexcept {
  on_connect_stop_.reset();
  dialer_.reset();
  const Status& status = session_.fault().status();
  {
    const std::lock_guard lock(view_mutex_);
    status_ = session_.fault().lasting_status();
  }
  // Strangers come to any open port, but another version or secret means a real mistake.
  bool noteworthy = status.code() == Code::incompatible_version ||
                    status.code() == Code::unauthenticated ||
                    (status.code() == Code::protocol_error && session_.connected());
  if (ListenerCore* listener = std::exchange(listener_, nullptr)) {
    // No call will report it.
    noteworthy = noteworthy || status.code() == Code::resource_exhausted;
    listener->on_failed(*this);
    on_dropped();
  }
  context().log(noteworthy ? LogLevel::warning : LogLevel::info, status.message());
  try {
    paths_changed();
  } catch (const std::bad_alloc&) {
    return;  // The user's view of the paths stays as it was.
  }
}

void PipeCore::release() noexcept {
  socket_.reset();
  // What it still holds may yet be read into a GPU, and that takes turns of the loop.
  releasing_ = session_.exhausted();
  if (releasing_) {
    if (std::exchange(enrolled_, false)) {
      loop_.withdraw(*this);
    }
    if (!loop_.has_pollers()) {
      context().incoming().clear();
      context().operations().clear();
    }
    note_finished();
  }
}

}  // namespace tensorwire::detail
