#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/wire/fault.h"
#include "core/wire/transport.h"
#include "core/wire/wire.h"
#include "tensorwire/context.h"

// A *path* is a transport, a channel, or something that those build on. This is what all implement,
// and what they may ask of their pipe.

namespace tensorwire::detail {

struct Batch;
struct PathChoice;
struct PathType;
class PathHost;
class PathSet;
class PipeIo;

/// What a path wants after a turn.
enum class Turn : std::uint8_t {
  /// No more until it calls `wake`.
  idle,
  /// Another at once.
  busy,
  /// From now on, one whenever the pipe has one, and `arm` before the pipe sleeps.
  watching,
};

/// One path of one pipe. Every call comes from the loop's holder. One that throws `std::bad_alloc`
/// ends the pipe.
class PathInstance {
 public:
  explicit PathInstance(PathHost& host) noexcept : host_(host) {}
  PathInstance(const PathInstance&) = delete;
  PathInstance& operator=(const PathInstance&) = delete;
  virtual ~PathInstance() = default;

  /// Begins the trial with the peer, which must lead to `accept` at both ends or `refuse` at one.
  virtual void start() = 0;
  /// `body` is a peer's word: check all of it. It is valid during the call.
  virtual void on_control(std::uint64_t argument, Bytes body) = 0;
  /// Does a bounded amount of work.
  virtual Turn work() { return Turn::idle; }
  /// For a path that is watching: arranges to be woken by its next event. Gives false if that has
  /// come already.
  virtual bool arm() { return true; }
  /// The pipe has ended, and no `release` will follow. On return, no read by the peer of what was
  /// offered can count as a success, and each fetch has ended or soon will. The sources are the
  /// caller's again once no channel is busy.
  virtual void stop() noexcept {}
  /// Stops what a thread of its own does with an abandoned batch, and gives whether a device still
  /// uses its memory. If so, the pipe will be polled
  /// when that may have changed, whatever the peer does.
  virtual bool still_fills(const Batch& /*batch*/) { return false; }

 protected:
  [[nodiscard]] PathHost& host() const noexcept { return host_; }

 private:
  PathHost& host_;
};

/// A path that can carry the pipe's frames.
class TransportPath : public PathInstance {
 public:
  using PathInstance::PathInstance;
  virtual Transport& transport() noexcept = 0;
};

/// A path's view of its pipe, and the pipe's record of that path.
class PathHost {
 public:
  PathHost(PathSet& set, const PathChoice& choice);

  /// True at the end that dialled.
  [[nodiscard]] bool connecting() const noexcept;
  /// The instance of the path that this one needs.
  [[nodiscard]] PathInstance& needed() const noexcept;
  /// The loop, the socket and the options.
  [[nodiscard]] PipeIo& io() const noexcept;
  /// The pipe's other paths.
  [[nodiscard]] PathSet& paths() const noexcept { return set_; }
  [[nodiscard]] Fault& fault() const noexcept { return fault_; }
  /// Whether the user's list of channels names this path, or one that needs it.
  [[nodiscard]] bool named() const noexcept { return named_; }
  /// Whether both ends have it.
  [[nodiscard]] bool has(Features feature) const noexcept;
  void warn(std::string_view text);
  /// What `paths()` says of it while it works, such as why it could do better.
  void remark(std::string_view text);

  /// Sends at most `max_control_bytes` to `on_control` at the peer, in order with the pipe's other
  /// control frames.
  void send(std::uint64_t argument, Bytes body);
  /// Asks for a call of `work`.
  void wake() noexcept;
  /// This end's trial has succeeded. The path is used once the peer's has too.
  void accept();
  /// The path does not work, or no longer does. What it has begun may still finish.
  void refuse(std::string reason);
  /// For a transport that the frames have left: they move back to it. The peer must do the same.
  void take_over();
  /// For a `Revocable` channel: its standing offers are out of date.
  void offers_changed() noexcept;

 private:
  friend class PathSet;

  [[nodiscard]] bool refused() const noexcept { return !refusal_.empty(); }
  void announce(std::string_view refusal);
  void note_agreement();
  void note_refusal(std::string reason);

  PathSet& set_;
  Fault& fault_;
  const PathType& type_;
  const bool named_;
  std::string refusal_;
  /// Why it last left a tensor to another channel, or was slower than it could be.
  std::string remark_;
  std::unique_ptr<PathInstance> instance_;
  bool started_ = false;
  bool accepted_ = false;
  bool peer_accepted_ = false;
  /// It has worked at both ends, whatever has happened since.
  bool agreed_ = false;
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
/// Fills in the nearest ports and the warnings of the GPUs of the survey.
void place_gpus(std::span<Gpu> gpus, const RdmaOptions& options);

/// A path as one context has it.
struct PathChoice {
  const PathType* type = nullptr;
  /// Why the context does not use it; empty if it may.
  std::string refusal{};
  bool named = false;
};

}  // namespace tensorwire::detail
