#include "core/pipe/pipe_core.h"

#include "core/pipe/devices.h"

namespace tensorwire::detail {
namespace {

/// How often a closing pipe asks whether its last bytes have reached a peer that is not polling.
constexpr Duration linger_interval = std::chrono::milliseconds(5);
constexpr std::string_view aborted = "it was aborted";
/// Enough to recognise a malformed address by.
constexpr std::size_t max_address_shown = 300;

std::uint64_t make_trace_id() {
  const Result<Token> token = make_token();
  return token ? (*token)[0] : 0;
}

}  // namespace

PipeCore::PipeCore(ContextCore& context, std::string address, bool connecting)
    : Selectable(context, true),
      address_(std::move(address)),
      connecting_(connecting),
      io_(loop_, *this, context.heartbeat(), context.settings().options, context.shared()),
      session_(*this, context.resources(),
               {.name = context.settings().name,
                .address = escape(std::string_view(address_).substr(0, max_address_shown)),
                .connecting = connecting,
                .paths = context.settings().paths,
                .peer_timeout = io_.options().peer_timeout.value_or(std::chrono::seconds(0)),
                .key = context.settings().key ? &*context.settings().key : nullptr,
                .features = feature::all,
                .encryption = *io_.options().encrypt       ? Encryption::required
                              : TlsSession::is_available() ? Encryption::possible
                                                           : Encryption::not_built,
                .tracing = context.logs(LogLevel::debug) || context.tracer() != nullptr,
                .trace_id = connecting && context.tracer() != nullptr ? make_trace_id() : 0,
                .io = &io_,
                .handshake_host = &connector_}) {
  view_.change([this](PipeView::Facts& facts) { facts.paths = session_.paths().report(); });
  context.metrics().add(*this);
}

PipeCore::~PipeCore() { context().metrics().remove(*this); }

void PipeCore::trace(const TracePoint& point) noexcept try {
  if (Tracer* tracer = context().tracer()) {
    if (track_ == nullptr || (session_.connected() && !std::exchange(track_is_final_, true))) {
      track_ = std::make_shared<Tracer::Track>(
          Tracer::Track{track_ != nullptr ? track_->serial : tracer->next_serial(),
                        session_.trace_id(), connecting_, session_.fault().peer()});
    }
    tracer->record(track_, point);
  }
} catch (const std::bad_alloc&) {
  return;  // The point is lost.
}

bool PipeCore::enrol() noexcept {
  Status status = context().enrol(*this);
  status = !status ? status : unless_out_of_memory([this] {
    loop_.enrol(*this);
    return Status();
  });
  if (!status) {
    session_.abort(status);
  }
  return status.ok();
}

void PipeCore::dial(const CallOptions& options) noexcept {
  try {
    Result<std::vector<Address>> targets = parse_addresses(address_);
    enrol() && targets ? connector_.dial(std::move(*targets), options)
                       : session_.abort(targets.status());
  } catch (const std::bad_alloc&) {
    session_.abort(out_of_memory());
  }
  observe();
}

void PipeCore::adopt(ListenerCore& listener, Fd socket, bool is_unix) noexcept {
  connector_.set_listener(&listener);
  if (enrol()) {
    connector_.attach(std::move(socket), is_unix);
  }
  observe();
}

void PipeCore::orphan() noexcept {
  connector_.set_listener(nullptr);
  abort(Code::cancelled, "its listener closed before accepting it");
  on_dropped();
}

void PipeCore::begin(Request& request) noexcept {
  if (request.kind == OpKind::write && !request.mailed) {
    session_.counters().queued_messages.add(1);
    session_.counters().queued_bytes.add(request.queued_bytes);
  }
  request.began = request.operation != nullptr ? Clock::now() : TimePoint();
  if (request.bounded() && request.status) [[unlikely]] {
    refuse_if_expired(request);
  }
  loop_.activate(*this);
  session_.start(request);
  // As in `write_at_once`.
  if (session_.has_output() && loop_.flush_soon(*this) && Loop::in_callback() != nullptr &&
      (request.kind == OpKind::write || request.kind >= OpKind::revoke)) {
    session_.flush();
  }
  if (request.outcome != nullptr && request.outcome->rest != nullptr && !request.ended) {
    detachable_ = &request;
    scan_at(request.outcome->detach_at);
  }
  observe();
}

/// An expired call that would move data does nothing. One that only waits is tried once, unless it
/// has been cancelled. A pipe that has nothing more to give says that instead.
void PipeCore::refuse_if_expired(Request& request) noexcept {
  const OpKind kind = request.kind;
  const bool moves_data =
      kind == OpKind::write || kind == OpKind::read || kind == OpKind::get || kind == OpKind::put;
  const bool stopped = request.stop.stop_requested();
  if (kind != OpKind::close && kind != OpKind::revoke &&
      !(session_.fault() && (session_.exhausted() || kind != OpKind::read)) &&
      (stopped || (moves_data && request.overdue))) {
    const Code code = stopped ? Code::cancelled : Code::timed_out;
    request.status =
        session_.fault().describe(code, expiry_of(kind, code, " before it began").message());
  }
}

void PipeCore::note_mailed(const Request& write) noexcept {
  session_.counters().mailed_messages.fetch_add(1, std::memory_order_relaxed);
  session_.counters().mailed_bytes.fetch_add(write.queued_bytes, std::memory_order_relaxed);
}

void PipeCore::complete(Call& call) noexcept {
  auto& request = static_cast<Request&>(call);
  Counters& counters = session_.counters();
  if (request.kind == OpKind::write) {
    counters.queued_messages.add(-std::uint64_t{1});
    counters.queued_bytes.add(-request.queued_bytes);
  } else if (request.kind == OpKind::set_device_map) {
    const auto map = std::move(request.device_map);
    view_.change(
        [&](PipeView::Facts& facts) { facts.device_map = call.status ? map : facts.device_map; });
  }
  if (const Code code = call.status.code(); code != Code::ok) [[unlikely]] {
    counters.errors.add(code != Code::closed && code != Code::discarded ? 1 : 0);
  }
  if (request.began != TimePoint() || !call.status) {
    context().metrics().count(request.kind, call.status.code(), Clock::now() - request.began);
  }
  detachable_ = &request == detachable_ ? nullptr : detachable_;
  end_request(request);
}

void PipeCore::give_up(Request& request, Code code) noexcept {
  loop_.activate(*this);
  session_.give_up(request, code);
  after_step();
}

void PipeCore::expose(const TokenFields& token, Piece memory, bool writable) noexcept {
  RegionTable& regions = context().resources().regions;
  const bool pinned = regions.pin({&memory, 1});
  loop_.activate(*this);
  session_.expose(token, memory, writable);
  if (pinned) {
    regions.unpin(*memory.region);
  }
  after_step();
}

void PipeCore::forget(const RegionMemory& region) noexcept {
  session_.forget(region);
  if (session_.has_output()) {
    loop_.activate(*this);
  }
  after_step();
}

std::vector<PendingCall> PipeCore::pending() const {
  std::vector<PendingCall> calls;
  const std::int64_t now = coarse_tick();
  for (const Request& request : pending_requests()) {
    calls.push_back({std::string(name_of(request.kind)),
                     std::string(name_of(session_.state_of(request))),
                     Duration(now - request.since), session_.bytes_done(request),
                     request.operation != nullptr ? request.operation->bytes : 0});
  }
  return calls;
}

Stats PipeCore::stats() {
  Stats stats = session_.counters().read(context().settings().paths);
  stats.fallbacks = session_.paths().fallbacks();
  stats.rails = io_.read_rails();
  return stats;
}

[[gnu::flatten]] bool PipeCore::poll() noexcept {
  const bool worked = session_.poll();
  observe();
  return worked;
}

bool PipeCore::arm() noexcept {
  const bool armed = session_.arm();
  observe();
  return armed;
}

void PipeCore::mute() noexcept {
  if (io_.socket != nullptr && session_.link().fast() == nullptr) {
    io_.socket->mute();
  }
}

void PipeCore::flush() noexcept {
  session_.flush();
  observe();
}

void PipeCore::catch_up() noexcept {
  loop_.activate(*this);
  poll();
}

void PipeCore::schedule_tick() noexcept {
  // All pipes tick together, so that a thousand cost one wake-up.
  scan_at(tick_at_ = next_multiple(Clock::now(), tick_interval));
}

void PipeCore::check_times(TimerScan& scan) noexcept {
  if (!session_.is_steady() ||
      (detachable_ != nullptr && scan.passed(detachable_->outcome->detach_at))) {
    catch_up();
  }
  if (detachable_ != nullptr && scan.passed(detachable_->outcome->detach_at)) {
    detach(*std::exchange(detachable_, nullptr));
  }
  try {
    if (scan.passed(tick_at_)) {
      tick();
    }
    if (!session_.finished()) {
      check_peer(scan);
    }
  } catch (const std::bad_alloc&) {
    session_.abort(out_of_memory());
  }
  if (session_.has_output() || !session_.is_steady()) {
    loop_.activate(*this);
  }
  after_step();
}

void PipeCore::tick() {
  tick_at_ = never;
  session_.tick();
  if (!stall_watch_.tick(session_.motion_out(), session_.motion_in())) {
    return;
  }
  const std::int64_t now = coarse_tick();
  for (const Request& call : pending_requests()) {
    if (stall_watch_.is_new_stall(call, now)) {
      log(LogLevel::warning,
          fmt::format("pipe to {}: a {}{} has been stalled for {} s, waiting for {}",
                      session_.fault().peer(), call.outcome != nullptr ? "blocking " : "",
                      name_of(call.kind), StallWatch::stall_time.count(),
                      StallWatch::what_it_awaits(call.kind, session_.state_of(call))));
    }
  }
}

void PipeCore::check_peer(TimerScan& scan) {
  const auto is_silent = [&] {
    return session_.phase() == Phase::open &&
           peer_timeout_.has_lost(scan, session_.arrivals() + io_.socket->bytes_received());
  };
  if (!session_.connected()) {
    connector_.check_times(scan);
  }
  if (scan.passed(abort_at_)) {
    session_.abort(Code::cancelled,
                   "it was aborted, since it did not close in time after its context or its last "
                   "handle had gone");
  } else if (is_silent()) {
    catch_up();
    if (is_silent()) {
      const std::chrono::duration<double> timeout = peer_timeout_.timeout();
      session_.abort(Code::peer_lost,
                     fmt::format("the peer was lost: it showed no sign of life within the peer "
                                 "time-out of {} s, so it is frozen or cut off",
                                 timeout.count()));
    }
  }
}

void PipeCore::abort(Code code, std::string_view cause) noexcept {
  loop_.activate(*this);
  session_.abort(code, cause);
  observe();
}

void PipeCore::request_abort() noexcept {
  // The loop may be busy, and the caller may ask for the status at once.
  view_.change([](PipeView::Facts& facts) {
    if (facts.status) {
      facts.status = error(Code::cancelled, "the pipe is ending: {}", aborted);
    }
  });
  request_cut_off();
}

void PipeCore::cut_off() noexcept { abort(Code::cancelled, aborted); }

void PipeCore::shut_down(TimePoint deadline) noexcept {
  loop_.activate(*this);
  session_.close();
  scan_at(abort_at_ = std::min(abort_at_, deadline));
  observe();
}

void PipeCore::callback_threw(OpKind kind, std::string_view what) noexcept {
  const Status cause =
      error(Code::callback_failed, "the callback of {} threw: {}", name_of(kind), what);
  log(LogLevel::error, session_.fault().describe(cause.code(), cause.message()).message());
  abort(cause.code(), cause.message());
}

std::string PipeCore::find_device_fault(Device device) { return detail::find_device_fault(device); }

void PipeCore::paths_changed() {
  view_.change([this](PipeView::Facts& facts) {
    facts.paths = session_.paths().report();
    facts.peer_name = session_.peer_name();
  });
}

void PipeCore::observe_change() noexcept {
  connector_.observe();
  if (session_.connected() && !std::exchange(connected_, true)) {
    note_connected();
  }
  if (session_.phase() == Phase::ended && !std::exchange(ended_, true)) {
    note_ended();
  }
  if (session_.lingering()) {
    scan_at(Clock::now() + linger_interval);
  }
  if (session_.finished() && (io_.socket != nullptr || session_.exhausted()) &&
      !std::exchange(releasing_, true)) {
    loop_.defer(release_task_);
  }
  unobserved_ = connected_ && !is_selected();
  tell_selectors();
}

void PipeCore::note_connected() noexcept try {
  scan_at(peer_timeout_.start(io_.options().peer_timeout.value_or(std::chrono::seconds(0))));
  if (context().logs(LogLevel::info)) {
    std::string active;
    for (const Path& path : session_.paths().report()) {
      active += path.active ? " " + path.name : "";
    }
    log(LogLevel::info, fmt::format("pipe to {}: connected by{}", session_.fault().peer(), active));
  }
  connector_.note_connected();
} catch (const std::bad_alloc&) {
  session_.abort(out_of_memory());
}

void PipeCore::note_ended() noexcept {
  const Status& status = session_.fault().status();
  view_.change([&](PipeView::Facts& facts) { facts.status = session_.fault().lasting_status(); });
  // Strangers come to any open port, but another version or secret means a real mistake.
  bool noteworthy = status.code() == Code::incompatible_version ||
                    status.code() == Code::unauthenticated ||
                    (status.code() == Code::protocol_error && session_.connected());
  if (connector_.note_ended()) {
    // No call will report it.
    noteworthy = noteworthy || status.code() == Code::resource_exhausted;
    on_dropped();
  }
  log(noteworthy ? LogLevel::warning : LogLevel::info, status.message());
  try {
    paths_changed();
  } catch (const std::bad_alloc&) {
    return;  // The user's view of the paths stays as it was.
  }
}

void PipeCore::release() noexcept {
  io_.socket.reset();
  // What it still holds may yet be read into a GPU, and that takes turns of the loop.
  releasing_ = session_.exhausted();
  if (releasing_) {
    loop_.withdraw(*this);
    if (!loop_.has_pollers()) {
      context().trim();
    }
    note_finished();
  }
}

}  // namespace tensorwire::detail
