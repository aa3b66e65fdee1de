#pragma once

#include <functional>
#include <optional>

#include "core/wire/fault.h"
#include "core/wire/transport.h"
#include "core/wire/wire.h"

namespace tensorwire::detail {

/// A pipe's one stream of frames, over whichever transport carries it. It starts on the socket, and
/// can move to a fast transport. If that fails, each end tells the other how many bytes arrived,
/// and the stream resumes on the socket at the very next byte. So what one end writes to the socket
/// is always: frames, `move`, `resume`, `replay`, the bytes that were lost, frames. Heartbeats may
/// come up to `replay`, so an end that is away in mid-failover is not lost.
class Link {
 public:
  /// `on_failure` is told when the fast transport fails, and gives whether the stream may resume.
  Link(Fault& fault, std::function<bool(const Status&)> on_failure)
      : fault_(fault), on_failure_(std::move(on_failure)) {}

  void attach(Transport& socket) noexcept { socket_ = in_ = out_ = &socket; }

  [[nodiscard]] Transport& input() const noexcept { return *in_; }
  std::size_t read(void* to, std::size_t size) { return in_->read(to, size); }
  /// Call after a short `read`. Raises the fault if the stream has ended; gives true if reading
  /// again may help.
  bool starved() {
    return (!socket_->failure().ok() || halted_ || (fast_ != nullptr && !fast_->failure().ok())) &&
           handle_starvation();
  }

  std::size_t write(std::span<const iovec> parts) {
    return out_ != nullptr ? out_->write(parts) : 0;
  }
  std::byte* claim(std::size_t size) { return out_ != nullptr ? out_->claim(size) : nullptr; }
  void flush() {
    if (out_ != nullptr) {
      out_->flush();
    }
  }

  /// Each direction moves at its next frame boundary.
  void plan_move(PathId id, Transport& fast) noexcept;
  [[nodiscard]] bool move_due() const noexcept { return fast_ != nullptr && !moved_out_; }
  /// Whether it has something to do between frames.
  [[nodiscard]] bool wants_boundary() const noexcept { return move_due() || beats_held_; }
  void move_output();
  void move_input(PathId id);
  /// Call between frames. After a resume, that is the first place known to be fit for a heartbeat.
  void note_boundary() {
    if (beats_held_ && out_ == socket_) [[unlikely]] {
      beats_held_ = false;
      socket_->hold_beats(false);
    }
  }
  /// The fast transport, until the stream has left it again.
  [[nodiscard]] const Transport* fast() const noexcept { return fast_; }

  /// Gives whether it did any work.
  bool poll() {
    const bool is_quiet = in_->arrives_unaided() && !halted_ && in_->failure().ok() &&
                          notices_.empty() && !socket_->may_have_input();
    return !is_quiet && poll_transports();
  }
  bool arm(bool writing);
  void disarm();
  [[nodiscard]] bool delivered();

  /// After the last frame: as `Transport::end_output`, once all else has left for good.
  bool finish_output(bool show) {
    return out_ != nullptr && notices_.empty() && (out_ == socket_ || out_->delivered()) &&
           socket_->end_output(show);
  }

  [[nodiscard]] Transport& socket() const noexcept { return *socket_; }
  /// Whether this end's frames are on the socket now.
  [[nodiscard]] bool writes_to_socket() const noexcept { return out_ == socket_; }
  void on_beat(const FrameHeader& beat) noexcept {
    has_receipt_ = has_receipt_ || (beat.flags & receipt_flag) != 0;
  }
  [[nodiscard]] bool has_receipt() const noexcept { return has_receipt_; }

 private:
  [[gnu::noinline]] bool poll_transports();
  [[gnu::noinline]] bool handle_starvation();
  bool read_notice();
  void halt(const Status& why);
  void advance();
  bool write_notices();

  Fault& fault_;
  std::function<bool(const Status&)> on_failure_;
  Transport* in_ = nullptr;
  /// Null while output must wait.
  Transport* out_ = nullptr;
  Transport* socket_ = nullptr;
  Transport* fast_ = nullptr;
  PathId fast_id_ = PathId::none;

  bool moved_in_ = false;
  bool moved_out_ = false;
  bool halted_ = false;
  bool resume_sent_ = false;
  bool replayed_ = false;
  bool beats_held_ = false;
  std::uint64_t arrived_ = 0;
  /// From the peer's `resume`.
  std::optional<std::uint64_t> arrived_at_peer_;
  bool peer_replays_ = false;
  bool has_receipt_ = false;
  FrameHeader notice_{};
  std::size_t notice_bytes_ = 0;

  /// What the link itself has yet to write to the socket.
  ByteBuffer notices_;
  std::size_t notices_written_ = 0;
};

}  // namespace tensorwire::detail
