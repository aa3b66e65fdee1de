#pragma once

#include <cstddef>
#include <iterator>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include "tensorwire/export.h"
#include "tensorwire/status.h"
#include "tensorwire/tensor.h"

namespace tensorwire {

namespace detail {
struct Access;
struct DescriptorData;

template <typename Range>
concept ByteRange =
    !std::is_same_v<std::remove_extent_t<Range>, char> && requires(const Range& range) {
  std::size(range);
  requires sizeof(*std::data(range)) == 1;
};
}  // namespace detail

/// A view of bytes, made from a C string or from any contiguous container of one-byte elements.
/// An array of `const char` counts as a C string. One of `char` might be either, so give its size.
class Bytes {
 public:
  constexpr Bytes() noexcept = default;
  Bytes(const void* data, std::size_t size) noexcept
      : data_(static_cast<const std::byte*>(data)), size_(size) {}
  Bytes(const char* text) noexcept
      : Bytes(text == nullptr ? std::string_view() : std::string_view(text)) {}
  template <std::size_t Size>
  Bytes(char (&)[Size]) = delete;
  template <detail::ByteRange Range>
  Bytes(const Range& range) noexcept : Bytes(std::data(range), std::size(range)) {}

  [[nodiscard]] const std::byte* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] const std::byte* begin() const noexcept { return data_; }
  [[nodiscard]] const std::byte* end() const noexcept { return data_ + size_; }
  [[nodiscard]] std::string_view text() const noexcept {
    return {reinterpret_cast<const char*>(data_), size_};
  }

 private:
  const std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

/// What `Pipe::write` sends. The metadata, the array of tensors and their names and shapes are
/// copied during the call; only the memory at each `Tensor::data` must last until it completes.
struct Message {
  Bytes metadata{};
  std::span<const Tensor> tensors{};
};

/// Success, or why no pipe would take the message. It does not look at devices.
TENSORWIRE_API Status check_message(const Message& message) noexcept;

/// A received message without its tensors' bytes. Immutable and cheap to copy. Its views are
/// valid as long as any copy lives, whatever becomes of the pipe or the context.
class Descriptor {
 public:
  Descriptor() noexcept = default;
  TENSORWIRE_API Descriptor(const Descriptor& other) noexcept;
  Descriptor(Descriptor&& other) noexcept : data_(std::exchange(other.data_, nullptr)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(data_, other.data_);
    return *this;
  }
  ~Descriptor() {
    if (data_ != nullptr) {
      release();
    }
  }

  [[nodiscard]] TENSORWIRE_API Bytes metadata() const noexcept;
  [[nodiscard]] TENSORWIRE_API std::span<const TensorInfo> tensors() const noexcept;

 private:
  friend struct detail::Access;
  explicit Descriptor(detail::DescriptorData* data) noexcept : data_(data) {}
  TENSORWIRE_API void release() noexcept;

  detail::DescriptorData* data_ = nullptr;
};

}  // namespace tensorwire
