#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <typeindex>

#include "core/loop/loop.h"
#include "core/path/rail_counters.h"
#include "core/wire/transport.h"
#include "platform/fd.h"
#include "platform/heartbeat.h"
#include "platform/tls.h"
#include "tensorwire/context.h"

namespace tensorwire::detail {

/// The connection that a pipe starts on.
class SocketTransport : public Transport {
 public:
  [[nodiscard]] virtual const Fd& fd() const noexcept = 0;
  [[nodiscard]] virtual bool is_unix() const noexcept = 0;
  /// As `Poller::mute`.
  virtual void mute() = 0;
  /// On a Unix socket: sends a descriptor with the next bytes.
  virtual void attach(Fd fd) = 0;
  /// The descriptor that came with the bytes read so far, if any.
  virtual Fd take_attached() = 0;
  /// As `HandshakeHost`'s.
  virtual Status start_tls(bool is_client, const TlsKey& key) = 0;
  virtual Result<bool> finish_tls() = 0;
  /// Null if it is in the clear.
  [[nodiscard]] virtual TlsSession* tls() const noexcept = 0;
  /// As `Heartbeat::add`.
  virtual Status start_beating(Duration interval, bool gives_receipts) = 0;
  [[nodiscard]] virtual std::uint64_t bytes_received() const noexcept = 0;
};

/// What the pipes of one context share, by type.
using SharedObjects = std::map<std::type_index, std::shared_ptr<void>>;

/// What a path that does I/O of its own may use of its pipe.
class PipeIo {
 public:
  PipeIo(Loop& loop, Poller& pipe, Heartbeat& heartbeat, const ContextOptions& options,
         SharedObjects& shared) noexcept
      : loop_(loop), pipe_(pipe), heartbeat_(heartbeat), options_(options), shared_(shared) {}

  [[nodiscard]] Loop& loop() const noexcept { return loop_; }
  [[nodiscard]] Heartbeat& heartbeat() const noexcept { return heartbeat_; }
  /// With the environment filled in.
  [[nodiscard]] const ContextOptions& options() const noexcept { return options_; }
  /// Has the pipe polled. A watcher's or timer's function does no more than this, or `wake`.
  void activate() const noexcept { loop_.activate(pipe_); }

  /// The one `T` that the context's pipes share, made on first use. It outlives them all.
  template <typename T, typename... Arguments>
  T& shared(Arguments&... arguments) {
    std::shared_ptr<void>& slot = shared_[typeid(T)];
    if (slot == nullptr) {
      slot = std::make_shared<T>(arguments...);
    }
    return *static_cast<T*>(slot.get());
  }

  /// Adds a rail to the pipe's `stats()`.
  void publish(std::shared_ptr<const RailCounters> rail) {
    const std::lock_guard lock(rails_mutex_);
    rails_.push_back(std::move(rail));
  }
  /// For any thread.
  [[nodiscard]] std::vector<RailStats> read_rails() const {
    const std::lock_guard lock(rails_mutex_);
    std::vector<RailStats> stats(rails_.size());
    std::transform(rails_.begin(), rails_.end(), stats.begin(), std::mem_fn(&RailCounters::read));
    return stats;
  }

  /// When the handshake must have ended.
  TimePoint connect_deadline = never;
  /// There is one for as long as any path but a service runs.
  std::unique_ptr<SocketTransport> socket;

 private:
  Loop& loop_;
  Poller& pipe_;
  Heartbeat& heartbeat_;
  const ContextOptions& options_;
  SharedObjects& shared_;
  mutable std::mutex rails_mutex_;
  std::vector<std::shared_ptr<const RailCounters>> rails_;
};

std::unique_ptr<SocketTransport> make_socket_transport(PipeIo& io, Fd connected, bool is_unix);

}  // namespace tensorwire::detail
