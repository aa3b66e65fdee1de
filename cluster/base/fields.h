#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "tensorwire/message.h"

// The fields of a message's metadata: plain values as they lie in memory, and text and lists of
// ranks after a 32-bit count.

namespace tensorwire::cluster {

template <typename T>
concept PlainValue = std::has_unique_object_representations_v<T>;

class FieldWriter {
 public:
  template <PlainValue T>
  FieldWriter& put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  FieldWriter& put_text(std::string_view text) {
    put(static_cast<std::uint32_t>(text.size()));
    bytes_ += text;
    return *this;
  }
  FieldWriter& put_ranks(std::span<const int> ranks) {
    put(static_cast<std::uint32_t>(ranks.size()));
    for (const int rank : ranks) {
      put(rank);
    }
    return *this;
  }

  [[nodiscard]] const std::string& bytes() const noexcept { return bytes_; }

 private:
  std::string bytes_;
};

/// For a peer's bytes. After a field that is missing or out of range, `ok` is false, and every
/// field is empty. Bytes that are left over are a later release's.
class FieldReader {
 public:
  explicit FieldReader(Bytes bytes) noexcept : rest_(bytes.text()) {}

  template <PlainValue T>
  T get() noexcept {
    T value{};
    if (const std::string_view bytes = take(sizeof value); ok_) {
      std::memcpy(&value, bytes.data(), sizeof value);
    }
    return value;
  }
  std::string_view get_text(std::size_t longest) noexcept {
    const auto size = get<std::uint32_t>();
    ok_ = ok_ && size <= longest;
    return take(size);
  }
  /// Ranks of a group of this size, in rising order.
  std::vector<int> get_ranks(int size) {
    std::vector<int> ranks;
    for (auto count = get<std::uint32_t>(); ok_ && count != 0; --count) {
      const int rank = get<int>();
      ok_ = ok_ && rank < size && rank > (ranks.empty() ? -1 : ranks.back());
      ranks.push_back(rank);
    }
    return ok_ ? ranks : std::vector<int>();
  }

  [[nodiscard]] bool ok() const noexcept { return ok_; }

 private:
  std::string_view take(std::size_t size) noexcept {
    ok_ = ok_ && size <= rest_.size();
    const std::string_view taken = rest_.substr(0, ok_ ? size : 0);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace tensorwire::cluster
