#include "transport/shm/ring.h"

#include <algorithm>

namespace tensorwire::detail {

std::size_t RingWriter::write_across(const std::byte* from, std::size_t size) noexcept {
  const auto settle_and_publish = [this] {
    set_style(style_);
    publish();
  };
  std::size_t done = 0;
  while (done < size) {
    const bool aligned = size - done >= min_aligned_bytes;
    if (next_ == end_ || aligned) {
      settle_and_publish();
      if (!open(aligned)) {
        break;
      }
    }
    const std::size_t count = std::min(size - done, static_cast<std::size_t>(end_ - next_));
    copy_in_style(style_, next_, from + done, count);
    next_ += count;
    done += count;
  }
  if (next_ == end_) {
    settle_and_publish();
  }
  return done;
}

std::byte* RingWriter::claim_in_new_packet(std::size_t size) noexcept {
  publish();
  return open(false) && size <= static_cast<std::size_t>(end_ - next_)
             ? std::exchange(next_, next_ + size)
             : nullptr;
}

Bytes RingReader::turn_back(std::uint64_t header) noexcept {
  if (static_cast<std::uint32_t>(header) != packet::turn_back || position_ % ring_bytes == 0) {
    corrupt_ = true;
    return {};
  }
  position_ += ring_bytes - position_ % ring_bytes;
  return next();
}

bool RingWriter::retreat() noexcept {
  publish();
  long_laps_ = false;
  turn_back_if_due();
  return ring_.control->consumed.load() + packet_bytes >= position_ - position_ % ring_bytes;
}

}  // namespace tensorwire::detail
