#pragma once

#include <map>

#include "core/session/connection.h"

namespace tensorwire::detail {

/// The reads under way on one pipe, and the landings of the peer's puts. One waits for the caller's
/// streams, *moves* until its inline bytes and its fetches are in, *confirms* that the sender has
/// not withdrawn the message meanwhile, and then answers it.
class Reads final : private FetchOwner {
 public:
  explicit Reads(Connection& connection)
      : connection_(connection), routed_(&connection.resources.nodes) {}

  /// Takes a read whose pieces fit the message. If `arriving`, the rest of the input's frame is its
  /// inline bytes, and `fill` must follow; otherwise `advance` must. Gives false, having done
  /// nothing, for want of memory.
  bool begin(Read& read, DescriptorData& message, bool arriving) noexcept;
  void advance(Read& read);
  /// Whether a read awaits the rest of the input's frame, and the copying of what has come of it.
  [[nodiscard]] bool is_filling() const noexcept { return filling_ != nullptr; }
  void fill();

  /// Whether any wait for something that only `poll` notices.
  [[nodiscard]] bool wants_turn() const noexcept { return !polled_.empty(); }
  void poll();
  void tick();
  /// For a read, or any other operation that fetches.
  [[nodiscard]] std::uint64_t bytes_done(const Operation& read) const noexcept {
    return read.moved() + read.inline_bytes - (&read == filling_ ? connection_.input.left() : 0);
  }

  void on_route(const FrameHeader& header, Bytes body);
  void on_withdraw(std::uint64_t id);
  void give_up(Read& read, bool again);
  /// Lets nothing more land in the exposure.
  void abandon_landings(std::uint64_t serial);
  /// Whether a landing still names the exposure; or, with `touching`, still writes to it.
  [[nodiscard]] bool lands_in(std::uint64_t serial, bool touching) const;

  [[nodiscard]] bool has_calls() const noexcept { return !reads_.live.empty(); }
  [[nodiscard]] bool idle() const noexcept { return !has_calls() && landings_.live.empty(); }
  [[nodiscard]] bool empty() const noexcept { return reads_.empty() && landings_.empty(); }
  /// Nothing more will come, and the channels have been stopped. Gives whether a message that was
  /// being read is lost. One that came whole can still be copied to a GPU.
  bool end() noexcept;
  /// Fails those too, and gives whether there were any.
  bool fail_waiting(const Status& status) noexcept;

 private:
  /// A place among a read's inline pieces.
  struct Cursor {
    std::size_t piece = 0;
    std::size_t offset = 0;
    /// The first transfer at or after `piece`.
    std::size_t transfer = 0;
  };

  OperationList& list_of(const Read& read) noexcept {
    return read.kind == OpKind::put ? landings_ : reads_;
  }
  void fetched(Transfer& transfer, const Status& status) noexcept override;
  template <typename Source>
  static void scatter(Read& read, Cursor& cursor, std::size_t size, Source source);
  void divert_inline(const DescriptorData& message, Read& read) noexcept;
  void start_fetches(Read& read) noexcept;
  void abandon(Read& read, Status status);
  void answer(Read& read);
  void poll_later(Read& read) noexcept;

  Connection& connection_;
  OperationList reads_{connection_};
  /// Apart from the reads, so that a put which is stuck or fails costs no message.
  OperationList landings_{connection_};
  OperationQueue polled_;
  Read* filling_ = nullptr;
  Cursor cursor_;
  /// By id: those with transfers, until they are answered.
  std::pmr::map<std::uint64_t, Read*> routed_;
  bool lost_ = false;
};

/// The outcome of reading a message that its sender has taken back.
Status withdrawn_status(const Fault& pipe) noexcept;

}  // namespace tensorwire::detail
