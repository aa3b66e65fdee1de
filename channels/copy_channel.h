#pragma once

#include <span>

#include "core/base/queue.h"
#include "core/path/path.h"

namespace tensorwire::detail {

/// A channel whose receiver copies the bytes itself, on the loop, a slice at a time.
class CopyChannel : public Channel {
 public:
  using Channel::Channel;

  void fetch(Transfer& target) noexcept final;
  [[nodiscard]] bool spares_sender() const noexcept final { return true; }
  bool work() final;
  void stop() noexcept override;

 protected:
  /// Part of a fetch: `length` bytes, from `offset` into what `offer` describes.
  struct Slice {
    Bytes offer;
    std::uint64_t offset;
    std::byte* to;
    std::size_t length;
    bool passes_cache;
  };
  static constexpr std::size_t max_slices = 64;

  /// Copies slices from the first on, and gives how many are whole and good. If that is none, it
  /// has called `note_revoked`, raised the fault, or set `failure` to why another channel should
  /// try.
  virtual std::size_t copy(std::span<const Slice> slices, std::string& failure) = 0;
  /// The peer has ended the pipe or died. Unless the fetch is a get's, this raises the fault.
  void note_revoked();

 private:
  Queue<Transfer> targets_;
  bool peer_ended_ = false;
};

}  // namespace tensorwire::detail
