#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tensorwire/call.h"
#include "tensorwire/diagnostics.h"
#include "tensorwire/export.h"
#include "tensorwire/exposure.h"
#include "tensorwire/gpu.h"
#include "tensorwire/message.h"
#include "tensorwire/region.h"
#include "tensorwire/status.h"

namespace tensorwire {

namespace detail {
class PipeHandle;
}  // namespace detail

/// An ordered, two-way stream of messages between two contexts.
///
/// Every call is thread-safe. A call that takes a callback returns at once, and the callback fires
/// exactly once, later. Its twin without a callback blocks, and inside a callback fails with
/// `invalid_argument`. When an operation has ended, for any reason, its buffers are the caller's.
///
/// A deadline or stop request ends one call, and the pipe goes on. docs/api.md has the two cases in
/// which a write under way cannot be withdrawn, and fails the pipe.
///
/// Copies share the pipe, and dropping the last one closes it: a pending call does not keep it
/// open, unless its callback holds a copy. An empty `Pipe` has no context: its blocking calls fail,
/// and its callbacks fire on a thread of the library, with `invalid_argument`.
class TENSORWIRE_API Pipe {
 public:
  Pipe() noexcept = default;
  explicit operator bool() const noexcept { return handle_ != nullptr; }

  /// Ends when the handshake has, with its outcome. Other calls need not wait for it. It does not
  /// tell whether the pipe has failed since; `status` does.
  void wait_connected(Callback<Status> callback, const CallOptions& options = {}) const;
  Status wait_connected(const CallOptions& options = {}) const;

  /// Checks each source against this process's devices, and each target against the peer's. On
  /// success it replaces the last map, for writes submitted from then on. The array is copied.
  void set_device_map(std::span<const DeviceMapping> map, Callback<Status> callback,
                      const CallOptions& options = {}) const;
  Status set_device_map(std::span<const DeviceMapping> map, const CallOptions& options = {}) const;

  /// Sends a message. Success means that its buffers are free, not that the peer has read it.
  /// Only small tensors, within `limits::eager_allowance_bytes`, leave before the peer reads, so
  /// two peers that both send first must use the callback form. If its deadline or stop request
  /// ends it, the peer never sees the message, or its `read` fails with `cancelled`.
  void write(const Message& message, Callback<Status> callback,
             const CallOptions& options = {}) const;
  Status write(const Message& message, const CallOptions& options = {}) const;

  /// Gives the next message's descriptor, to be answered by one `read` or `discard`, even if it has
  /// no tensors. After the last message of a peer that closed, it fails with `closed`.
  void read_descriptor(Callback<Result<Descriptor>> callback,
                       const CallOptions& options = {}) const;
  Result<Descriptor> read_descriptor(const CallOptions& options = {}) const;

  /// Answers the oldest unanswered descriptor: fills one buffer for each of its tensors. The
  /// array is copied during the call. If the buffers do not match, or the deadline or stop request
  /// came before the call, the descriptor stays unanswered and the call can be made again. One
  /// that comes later drops the message.
  void read(std::span<const Buffer> buffers, Callback<Status> callback,
            const CallOptions& options = {}) const;
  Status read(std::span<const Buffer> buffers, const CallOptions& options = {}) const;

  /// `read_descriptor` and `read` in one call, for a caller that knows what comes: the next message
  /// must have one tensor of each buffer's length. One that does not fit stays for the next call,
  /// and this one fails with `invalid_argument`. Past its deadline it takes only a message that has
  /// arrived whole. The array is copied during the call.
  void read_into(std::span<const Buffer> buffers, Callback<Result<Descriptor>> callback,
                 const CallOptions& options = {}) const;
  Result<Descriptor> read_into(std::span<const Buffer> buffers,
                               const CallOptions& options = {}) const;

  /// Answers the oldest unanswered descriptor by dropping its message. A write that was waiting
  /// for it ends with `discarded`. This never waits for the peer, so the form without a callback
  /// is legal in this context's callbacks too.
  void discard(Callback<Status> callback) const;
  Status discard() const;

  /// Opens a range of one of this context's regions to the peer, until `revoke` or the pipe's end.
  /// It never waits, so it is legal in callbacks too. The exposure keeps the region alive.
  Result<ExposureToken> expose(const Region& region, const ExposeOptions& options = {}) const;

  /// Takes an exposure back, with no help from the peer. On success no byte can land in it any
  /// more, and no `get` can succeed with what is stored there later. The pipe goes on. Revoking
  /// twice, or after the pipe has ended, succeeds.
  void revoke(const ExposureToken& token, Callback<Status> callback,
              const CallOptions& options = {}) const;
  Status revoke(const ExposureToken& token, const CallOptions& options = {}) const;

  /// Reads from what the peer has exposed. The array is copied during the call. After a failure,
  /// the buffers may hold anything.
  void get(const ExposureToken& token, std::span<const GetPiece> pieces, Callback<Status> callback,
           const CallOptions& options = {}) const;
  Status get(const ExposureToken& token, std::span<const GetPiece> pieces,
             const CallOptions& options = {}) const;

  /// Writes to what the peer has exposed. Success means that the bytes are there, and a message
  /// that is written after this call leaves only once the put has ended. Pieces, and calls that are
  /// under way together, land in any order. The array is copied during the call.
  void put(const ExposureToken& token, std::span<const PutPiece> pieces, Callback<Status> callback,
           const CallOptions& options = {}) const;
  Status put(const ExposureToken& token, std::span<const PutPiece> pieces,
             const CallOptions& options = {}) const;

  /// Discards what is unread, finishes the reads, gets and puts under way, delivers what was
  /// written, and gives the peer an orderly end. Success means that the peer was alive and held all
  /// that was written, read or not; or that it had closed first, and so given up the rest. Past the
  /// deadline (30 s, if none is given) the pipe is aborted. Closing a failed pipe gives its error.
  void close(Callback<Status> callback, const CallOptions& options = {}) const;
  Status close(const CallOptions& options = {}) const;

  /// Ends the pipe without waiting. Pending operations end with `cancelled`, and the peer's with
  /// `peer_lost`. Buffers stay in use until their callbacks fire.
  void abort() const;

  /// Success until the pipe has ended, and then why: `closed` after an orderly end, and never
  /// `timed_out`. Messages that had arrived whole may still be there to read. It never waits.
  Status status() const;

  /// The peer's `ContextOptions::name`, escaped. Empty until the handshake has ended.
  [[nodiscard]] std::string peer_name() const;
  /// The address given to `connect`, or the one that an accepted peer came from.
  [[nodiscard]] std::string peer_address() const;
  /// Every transport and channel of this build: active, or why not.
  [[nodiscard]] std::vector<Path> paths() const;
  [[nodiscard]] Stats stats() const;
  /// The calls that have not ended, oldest first. It waits at most a second for a callback that
  /// runs on another thread, and then gives only one entry, of the kind "callback".
  [[nodiscard]] std::vector<PendingCall> pending() const;

 private:
  friend struct detail::Access;
  explicit Pipe(std::shared_ptr<detail::PipeHandle> handle) noexcept : handle_(std::move(handle)) {}

  /// For the Python package: a blocking `read` whose wait can end without ending the read. Gives
  /// the read's status; or, once `until` has passed, nothing, and the read then ends in `rest` as
  /// if that had been its callback. One at a time on a pipe.
  [[nodiscard]] std::optional<Status> read_or_detach(std::span<const Buffer> buffers,
                                                     Deadline until, Callback<Status> rest) const;

  /// For the same: a `write` that is made only if it ends at once. Gives whether it was.
  [[nodiscard]] bool try_write(const Message& message) const noexcept;

  std::shared_ptr<detail::PipeHandle> handle_;
};

}  // namespace tensorwire
