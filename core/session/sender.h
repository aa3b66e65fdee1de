#pragma once

#include "core/base/queue.h"
#include "core/path/path_set.h"

namespace tensorwire::detail {

/// The writes of one pipe. A write waits for credit and for its streams, is staged as one frame,
/// and then is held until that has left and, if it needs one, the peer's `done` has come.
class Sender {
 public:
  Sender(SessionHost& host, PathSet& paths, Output& output, Fault& fault) noexcept
      : host_(host), paths_(paths), output_(output), fault_(fault) {}

  void open(std::uint64_t window) noexcept { window_ = window; }
  void add(Request& write) noexcept {
    write.puts_before = puts_begun_;
    waiting_.push(write);
  }
  /// A write waits until every put before it has ended, however that one travels.
  void note_put_begun() noexcept { ++puts_begun_; }
  void note_put_ended() noexcept { ++puts_ended_; }
  /// For a put that goes as a message.
  void add_put(Request& put) noexcept { waiting_puts_.push(put); }
  [[nodiscard]] bool idle() const noexcept {
    return waiting_.empty() && started_.empty() && waiting_puts_.empty();
  }

  /// How many have begun to leave.
  [[nodiscard]] std::uint64_t messages() const noexcept { return first_id_ + started_.size(); }

  bool can_stage() { return spent_ < window_ && (has_ready_write() || !waiting_puts_.empty()); }
  /// Makes the next write the output's batch, or refuses it.
  void stage();
  /// That batch has left.
  void staged_left() noexcept { drop_hold(*std::exchange(staged_, nullptr)); }

  /// Whether a message may go now, without a request; and that one has.
  [[nodiscard]] bool is_clear() const noexcept {
    return idle() && puts_ended_ == puts_begun_ && spent_ < window_;
  }
  void count_sent(std::uint64_t cost) noexcept {
    spent_ += cost;
    ++first_id_;
  }

  /// If the peer has answered since this was last asked, how many bytes it has yet to fetch by
  /// itself.
  std::uint64_t take_backlog() noexcept { return std::exchange(answered_, false) ? backlog_ : 0; }

  void on_credit(std::uint64_t amount);
  void on_done(const FrameHeader& header, Bytes body);
  void on_reroute(const FrameHeader& header, Bytes body);

  void expire(ExpiryScan& scan);
  /// Ends every write. The channels must have been stopped.
  void end(const Status& status) noexcept;

 private:
  bool has_ready_write() {
    Request* write = waiting_.first();
    return write != nullptr && write->puts_before <= puts_ended_ &&
           (write->wait == DeviceWait::none || paths_.is_ready(*write));
  }
  void drop_hold(Request& write) noexcept {
    // Only successful writes have to wait for their turn here.
    if (--write.holds == 0 && (!write.status.ok() || write.kind == OpKind::put)) {
      started_[write.id - first_id_] = nullptr;
      host_.hand_back(write);
    }
    finish_in_order();
  }
  bool route(Request& write);
  bool offer(Transfer& source, ByteBuffer& to);
  void release(Transfer& source);
  void release_offers(Request& write);
  Request* find_unanswered(std::uint64_t id);
  void finish_in_order() noexcept {
    while (!started_.empty() && (started_.front() == nullptr || started_.front()->holds == 0)) {
      if (Request* write = started_.front()) {
        host_.hand_back(*write);
      }
      started_.pop();
      ++first_id_;
    }
  }

  SessionHost& host_;
  PathSet& paths_;
  Output& output_;
  Fault& fault_;
  Queue<Request> waiting_;
  Queue<Request> waiting_puts_;
  std::uint64_t puts_begun_ = 0;
  std::uint64_t puts_ended_ = 0;
  /// By id, from `first_id_`. Null where one has failed ahead of its turn.
  Ring<Request*> started_;
  Request* staged_ = nullptr;
  std::uint64_t staged_cost_ = 0;
  std::uint64_t first_id_ = 0;
  std::uint64_t window_ = 0;
  std::uint64_t spent_ = 0;
  std::uint64_t backlog_ = 0;
  bool answered_ = false;
};

}  // namespace tensorwire::detail
