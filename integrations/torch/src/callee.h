#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "link.h"
#include "tensorwire/listener.h"

namespace tensorwire_torch {

/// Accepts links, and answers each request on the link that brought it.
class Callee final : public Link::Owner, public std::enable_shared_from_this<Callee> {
 public:
  /// Once it has this future, ending the future writes the reply.
  using Answer = c10::function_ref<void(const FuturePtr&)>;
  /// Answers once, or throws. GPU work for the request belongs on the streams.
  using Handler = std::function<void(rpc::Message&, std::vector<c10::Stream>, Answer)>;

  Callee(tensorwire::Listener listener, std::shared_ptr<const Group> group,
         std::shared_ptr<Workers> workers, Handler handler)
      : listener_(std::move(listener)),
        group_(std::move(group)),
        workers_(std::move(workers)),
        handler_(std::move(handler)) {}

  void start() { accept_next(); }
  /// Stops listening, drops the requests that have not begun, and gives up its links.
  std::vector<std::shared_ptr<Link>> close();
  std::vector<std::shared_ptr<Link>> links();

  /// PyTorch's requests that have arrived and have no reply yet.
  [[nodiscard]] std::size_t active() const noexcept { return active_; }
  /// Those of them whose handler has returned.
  [[nodiscard]] std::size_t deferred() const noexcept { return deferred_; }

 private:
  [[nodiscard]] bool expects(const Header& header) const override;
  void received(Link& link, std::shared_ptr<PackedMessage> packed) override;
  void ended(Link& link, const tensorwire::Status& reason) override;

  void accept_next();
  void serve(const std::shared_ptr<Link>& link, PackedMessage& packed, std::size_t count);
  void reply(const std::shared_ptr<Link>& link, const Header& header, rpc::JitFuture& outcome);

  const tensorwire::Listener listener_;
  const std::shared_ptr<const Group> group_;
  const std::shared_ptr<Workers> workers_;
  const Handler handler_;
  std::atomic<std::size_t> active_ = 0;
  std::atomic<std::size_t> deferred_ = 0;
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;
  std::vector<std::shared_ptr<Link>> links_;
};

}  // namespace tensorwire_torch
