#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "tensorwire/call.h"
#include "tensorwire/export.h"
#include "tensorwire/listener.h"
#include "tensorwire/pipe.h"
#include "tensorwire/status.h"

namespace tensorwire {

namespace detail {
class SelectorHandle;
}  // namespace detail

/// Waits on many pipes and listeners of one context at once, at a cost that does not grow with the
/// idle ones. It comes from `Context::selector`.
///
/// A member is *ready* while it has a message that no `read` or `discard` has answered, while it
/// has a peer to accept, and once it has ended. So remove one that has ended. A message counts from
/// its descriptor on, so its `read` may still wait for the sender. A selector keeps no member
/// alive, and one whose last handle has gone leaves by itself.
///
/// Threads, callbacks, copies and empty handles behave as `Pipe`'s.
class TENSORWIRE_API Selector {
 public:
  /// The caller's name for a member, such as an index.
  using Key = std::uint64_t;

  Selector() noexcept = default;
  explicit operator bool() const noexcept { return handle_ != nullptr; }

  /// Adds a member, or gives it a new key. These never wait, so they are legal in callbacks too.
  Status add(const Pipe& pipe, Key key) const;
  Status add(const Listener& listener, Key key) const;
  /// Removing what is no member succeeds. A wait that is already ending may still give its key.
  Status remove(const Pipe& pipe) const;
  Status remove(const Listener& listener) const;

  /// Gives the keys of all the ready members, once there is one. An expired deadline looks once.
  void wait(Callback<Result<std::vector<Key>>> callback, const CallOptions& options = {}) const;
  Result<std::vector<Key>> wait(const CallOptions& options = {}) const;

  /// Pending waits, and later calls of `wait` and `add`, end with `closed`, as they do when the
  /// last copy or the context goes. The members go on.
  void close() const;

 private:
  friend struct detail::Access;
  explicit Selector(std::shared_ptr<detail::SelectorHandle> handle) noexcept
      : handle_(std::move(handle)) {}

  std::shared_ptr<detail::SelectorHandle> handle_;
};

}  // namespace tensorwire
