#pragma once

#include <optional>

#include "core/session/exposures.h"
#include "core/session/frame_writer.h"
#include "core/wire/handshake.h"

namespace tensorwire::detail {

/// Whoever gave a session its connection.
class HandshakeHost {
 public:
  /// The peer has greeted, and proved itself if it had to. It gives up on this end after
  /// `timeout` of silence, unless that is zero. Gives why the pipe cannot go on, if so.
  virtual Status admitted(std::chrono::milliseconds timeout) = 0;
  /// The connection that this end dialled has failed before the peer was admitted. Gives whether
  /// the host takes that up: it will then attach another, or abort the session.
  virtual bool take_rejection(const Status& why) noexcept = 0;
  /// Nothing more is written or read in the clear. Gives why that cannot be, if so.
  virtual Status start_tls(const Proof& key) = 0;
  /// Advances its handshake, and gives whether that is done.
  virtual Result<bool> finish_tls() = 0;
  /// The connection is no pipe, but a lane. Gives whether a pipe has taken it.
  virtual bool hand_over(const LaneOpening& opening) = 0;

 protected:
  ~HandshakeHost() = default;
};

/// Takes a session through its phases, up to `open`: the hellos, the proofs and the paths' trials.
class Opening {
 public:
  Opening(Connection& connection, Sender& sender, Exposures& exposures, FrameWriter& writer,
          const SessionSetup& setup);

  /// A `nonce` replaces that of the set-up.
  void attach(Transport& socket, const std::optional<Nonce>& nonce);
  /// Whether what comes next is frames, and not a hello or the handshake of TLS.
  [[nodiscard]] bool expects_frames() const noexcept {
    return connection_.phase != Phase::greeting && connection_.phase != Phase::securing;
  }
  /// If it is not: reads on, and gives whether the phase has changed.
  [[gnu::noinline]] bool advance();
  /// An end that requires encryption tells its name only under it.
  void on_name(Bytes name);
  void on_proof(const FrameHeader& header, Bytes body);
  /// Follows whatever may have ended a trial.
  [[gnu::noinline]] void negotiate();
  void wait(Call& call) noexcept;
  /// Gives whether the fault has ended only the connection, and left the session dialling again.
  bool reject_connection() noexcept;
  void end() noexcept;

  /// Whether the handshake succeeded, whatever has happened since.
  [[nodiscard]] bool connected() const noexcept { return connected_; }
  [[nodiscard]] const std::string& peer_name() const noexcept { return peer_name_; }
  /// The dialling end's.
  [[nodiscard]] std::uint64_t trace_id() const noexcept { return hello_.trace_id; }

 private:
  bool read_hello();
  void set_peer_name(std::string name);
  void admit_peer();

  Connection& connection_;
  Sender& sender_;
  Exposures& exposures_;
  FrameWriter& writer_;
  HandshakeHost* const host_;
  const bool connecting_;
  bool connected_ = false;
  bool is_encrypted_ = false;
  const SecretKey* const key_;
  Hello hello_;
  std::optional<Handshake> handshake_;
  std::string peer_name_;
  List<Call> waiters_;
};

}  // namespace tensorwire::detail
