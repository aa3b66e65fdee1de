#pragma once

#include "core/base/queue.h"
#include "core/wire/transport.h"
#include "transport/shared/rails/rail.h"
#include "transport/shared/ring_queue.h"

namespace tensorwire::detail {

/// A stream each way over one rail. Each end has a ring that the other writes packets into, with
/// RDMA WRITE, and a mirror of the other's that it writes them from. A packet's immediate value
/// gives its length, and acknowledges the packets that have been read. Bytes stay in the mirror
/// until then, which is what lets the stream resume elsewhere.
class WriteRing : public Transport {
 public:
  /// Covers a round trip of 10 µs at 100 Gbit/s. Large tensors do not come this way.
  static constexpr std::size_t ring_bytes = std::size_t{128} << 10;

  /// Starts a new stream, and gives where the peer must write.
  Result<RemoteAddress> open(Rail& rail);
  void connect(RemoteAddress peer) noexcept { peer_ = peer; }
  /// The rail can carry no more. What has arrived stays readable.
  void detach(Status why) noexcept;
  /// Null once detached.
  [[nodiscard]] Rail* rail() const noexcept { return rail_; }
  [[nodiscard]] std::uint32_t last_rail() const noexcept { return last_rail_; }
  void on_packet(std::uint32_t immediate);

  std::byte* claim(std::size_t size) override;
  std::size_t write(std::span<const iovec> parts) override;
  void flush() override;
  bool poll() override { return post(false); }
  bool arm(bool writing) override;
  [[nodiscard]] bool delivered() override;
  std::uint64_t halt() override;
  bool replay(std::uint64_t arrived, ByteBuffer& to) override;

 private:
  void refill() override;
  std::size_t read_more(std::byte* to, std::size_t size) override;

  bool post(bool all);
  void post_packet(std::uint32_t length);
  [[nodiscard]] std::size_t room() const noexcept { return ring_bytes - (written_ - freed_); }
  [[nodiscard]] std::byte* incoming(std::uint64_t position) const noexcept {
    return memory_.data() + position % ring_bytes;
  }
  [[nodiscard]] std::byte* outgoing(std::uint64_t position) const noexcept {
    return incoming(position) + ring_bytes;
  }

  Mapping memory_;
  MemoryKey incoming_key_;
  MemoryKey outgoing_key_;
  Rail* rail_ = nullptr;
  std::uint32_t last_rail_ = 0;
  RemoteAddress peer_;

  // Places in the outgoing stream, from the last to the first.
  std::uint64_t written_ = 0;
  std::uint64_t flushed_ = 0;
  std::uint64_t posted_ = 0;
  std::uint64_t freed_ = 0;
  /// The lengths of the packets between `freed_` and `posted_`.
  RingQueue<std::uint32_t> unacknowledged_;
  std::uint64_t last_request_ = 0;
  std::uint64_t last_mark_ = 0;

  // Places in the incoming stream.
  std::uint64_t arrived_ = 0;
  std::uint64_t taken_ = 0;
  std::uint64_t acknowledged_ = 0;
  RingQueue<std::uint32_t> untaken_;
  /// The length of the packet that is being read, or 0.
  std::uint32_t current_ = 0;
  std::uint32_t packets_to_acknowledge_ = 0;
};

}  // namespace tensorwire::detail
