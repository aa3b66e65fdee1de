#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <memory>
#include <type_traits>

#include "platform/copy.h"
#include "tensorwire/message.h"

namespace tensorwire::detail {

static_assert(std::endian::native == std::endian::little, "values cross the wire as they lie");

template <typename T>
concept Plain = std::has_unique_object_representations_v<T>;

template <Plain T>
Bytes bytes_of(const T& value) noexcept {
  return {&value, sizeof value};
}

/// `memcpy` that accepts null for no bytes, and spares short copies the call.
inline void copy_bytes(void* to, const void* from, std::size_t size) noexcept {
  auto* target = static_cast<std::byte*>(to);
  const auto* source = static_cast<const std::byte*>(from);
  if (size == 0) {
    return;
  }
  if (size >= 8 && size <= 16) {
    std::memcpy(target, source, 8);
    std::memcpy(target + size - 8, source + size - 8, 8);
  } else if (size >= min_styled_bytes) {
    copy_in_style(CopyStyle::vector, target, source, size);
  } else {
    std::memcpy(target, source, size);
  }
}

/// A growing array of bytes that, unlike a vector, does not fill what it adds.
class ByteBuffer {
 public:
  [[nodiscard]] std::byte* data() const noexcept { return data_.get(); }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] Bytes view() const noexcept { return {data(), size_}; }

  /// Makes room for `count` more bytes, and gives their place without adding them.
  std::byte* room(std::size_t count) {
    if (count > capacity_ - size_) [[unlikely]] {
      grow(count);
    }
    return data() + size_;
  }
  void commit(std::size_t count) noexcept { size_ += count; }
  void truncate(std::size_t size) noexcept { size_ = size; }

  void append(Bytes bytes) {
    copy_bytes(room(bytes.size()), bytes.data(), bytes.size());
    size_ += bytes.size();
  }
  template <Plain T>
  void put(const T& value) {
    std::memcpy(room(sizeof value), &value, sizeof value);
    size_ += sizeof value;
  }

  /// Empties it, and frees its memory if that exceeds `kept` bytes.
  void reset(std::size_t kept) noexcept {
    size_ = 0;
    if (capacity_ > kept) [[unlikely]] {
      data_.reset();
      capacity_ = 0;
    }
  }

 private:
  [[gnu::noinline]] void grow(std::size_t count) {
    const std::size_t capacity = std::max({size_ + count, 2 * capacity_, std::size_t{64}});
    auto data = std::make_unique_for_overwrite<std::byte[]>(capacity);
    copy_bytes(data.get(), data_.get(), size_);
    data_ = std::move(data);
    capacity_ = capacity;
  }

  std::unique_ptr<std::byte[]> data_;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

/// Writes to memory that is known to be large enough.
struct ByteCursor {
  std::byte* next;

  void append(Bytes bytes) noexcept {
    copy_bytes(next, bytes.data(), bytes.size());
    next += bytes.size();
  }
  template <Plain T>
  void put(const T& value) noexcept {
    std::memcpy(next, &value, sizeof value);
    next += sizeof value;
  }
};

/// Reads a peer's bytes. Past their end it gives zeros and empty views, and stops being `ok()`.
class ByteReader {
 public:
  explicit ByteReader(Bytes bytes) noexcept : next_(bytes.begin()), end_(bytes.end()) {}

  [[nodiscard]] bool ok() const noexcept { return ok_; }
  [[nodiscard]] std::size_t left() const noexcept { return static_cast<std::size_t>(end_ - next_); }
  /// Every byte was read, and no more.
  [[nodiscard]] bool finished() const noexcept { return ok_ && next_ == end_; }

  Bytes take(std::size_t count) noexcept {
    if (count > left()) [[unlikely]] {
      ok_ = false;
      next_ = end_;
      return {};
    }
    next_ += count;
    return {next_ - count, count};
  }
  Bytes rest() noexcept { return take(left()); }

  template <Plain T>
  T get() noexcept {
    T value{};
    if (const Bytes bytes = take(sizeof value); !bytes.empty()) {
      std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof value);
    }
    return value;
  }

 private:
  const std::byte* next_;
  const std::byte* end_;
  bool ok_ = true;
};

/// Spares short comparisons the call of `memcmp`.
inline bool same_bytes(const std::byte* one, const std::byte* other, std::size_t size) noexcept {
  const auto same_word = [&](std::size_t at) {
    return ByteReader({one + at, 8}).get<std::uint64_t>() ==
           ByteReader({other + at, 8}).get<std::uint64_t>();
  };
  return size >= 8 && size <= 16 ? same_word(0) && same_word(size - 8)
                                 : std::memcmp(one, other, size) == 0;
}

}  // namespace tensorwire::detail
