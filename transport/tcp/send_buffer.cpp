#include "transport/tcp/send_buffer.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/wire/wire.h"
#include "platform/socket.h"

namespace tensorwire::detail {

void SendBuffer::drop_front(std::size_t count) noexcept {
  reserved_ -= count;
  std::memmove(reserve_.data(), reserve_.data() + count, reserved_);
}

ssize_t SendBuffer::send(Bytes buffered, std::span<const iovec> parts, int attached) noexcept {
  const std::lock_guard lock(mutex_);
  if (buffered.empty() && parts.empty() && (!complete_ || reserved_ == 0)) {
    needs_flush_ = false;
    return 0;
  }
  const iovec first{const_cast<std::byte*>(buffered.data()), buffered.size()};
  std::array<iovec, max_parts> all;
  std::size_t count = 0;
  for (const iovec& part : {iovec{reserve_.data(), reserved_}, first}) {
    all[count] = part;
    count += part.iov_len != 0 ? 1 : 0;
  }
  const std::size_t listed = std::min(parts.size(), max_parts - count);
  std::copy_n(parts.begin(), listed, all.begin() + count);
  const ssize_t sent = socket_.send({all.data(), count + listed}, attached);
  const std::size_t own = std::min(static_cast<std::size_t>(std::max<ssize_t>(sent, 0)), reserved_);
  if (own != 0) {
    drop_front(own);
  }
  if (sent < 0 || (static_cast<std::size_t>(sent) == own && complete_)) {
    needs_flush_ = complete_ && reserved_ != 0;
    return sent < 0 ? sent : 0;
  }

  std::size_t taken = static_cast<std::size_t>(sent) - own;
  spoke_ = spoke_ || sent != 0;
  std::size_t skipped = taken;
  const auto set_aside = [&](const iovec& part) {
    const std::size_t gone = std::min(skipped, part.iov_len);
    const std::size_t kept = std::min(part.iov_len - gone, reserve_bytes - reserved_);
    skipped -= gone;
    if (kept != 0) {
      std::memcpy(reserve_.data() + reserved_, static_cast<std::byte*>(part.iov_base) + gone, kept);
      reserved_ += kept;
      taken += kept;
    }
    return gone + kept == part.iov_len;
  };
  complete_ = set_aside(first) && std::all_of(parts.begin(), parts.end(), set_aside);
  between_frames_ = complete_ && !held_;
  needs_flush_ = complete_ && reserved_ != 0;
  return static_cast<ssize_t>(taken);
}

void SendBuffer::hold_beats() noexcept {
  const std::lock_guard lock(mutex_);
  held_ = true;
}

void SendBuffer::release_beats(bool drained) noexcept {
  const std::lock_guard lock(mutex_);
  held_ = false;
  between_frames_ = between_frames_ || drained;
}

void SendBuffer::stop_beats() noexcept {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
}

void SendBuffer::push_reserve(std::size_t count) noexcept {
  const iovec part{reserve_.data(), count};
  if (const ssize_t sent = socket_.send({&part, 1}); sent > 0) {
    drop_front(static_cast<std::size_t>(sent));
  } else if (errno == ECONNRESET || errno == ETIMEDOUT) {
    error_taken_ = errno;
  }
}

int SendBuffer::error_taken() noexcept {
  const std::lock_guard lock(mutex_);
  return error_taken_;
}

/// With nothing in the reserve. It is dropped if none of it fits in the socket, and then this gives
/// false.
bool SendBuffer::send_beat(std::uint16_t flags) noexcept {
  const FrameHeader frame{.type = FrameType::beat, .flags = flags};
  std::memcpy(reserve_.data(), &frame, sizeof frame);
  push_reserve(reserved_ = sizeof frame);
  const bool begun = reserved_ != sizeof frame;
  reserved_ = begun ? reserved_ : 0;
  return begun;
}

void SendBuffer::beat() noexcept {
  const std::lock_guard lock(mutex_);
  spoke_ = !spoke_;
  if (!spoke_) {
    return;
  }
  if (socket_.has_unsent()) {
    socket_.tls->flush();
  } else if (reserved_ != 0) {
    push_reserve(between_frames_ ? reserved_ : 1);
  } else if (between_frames_ && !stopped_) {
    send_beat(no_flags);
  }
}

void SendBuffer::begin_closing() noexcept {
  const std::lock_guard lock(mutex_);
  closing_ = true;
}

void SendBuffer::on_input_end() noexcept {
  const std::lock_guard lock(mutex_);
  if (!closing_) {
    confirm();
  }
}

void SendBuffer::send_receipt() noexcept {
  const std::lock_guard lock(mutex_);
  confirm();
}

void SendBuffer::confirm() noexcept {
  if (std::exchange(stopped_, true)) {
    return;
  }
  // Where no frame can go, the stream's end says the same, and the peer wants no more of it.
  if (!between_frames_ || reserved_ != 0 || !send_beat(receipt_flag) || reserved_ != 0) {
    if (socket_.tls != nullptr) {
      socket_.tls->announce_end();
    }
    ::shutdown(socket_.fd.get(), SHUT_WR);
  }
}

}  // namespace tensorwire::detail
