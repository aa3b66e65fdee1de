#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "core/base/bytes.h"
#include "platform/copy.h"
#include "platform/wait.h"

// One direction of the shm transport: packets in a ring, with one writer and one reader.
//
// A packet starts on a cache line with a header word, so a small message and the news of it cross
// between cores as one line. Nothing read from the ring is trusted: the peer can write all of it.

namespace tensorwire::detail {

inline constexpr std::size_t line_bytes = 64;
/// On a lap of the whole ring, lines have left one core's own cache before the other needs them.
inline constexpr std::size_t ring_bytes = std::size_t{2} << 20;
/// A writer usually turns back after this much, so that the rest of the ring takes no memory.
inline constexpr std::size_t short_lap_bytes = std::size_t{256} << 10;
/// Long enough to amortise its header, and short enough that both ends copy at once.
inline constexpr std::size_t packet_bytes = std::size_t{32} << 10;

inline constexpr std::size_t header_bytes = sizeof(std::uint64_t);
/// The writer waits for this much room, so that a full ring does not shred the stream.
inline constexpr std::size_t min_room = packet_bytes + 2 * line_bytes;

struct RingControl {
  /// How far the reader has come. Two lines apart, since processors fetch lines in pairs.
  alignas(2 * line_bytes) std::atomic<std::uint64_t> consumed;
  alignas(2 * line_bytes) std::atomic<std::uint32_t> reader_sleeps;
  alignas(2 * line_bytes) std::atomic<std::uint32_t> writer_sleeps;
};

struct RingView {
  RingControl* control = nullptr;
  std::byte* data = nullptr;

  [[nodiscard]] std::atomic_ref<std::uint64_t> header_at(std::uint64_t position) const noexcept {
    return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(data + position % ring_bytes));
  }
};

/// A header is the packet's place in the stream (in lines, from 1), this flag, and its length.
namespace packet {
/// The bytes start on the next line, not right after the header.
inline constexpr std::uint32_t aligned = 1U << 31;
/// In place of a length: the next packet is at the start of the ring.
inline constexpr std::uint32_t turn_back = 1U << 30;

constexpr std::uint64_t stamp(std::uint64_t position) noexcept {
  return (position / line_bytes + 1) << 32;
}
constexpr bool is_at(std::uint64_t header, std::uint64_t position) noexcept {
  return (header ^ stamp(position)) >> 32 == 0 && static_cast<std::uint32_t>(header) != 0;
}
constexpr std::size_t round_up(std::size_t bytes) noexcept {
  return (bytes + line_bytes - 1) & ~(line_bytes - 1);
}
}  // namespace packet

class RingWriter {
 public:
  void attach(RingView ring) noexcept { ring_ = ring; }

  std::size_t write(std::span<const iovec> parts) noexcept {
    std::size_t total = 0;
    for (const iovec& part : parts) {
      std::size_t count = part.iov_len;
      if (count <= static_cast<std::size_t>(end_ - next_) && count < min_styled_bytes) [[likely]] {
        copy_bytes(next_, part.iov_base, count);
        next_ += count;
      } else {
        count = write_across(static_cast<const std::byte*>(part.iov_base), count);
      }
      total += count;
      if (count < part.iov_len) {
        break;
      }
    }
    return total;
  }

  /// As `Transport::claim`.
  std::byte* claim(std::size_t size) noexcept {
    if (next_ == nullptr && size <= packet_bytes && position_ < roomy_until_) [[likely]] {
      begin_packet(header_bytes, packet_bytes);
    } else if (size > static_cast<std::size_t>(end_ - next_)) {
      return claim_in_new_packet(size);
    }
    prefetch_to_write(next_ + claim_prefetch_bytes);
    return std::exchange(next_, next_ + size);
  }

  /// For what is written from now on. What was streamed may be published only after a call of this.
  void set_style(CopyStyle style) noexcept {
    if (std::exchange(style_, style) == CopyStyle::streaming) {
      finish_streaming();
    }
  }
  void set_long_laps(bool long_laps) noexcept { long_laps_ = long_laps; }
  /// Turns back now, if it is past a short lap. Gives whether the reader has left that part too,
  /// but for the last `packet_bytes`, which it may be slow to release.
  bool retreat() noexcept;

  /// Shows the reader what has been written.
  void publish() noexcept;
  /// Whether the reader went to sleep before the last packet, and has not been told of it.
  bool take_reader_to_wake() noexcept;
  /// Asks to be woken when there is room. Gives false if there is some now.
  bool arm() noexcept;
  void disarm() const noexcept { ring_.control->writer_sleeps.store(0, std::memory_order_relaxed); }
  [[nodiscard]] bool corrupt() const noexcept { return corrupt_; }

 private:
  /// A part this long gets packets of its own, in which it can be copied line by line.
  static constexpr std::size_t min_aligned_bytes = std::size_t{8} << 10;

  /// A run of small messages then finds its lines ready.
  static constexpr std::ptrdiff_t claim_prefetch_bytes = 256;

  void begin_packet(std::size_t skipped, std::size_t room) noexcept {
    packet_ = ring_.data + position_ % ring_bytes;
    start_ = next_ = packet_ + skipped;
    end_ = start_ + room;
  }
  [[gnu::noinline]] std::byte* claim_in_new_packet(std::size_t size) noexcept;
  void turn_back_if_due() noexcept;
  std::size_t write_across(const std::byte* from, std::size_t size) noexcept;
  bool open(bool aligned) noexcept;
  bool has_room() noexcept;

  RingView ring_;
  /// Of the open packet, or of the next.
  std::uint64_t position_ = 0;
  std::uint64_t consumed_ = 0;
  /// A packet that starts before this position has its full room, with no look at the reader.
  std::uint64_t roomy_until_ = 0;
  /// The open packet and its bytes. The last two are null if there is none.
  std::byte* packet_ = nullptr;
  std::byte* start_ = nullptr;
  std::byte* next_ = nullptr;
  std::byte* end_ = nullptr;
  CopyStyle style_ = CopyStyle::vector;
  bool long_laps_ = false;
  bool published_ = false;
  bool corrupt_ = false;
};

class RingReader {
 public:
  void attach(RingView ring) noexcept { ring_ = ring; }

  [[nodiscard]] bool has_packet(std::memory_order order) const noexcept {
    return packet::is_at(ring_.header_at(position_).load(order), position_);
  }
  /// The next packet's bytes, or none. The last one must have been read to its end.
  Bytes next() noexcept;
  /// Gives the room of every packet so far back to the writer, if enough has gathered. Gives
  /// whether the writer must then be woken.
  [[nodiscard]] bool release_is_due() const noexcept {
    return position_ - released_ >= release_bytes;
  }
  bool release() noexcept {
    if (!release_is_due()) {
      return false;
    }
    released_ = position_;
    ring_.control->consumed.store(position_);
    std::atomic<std::uint32_t>& sleeps = ring_.control->writer_sleeps;
    return sleeps.load() != 0 && sleeps.exchange(0) != 0;
  }
  /// Asks to be woken by the next packet. Gives false if it has come.
  [[nodiscard]] bool arm() const noexcept {
    ring_.control->reader_sleeps.store(1);
    return !has_packet(std::memory_order_seq_cst);
  }
  void disarm() const noexcept { ring_.control->reader_sleeps.store(0, std::memory_order_relaxed); }
  [[nodiscard]] bool corrupt() const noexcept { return corrupt_; }

 private:
  /// Each release moves a cache line between cores, so small packets share one.
  static constexpr std::size_t release_bytes = short_lap_bytes / 16;

  /// For a header that is no packet's. Gives the packet at the start of the ring, if that is next.
  [[gnu::noinline]] Bytes turn_back(std::uint64_t header) noexcept;

  RingView ring_;
  std::uint64_t position_ = 0;
  std::uint64_t released_ = 0;
  bool corrupt_ = false;
};

inline bool RingWriter::has_room() noexcept {
  if (position_ - consumed_ <= ring_bytes - min_room) {
    return true;
  }
  const std::uint64_t consumed = ring_.control->consumed.load();
  if (consumed < consumed_ || consumed > position_) {
    corrupt_ = true;
    return false;
  }
  consumed_ = consumed;
  return position_ - consumed_ <= ring_bytes - min_room;
}

inline void RingWriter::turn_back_if_due() noexcept {
  const std::size_t offset = position_ % ring_bytes;
  if (!long_laps_ && offset + packet_bytes + line_bytes > short_lap_bytes) [[unlikely]] {
    ring_.header_at(position_).store(packet::stamp(position_) | packet::turn_back,
                                     std::memory_order_release);
    position_ += ring_bytes - offset;
    published_ = true;
  }
}

inline bool RingWriter::open(bool aligned) noexcept {
  turn_back_if_due();
  if (!has_room()) {
    return false;
  }
  const std::size_t offset = position_ % ring_bytes;
  const std::size_t skipped =
      aligned && offset + line_bytes < ring_bytes ? line_bytes : header_bytes;
  begin_packet(skipped, std::min(packet_bytes, ring_bytes - offset - skipped));
  roomy_until_ = std::min(consumed_ + ring_bytes, position_ - offset + short_lap_bytes) - min_room;
  return true;
}

inline void RingWriter::publish() noexcept {
  if (next_ != nullptr && next_ != start_) {
    const std::uint64_t following =
        position_ + packet::round_up(static_cast<std::size_t>(next_ - packet_));
    // Old bytes where the next header will go could pass for it. That is rare, and clearing them
    // every time would take the line from a reader who is about to poll it.
    if (const auto header = ring_.header_at(following);
        packet::is_at(header.load(std::memory_order_relaxed), following)) [[unlikely]] {
      header.store(0, std::memory_order_relaxed);
    }
    std::atomic_ref(*reinterpret_cast<std::uint64_t*>(packet_))
        .store(packet::stamp(position_) | static_cast<std::uint32_t>(next_ - start_) |
                   (start_ - packet_ == line_bytes ? packet::aligned : 0),
               std::memory_order_release);
    position_ = following;
    published_ = true;
  }
  next_ = end_ = nullptr;
}

inline bool RingWriter::take_reader_to_wake() noexcept {
  if (!std::exchange(published_, false)) {
    return false;
  }
  // Pairs with the reader's `arm`: either it sees the packet, or this sees that it sleeps.
  full_fence();
  std::atomic<std::uint32_t>& sleeps = ring_.control->reader_sleeps;
  return sleeps.load(std::memory_order_relaxed) != 0 && sleeps.exchange(0) != 0;
}

inline bool RingWriter::arm() noexcept {
  ring_.control->writer_sleeps.store(1);
  return !has_room() && !corrupt_;
}

inline Bytes RingReader::next() noexcept {
  const std::uint64_t header = ring_.header_at(position_).load(std::memory_order_acquire);
  if (!packet::is_at(header, position_)) {
    return {};
  }
  const std::size_t length = static_cast<std::uint32_t>(header) & ~packet::aligned;
  const std::size_t skipped = (header & packet::aligned) != 0 ? line_bytes : header_bytes;
  const std::size_t offset = position_ % ring_bytes + skipped;
  if (length == 0 || length > ring_bytes - offset) [[unlikely]] {
    return turn_back(header);
  }
  position_ += packet::round_up(skipped + length);
  return {ring_.data + offset, length};
}

}  // namespace tensorwire::detail
