#include "core/session/frame_writer.h"

namespace tensorwire::detail {
namespace {

/// Messages go ahead of bulk data for this long, and then yield one run.
constexpr std::size_t max_message_bytes_in_a_row = std::size_t{256} << 10;

}  // namespace

bool FrameWriter::pump() {
  Output& output = connection_.output;
  bool worked = false;
  for (std::size_t spent = 0; spent < bytes_per_poll && !connection_.fault;
       spent += bytes_per_frame) {
    if (output.idle()) {
      if (!stage()) {
        break;
      }
      worked = true;
      if (output.idle()) {
        continue;
      }
    }
    const std::size_t count = output.drain();
    worked = worked || count != 0;
    unflushed_ = unflushed_ || count != 0;
    spent += count;
    bytes_written_ += run_ >= Run::message ? count : 0;
    if (!output.idle()) {
      break;
    }
    if (run_ == Run::message) {
      sender_.staged_left();
    } else if (run_ == Run::bulk) {
      bulk_turn_at_ = bytes_written_;
      connection_.paths.in_band()->produced();
    } else if (run_ == Run::close) {
      closed_ = true;
      closed_on_socket_ = connection_.link.writes_to_socket();
    }
  }
  return worked;
}

/// At a frame boundary, chooses what goes next. Gives false if there is nothing to do.
bool FrameWriter::stage() {
  Output& output = connection_.output;
  if (closed_) [[unlikely]] {
    return false;
  }
  connection_.link.note_boundary();
  // Credit counts as returned only here, where it can leave: a peer that never reads gets none.
  if (PeerCredit& credit = connection_.peer_credit; credit.is_due()) [[unlikely]] {
    output.control({.type = FrameType::credit, .argument = credit.answered});
    credit.held -= std::exchange(credit.answered, 0);
  }
  // Only now, so that it is the last frame.
  if (closing_) [[unlikely]] {
    output.control({.type = FrameType::close});
  }
  if (output.has_control()) {
    run_ = closing_ ? Run::close : Run::control;
    output.stage_control();
    return true;
  }
  if (connection_.phase != Phase::open) [[unlikely]] {
    return false;
  }
  if (connection_.link.move_due()) [[unlikely]] {
    connection_.link.move_output();
    return true;
  }
  Write* write = sender_.find_ready();
  if (connection_.paths.wants_output() &&
      (write == nullptr || bytes_written_ - bulk_turn_at_ >= max_message_bytes_in_a_row)) {
    InBand& channel = *connection_.paths.in_band();
    channel.has_output = channel.produce(output);
    if (channel.has_output) {
      run_ = Run::bulk;
      return true;
    }
  }
  if (write != nullptr) {
    run_ = Run::message;
    sender_.stage(*write);
  }
  return write != nullptr;
}

void FrameWriter::close() {
  connection_.link.socket().begin_closing();
  closing_ = true;
}

void FrameWriter::say_farewell(std::uint64_t whole_messages) noexcept try {
  const Fault& fault = connection_.fault;
  Output& output = connection_.output;
  if (fault.came_from_peer()) {
    return;
  }
  if (!output.idle() && run_ < Run::message) {
    output.drain();
  }
  if (output.idle() && connection_.phase != Phase::greeting &&
      connection_.phase != Phase::securing) {
    output.control({.type = FrameType::fail,
                    .flags = static_cast<std::uint16_t>(fault.status().code()),
                    .argument = whole_messages},
                   reason_bytes(fault.cause()));
    output.stage_control();
    output.drain();
  }
  flush();
} catch (const std::bad_alloc&) {
  return;  // The peer learns of the end from the socket.
}

}  // namespace tensorwire::detail
