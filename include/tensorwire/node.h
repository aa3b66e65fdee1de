#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorwire/context.h"

namespace tensorwire {

namespace cluster {
class NodeHandle;
}  // namespace cluster

struct NodeOptions {
  /// What its peers call it; at most 255 bytes. By default, the context's name.
  std::string name{};
  /// As for `Context::listen`.
  std::string listen = "127.0.0.1:0";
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

  /// Stops listening, and starts to close every pipe. Legal in callbacks.
  void close() const;

 private:
  explicit Node(std::shared_ptr<cluster::NodeHandle> handle) noexcept
      : handle_(std::move(handle)) {}

  std::shared_ptr<cluster::NodeHandle> handle_;
};

}  // namespace tensorwire
