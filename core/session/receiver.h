#pragma once

#include "core/base/queue.h"
#include "core/path/path_set.h"
#include "core/session/exposures.h"
#include "core/wire/incoming.h"

namespace tensorwire::detail {

/// The messages that come in on one pipe, and the calls that read them. A message is *unasked*
/// until a `read_descriptor` takes it, then *given* until a `read` or `discard` answers it.
///
/// Inline bytes stay in the transport while there is hope of a `read`, which then copies them only
/// once. When the session runs out of patience, they are spilled into the message.
class Receiver final : private FetchOwner {
 public:
  Receiver(SessionHost& host, PathSet& paths, Link& link, Output& output, Fault& fault,
           Exposures& exposures, IncomingPool& pool, std::uint64_t window) noexcept
      : host_(host),
        paths_(paths),
        link_(link),
        output_(output),
        fault_(fault),
        exposures_(exposures),
        pool_(pool),
        window_(window) {}
  ~Receiver() { drop_all(); }
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;

  // The stream's side, in receiver_input.cpp.

  enum class Progress : std::uint8_t { finished, starved, held };

  void begin_message(const FrameHeader& header);
  /// Reads on in the frame. With `patient`, it stops where a caller could spare it a copy.
  Progress continue_message(const FrameHeader& header, bool patient, bool& worked);
  /// Whether a call waits for bytes of the stream.
  [[nodiscard]] bool hungry() const noexcept { return !askers_.empty() || filling_ != nullptr; }

  [[nodiscard]] std::uint64_t messages() const noexcept { return next_id_; }
  /// Those of them whose inline bytes have all reached this process.
  [[nodiscard]] std::uint64_t whole_messages() const noexcept {
    return next_id_ - (inline_left_ > link_.input().peek_buffered().size() ? 1 : 0);
  }
  [[nodiscard]] bool credit_due() const noexcept { return answered_cost_ >= window_ / 4; }
  void return_credit();

  // In shortcuts.h.

  [[nodiscard]] bool is_clear() const noexcept { return askers_.empty() && unasked_.empty(); }
  DescriptorData* try_admit(const FrameHeader& header, Bytes head);
  bool try_read(std::span<const Buffer> buffers, std::size_t& tensor_bytes) noexcept;

  // The callers' side, in receiver.cpp.

  void read_descriptor(Request& request) noexcept;
  /// The caller has a descriptor in hand, and may answer it.
  void note_shown() noexcept { ++shown_; }
  /// While a selector has the pipe, a descriptor is taken in as soon as it comes, asked for or not.
  void set_selected(bool selected) noexcept { selected_ = selected; }
  void read(Request& request);
  void discard(Request& request);
  void on_route(const FrameHeader& header, Bytes body);

  /// Reads into a GPU wait here for the caller's streams.
  [[nodiscard]] bool has_gated() const noexcept { return !gated_.empty(); }
  bool start_gated();
  void fail_gated(const Status& status) noexcept;

  /// Whether a caller may still read something.
  [[nodiscard]] bool has_messages() const noexcept { return !unasked_.empty() || !given_.empty(); }
  [[nodiscard]] bool idle() const noexcept { return reads_.empty() && landings_.empty(); }
  void expire(ExpiryScan& scan);
  /// Discards what is unread and what comes later. Reads under way go on.
  void close(const Status& status);
  /// Nothing more will come. If the fault came from the peer, messages that arrived whole stay
  /// readable. The channels must have been stopped.
  void end() noexcept;
  void drop_all() noexcept;

 private:
  void fetched(Transfer& transfer, const Status& status) override;

  bool read_head(const FrameHeader& header, bool& worked);
  void admit(const FrameHeader& header);
  void land_put(DescriptorData& put);
  bool check_routes(const DescriptorData& message);
  [[nodiscard]] std::string find_target_fault(const DescriptorData& message) const;
  bool fill(bool& worked);
  bool spill_or_skip(bool& worked);

  void give(DescriptorData& message, Request& request) noexcept;
  DescriptorData* find_answerable(Request& request);
  [[nodiscard]] Status check_buffers(const DescriptorData& message, const Request& read) const;
  void prepare_read(const DescriptorData& message, Request& read);
  void begin_read(DescriptorData& message, Request& read) noexcept;
  void divert_inline(const DescriptorData& message, Request& read) noexcept;
  void start_fetches(Request& read) noexcept;
  void drop_hold(Request& read) noexcept;
  void finish_in_order() noexcept;
  void cut_short(Request& read, const Status& status, bool keep_whole) noexcept;
  void refuse(DescriptorData& message, Code code, std::string_view why);
  void retire(DescriptorData& message) noexcept {
    if (arriving_ == &message) {
      arriving_ = nullptr;
    }
    answered_cost_ += message.cost;
    pool_.give_back(message);
  }

  SessionHost& host_;
  PathSet& paths_;
  Link& link_;
  Output& output_;
  Fault& fault_;
  Exposures& exposures_;
  IncomingPool& pool_;

  Queue<Request> askers_;
  Queue<DescriptorData> unasked_;
  Queue<DescriptorData> given_;
  /// How many of `given_` the caller has seen.
  std::size_t shown_ = 0;
  Queue<Request> reads_;
  /// Apart from the reads, so that a put which is stuck or fails costs no message.
  Queue<Request> landings_;
  std::vector<Request*> gated_;
  /// Why no new message can be read, once that is so.
  Status ended_;
  bool stream_ended_ = false;
  bool read_lost_ = false;
  bool selected_ = false;

  /// The message whose head is arriving.
  DescriptorData* heading_ = nullptr;
  /// Inline bytes yet to come. They go to `filling_`, else to `arriving_`, else nowhere.
  std::size_t inline_left_ = 0;
  DescriptorData* arriving_ = nullptr;
  Request* filling_ = nullptr;
  struct Cursor {
    std::size_t piece = 0;
    std::size_t offset = 0;
    /// The first transfer at or after `piece`.
    std::size_t transfer = 0;
  } cursor_;
  template <typename Source>
  std::size_t scatter(Request& read, Cursor& cursor, std::size_t size, Source source);

  std::uint64_t next_id_ = 0;
  const std::uint64_t window_;
  /// Credit that the peer has spent and not got back, and the part of it that is free to return.
  std::uint64_t held_cost_ = 0;
  std::uint64_t answered_cost_ = 0;
};

/// Copies up to `size` bytes from `source(to, count)` into the read's inline pieces.
template <typename Source>
std::size_t Receiver::scatter(Request& read, Cursor& cursor, std::size_t size, Source source) {
  std::size_t done = 0;
  while (done < size) {
    if (cursor.transfer < read.transfers.size() &&
        read.transfers[cursor.transfer].index == cursor.piece) {
      ++cursor.transfer;
      ++cursor.piece;
      continue;
    }
    const Piece& piece = read.pieces[cursor.piece];
    const std::size_t wanted = std::min(piece.length - cursor.offset, size - done);
    const std::size_t count = source(piece.data + cursor.offset, wanted);
    done += count;
    cursor.offset += count;
    if (cursor.offset == piece.length) {
      ++cursor.piece;
      cursor.offset = 0;
    } else if (count < wanted) {
      break;
    }
  }
  return done;
}

}  // namespace tensorwire::detail
