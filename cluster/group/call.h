#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cluster/base/timed.h"
#include "cluster/group/protocol.h"
#include "cluster/schedule/reduction.h"

namespace tensorwire::cluster {

class GroupCore;

/// One `GroupCall`, checked and copied, from its submission until nobody can wait for it. The
/// caller's thread makes it, and then it belongs to the executor, but for the atomic fields.
struct Call {
  // Not defaulted, which would have all of it cleared first.
  Call() noexcept {}  // NOLINT(modernize-use-equals-default)

  /// The error is the caller's mistake.
  Status prepare(const GroupCall& call, int own_rank, int size);

  [[nodiscard]] Kind kind() const noexcept { return signature.kind; }
  [[nodiscard]] std::span<const Buffer> inputs() const noexcept {
    return buffers.first(input_count);
  }
  [[nodiscard]] std::span<const Buffer> outputs() const noexcept {
    return buffers.subspan(input_count);
  }

  /// For the group's `scan`: `timed_out`, `cancelled`, or `ok` if it goes on.
  [[nodiscard]] Code expiry(Timed& owner) noexcept;
  /// No transfer may still use its buffers.
  void end(Status outcome) noexcept;

  /// For `Work`.
  std::shared_ptr<GroupCore> group;
  Signature signature;
  Reduction reduction;
  /// The inputs, and then the outputs. They lie in one of the next two.
  std::span<Buffer> buffers;
  Buffer only_buffer;
  std::vector<Buffer> many_buffers;
  std::size_t input_count = 0;
  bool on_device = false;
  bool refused = false;
  /// The other rank of a `send` or a `recv`. Once a `recv` has its message, the sender.
  int peer = 0;

  CallOptions options;
  std::optional<std::stop_callback<Timed::ScanSoon>> on_stop;
  std::atomic<bool> cancelled = false;

  Completion caller;
  Waiters waiters;
  Status status;
  /// Publishes `status` and `peer`.
  std::atomic<bool> ended = false;
};

/// The error of a call that `cause` has ended.
Status explain(const Call& call, const Status& cause) noexcept;

inline Tensor tensor_of(const Buffer& buffer) noexcept {
  return {.data = buffer.data,
          .length = buffer.length,
          .device = buffer.device,
          .stream = buffer.stream};
}

}  // namespace tensorwire::cluster
