#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorwire/call.h"
#include "tensorwire/diagnostics.h"
#include "tensorwire/executor.h"
#include "tensorwire/export.h"
#include "tensorwire/gpu.h"
#include "tensorwire/listener.h"
#include "tensorwire/pipe.h"
#include "tensorwire/rdma.h"
#include "tensorwire/region.h"
#include "tensorwire/selector.h"
#include "tensorwire/status.h"

namespace tensorwire {

namespace detail {
class ContextCore;
}  // namespace detail

/// Who drives a context's loop and runs its callbacks.
enum class Mode : std::uint8_t {
  thread,  ///< A thread of the context. A blocking call drives the I/O itself while it waits.
  poll,    ///< The caller, inside `Context::poll` and inside blocking calls.
};

/// An option that is left empty is taken from its environment variable, if that is set.
struct ContextOptions {
  /// What peers call this context in their errors and logs; at most 255 bytes.
  /// By default, "HOST:PID".
  std::string name{};
  Mode mode = Mode::thread;
  /// The only transports to use, such as "shm,tcp"; or "auto". `TENSORWIRE_TRANSPORTS`.
  /// A list without "shm" also rules out the same-host channels, one without "tcp" `lanes`, and
  /// one without "verbs" the RDMA channels, unless `channels` names them.
  std::string transports{};
  /// The only channels to use, such as "inline,stream"; or "auto". `TENSORWIRE_CHANNELS`.
  std::string channels{};
  /// The least level that is logged; by default `warning`. `TENSORWIRE_LOG`.
  std::optional<LogLevel> log_level{};
  /// By default, lines go to standard error.
  LogSink log_sink{};
  RdmaOptions rdma{};
  /// With one, a pipe connects only if both ends prove that they have the same. It is never sent
  /// or logged. `TENSORWIRE_SECRET`.
  std::string secret{};
  /// A peer that has been frozen or cut off for this long is lost. By default 30 s; from 100 ms to
  /// a day, or zero for never. `TENSORWIRE_PEER_TIMEOUT`, in seconds.
  std::optional<std::chrono::milliseconds> peer_timeout{};
  /// How many TCP connections the `lanes` channel stripes over, from 1 to 16. If both ends set it,
  /// the smaller holds; if neither, 4. `TENSORWIRE_LANES`.
  std::optional<int> lanes{};
  /// Runs TLS 1.3 on every connection, under the secret. If either end asks for it, both use it or
  /// the pipe fails. RDMA, which would be in the clear, is then off unless `transports` or
  /// `channels` names it. `TENSORWIRE_ENCRYPT`.
  std::optional<bool> encrypt{};
  /// The most threads that move and encrypt the bytes of lanes, up to 256. With 0, the loop does
  /// it. By default, half of the usable cores, up to 8; or 0 with fewer than 4.
  /// `TENSORWIRE_WORKERS`.
  std::optional<int> workers{};
};

/// Owns an event loop, and the pipes, listeners and regions made from it. Every call is
/// thread-safe, and its callbacks never overlap. Handles may outlive it, and are then closed.
class TENSORWIRE_API Context {
 public:
  /// A bad option does not throw: `status()` reports it, and so does every call that can fail.
  explicit Context(ContextOptions options = {});
  Context(Context&& other) noexcept;
  Context& operator=(Context&& other) noexcept;
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  /// Calls `close()`.
  ~Context();

  /// Success, or why the context cannot be used.
  Status status() const;
  /// These two are as the options or the environment gave them.
  [[nodiscard]] std::string name() const;
  [[nodiscard]] bool has_secret() const noexcept;

  /// Its counters and gauges, in Prometheus's text format. It never waits for the loop.
  [[nodiscard]] std::string metrics() const;

  /// Listens on "HOST:PORT", "[IPV6]:PORT", "unix:PATH", or "*:PORT" for every address. Port 0
  /// picks a free one.
  Result<Listener> listen(std::string_view address);

  /// Starts to connect, and gives a pipe that is usable at once: writes queue. Any failure, a
  /// malformed address included, is reported by the pipe's operations. With a deadline, an address
  /// that does not answer is tried again until then; without one, it is tried once. Several
  /// "HOST:PORT" of one listener may be joined by commas: the first to pass the handshake is taken.
  [[nodiscard]] Pipe connect(std::string_view address, const CallOptions& options = {});

  /// Makes an empty selector, for this context's pipes and listeners.
  Result<Selector> selector();
  /// Makes an executor, for a protocol that runs on this context's loop.
  Result<Executor> executor();

  /// Allocates zeroed, page-aligned memory that a peer on this host can map. A peer that has been
  /// sent a tensor from it, on this host or by RDMA, can read the whole region. A peer on this host
  /// can also write to a region that is on a GPU.
  Result<Region> allocate(std::size_t size, const RegionOptions& options = {});

  /// Makes a region of the caller's memory, which must stay mapped until the region ends.
  /// Regions may not overlap. A peer that has been sent a tensor from it by RDMA can read it all.
  Result<Region> register_memory(void* data, std::size_t size, const RegionOptions& options = {});

  /// In poll mode, drives the loop until a callback has run or the deadline has passed, and gives
  /// the number of callbacks run. By default it does not wait; `Deadline{}` waits for ever. An
  /// error in thread mode, and inside a callback.
  Result<std::size_t> poll(Deadline deadline = std::chrono::seconds(0));

  /// In poll mode, a descriptor for an event loop of your own: call `poll()` whenever it
  /// is readable, and at no other time is that needed. Watch it level-triggered, and neither read
  /// nor close it. It is the same each time, and lasts as long as this `Context`. Once it has been
  /// asked for, a call outside a callback costs a little more. While another thread turns the loop
  /// or runs a callback, it may be readable with nothing for you to do.
  Result<int> poll_fd();

  /// Every transport and channel of this build: available here, or why not.
  [[nodiscard]] std::vector<Path> paths() const;

  /// Every port of this host's RDMA devices, as it is now. Empty if there are none; `paths` says
  /// why.
  [[nodiscard]] std::vector<RdmaPort> rdma_ports() const;

  /// The GPUs that this process can see, or `invalid_device` and why there are none. It initialises
  /// the CUDA driver, which otherwise happens only when a GPU is first named.
  [[nodiscard]] Result<std::vector<Gpu>> gpus() const;

  /// Closes every listener and pipe, and aborts the pipes that have not closed after 100 ms. On
  /// return, every pending callback has fired. Inside a callback it only starts this, and the
  /// pending callbacks fire after that one.
  void close();

 private:
  std::shared_ptr<detail::ContextCore> core_;
};

}  // namespace tensorwire
