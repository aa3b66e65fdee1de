#pragma once

#include <array>

#include "core/wire/link.h"

namespace tensorwire::detail {

/// Frames on their way out of a link: a header, and then its body in as many steps as it takes.
class Input {
 public:
  explicit Input(Link& link) noexcept : link_(link) {}

  /// Gives whether the next frame's header is complete. The last body must have been used up.
  bool read_header() {
    Transport& in = link_.input();
    const Bytes next = in.peek();
    if (next.size() >= sizeof header_ && header_bytes_ == 0) [[likely]] {
      std::memcpy(&header_, next.data(), sizeof header_);
      in.skip(sizeof header_);
      if (next.size() > prefetch_distance) {
        __builtin_prefetch(next.data() + prefetch_distance);
      }
    } else if ((next.empty() && in.arrives_unaided()) || !gather_header()) {
      return false;
    }
    left_ = header_.length;
    announced_ += sizeof header_ + left_;
    return true;
  }
  [[nodiscard]] const FrameHeader& header() const noexcept { return header_; }
  /// Of the body. It is 0 between frames.
  [[nodiscard]] std::size_t left() const noexcept { return left_; }
  /// How many bytes of the stream have been used up.
  [[nodiscard]] std::uint64_t position() const noexcept {
    return announced_ - left_ + header_bytes_;
  }

  /// The bytes that can be used where they lie. They may run on past the body, and may change
  /// under a shared mapping.
  [[nodiscard]] Bytes at_hand() const noexcept { return link_.input().peek_buffered(); }
  void skip(std::size_t size) noexcept {
    link_.input().skip(size);
    left_ -= size;
  }
  /// Copies out up to `size` bytes of the body, and gives how many.
  std::size_t read(std::byte* to, std::size_t size, bool past_cache = false) {
    Transport& in = link_.input();
    const std::size_t count = past_cache ? in.read_past_cache(to, size) : in.read(to, size);
    left_ -= count;
    return count;
  }
  /// Appends to `to` until that has `size` bytes, and gives whether it has.
  bool gather(ByteBuffer& to, std::size_t size) {
    for (bool more = true; more && to.size() < size;) {
      const std::size_t wanted = std::min(size - to.size(), gather_step);
      const std::size_t count = read(to.room(wanted), wanted);
      to.commit(count);
      more = count == wanted;
    }
    return to.size() == size;
  }
  /// Drops what has come of the body, and gives whether that was all.
  [[gnu::noinline]] bool drop_body() {
    for (std::array<std::byte, 4096> bin;
         left_ != 0 && read(bin.data(), std::min(bin.size(), left_)) != 0;) {
    }
    return left_ == 0;
  }
  /// For a connection that is left.
  void clear() noexcept { header_bytes_ = left_ = 0; }

 private:
  [[gnu::noinline]] bool gather_header() {
    header_bytes_ += link_.read(reinterpret_cast<std::byte*>(&header_) + header_bytes_,
                                sizeof header_ - header_bytes_);
    const bool whole = header_bytes_ == sizeof header_;
    header_bytes_ = whole ? 0 : header_bytes_;
    return whole;
  }

  /// A run of small frames then finds its lines at hand. Past the bytes that have come, a prefetch
  /// would take lines from a writer.
  static constexpr std::size_t prefetch_distance = 384;
  /// Memory for a long body is taken in steps, as its bytes really come.
  static constexpr std::size_t gather_step = limits::max_inline_message_bytes;

  Link& link_;
  FrameHeader header_{};
  std::size_t header_bytes_ = 0;
  std::size_t left_ = 0;
  std::uint64_t announced_ = 0;
};

}  // namespace tensorwire::detail
