#pragma once

#include "core/session/access.h"
#include "core/session/exposures.h"
#include "core/session/reads.h"
#include "core/wire/descriptor_codec.h"

namespace tensorwire::detail {

/// The messages that come in on one pipe. It checks each before a caller can see it. A message is
/// *unasked* until a `read_descriptor` takes it, then *given* until a `read` or `discard` answers
/// it. A `read_into` does both.
///
/// Inline bytes stay in the transport while there is hope of a read, which then copies them only
/// once. When the session runs out of patience, they are *spilled* into the message.
class Receiver {
 public:
  Receiver(Connection& connection, Reads& reads, Exposures& exposures)
      : connection_(connection),
        reads_(reads),
        exposures_(exposures),
        credit_(connection.peer_credit),
        routed_(&connection.resources.nodes) {}
  ~Receiver();
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;

  // The stream's side.

  /// How far to read in a message for which no call waits.
  enum class Patience : std::uint8_t { leave_it, take_descriptor, take_all };

  /// The input has the header of a message.
  void begin_message() {
    heading_ = &connection_.resources.incoming.take();
    // A header that has passed before needs no second look.
    repeats_ = connection_.input.header() == heading_->repeatable;
    if (!repeats_ || credit_.held >= credit_.window) [[unlikely]] {
      check_header();
    }
  }
  /// Reads on in that frame. Gives false if it has left bytes unread out of patience.
  bool continue_message(Patience patience) {
    Input& input = connection_.input;
    if (heading_ != nullptr) {
      if (patience == Patience::leave_it && askers_.empty() && !selected_ && ended_.ok() &&
          (input.header().flags & message_flag::put) == 0) {
        return false;
      }
      if (std::exchange(repeats_, false) && decode_repeat(input.at_hand(), *heading_)) [[likely]] {
        input.skip(heading_->head.size());
      } else if (!read_head(*heading_)) {
        return true;
      }
      admit(*heading_);
    }
    if (arriving_ != nullptr && patience != Patience::take_all) {
      return false;
    }
    if (input.left() != 0) {
      read_inline_bytes();
    }
    return true;
  }
  /// Whether a call waits for bytes of the stream.
  [[nodiscard]] bool hungry() const noexcept { return !askers_.empty() || reads_.is_filling(); }
  void on_withdraw(std::uint64_t id);

  [[nodiscard]] std::uint64_t messages() const noexcept { return next_id_; }
  /// Those of them whose inline bytes have all reached this process.
  [[nodiscard]] std::uint64_t whole_messages() const noexcept;

  // The callers' side. A call that ends at once needs no `Call`.

  [[nodiscard]] bool has_askers() const noexcept { return !askers_.empty(); }
  [[nodiscard]] DescriptorData* first_unasked() const noexcept { return unasked_.first(); }
  /// The message that a `read` would answer, or null.
  [[nodiscard]] DescriptorData* first_shown() const noexcept {
    return shown_ != 0 ? given_.first() : nullptr;
  }
  /// For the first unasked message. `note_shown` follows once the caller has the descriptor.
  Descriptor give(DescriptorData& message) noexcept {
    Messages::remove(message);
    given_.push(message);
    return Access::share_first(message);
  }
  void note_shown() noexcept { ++shown_; }
  /// Answers one of those two on a steady session, if it fits these host buffers and all its bytes
  /// are at hand.
  bool read_at_once(DescriptorData& message, std::span<const Buffer> buffers,
                    OpKind kind) noexcept {
    const bool arriving = &message == arriving_;
    const Bytes bytes = arriving ? connection_.input.at_hand() : message.spill.view();
    if (message.acknowledged || reads_.has_calls() || bytes.size() < message.inline_bytes ||
        (arriving && !message.spill.empty()) || buffers.size() != message.tensor_count) {
      return false;
    }
    const TensorInfo* tensor = message.tensors.data();
    for (const Buffer& buffer : buffers) {
      if (buffer.length != (tensor++)->length || !is_plain_host_memory(buffer)) {
        return false;
      }
    }
    const std::byte* from = bytes.data();
    for (const Buffer& buffer : buffers) {
      copy_bytes(buffer.data, std::exchange(from, from + buffer.length), buffer.length);
    }
    if (arriving) {
      connection_.input.skip(message.inline_bytes);
    }
    connection_.counters.received.add_message(message.inline_bytes);
    if (connection_.tracing) [[unlikely]] {
      connection_.log_trace(kind, message.id, message.inline_bytes, "ended");
    }
    shown_ -= kind == OpKind::read ? 1 : 0;
    retire(message);
    return true;
  }

  /// For `read_descriptor` and `read_into`.
  void ask(Call& call);
  /// For `read` and `discard`.
  void answer(Call& call);
  /// While a selector has the pipe, a descriptor is taken in as soon as it comes, asked for or not.
  void set_selected(bool selected) noexcept { selected_ = selected; }
  /// Whether a caller may still read something.
  [[nodiscard]] bool has_messages() const noexcept { return !unasked_.empty() || !given_.empty(); }

  /// Discards what is unread and what comes later. Reads under way go on.
  void close(const Status& status);
  /// Nothing more will come. If the fault came from the peer, messages that arrived whole stay
  /// readable. The channels must have been stopped.
  void end() noexcept;

 private:
  using Messages = List<DescriptorData>;

  [[gnu::noinline]] void check_header();
  [[gnu::noinline]] bool read_head(DescriptorData& message);
  [[gnu::noinline]] void read_inline_bytes();
  void admit(DescriptorData& message) {
    message.id = next_id_++;
    if ((message.acknowledged || connection_.tracing || !ended_.ok()) && !screen(message)) {
      return;
    }
    credit_.held += message.cost;
    heading_ = nullptr;
    arriving_ = message.inline_bytes != 0 ? &message : nullptr;
    unasked_.push(message);
    if (!askers_.empty()) {
      serve_askers();
    }
  }
  [[gnu::noinline]] bool screen(DescriptorData& message);
  bool check_routes(const DescriptorData& message);
  [[nodiscard]] std::string find_target_fault(const DescriptorData& message) const;
  void land_put(DescriptorData& put);
  void serve_askers();
  [[gnu::noinline]] void begin_read(DescriptorData& message, Call& call);
  void refuse(DescriptorData& message, Code code, std::string_view why = {});
  [[gnu::noinline]] void forget_routes(const DescriptorData& message) noexcept {
    routed_.erase(message.id);
  }
  void retire(DescriptorData& message) noexcept {
    Messages::remove(message);
    arriving_ = &message == arriving_ ? nullptr : arriving_;
    if (message.acknowledged) [[unlikely]] {
      forget_routes(message);
    }
    credit_.answered += message.cost;
    connection_.resources.incoming.give_back(message);
  }

  Connection& connection_;
  Reads& reads_;
  Exposures& exposures_;
  PeerCredit& credit_;

  List<Call> askers_;
  Messages unasked_;
  Messages given_;
  /// How many of `given_` the caller has seen.
  std::size_t shown_ = 0;
  /// Why no new message can be read, once that is so.
  Status ended_;
  bool selected_ = false;

  /// The message whose head is arriving.
  DescriptorData* heading_ = nullptr;
  /// Its header is that of the message which it last held.
  bool repeats_ = false;
  /// The unanswered message whose inline bytes are arriving.
  DescriptorData* arriving_ = nullptr;
  std::uint64_t next_id_ = 0;
  /// By id: the unanswered messages that their sender could withdraw.
  std::pmr::map<std::uint64_t, DescriptorData*> routed_;
};

}  // namespace tensorwire::detail
