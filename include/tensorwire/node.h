#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorwire/context.h"

namespace tensorwire {

namespace cluster {
class Fetching;
class NodeHandle;
}  // namespace cluster

struct NodeOptions {
  /// What its peers call it; at most 255 bytes. By default, the context's name.
  std::string name{};
  /// As for `Context::listen`.
  std::string listen = "127.0.0.1:0";
};

/// A fetch whose descriptor has come, from `Node::begin_fetch`. Dropping the last copy gives it up.
class TENSORWIRE_API Fetch {
 public:
  Fetch() noexcept = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  [[nodiscard]] Descriptor descriptor() const noexcept;
  /// As `Pipe::read`. It fails with `revoked` if the ticket is withdrawn meanwhile, and the buffers
  /// may then hold anything.
  void read(std::span<const Buffer> buffers, Callback<Status> callback,
            const CallOptions& options = {}) const;
  Status read(std::span<const Buffer> buffers, const CallOptions& options = {}) const;

 private:
  friend class Node;
  explicit Fetch(std::shared_ptr<cluster::Fetching> state) noexcept : state_(std::move(state)) {}

  std::shared_ptr<cluster::Fetching> state_;
};

/// One of many named peers. It accepts in the background, dials a peer when that is first needed,
/// keeps one pipe to each, and dials again after a failure.
///
/// Threads, callbacks, copies and empty handles behave as `Pipe`'s.
class TENSORWIRE_API Node {
 public:
  Node() noexcept = default;
  explicit operator bool() const noexcept { return handle_ != nullptr; }

  static Result<Node> open(Context& context, const NodeOptions& options = {});

  [[nodiscard]] std::string name() const;
  /// What to give another node's `add_peer`. For a wildcard, several addresses joined by commas.
  [[nodiscard]] std::string address() const;

  /// Notes where a peer listens, in place of any earlier address. It does not dial.
  Status add_peer(std::string_view name, std::string_view address) const;
  /// The names of those that were added, and of those that have dialled this node. Sorted.
  [[nodiscard]] std::vector<std::string> peers() const;

  /// Gives the pipe to a peer, which is the same at both ends even if they dial at once. It waits
  /// for a peer whose address is unknown to dial. With a deadline, a peer that does not answer is
  /// tried until then; without one, it is tried once. A pipe that the peer has closed is given
  /// until its last messages have been read, or it is closed here too.
  void pipe(std::string_view peer, Callback<Result<Pipe>> callback,
            const CallOptions& options = {}) const;
  Result<Pipe> pipe(std::string_view peer, const CallOptions& options = {}) const;

  /// Gives a *ticket*: bytes by which any node can fetch this message, with no call here. The
  /// tensors' memory must last, unchanged, until `withdraw` has ended, even after `close`. It may
  /// lie in a region, or in other tickets. This never waits.
  Result<std::string> publish(const Message& message) const;
  /// Ends the fetches of one of this node's tickets, without their help. Each has had the message
  /// whole, or fails with `revoked`, as later ones do. Withdrawing twice succeeds.
  void withdraw(Bytes ticket, Callback<Status> callback) const;
  Status withdraw(Bytes ticket) const;

  /// Reads what a ticket names into one buffer for each tensor. Its owner is dialled once, if need
  /// be. The array is copied during the call.
  void fetch(Bytes ticket, std::span<const Buffer> buffers, Callback<Result<Descriptor>> callback,
             const CallOptions& options = {}) const;
  Result<Descriptor> fetch(Bytes ticket, std::span<const Buffer> buffers,
                           const CallOptions& options = {}) const;
  /// The first half of that, for a caller that needs the descriptor to choose its buffers.
  void begin_fetch(Bytes ticket, Callback<Result<Fetch>> callback,
                   const CallOptions& options = {}) const;
  Result<Fetch> begin_fetch(Bytes ticket, const CallOptions& options = {}) const;

  /// Stops listening, and starts to close every pipe. Legal in callbacks.
  void close() const;

 private:
  explicit Node(std::shared_ptr<cluster::NodeHandle> handle) noexcept
      : handle_(std::move(handle)) {}

  std::shared_ptr<cluster::NodeHandle> handle_;
};

}  // namespace tensorwire
