#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/path/region_table.h"
#include "core/path/request.h"
#include "core/wire/fault.h"
#include "core/wire/output.h"
#include "tensorwire/context.h"

// What a transport or a channel implements, and what it may ask of its pipe.

namespace tensorwire::detail {

class Channel;
class PathInstance;
class PathSet;
class PipeIo;

/// A path's view of its pipe.
class PathHost {
 public:
  /// True at the end that dialled.
  [[nodiscard]] virtual bool connecting() const noexcept = 0;
  /// The instance of the path that this one needs.
  [[nodiscard]] virtual PathInstance& needed() const noexcept = 0;
  /// The transport that carries the pipe's frames now.
  [[nodiscard]] virtual PathId transport() const noexcept = 0;
  [[nodiscard]] virtual PipeIo& io() const noexcept = 0;
  /// For a channel that moves its bytes by another.
  [[nodiscard]] virtual PathSet& paths() const noexcept = 0;
  [[nodiscard]] virtual Fault& fault() const noexcept = 0;

  /// Whether another path has passed its trial. The one that this comes `after` has had it.
  [[nodiscard]] virtual bool works(PathId other) const noexcept = 0;
  /// Whether the user's list of channels names this path, or one that needs it.
  [[nodiscard]] virtual bool named() const noexcept = 0;
  virtual void warn(std::string_view text) = 0;

  /// Sends to `on_control` at the peer, in order with the pipe's other control frames.
  virtual void send(std::uint64_t argument, Bytes body) = 0;
  /// This end's trial has succeeded. The path is used once the peer's has too.
  virtual void accept() = 0;
  /// The path does not work, or no longer does. What it has begun may still finish.
  virtual void refuse(std::string reason) = 0;

  /// For a transport that the frames have left: they move back to it. The peer must do the same.
  virtual void take_over() = 0;

  /// Has `poll` and `arm` called from now on, as the pipe's own are.
  virtual void want_polls() noexcept = 0;
  /// Has `work` called on every turn, until it gives false.
  virtual void want_work() noexcept = 0;
  /// Has `Channel::produce` called whenever there is room, until it gives false.
  virtual void want_output() noexcept = 0;
  /// Has `Channel::share` called again for each of its standing offers.
  virtual void want_reshare() noexcept = 0;

 protected:
  ~PathHost() = default;
};

/// What a pipe needs of GPUs, whichever channel it uses.
class DeviceLink {
 public:
  /// Whether the request's streams have caught up and its targets are known to exist, or it has
  /// been given an error. If not, the pipe will be polled when that may have changed.
  virtual bool is_ready(Request& request) = 0;
  /// As `Channel::fetch`, into a GPU, by the target's host channel. For `PathId::inlined`, the
  /// offer is the bytes themselves, and this works even after the pipe has ended.
  virtual void land(Transfer& target) noexcept = 0;

 protected:
  ~DeviceLink() = default;
};

/// One path of one pipe. Every call comes from the loop's holder.
class PathInstance {
 public:
  explicit PathInstance(PathHost& host) noexcept : host_(host) {}
  PathInstance(const PathInstance&) = delete;
  PathInstance& operator=(const PathInstance&) = delete;
  virtual ~PathInstance() = default;

  /// Begins the trial with the peer, which must lead to `accept` or `refuse` at one end at least.
  virtual void start() = 0;
  /// `body` is a peer's word: check all of it. It is valid during the call.
  virtual void on_control(std::uint64_t argument, Bytes body) = 0;
  /// Does a bounded amount of work, and gives whether more remains.
  virtual bool work() { return false; }
  virtual bool poll() { return false; }
  virtual bool arm() { return true; }
  /// The pipe has ended, and no `release` will follow. On return, no read by the peer of what was
  /// offered can count as a success, and each fetch has ended or soon will.
  virtual void stop() noexcept {}

  /// After `stop`: whether a device is still reading what was offered. If so, `work` gives true.
  [[nodiscard]] virtual bool reads_sources() const noexcept { return false; }

  /// Whether a device is still writing to the memory of an abandoned request. If so, the pipe will
  /// be polled when that may have changed, whatever the peer does.
  virtual bool still_fills(const Request& /*request*/) { return false; }

  virtual DeviceLink* as_device_link() noexcept { return nullptr; }
  virtual Transport* as_transport() noexcept { return nullptr; }
  virtual Channel* as_channel() noexcept { return nullptr; }

 protected:
  [[nodiscard]] PathHost& host() const noexcept { return host_; }

 private:
  PathHost& host_;
};

/// How well a channel suits a piece. The best is tried first.
enum class Fit : std::uint8_t {
  unable,
  last_resort,
  /// Both ends copy.
  copied,
  striped,
  /// From here up, the sender does no work.
  fetched,
  mapped,
  shared_process,
};

/// Moves one tensor's bytes. The sender offers, and the receiver fetches.
class Channel : public PathInstance {
 public:
  using PathInstance::PathInstance;
  Channel* as_channel() noexcept final { return this; }

  /// Whether its sources are on GPUs. Only such a channel is asked to fetch into one.
  [[nodiscard]] virtual bool is_for_devices() const noexcept { return false; }
  /// Whether the receiver fetches with no help from the sender, which may then sleep.
  [[nodiscard]] virtual bool spares_sender() const noexcept { return false; }
  [[nodiscard]] virtual Fit fit(const Piece& source) const noexcept = 0;
  /// Opens the source to the peer, and appends at most `max_offer_bytes` that tell it how to fetch.
  /// Gives false, having done nothing, if it cannot just now.
  virtual bool offer(Transfer& source, ByteBuffer& to) = 0;
  /// The peer has finished with the source, or has been stopped.
  virtual void release(Transfer& /*source*/) {}
  /// No offer will name this region again.
  virtual void forget(const RegionMemory& /*region*/) {}

  /// Whether a peer's offer of `length` bytes is well formed.
  [[nodiscard]] virtual bool check(Bytes offer, std::uint64_t length) const noexcept = 0;
  /// Fills `target` from its checked offer, and then tells its owner, never inside this call.
  virtual void fetch(Transfer& target) noexcept = 0;

  // For a channel that can serve gets. A standing offer is fetched from any number of times, until
  // it is withdrawn, and is released only when the peer has heard of that.

  /// As `offer`, and opens no more than it can take back. If `source.channel` is set, the offer
  /// stands already, and is to be brought up to date.
  virtual bool share(Transfer& /*source*/, ByteBuffer& /*to*/) { return false; }
  /// This is the pipe's revocation number `notice`. Fetches that come later must still end, but
  /// with none of the source's bytes, or with `notices_due` telling of it.
  virtual void withdraw(Transfer& /*source*/, std::uint64_t /*notice*/) {}
  /// As `still_fills`, for a source that has been withdrawn.
  virtual bool still_touches(const Transfer& /*source*/) { return false; }
  /// After a fetch from a standing offer: it is good only if that offer is not among the peer's
  /// first so many revocations. Past all that there are, the peer has to be asked.
  virtual std::uint64_t notices_due() { return 0; }
  /// Whether `fetch` takes a `writable` transfer from host memory.
  [[nodiscard]] virtual bool can_store() const noexcept { return false; }
  /// A shorter get is better left to the next channel, if there is one.
  [[nodiscard]] virtual std::uint64_t least_worthwhile_bytes() const noexcept { return 0; }

  // For a channel whose bytes travel in the pipe's own `bulk` frames.

  /// Adds frames to the batch, and gives whether it did.
  virtual bool produce(Output& /*output*/) { return false; }
  /// That batch has left.
  virtual void produced() {}
  /// The fetch that a frame's body is for, from its first `moved` bytes on. Null if the peer had no
  /// right to send it.
  virtual Transfer* bulk_target(const FrameHeader& /*header*/) { return nullptr; }
  virtual void bulk_arrived(const FrameHeader& /*header*/) {}
};

/// Users see the first two. A `support` runs only if another path needs it, and a `service` always.
enum class PathRole : std::uint8_t { transport, channel, support, service };

constexpr bool is_listed(PathRole role) noexcept { return role <= PathRole::channel; }

/// A kind of path. Of the transports that work, a pipe takes the one listed last.
struct PathType {
  PathId id = PathId::none;
  std::string_view name{};
  PathRole role = PathRole::channel;
  /// A path that must work first, listed before this one.
  PathId needs = PathId::none;
  /// For a channel: a list of transports without this one rules it out, unless it is named.
  PathId companion = PathId::none;
  /// Null for the two that are part of the protocol: the socket, and `inline`.
  std::unique_ptr<PathInstance> (*make)(PathHost& host) = nullptr;
  /// Why this host cannot use it with any peer; `invalid_argument` for a bad option. May be null.
  Status (*find_obstacle)(const ContextOptions& options) = nullptr;
  /// A path whose trial must end first, either way.
  PathId after = PathId::none;
};

template <typename Instance>
std::unique_ptr<PathInstance> make_path(PathHost& host) {
  return std::make_unique<Instance>(host);
}

/// The paths of this build.
std::span<const PathType> builtin_paths() noexcept;

/// Defined beside the RDMA paths.
std::vector<RdmaPort> list_rdma_ports(const RdmaOptions& options);

/// A path as one context has it.
struct PathChoice {
  const PathType* type = nullptr;
  /// Why the context does not use it; empty if it may.
  std::string refusal{};
  bool named = false;
};

}  // namespace tensorwire::detail
