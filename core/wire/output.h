#pragma once

#include <vector>

#include "core/wire/link.h"

namespace tensorwire::detail {

/// Frames on their way into a link: one *run* of them that refers to memory elsewhere, and a queue
/// of control frames that go ahead of the next run and need no credit.
class Output {
 public:
  explicit Output(Link& link) noexcept : link_(link) {}

  void control(FrameHeader header, Bytes body = {}, Bytes more = {}) {
    header.length = static_cast<std::uint32_t>(body.size() + more.size());
    queued_.room(sizeof header + header.length);
    queued_.put(header);
    queued_.append(body);
    queued_.append(more);
  }
  [[nodiscard]] bool has_control() const noexcept { return !queued_.empty(); }
  [[nodiscard]] std::size_t control_bytes() const noexcept { return queued_.size(); }
  /// Makes the queued control frames the run.
  void stage_control() {
    std::swap(queued_, staged_);
    queued_.reset(kept_bytes);
    add(staged_.data(), staged_.size());
  }

  /// As `Transport::claim`, for a whole frame. Null too if anything has to leave first.
  std::byte* claim(std::size_t size) {
    return idle() && !has_control() ? link_.claim(size) : nullptr;
  }

  /// Adds to the run. The memory must last until `drain` gives true, or `abandon`.
  void add(const void* data, std::size_t size) {
    if (size != 0) {
      parts_.push_back({const_cast<void*>(data), size});
      left_ += size;
    }
  }
  /// There is no run, so the stream is at a frame boundary.
  [[nodiscard]] bool idle() const noexcept { return left_ == 0; }
  [[nodiscard]] std::size_t left() const noexcept { return left_; }
  /// No byte of the run has left.
  [[nodiscard]] bool untouched() const noexcept { return !touched_; }

  /// Writes what it can of the run, and gives how many bytes.
  std::size_t drain() {
    const std::size_t count = link_.write({parts_.data() + next_, parts_.size() - next_});
    if (count == left_) {
      abandon();
    } else if (count != 0) {
      skip(count);
    }
    return count;
  }

  /// Copies what is left of the run, so that the memory that it referred to is free.
  void detach() {
    ByteBuffer rest;
    rest.room(left_);
    for (const iovec& part : std::span(parts_).subspan(next_)) {
      rest.append({part.iov_base, part.iov_len});
    }
    staged_ = std::move(rest);
    parts_.assign(1, {staged_.data(), left_});
    next_ = 0;
  }

  void abandon() noexcept {
    parts_.clear();
    next_ = left_ = 0;
    touched_ = false;
  }
  /// Drops the control frames too, for a connection that is left.
  void clear() noexcept {
    abandon();
    queued_.truncate(0);
  }

 private:
  static constexpr std::size_t kept_bytes = std::size_t{64} << 10;

  void skip(std::size_t count) noexcept {
    touched_ = true;
    left_ -= count;
    for (; count >= parts_[next_].iov_len; ++next_) {
      count -= parts_[next_].iov_len;
    }
    parts_[next_].iov_base = static_cast<std::byte*>(parts_[next_].iov_base) + count;
    parts_[next_].iov_len -= count;
  }

  Link& link_;
  std::vector<iovec> parts_;
  std::size_t next_ = 0;
  std::size_t left_ = 0;
  bool touched_ = false;
  ByteBuffer queued_;
  ByteBuffer staged_;
};

/// As much of an explanation as a frame may hold.
inline Bytes reason_bytes(std::string_view reason) noexcept {
  return reason.substr(0, max_reason_bytes);
}

/// A peer's explanation, made safe to show.
inline std::string reason_text(Bytes reason) {
  return escape(reason.text().substr(0, max_reason_bytes));
}

}  // namespace tensorwire::detail
