#pragma once

#include <optional>

#include "core/path/pipe_io.h"
#include "core/pipe/dialer.h"
#include "core/pipe/endpoint.h"
#include "core/session/session.h"

namespace tensorwire::detail {

class ListenerCore;
class PipeCore;

/// Gets a pipe its socket, by dialling or from a listener, and bounds the time of its handshake.
class Connector final : public HandshakeHost {
 public:
  Connector(PipeCore& pipe, Session& session, PipeIo& io) noexcept
      : pipe_(pipe), session_(session), io_(io) {}

  void dial(std::vector<Address> targets, const CallOptions& options);
  /// The listener is told how the handshake ends, unless it is null by then.
  void set_listener(ListenerCore* listener) noexcept { listener_ = listener; }
  void attach(Fd socket, bool is_unix) noexcept;

  /// While the session has not connected.
  void check_times(TimerScan& scan);
  /// Follows each step of the session until then, in case it has rejected a connection.
  void observe() noexcept;
  void note_connected();
  /// Gives whether the pipe was still its listener's, which has now let go of it.
  bool note_ended() noexcept;

 private:
  Status admitted(std::chrono::milliseconds timeout) override;
  bool take_rejection(const Status& why) noexcept override {
    rejection_ = why;
    return dialer_.has_value();
  }
  Status start_tls(const Proof& key) override {
    return io_.socket->start_tls(dialer_.has_value(), key);
  }
  Result<bool> finish_tls() override { return io_.socket->finish_tls(); }
  bool hand_over(const LaneOpening& opening) override;

  PipeCore& pipe_;
  Session& session_;
  PipeIo& io_;
  ListenerCore* listener_ = nullptr;
  std::optional<Dialer> dialer_;
  /// Why the connection that the dialer last gave was no good.
  Status rejection_;
  TimePoint hello_by_ = never;
  std::stop_token stop_;
  std::optional<std::stop_callback<Request::StopRequest>> on_stop_;
};

}  // namespace tensorwire::detail
