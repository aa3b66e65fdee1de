#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/base/bytes.h"
#include "platform/copy.h"
#include "tensorwire/status.h"

namespace tensorwire::detail {

/// An ordered, reliable stream of bytes in each direction. No call blocks.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Copies out up to `size` bytes, and gives how many.
  std::size_t read(void* to, std::size_t size) {
    if (size <= buffered() && size < min_styled_bytes) [[likely]] {
      copy_bytes(to, next_, size);
      next_ += size;
      return size;
    }
    return read_more(static_cast<std::byte*>(to), size);
  }

  /// The same, into memory that is too large to stay in a cache.
  virtual std::size_t read_past_cache(std::byte* to, std::size_t size) { return read(to, size); }

  /// The next bytes where they lie: some, if any have come. They may change under a shared mapping.
  Bytes peek() {
    if (next_ == end_) {
      refill();
    }
    return peek_buffered();
  }
  [[nodiscard]] Bytes peek_buffered() const noexcept { return {next_, buffered()}; }
  void skip(std::size_t size) noexcept { next_ += size; }
  /// Whether `peek` finds new bytes with no `poll` and no system call.
  [[nodiscard]] bool arrives_unaided() const noexcept { return arrives_unaided_; }

  /// False only if a `read` would surely give nothing, until the pipe is next activated.
  [[nodiscard]] bool may_have_input() const noexcept { return may_read_ || next_ != end_; }

  /// Adds `size` bytes to the stream, which the caller must fill at once. Null if they would not
  /// lie together.
  virtual std::byte* claim(std::size_t size) = 0;
  /// Takes as much of `parts` as it can, and gives how many bytes. It is done with them on return,
  /// but may hold them back until `flush`.
  virtual std::size_t write(std::span<const iovec> parts) = 0;
  virtual void flush() = 0;

  /// Called on each turn of the loop, before any `read`. Gives whether it did work of its own.
  virtual bool poll() { return false; }
  /// Arranges for input, and for room to write if `writing`, to activate the pipe. Gives false if
  /// either has come already.
  virtual bool arm(bool writing) = 0;
  virtual void disarm() {}
  /// Whether the peer could still read all that was written, were this end to vanish now.
  [[nodiscard]] virtual bool delivered() = 0;

  /// Why nothing more will arrive: `protocol_error` if the peer corrupted the stream.
  [[nodiscard]] const Status& failure() const noexcept { return failure_; }

  // For the socket.

  /// While they are held, what is written need not end a frame, and no heartbeat may follow it.
  virtual void hold_beats(bool /*held*/) {}
  /// Sends a receipt at once; or else ends the stream, if it is inside a frame or has no room.
  virtual void send_receipt() {}
  /// The `close` frame is next, so only the loop may send a receipt from now on. One that followed
  /// that frame would never be read, and would turn the peer's clean end into a reset.
  virtual void begin_closing() {}
  /// Nothing more is written, heartbeats included. With `show`, the peer sees the stream end, while
  /// input goes on. Gives false, having done nothing, while it still holds bytes back.
  virtual bool end_output(bool /*show*/) { return true; }
  /// Whether the peer ended the stream having read all that had reached it. A process that leaves
  /// bytes unread resets the connection instead.
  [[nodiscard]] bool ended_cleanly() const noexcept { return ended_cleanly_; }

  /// For a transport whose stream can resume on another. Stops it for good, and gives the count of
  /// bytes that have arrived. Those stay readable.
  virtual std::uint64_t halt() { return 0; }
  /// After `halt`, appends all that was written past the first `arrived` bytes. Gives false if
  /// that count cannot be true.
  virtual bool replay(std::uint64_t /*arrived*/, ByteBuffer& /*to*/) { return false; }
  /// Takes in what a `poll` left for later, and gives whether there was any.
  virtual bool catch_up() { return false; }
  /// The stream has wholly left it, so it may start another.
  virtual void released() {}

 protected:
  /// As `read`, when the buffered bytes are too few, or many are wanted.
  virtual std::size_t read_more(std::byte* to, std::size_t size) = 0;

  /// Buffers more, if that is cheap. Nothing is buffered now.
  virtual void refill() {}

  void set_arrives_unaided() noexcept { arrives_unaided_ = true; }
  [[nodiscard]] std::size_t buffered() const noexcept {
    return static_cast<std::size_t>(end_ - next_);
  }
  void set_buffered(const std::byte* data, std::size_t size) noexcept {
    next_ = data;
    end_ = data + size;
  }
  std::size_t take_buffered(std::byte* to, std::size_t size) noexcept {
    size = std::min(size, buffered());
    copy_bytes(to, next_, size);
    next_ += size;
    return size;
  }
  void restart() noexcept {
    set_buffered(nullptr, 0);
    failure_ = Status();
  }
  void fail(Status status) noexcept {
    if (failure_.ok()) {
      failure_ = std::move(status);
    }
  }
  void end_cleanly() noexcept {
    ended_cleanly_ = ended_cleanly_ || failure_.ok();
    fail(Status(Code::peer_lost, "the peer was lost: its connection ended without a close"));
  }

  /// The socket clears it after a read that found nothing, until its next poll or event.
  void set_may_read(bool may_read) noexcept { may_read_ = may_read; }
  [[nodiscard]] bool may_read() const noexcept { return may_read_; }

 private:
  const std::byte* next_ = nullptr;
  const std::byte* end_ = nullptr;
  bool arrives_unaided_ = false;
  bool may_read_ = true;
  bool ended_cleanly_ = false;
  Status failure_;
};

}  // namespace tensorwire::detail
