// Reads into a GPU. Nothing is fetched until the caller's streams have finished with the buffers.

#include "core/session/receiver.h"

namespace tensorwire::detail {

/// Points the inline pieces that are on a GPU at host memory, from which they will be landed.
void Receiver::divert_inline(const DescriptorData& message, Request& read) noexcept {
  std::byte* next = read.head.data();
  for (std::size_t index = 0; index < read.pieces.size(); ++index) {
    Piece& piece = read.pieces[index];
    if (message.is_inline(index) && piece.device.type != DeviceType::cpu && piece.length != 0) {
      read.device_copies.push_back({piece, &read, static_cast<std::uint32_t>(index),
                                    PathId::inlined, 0, Bytes(next, piece.length), 0, this});
      piece.data = std::exchange(next, next + piece.length);
    }
  }
}

bool Receiver::start_gated() {
  bool started = false;
  for (std::size_t index = 0; index < gated_.size();) {
    Request& read = *gated_[index];
    if (&read == filling_ || !paths_.is_ready(read)) {
      ++index;
      continue;
    }
    gated_.erase(gated_.begin() + static_cast<std::ptrdiff_t>(index));
    if (read.status.ok()) {
      start_fetches(read);
    }
    drop_hold(read);
    started = true;
  }
  return started;
}

void Receiver::fail_gated(const Status& status) noexcept {
  for (Request* read : std::exchange(gated_, {})) {
    read->status = status;
    drop_hold(*read);
  }
}

}  // namespace tensorwire::detail
