#pragma once

#include <sys/uio.h>

#include <array>
#include <mutex>
#include <span>

#include "platform/heartbeat.h"
#include "platform/tls.h"
#include "tensorwire/message.h"

namespace tensorwire::detail {

/// The sending half of a pipe's socket, which the loop shares with the heartbeat thread.
///
/// Between frames, a heartbeat is a `beat` frame. When the socket has taken only part of a frame,
/// nothing may be put in. So the frame's next bytes are set aside here, and each heartbeat is one
/// of them.
class SendBuffer final : public Heartbeat::Target {
 public:
  explicit SendBuffer(const Connected& socket) noexcept : socket_(socket) {}

  /// `buffered` and then `parts` continue the stream, and end a frame. Gives how many of their
  /// bytes it took, or -1 and `errno`.
  ssize_t send(Bytes buffered, std::span<const iovec> parts, int attached) noexcept;
  /// As of the last `send`: bytes wait here that no further write will push out.
  [[nodiscard]] bool needs_flush() const noexcept { return needs_flush_; }
  /// While held, what is sent may end anywhere. On release, `drained` tells whether the frame's end
  /// has been given to `send`.
  void hold_beats() noexcept;
  void release_beats(bool drained) noexcept;
  void stop_beats() noexcept;
  /// As `Transport::send_receipt` and `Transport::begin_closing`.
  void send_receipt() noexcept;
  void begin_closing() noexcept;
  /// The kernel reports a broken connection once, and after that only its end. This is the `errno`
  /// if a heartbeat or a receipt was the one to be told, and otherwise 0.
  [[nodiscard]] int error_taken() noexcept;

  /// To be called twice in each interval. It sends nothing unless half of one has been silent, so a
  /// busy socket carries no heartbeats, and no silence lasts a whole interval.
  void beat() noexcept override;
  void on_input_end() noexcept override;

 private:
  /// Outlasts a thousand time-outs for which the loop is not turned, and is quick to copy.
  static constexpr std::size_t reserve_bytes = 8192;
  /// Parts in one system call, well under IOV_MAX.
  static constexpr std::size_t max_parts = 256;

  void drop_front(std::size_t count) noexcept;
  void push_reserve(std::size_t count) noexcept;
  void confirm() noexcept;
  bool send_beat(std::uint16_t flags) noexcept;

  const Connected& socket_;
  bool needs_flush_ = false;

  std::mutex mutex_;
  /// The caller has no more to give of what it has begun.
  bool complete_ = true;
  /// The reserve ends a frame. Not so before the hello.
  bool between_frames_ = false;
  /// The socket has taken bytes, or a heartbeat, since `beat` was last called.
  bool spoke_ = false;
  bool held_ = false;
  bool stopped_ = false;
  bool closing_ = false;
  int error_taken_ = 0;
  std::size_t reserved_ = 0;
  std::array<std::byte, reserve_bytes> reserve_;
};

}  // namespace tensorwire::detail
