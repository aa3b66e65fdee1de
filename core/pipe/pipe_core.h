#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "core/path/pipe_io.h"
#include "core/pipe/dialer.h"
#include "core/pipe/endpoint_handle.h"
#include "core/pipe/peer_timeout.h"
#include "core/pipe/pipe_stats.h"
#include "core/pipe/selectable.h"
#include "core/pipe/token_issuer.h"
#include "core/session/session.h"

namespace tensorwire::detail {

class ListenerCore;

/// Everything behind a `Pipe`: it gives a session its socket, its clock and its turns on the loop.
class PipeCore final : public Selectable, private Poller, private SessionHost, private PipeIo {
 public:
  /// Any thread may make one. It does nothing until `dial` or `adopt`.
  PipeCore(ContextCore& context, std::string address, bool connecting);

  void dial(const CallOptions& options) noexcept;
  /// Takes an accepted connection, and tells the listener how its handshake ends.
  void adopt(ListenerCore& listener, Fd socket, bool is_unix) noexcept;
  /// Its listener has no more use for it, and it never had a handle.
  void orphan() noexcept;
  void abort(Code code, std::string_view cause) noexcept;
  void shut_down(TimePoint deadline) noexcept override;
  void forget(const RegionMemory& region) noexcept override;
  [[nodiscard]] bool is_ready() const noexcept override {
    return ended_ || session_.has_messages();
  }

  void note_shown() noexcept override { session_.note_shown(); }

  // In pipe_shortcuts.h.

  bool try_write(const Message& message, bool blocking) noexcept;
  bool try_read_descriptor(Descriptor& descriptor, std::uint32_t spins) noexcept;
  /// How often a blocking call should try again before it takes the long way.
  std::uint32_t spins_for_descriptor() noexcept;
  bool try_read(std::span<const Buffer> buffers) noexcept;
  void call_back_soon(OpKind kind, Callback<Status>& callback) noexcept;
  void call_back_soon(Descriptor& descriptor, Callback<Result<Descriptor>>& callback) noexcept;
  template <typename Argument>
  void call_back_quickly(OpKind kind, Callback<Argument>& callback, Argument argument) noexcept;

  // From any thread.

  void request_abort() noexcept;
  [[nodiscard]] Status status() const;
  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] std::string peer_name() const;
  [[nodiscard]] std::vector<Path> paths() const;
  /// Null if there is none.
  [[nodiscard]] std::shared_ptr<const std::vector<DeviceMapping>> device_map() const;
  [[nodiscard]] bool has_device_map() const noexcept {
    return has_device_map_.load(std::memory_order_acquire);
  }
  PipeStats& stats() noexcept { return stats_; }
  TokenIssuer& token_issuer() noexcept { return token_issuer_; }

 private:
  void begin(Operation& operation) noexcept override;
  void expire(ExpiryScan& scan) noexcept override;
  void cut_off() noexcept override;
  void on_selection_changed() noexcept override { session_.set_selected(is_selected()); }
  void callback_threw(OpKind kind, std::string_view what) noexcept override;

  bool poll() noexcept override;
  Duration nap() noexcept override { return session_.nap(); }
  bool arm() noexcept override;
  void disarm() noexcept override { session_.disarm(); }
  [[nodiscard]] bool is_awaited() const noexcept override {
    return has_operations() || is_selected() || !session_.is_at_ease();
  }
  void mute() noexcept override {
    if (socket_ != nullptr && session_.is_on_socket()) {
      socket_->mute();
    }
  }
  void flush() noexcept override;

  void complete(Request& request) noexcept override;
  std::string find_device_fault(Device device) override;
  void warn(std::string text) override;
  void count_fallback() noexcept override { stats_.note_fallback(); }
  void paths_changed() override;
  PipeIo& io() noexcept override { return *this; }
  Status admitted(std::chrono::milliseconds timeout) override;
  bool take_rejection(const Status& why) noexcept override {
    rejection_ = why;
    return dialer_.has_value();
  }
  bool hand_over(const LaneOpening& opening) override;
  void exposure_ended(RegionEntry* region) noexcept override;
  void put_landed(const Request& landing) noexcept override { stats_.note_landed(landing); }

  Loop& loop() noexcept override { return loop_; }
  Heartbeat& heartbeat() noexcept override { return context().heartbeat(); }
  SocketTransport& socket() noexcept override { return *socket_; }
  void activate() noexcept override {
    if (enrolled_) {
      loop_.activate(*this);
    }
  }

  [[nodiscard]] const ContextOptions& options() const noexcept override {
    return context().settings().options;
  }
  [[nodiscard]] TimePoint connect_deadline() const noexcept override { return connect_by_; }
  void publish(std::shared_ptr<const RailCounters> rail) override {
    stats_.add_rail(std::move(rail));
  }
  std::shared_ptr<void>& shared_slot(std::type_index type) override {
    return context().shared_slot(type);
  }

  void owe_callback() noexcept {
    note_submitted();
    loop_.owe(1);
  }
  bool enrol() noexcept;
  void attach(Fd socket, bool is_unix) noexcept;
  bool refuse_if_expired(Operation& operation) noexcept;
  void adopt_device_map(Operation& operation) noexcept;
  void pin_regions(Operation& operation) noexcept;
  void expire_handshake(ExpiryScan& scan);
  void expire_connection(ExpiryScan& scan);
  [[nodiscard]] std::chrono::milliseconds peer_timeout() const noexcept {
    return options().peer_timeout.value_or(std::chrono::seconds(0));
  }
  /// Follows every call into the session.
  void observe() noexcept {
    if (!steady_ || session_.phase() != Session::Phase::open || session_.lingering()) [[unlikely]] {
      observe_change();
    }
    if (is_selected()) [[unlikely]] {
      tell_selectors();
    }
  }
  void observe_change() noexcept;
  void note_connected() noexcept;
  void note_ended() noexcept;
  void release() noexcept;

  Loop& loop_;
  const std::string address_;
  /// Connected, and the listener and the user's view know it.
  bool steady_ = false;
  bool enrolled_ = false;
  bool ended_ = false;
  bool releasing_ = false;
  std::unique_ptr<SocketTransport> socket_;
  Session session_;
  PipeStats stats_;
  TokenIssuer token_issuer_;

  ListenerCore* listener_ = nullptr;
  std::optional<Dialer> dialer_;
  /// Why the connection that the dialer last gave was no good.
  Status rejection_;
  TimePoint hello_by_ = never;
  TimePoint connect_by_ = never;
  std::stop_token connect_stop_;
  std::optional<std::stop_callback<Operation::StopRequest>> on_connect_stop_;
  TimePoint abort_at_ = never;
  PeerTimeout peer_timeout_;
  /// A blocking read whose caller waits only for a time.
  Operation* detachable_ = nullptr;

  /// A blocking write that is being timed for the warning.
  const Operation* slow_write_ = nullptr;
  TimePoint warn_at_ = never;
  bool warned_of_stall_ = false;

  mutable std::mutex view_mutex_;
  Status status_;
  std::string peer_name_;
  std::vector<Path> paths_;
  std::shared_ptr<const std::vector<DeviceMapping>> device_map_;
  std::atomic<bool> has_device_map_ = false;
  MemberTask<PipeCore, &PipeCore::release> release_task_{*this};
};

/// What the copies of one `Pipe` share.
class PipeHandle : public EndpointHandle<PipeCore> {
 public:
  using EndpointHandle::EndpointHandle;
};

}  // namespace tensorwire::detail
