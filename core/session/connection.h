#pragma once

#include "core/path/path_set.h"
#include "core/session/progress.h"
#include "core/session/trace_point.h"
#include "core/wire/handshake.h"
#include "core/wire/input.h"

namespace tensorwire::detail {

/// What a session needs of whatever runs it: a pipe, or the simulator.
class SessionHost : public PathObserver {
 public:
  /// The call has ended, and its status is set. It must stay valid until the session returns.
  virtual void complete(Call& call) noexcept = 0;
  /// Why this process cannot use a device other than the cpu; empty if it can.
  virtual std::string find_device_fault(Device device) = 0;
  /// Asks for one call of `Session::tick`, a little later.
  virtual void schedule_tick() noexcept {}
  /// An exposure is no more, or never came to be.
  virtual void exposure_ended() noexcept {}
  /// Only if the session is `tracing`.
  virtual void trace(const TracePoint& /*point*/) noexcept {}

 protected:
  ~SessionHost() = default;
};

class HandshakeHost;

struct SessionSetup {
  std::string_view name{};
  /// How errors name the peer.
  std::string address{};
  bool connecting = false;
  std::span<const PathChoice> paths{};
  std::uint64_t window = limits::eager_allowance_bytes;
  std::chrono::milliseconds peer_timeout{};
  /// Null if there is no secret. With one, the nonce must be fresh.
  const SecretKey* key = nullptr;
  std::optional<Nonce> nonce{};
  Features features = 0;
  Encryption encryption = Encryption::unknown;
  /// Whether to log and trace each change of an operation's state.
  bool tracing = false;
  std::uint64_t trace_id = 0;
  /// These two may be null where there is no I/O.
  PipeIo* io = nullptr;
  HandshakeHost* handshake_host = nullptr;
};

enum class Phase : std::uint8_t { dialling, greeting, proving, securing, negotiating, open, ended };

/// The receiver's account of the credit that it has given the peer.
struct PeerCredit {
  /// Each return is a frame, so it waits until a good part has gathered.
  [[nodiscard]] bool is_due() const noexcept { return answered >= due_at; }
  /// A put with credit of its `own` returns that in its answer.
  void hold_put(std::uint64_t cost, bool own) noexcept { (own ? held_by_puts : held) += cost; }
  void free_put(std::uint64_t cost, bool own) noexcept {
    own ? held_by_puts -= cost : answered += cost;
  }

  const std::uint64_t window;
  const std::uint64_t due_at = window / 4;
  /// What the peer has spent and not got back, and the part of it that is free to return.
  std::uint64_t held = 0;
  std::uint64_t answered = 0;
  std::uint64_t held_by_puts = 0;
};

/// What the parts of a session share.
class Connection {
 public:
  Connection(SessionHost& owner, Resources& shared, const SessionSetup& setup);

  /// Whether both ends have the feature.
  [[nodiscard]] bool has(Features feature) const noexcept { return (features & feature) != 0; }
  /// Whether it has a socket, and has not ended.
  [[nodiscard]] bool running() const noexcept {
    return phase != Phase::dialling && phase != Phase::ended;
  }

  /// Every change of an operation's state goes through here.
  void set_state(Operation& operation, OpState state) noexcept {
    if (std::exchange(operation.state, state) != state) {
      ++changes;
      trace(operation, name_of(state));
    }
  }
  void trace(const Operation& operation, std::string_view event) const noexcept {
    if (tracing) [[unlikely]] {
      log_trace(operation.kind, operation.id, operation.bytes, event, operation.status,
                operation.number);
    }
  }
  [[gnu::cold, gnu::noinline]] void log_trace(OpKind kind, std::uint64_t id, std::uint64_t bytes,
                                              std::string_view event, const Status& status = {},
                                              std::uint64_t number = 0) const noexcept;
  void want_tick() noexcept {
    if (!std::exchange(ticking, true)) {
      host.schedule_tick();
    }
  }

  /// Ends a call that is in no `OperationList`.
  void end_call(Call& call, Status status) noexcept;
  /// The operation stays valid until `recycle_spent`, which follows each step of the session.
  void spend(Operation& operation) noexcept { spent.push(operation); }
  void recycle_spent() noexcept;

  /// The status of a call that has been given up.
  [[nodiscard]] Status expiry_of(const Call& call, std::string_view detail = {}) const noexcept;
  /// For an operation that has been given up and cannot end alone: the pipe ends too.
  void interrupt(Operation& operation) noexcept;

  /// For a frame that is to be answered: raises the fault if too many answers wait to leave.
  bool is_read_by_peer() noexcept;

  /// Whether all that the peer had sent, when this was first asked, has arrived.
  bool is_synced(Confirmation& wait);
  bool is_confirmed(Confirmation& wait) {
    return paths.notices_received() >= wait.notices_due || is_synced(wait);
  }

  SessionHost& host;
  Resources& resources;
  Phase phase = Phase::dialling;
  const bool tracing;
  /// Open, and not closing.
  bool is_in_service = false;
  bool is_closing = false;
  bool ticking = false;
  Features features = 0;
  Fault fault;
  Link link;
  Input input;
  Output output;
  PeerCredit peer_credit;
  Queue<Operation> spent;
  /// Grows whenever an operation gets further.
  std::uint64_t changes = 0;
  std::uint64_t operations = 0;
  std::uint64_t notices_sent = 0;
  std::uint64_t syncs_sent = 0;
  std::uint64_t syncs_answered = 0;
  PathSet paths;
  Counters counters;
  Progress progress{counters};
};

/// A pipe's operations of one kind. Their calls succeed in order, and fail at once.
class OperationList {
 public:
  using Members = List<Operation, InOrder>;

  explicit OperationList(Connection& connection) noexcept : connection_(connection) {}

  [[nodiscard]] bool empty() const noexcept { return live.empty() && draining.empty(); }
  void add(Operation& operation) noexcept;
  /// Its work is over, and it leaves once its call has ended.
  void finish(Operation& operation) noexcept;
  /// Ends its call now, even out of turn. It stays until `finish`.
  void end_call(Operation& operation) noexcept;
  /// Gives up an operation that channels are fetching for, as far as that is possible yet.
  void stop(Operation& operation) noexcept;

  /// Oldest first.
  Members live;
  /// Those whose calls have ended.
  Members draining;

 private:
  void leave(Operation& operation) noexcept;
  void report_successes() noexcept;

  Connection& connection_;
};

}  // namespace tensorwire::detail
