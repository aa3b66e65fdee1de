#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/path/path.h"
#include "core/wire/incoming.h"
#include "tensorwire/diagnostics.h"

namespace tensorwire::detail {

/// What a session needs of whatever runs it: a pipe, or the simulator.
class SessionHost {
 public:
  /// The request has ended, and its status is set. It must stay valid until the session returns.
  virtual void complete(Request& request) noexcept = 0;
  /// Why this process cannot use a device other than the cpu; empty if it can.
  virtual std::string find_device_fault(Device device) = 0;
  virtual void warn(std::string text) = 0;
  virtual void count_fallback() noexcept = 0;
  virtual void paths_changed() = 0;
  virtual PipeIo& io() noexcept = 0;
  /// The peer has greeted, and proved itself if it had to. It gives up on this end after
  /// `timeout` of silence, unless that is zero. Gives why the pipe cannot go on, if so.
  virtual Status admitted(std::chrono::milliseconds /*timeout*/) { return {}; }
  /// The connection that this end dialled has failed before the peer was admitted. Gives whether
  /// the host takes that up: it will then attach another, or abort the session.
  virtual bool take_rejection(const Status& /*why*/) noexcept { return false; }
  /// The connection is no pipe, but a lane. Gives whether a pipe has taken it.
  virtual bool hand_over(const LaneOpening& /*opening*/) { return false; }
  /// An exposure is no more, or never came to be. It had pinned `region`, unless that is null.
  virtual void exposure_ended(RegionEntry* /*region*/) noexcept {}
  virtual void put_landed(const Request& /*landing*/) noexcept {}

  void hand_back(Request& request) noexcept {
    request.keeper != nullptr ? request.keeper->request_ended(request) : complete(request);
  }

 protected:
  ~SessionHost() = default;
};

/// The paths of one pipe: their trials, the choice among them, and what fails later.
class PathSet {
 public:
  PathSet(std::span<const PathChoice> choices, bool connecting, SessionHost& host, Link& link,
          Output& output, Fault& fault);
  ~PathSet();
  PathSet(const PathSet&) = delete;
  PathSet& operator=(const PathSet&) = delete;

  /// Every path of this build, permitted or not.
  [[nodiscard]] PathMask known() const noexcept;
  void start(PathMask known_to_peer);
  void on_verdict(const FrameHeader& header, Bytes body);
  void on_control(const FrameHeader& header, Bytes body);
  /// Starts the trials that have become possible. Gives whether all have ended, and if so chooses
  /// the transport or raises the fault.
  bool settle();

  [[nodiscard]] PathId transport() const noexcept { return transport_; }
  /// Gives whether the socket may take over.
  bool leave_transport(const Status& why);

  [[nodiscard]] bool usable(PathId id) const noexcept { return (usable_ & mask_of(id)) != 0; }
  /// Null unless the peer may name this channel, because it worked once.
  [[nodiscard]] Channel* channel(PathId id) const noexcept {
    return index_of(id) < max_paths ? channels_[index_of(id)] : nullptr;
  }
  [[nodiscard]] Fit best_fit(const Piece& source, PathMask excluded, PathId& best) const noexcept;
  /// Offers the source by the best channel that has not failed it, and appends the route. Gives
  /// false, and appends nothing, if there is none.
  bool offer(Transfer& source, ByteBuffer& to);
  void release(Transfer& source);
  [[nodiscard]] bool check(const Route& route, std::uint64_t length) const noexcept;
  /// Starts a fetch by the target's channel, through pinned memory if need be.
  void fetch(Transfer& target) noexcept;
  /// As `DeviceLink::is_ready`.
  bool is_ready(Request& request);
  /// As `PathInstance::still_fills`.
  bool still_fills(const Request& request);
  [[nodiscard]] bool wants_reshare() const noexcept { return resharing_ != 0; }
  PathMask take_reshare() noexcept { return std::exchange(resharing_, 0); }
  void forget(const RegionMemory& region);
  /// A channel does not suit a tensor's buffer. Gives whether that reason is new.
  bool note_passed_on(PathId from, std::string_view why);
  /// A tensor is leaving a channel that failed it. Warns once for each channel, and gives whether
  /// it has now.
  bool note_fallback(PathId from, std::string_view why);
  /// Why each channel is no help for a tensor that none can carry.
  [[nodiscard]] std::string explain_channels() const;

  [[nodiscard]] bool wants_polls() const noexcept { return !polled_.empty(); }
  bool poll();
  bool arm();
  [[nodiscard]] bool wants_work() const noexcept { return working_ != 0; }
  void work();
  [[nodiscard]] bool wants_output() const noexcept { return producing_ != 0; }
  /// The channel that added a batch, or null.
  Channel* produce();

  void stop() noexcept;
  [[nodiscard]] bool reads_sources() const noexcept;
  /// Frees every instance but the services. Nothing may be in flight.
  void clear() noexcept;
  [[nodiscard]] std::vector<Path> report() const;

 private:
  class Slot;

  [[nodiscard]] Slot* find(PathId id) const noexcept;
  void choose_transport();
  void move_to(Slot& transport) noexcept;
  void drop_unused();
  bool warn_once(const Slot& slot, std::string_view why);

  SessionHost& host_;
  Link& link_;
  Output& output_;
  Fault& fault_;
  const bool connecting_;
  bool settled_ = false;
  PathId transport_ = PathId::none;
  PathMask usable_ = 0;
  PathMask working_ = 0;
  PathMask producing_ = 0;
  PathMask resharing_ = 0;
  PathMask warned_ = 0;
  std::vector<std::unique_ptr<Slot>> slots_;
  DeviceLink* devices_ = nullptr;
  std::vector<PathInstance*> polled_;
  std::array<Channel*, max_paths> channels_{};
};

}  // namespace tensorwire::detail
