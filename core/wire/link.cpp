#include "core/wire/link.h"

namespace tensorwire::detail {

namespace {

constexpr int max_beats_per_poll = 256;

}  // namespace

void Link::plan_move(PathId id, Transport& fast) noexcept {
  fast_ = &fast;
  fast_id_ = id;
}

void Link::move_output() {
  notices_.put(FrameHeader{.type = FrameType::move, .path = fast_id_});
  moved_out_ = true;
  advance();
}

void Link::move_input(PathId id) {
  if (fast_ == nullptr || id != fast_id_ || moved_in_) {
    fault_.breach("it moved to transport {}, which was not agreed", index_of(id));
    return;
  }
  moved_in_ = true;
  in_ = fast_;
}

bool Link::poll_transports() {
  if (fast_ == nullptr) {
    const bool wrote = !notices_.empty() && write_notices();
    return socket_->poll() || wrote;
  }
  bool worked = !notices_.empty() && write_notices();
  // While the frames come another way, the socket is read only when the reactor says so.
  if (in_ == socket_ || halted_) {
    worked |= socket_->poll();
  }
  // Heartbeats gather while this end is busy, and must not hold up what is behind them.
  for (int count = 0;
       count < max_beats_per_poll && in_ == fast_ && !peer_replays_ && !fault_ && read_notice();
       ++count) {
    worked = true;
  }
  if (!halted_) {
    worked |= fast_->poll();
    if (!fast_->failure().ok()) {
      halt(fast_->failure());
      worked = true;
    }
  }
  return worked;
}

bool Link::read_notice() {
  const std::size_t count = socket_->read(reinterpret_cast<std::byte*>(&notice_) + notice_bytes_,
                                          sizeof notice_ - notice_bytes_);
  notice_bytes_ = (notice_bytes_ + count) % sizeof notice_;
  if (count == 0 || notice_bytes_ != 0) {
    return count != 0;
  }
  if (notice_.type == FrameType::beat && notice_.length == 0) {
    on_beat(notice_);
  } else if (notice_.type != (arrived_at_peer_ ? FrameType::replay : FrameType::resume) ||
             notice_.length != 0) {
    fault_.breach("it wrote a frame to the socket after moving off it");
  } else if (arrived_at_peer_) {
    peer_replays_ = true;
  } else {
    arrived_at_peer_ = notice_.argument;
    halted_ ? advance() : halt(Status(Code::unreachable, "it failed at the peer"));
  }
  return true;
}

void Link::halt(const Status& why) {
  halted_ = true;
  arrived_ = fast_->halt();
  if (why.code() == Code::protocol_error) {
    fault_.breach("{}", why.message());
  } else if (!socket_->failure().ok() || on_failure_(why)) {
    advance();
  } else {
    fault_.raise(Code::unreachable, "its only permitted transport failed: " + why.message());
  }
}

/// Takes every step of the way out and back that has become possible.
void Link::advance() {
  if (halted_ && moved_out_ && !resume_sent_) {
    notices_.put(FrameHeader{.type = FrameType::resume, .path = fast_id_, .argument = arrived_});
    resume_sent_ = true;
  }
  if (resume_sent_ && arrived_at_peer_ && !replayed_) {
    replayed_ = beats_held_ = true;
    socket_->hold_beats(true);
    notices_.put(FrameHeader{.type = FrameType::replay, .path = fast_id_});
    if (!fast_->replay(*arrived_at_peer_, notices_)) {
      fault_.breach("it asked to resume from byte {}, which cannot be", *arrived_at_peer_);
    }
  }
  if (replayed_ && in_ == socket_) {
    std::exchange(fast_, nullptr)->released();
    moved_in_ = moved_out_ = halted_ = resume_sent_ = replayed_ = peer_replays_ = false;
    arrived_at_peer_.reset();
  }
  write_notices();
}

bool Link::write_notices() {
  std::size_t count = 0;
  if (!notices_.empty()) {
    const iovec rest{notices_.data() + notices_written_, notices_.size() - notices_written_};
    count = socket_->write({&rest, 1});
    socket_->flush();
    notices_written_ += count;
    if (notices_written_ == notices_.size()) {
      notices_.reset(0);
      notices_written_ = 0;
    }
  }
  if (moved_out_ && !replayed_) {
    out_ = halted_ ? nullptr : fast_;
  } else {
    out_ = notices_.empty() ? socket_ : nullptr;
  }
  return count != 0;
}

bool Link::handle_starvation() {
  if (in_ == fast_ && halted_ && peer_replays_) {
    in_ = socket_;
    advance();
    return true;
  }
  // The socket's end can overtake the news of bytes that came before it.
  if (in_ == fast_ && !halted_ && fast_->catch_up()) {
    return true;
  }
  if (fast_ != nullptr && fast_->failure().code() == Code::protocol_error) {
    fault_.breach("{}", fast_->failure().message());
  } else if (const Status& end = socket_->failure(); !end.ok()) {
    fault_.raise(end.code(), end.message());
  }
  return false;
}

bool Link::arm(bool writing) {
  if (!socket_->arm((writing && out_ == socket_) || !notices_.empty())) {
    return false;
  }
  return fast_ == nullptr || halted_ || fast_->arm(writing && out_ == fast_);
}

void Link::disarm() {
  if (fast_ != nullptr && !halted_) {
    fast_->disarm();
  }
}

bool Link::delivered() {
  return out_ != nullptr && notices_.empty() && socket_->delivered() &&
         (out_ == socket_ || out_->delivered());
}

}  // namespace tensorwire::detail
