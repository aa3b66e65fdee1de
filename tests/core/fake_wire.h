#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/wire/transport.h"

namespace tensorwire::detail::testing {

/// One direction of a connection. The test moves its bytes along: written, flushed, arrived, read.
struct FakeWire {
  std::size_t capacity = std::size_t{1} << 30;
  /// Everything ever written.
  std::vector<std::byte> bytes;
  std::size_t flushed = 0;
  std::size_t arrived = 0;
  std::size_t read = 0;
  bool writer_gone = false;
  bool end_arrived = false;
  /// Nothing more arrives.
  bool cut = false;

  [[nodiscard]] bool has_room() const { return bytes.size() - read < capacity; }

  /// Gives whether anything changed.
  bool advance(std::size_t count) {
    const std::size_t before = arrived;
    arrived = cut ? arrived : arrived + std::min(count, flushed - arrived);
    const bool ends = writer_gone && arrived == flushed && !end_arrived;
    end_arrived = end_arrived || ends;
    return arrived != before || ends;
  }
};

class FakeTransport : public Transport {
 public:
  FakeTransport(FakeWire& in, FakeWire& out) : in_(in), out_(out) {}

  void break_down() { fail(Status(Code::unreachable, "the test broke it")); }

  /// Whether what an armed transport waits for has come.
  [[nodiscard]] bool would_wake() const {
    return armed_ && (in_.read != in_.arrived || in_.end_arrived || !failure().ok() ||
                      (armed_for_writing_ && out_.has_room()));
  }

  std::byte* claim(std::size_t size) override {
    if (out_.bytes.size() - out_.read + size > out_.capacity) {
      return nullptr;
    }
    out_.bytes.resize(out_.bytes.size() + size);
    return &out_.bytes.back() + 1 - size;
  }
  std::size_t write(std::span<const iovec> parts) override {
    std::size_t total = 0;
    for (const iovec& part : parts) {
      const auto* data = static_cast<const std::byte*>(part.iov_base);
      const std::size_t count =
          std::min(part.iov_len, out_.capacity - (out_.bytes.size() - out_.read));
      out_.bytes.insert(out_.bytes.end(), data, data + count);
      total += count;
    }
    return total;
  }
  void flush() override { out_.flushed = out_.bytes.size(); }
  bool arm(bool writing) override {
    armed_ = true;
    armed_for_writing_ = writing;
    return true;
  }
  [[nodiscard]] bool delivered() override { return out_.arrived == out_.bytes.size(); }

  std::uint64_t halt() override {
    armed_ = false;
    in_.cut = true;
    return in_.arrived;
  }
  bool replay(std::uint64_t arrived, ByteBuffer& to) override {
    if (arrived > out_.bytes.size()) {
      return false;
    }
    to.append({out_.bytes.data() + arrived, out_.bytes.size() - arrived});
    return true;
  }

 private:
  void refill() override {
    constexpr std::size_t window = 3000;
    buffer_.truncate(0);
    buffer_.append({in_.bytes.data() + in_.read, std::min(window, in_.arrived - in_.read)});
    in_.read += buffer_.size();
    set_buffered(buffer_.data(), buffer_.size());
  }

  std::size_t read_more(std::byte* to, std::size_t size) override {
    std::size_t count = 0;
    while (count < size && !peek().empty()) {
      count += take_buffered(to + count, size - count);
    }
    if (count < size && in_.end_arrived) {
      end_cleanly();
    }
    return count;
  }

  ByteBuffer buffer_;
  FakeWire& in_;
  FakeWire& out_;
  bool armed_ = false;
  bool armed_for_writing_ = false;
};

}  // namespace tensorwire::detail::testing
