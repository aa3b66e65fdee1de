#pragma once

#include "core/pipe/connector.h"
#include "core/pipe/endpoint_handle.h"
#include "core/pipe/peer_timeout.h"
#include "core/pipe/pipe_view.h"
#include "core/pipe/selectable.h"
#include "core/pipe/stall_watch.h"
#include "core/pipe/token_issuer.h"

namespace tensorwire::detail {

/// Everything behind a `Pipe`: it gives a session its socket, its clock and its turns on the loop.
class PipeCore final : public Selectable, private Poller, private SessionHost {
 public:
  /// Any thread may make one. It does nothing until `dial` or `adopt`.
  PipeCore(ContextCore& context, std::string address, bool connecting);
  ~PipeCore() override;

  void dial(const CallOptions& options) noexcept;
  /// Takes an accepted connection, and tells the listener how its handshake ends.
  void adopt(ListenerCore& listener, Fd socket, bool is_unix) noexcept;
  /// Its listener has no more use for it, and it never had a handle.
  void orphan() noexcept;
  void abort(Code code, std::string_view cause) noexcept;
  void shut_down(TimePoint deadline) noexcept override;
  void forget(const RegionMemory& region) noexcept override;
  void expose(const TokenFields& token, Piece memory, bool writable) noexcept;
  [[nodiscard]] std::vector<PendingCall> pending() const;
  [[nodiscard]] bool has_messages() const noexcept { return session_.has_messages(); }
  [[nodiscard]] bool is_ready() const noexcept override { return ended_ || has_messages(); }
  void note_shown() noexcept override { session_.note_shown(); }

  /// As `Session::write_at_once`. The first write of a round of callbacks leaves at once, in case
  /// the callback goes on for long. Those after it leave together.
  bool write_at_once(const Outline& outline) noexcept {
    if (!session_.write_at_once(outline)) {
      return false;
    }
    if (Loop::in_callback() == nullptr || loop_.flush_soon(*this)) {
      session_.flush_transport();
    }
    loop_.activate(*this);
    return true;
  }
  /// Gives `take(session)`, for a call that may take the next message at once.
  template <typename Take>
  bool take_at_once(Take take) noexcept {
    loop_.activate(*this);
    const bool done = take(session_);
    after_step();
    return done;
  }
  bool read_at_once(std::span<const Buffer> buffers) noexcept {
    const bool done = session_.read_at_once(buffers);
    if (session_.owes_credit()) [[unlikely]] {
      loop_.activate(*this);
      loop_.flush_soon(*this);
    }
    return done;
  }

  // From any thread.

  void request_abort() noexcept;
  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] const PipeView& view() const noexcept { return view_; }
  [[nodiscard]] Stats stats();
  /// A write is about to be mailed.
  void note_mailed(const Request& write) noexcept;
  TokenIssuer& token_issuer() noexcept { return token_issuer_; }

 private:
  void begin(Request& request) noexcept override;
  void catch_up() noexcept override;
  void give_up(Request& request, Code code) noexcept override;
  void check_times(TimerScan& scan) noexcept override;
  void cut_off() noexcept override;
  void on_selection_changed() noexcept override {
    session_.set_selected(is_selected());
    unobserved_ = false;
  }
  void callback_threw(OpKind kind, std::string_view what) noexcept override;

  bool poll() noexcept override;
  Duration nap() noexcept override { return session_.nap(); }
  bool arm() noexcept override;
  void disarm() noexcept override { session_.disarm(); }
  [[nodiscard]] bool is_awaited() const noexcept override {
    return has_requests() || is_selected() || !session_.is_at_ease();
  }
  void mute() noexcept override;
  void flush() noexcept override;

  void complete(Call& call) noexcept override;
  std::string find_device_fault(Device device) override;
  void schedule_tick() noexcept override;
  void exposure_ended() noexcept override { token_issuer_.retire(); }
  void log(LogLevel level, std::string_view line) noexcept override { context().log(level, line); }
  void paths_changed() override;
  void trace(const TracePoint& point) noexcept override;

  bool enrol() noexcept;
  void refuse_if_expired(Request& request) noexcept;
  void check_peer(TimerScan& scan);
  void tick();
  /// Follows every step of the session but a turn, which has sent what it could.
  void after_step() noexcept {
    if (session_.has_output()) [[unlikely]] {
      loop_.flush_soon(*this);
    }
    observe();
  }
  void observe() noexcept {
    if (!unobserved_ || !session_.is_steady()) [[unlikely]] {
      observe_change();
    }
  }
  [[gnu::noinline]] void observe_change() noexcept;
  void note_connected() noexcept;
  void note_ended() noexcept;
  void release() noexcept;

  /// The listener and the user's view know of each of these two.
  bool connected_ = false;
  bool ended_ = false;
  bool releasing_ = false;
  /// Connected, and in no selector. Nobody then needs to hear of a step of a steady session.
  bool unobserved_ = false;
  const std::string address_;
  /// Null until it has been traced, and made afresh once it has connected.
  std::shared_ptr<const Tracer::Track> track_;
  bool track_is_final_ = false;
  const bool connecting_;
  PipeIo io_;
  Connector connector_{*this, session_, io_};
  Session session_;
  PipeView view_;
  TokenIssuer token_issuer_;
  PeerTimeout peer_timeout_;
  StallWatch stall_watch_;
  TimePoint tick_at_ = never;
  TimePoint abort_at_ = never;
  /// A blocking read whose caller waits only for a time.
  Request* detachable_ = nullptr;
  MemberTask<PipeCore, &PipeCore::release> release_task_{*this};
};

/// What the copies of one `Pipe` share.
class PipeHandle : public EndpointHandle<PipeCore> {
 public:
  using EndpointHandle::EndpointHandle;
};

/// `Context::connect`, for a context that this process made.
Pipe dial(const std::shared_ptr<ContextCore>& context, std::string_view address,
          const CallOptions& options);

}  // namespace tensorwire::detail
