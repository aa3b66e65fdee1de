#pragma once

#include "core/session/sender.h"

namespace tensorwire::detail {

/// Chooses which frames leave next, and writes them: control frames first, and then messages and
/// bulk data by turns.
class FrameWriter {
 public:
  FrameWriter(Connection& connection, Sender& sender) noexcept
      : connection_(connection), sender_(sender) {}

  /// Whether `pump` may find anything to do.
  [[nodiscard]] bool has_work() const noexcept {
    return has_news() || !connection_.output.idle() || sender_.has_queued() ||
           connection_.paths.wants_output() || connection_.link.wants_boundary();
  }
  /// Whether the peer is owed something that no later event would bring out.
  [[nodiscard]] bool has_news() const noexcept {
    return unflushed_ || connection_.output.has_control() || connection_.peer_credit.is_due();
  }
  /// Writes a bounded amount, and gives whether it did anything. That may wait until `flush`.
  bool pump();
  void note_unflushed() noexcept { unflushed_ = true; }
  void flush() {
    unflushed_ = false;
    connection_.link.flush();
  }

  /// The `close` frame follows what is under way, and after it nothing leaves.
  void close();
  [[nodiscard]] bool has_closed() const noexcept { return closed_; }
  [[nodiscard]] bool closed_on_socket() const noexcept { return closed_on_socket_; }
  /// Sends what is ready, and the reason for the pipe's end, as far as that takes no waiting.
  void say_farewell(std::uint64_t whole_messages) noexcept;
  /// Of messages and bulk data.
  [[nodiscard]] std::uint64_t bytes_written() const noexcept { return bytes_written_; }

 private:
  /// What the output holds.
  enum class Run : std::uint8_t { control, close, message, bulk };

  bool stage();

  Connection& connection_;
  Sender& sender_;
  Run run_ = Run::control;
  bool unflushed_ = false;
  bool closing_ = false;
  bool closed_ = false;
  bool closed_on_socket_ = false;
  std::uint64_t bytes_written_ = 0;
  /// The same, when bulk data last had a turn.
  std::uint64_t bulk_turn_at_ = 0;
};

/// One poll moves about this much in each direction, so that other pipes get their turn.
inline constexpr std::size_t bytes_per_poll = std::size_t{512} << 10;
/// What handling a frame costs, in bytes that could have been copied instead.
inline constexpr std::size_t bytes_per_frame = std::size_t{2} << 10;

}  // namespace tensorwire::detail
