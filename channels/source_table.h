#pragma once

#include <cstddef>
#include <cstdint>

#include "channels/handle_table.h"
#include "core/path/channel.h"

namespace tensorwire::detail {

/// The sources that a channel has offered, of which the peer pulls ranges. An offer is a handle.
class SourceTable {
 public:
  [[nodiscard]] static bool is_offer(Bytes offer) noexcept {
    return offer.size() == sizeof(std::uint64_t);
  }
  [[nodiscard]] static std::uint64_t handle_in(Bytes offer) {
    return ByteReader(offer).get<std::uint64_t>();
  }

  void offer(Transfer& source, ByteBuffer& to) {
    source.handle = sources_.add({source.data, source.length});
    to.put(source.handle);
  }

  /// Whether the peer may pull this range. Any of the arguments may be forged.
  [[nodiscard]] bool covers(std::uint64_t handle, std::uint64_t offset,
                            std::uint64_t length) noexcept {
    const Source* source = sources_.find(handle);
    return source != nullptr && length != 0 && offset <= source->length &&
           length <= source->length - offset;
  }

  /// Gives the start of a covered range, or null if its source has been withdrawn.
  const std::byte* begin_pull(std::uint64_t handle, std::uint64_t offset,
                              std::uint64_t length) noexcept {
    Source& source = *sources_.find(handle);
    source.pulled += length;
    ++source.pulls;
    return source.data != nullptr ? source.data + offset : nullptr;
  }
  void end_pull(std::uint64_t handle) noexcept { --sources_.find(handle)->pulls; }
  [[nodiscard]] bool is_being_pulled(const Transfer& source) noexcept {
    return sources_.find(source.handle)->pulls != 0;
  }

  /// Pulls that have begun still refer to the memory. Gives whether some of it was never pulled.
  bool withdraw(const Transfer& offered) noexcept {
    Source& source = *sources_.find(offered.handle);
    source.data = nullptr;
    return source.pulled < source.length;
  }
  void remove(const Transfer& source) noexcept { sources_.remove(source.handle); }

 private:
  struct Source {
    const std::byte* data;
    std::size_t length;
    std::size_t pulls = 0;
    std::uint64_t pulled = 0;
  };

  HandleTable<Source> sources_;
};

}  // namespace tensorwire::detail
