#pragma once

#include "core/session/frame_writer.h"

namespace tensorwire::detail {

inline constexpr std::string_view closed_here = "it was closed at this end";

/// An orderly close: the calls under way finish, the `close` frame leaves, and the peer confirms
/// that it has everything.
class Closing {
 public:
  Closing(Connection& connection, Sender& sender, FrameWriter& writer) noexcept
      : connection_(connection), sender_(sender), writer_(writer) {}

  /// Closed but for the delivery of that, which no event announces, or the peer's receipt.
  [[nodiscard]] bool lingering() const noexcept {
    return step_ >= Step::queued && connection_.phase != Phase::ended;
  }

  /// For an open session on which no call is under way.
  void advance() {
    Link& link = connection_.link;
    if (step_ == Step::finishing) {
      if (connection_.has(feature::progress)) {
        connection_.progress.report(connection_.output);
      }
      writer_.close();
      step_ = Step::queued;
    }
    writer_.pump();
    writer_.flush();
    if (step_ == Step::queued && writer_.has_closed() && link.finish_output(needs_receipt())) {
      step_ = Step::sent;
    }
    if (step_ == Step::sent && (needs_receipt() ? link.has_receipt() : link.delivered())) {
      connection_.fault.raise(Code::closed, closed_here);
    }
  }

  /// The peer has failed, having seen this many messages.
  void on_fail(std::uint64_t seen) noexcept { peer_saw_all_ = seen == sender_.messages(); }
  /// A peer that is lost after the `close` frame has left may have done all that that asks.
  void excuse_lost_peer() noexcept {
    Fault& fault = connection_.fault;
    if (fault.came_from_peer() && fault.status().code() == Code::peer_lost &&
        writer_.has_closed() && peer_took_all()) {
      fault.replace(Code::closed, closed_here);
    }
  }

  void wait(Call& call) noexcept { waiters_.push(call); }
  /// The session has finished.
  void end() noexcept {
    const Fault& fault = connection_.fault;
    while (Call* waiter = waiters_.first()) {
      const bool has_own = fault.status().code() == Code::closed || !waiter->status.ok();
      connection_.end_call(*waiter, has_own ? waiter->status : fault.lasting_status());
    }
  }

 private:
  enum class Step : std::uint8_t { finishing, queued, sent };

  /// Without one, a frozen or dying peer cannot be told from one that holds the messages.
  [[nodiscard]] bool needs_receipt() const noexcept {
    return connection_.has(feature::receipts) && sender_.messages() != 0;
  }
  [[nodiscard]] bool peer_took_all() noexcept {
    Link& link = connection_.link;
    if (link.has_receipt() || peer_saw_all_) {
      return true;
    }
    if (!writer_.closed_on_socket() || sender_.messages() == 0) {
      return !needs_receipt() && !link.socket().failure().ok();
    }
    // A peer cannot put a receipt inside a frame of its own, and then its clean end speaks for it.
    return link.socket().ended_cleanly() && link.delivered();
  }

  Connection& connection_;
  Sender& sender_;
  FrameWriter& writer_;
  Step step_ = Step::finishing;
  bool peer_saw_all_ = false;
  List<Call> waiters_;
};

}  // namespace tensorwire::detail
