#pragma once

#include <map>

#include "core/session/connection.h"

namespace tensorwire::detail {

/// The messages that go out on one pipe. A write waits in a queue, is *staged* as the output's next
/// frame, and ends once that has left and, if it needs one, the peer's `done` has come.
class Sender {
 public:
  explicit Sender(Connection& connection)
      : connection_(connection), unanswered_(&connection.resources.nodes) {}

  void open(std::uint64_t window) noexcept { window_ = window; }

  /// Encodes a small message straight into the transport, if nothing is in its way. It then needs
  /// no operation.
  bool write_at_once(const Outline& outline) {
    const std::uint64_t length = outline.head_bytes + outline.tensor_bytes;
    if (length > max_inline_from_region || outline.uses_devices || outline.has_ties ||
        !writes_.live.empty() || !puts_.empty() || spent_ >= window_ ||
        !connection_.paths.usable(PathId::inlined)) {
      return false;
    }
    ByteCursor frame{connection_.output.claim(sizeof(FrameHeader) + length)};
    if (frame.next == nullptr) {
      return false;
    }
    const std::span<const Tensor> tensors = outline.message.tensors;
    frame.put(header_of(no_flags, outline.head_bytes, outline.tensor_bytes, tensors.size()));
    outline.encode(std::exchange(frame.next, frame.next + outline.head_bytes));
    for (const Tensor& tensor : tensors) {
      frame.append({tensor.data, tensor.length});
    }
    spent_ += cost_of(length, tensors.size());
    connection_.counters.sent.add_message(outline.tensor_bytes);
    if (connection_.tracing) [[unlikely]] {
      connection_.log_trace(OpKind::write, messages_, outline.tensor_bytes, "ended");
    }
    ++messages_;
    return true;
  }

  void add(Write& write) noexcept;
  /// The pipe's puts, however they travel. A write waits until those before it have ended.
  OperationList& puts() noexcept { return puts_; }
  /// A put goes on as a message.
  void take_over(OneSided& put);
  void give_up(Write& write);

  [[nodiscard]] bool has_queued() const noexcept {
    return !queued_writes_.empty() || !queued_puts_.empty();
  }
  /// The write that may be staged now, or null.
  Write* find_ready();
  /// Adds it to the idle output, or refuses it.
  void stage(Write& write);
  /// That frame has left.
  void staged_left() noexcept { drop_hold(*std::exchange(staged_, nullptr)); }

  void on_credit(std::uint64_t amount);
  void on_done(const FrameHeader& header, Bytes body);
  void on_reroute(const FrameHeader& header, Bytes body);
  void on_progress(const FrameHeader& header, Bytes body);

  void tick() noexcept;
  [[nodiscard]] std::uint64_t bytes_done(const Write& write) const noexcept;
  /// How many messages have begun to leave.
  [[nodiscard]] std::uint64_t messages() const noexcept { return messages_; }
  /// If the peer has answered since this was last asked, how many bytes it has yet to fetch by
  /// itself.
  std::uint64_t take_backlog() noexcept { return std::exchange(answered_, false) ? backlog_ : 0; }
  /// No caller is waiting, or has been promised anything.
  [[nodiscard]] bool idle() const noexcept {
    return writes_.live.empty() && puts_.live.empty() && promised_ == 0;
  }
  [[nodiscard]] bool empty() const noexcept { return writes_.empty() && puts_.empty(); }
  /// Ends every write. No channel may be reading its sources.
  void end() noexcept;

 private:
  /// Past this, one copy and a round trip beat two copies, so a tensor in a region is fetched.
  static constexpr std::size_t max_inline_from_region = std::size_t{16} << 10;

  static FrameHeader header_of(std::uint16_t flags, std::size_t head_bytes,
                               std::size_t inline_bytes, std::size_t tensors) noexcept {
    return {.type = FrameType::message,
            .flags = flags,
            .length = static_cast<std::uint32_t>(head_bytes + inline_bytes),
            .argument = message_argument(head_bytes, tensors)};
  }
  OperationList& list_of(const Write& write) noexcept {
    return write.kind == OpKind::put ? puts_ : writes_;
  }
  [[nodiscard]] bool has_own_credit(const Write& write) const noexcept {
    return write.kind == OpKind::put && connection_.has(feature::put_credit);
  }
  std::uint64_t& spent_by(const Write& write) noexcept {
    return has_own_credit(write) ? spent_on_puts_ : spent_;
  }
  [[nodiscard]] bool is_untouched(const Write& write) const noexcept {
    return &write == staged_ && connection_.output.untouched();
  }

  bool is_ready(Write& write);
  void put_ties(Write& write) const;
  bool route(Write& write);
  bool offer(Transfer& source, ByteBuffer& to);
  void release(Transfer& source);
  void release_offers(Write& write);
  void drop_hold(Write& write) noexcept;
  void unstage(Write& write);
  void withdraw(Write& write);
  Write* find_unanswered(std::uint64_t id);

  Connection& connection_;
  OperationList writes_{connection_};
  OperationList puts_{connection_};
  OperationQueue queued_writes_;
  OperationQueue queued_puts_;
  Write* staged_ = nullptr;
  std::uint64_t messages_ = 0;
  std::uint64_t window_ = 0;
  std::uint64_t spent_ = 0;
  std::uint64_t spent_on_puts_ = 0;
  /// By id: the writes whose `done` has yet to come.
  std::pmr::map<std::uint64_t, Write*> unanswered_;
  std::size_t promised_ = 0;
  std::uint64_t backlog_ = 0;
  bool answered_ = false;
};

}  // namespace tensorwire::detail
