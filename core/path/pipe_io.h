#pragma once

#include <memory>
#include <typeindex>

#include "core/loop/loop.h"
#include "core/path/heartbeat.h"
#include "core/path/rail_counters.h"
#include "core/wire/transport.h"
#include "platform/fd.h"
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
  /// As `Heartbeat::add`.
  virtual Status start_beating(Duration interval, bool gives_receipts) = 0;
  [[nodiscard]] virtual std::uint64_t bytes_received() const noexcept = 0;
};

/// What a path that does I/O of its own may use of its pipe.
class PipeIo {
 public:
  virtual Loop& loop() noexcept = 0;
  virtual Heartbeat& heartbeat() noexcept = 0;
  virtual SocketTransport& socket() noexcept = 0;
  /// Has the pipe polled. This is all that a watcher's function should do to the pipe.
  virtual void activate() noexcept = 0;
  /// With the environment filled in.
  [[nodiscard]] virtual const ContextOptions& options() const noexcept = 0;
  /// When the handshake must have ended.
  [[nodiscard]] virtual TimePoint connect_deadline() const noexcept = 0;
  /// Adds a rail to the pipe's `stats()`.
  virtual void publish(std::shared_ptr<const RailCounters> rail) = 0;

  /// The one `T` that the context's pipes share, made on first use. It outlives them all.
  template <typename T, typename... Arguments>
  T& shared(Arguments&... arguments) {
    std::shared_ptr<void>& slot = shared_slot(typeid(T));
    if (slot == nullptr) {
      slot = std::make_shared<T>(arguments...);
    }
    return *static_cast<T*>(slot.get());
  }

 protected:
  ~PipeIo() = default;
  virtual std::shared_ptr<void>& shared_slot(std::type_index type) = 0;
};

std::unique_ptr<SocketTransport> make_socket_transport(PipeIo& io, Fd connected, bool is_unix);

}  // namespace tensorwire::detail
