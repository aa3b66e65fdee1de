// The calls of `Node` and `Fetch` that have to do with tickets.

#include "cluster/node/node_handle.h"
#include "tensorwire/node.h"

namespace tensorwire {
namespace cluster {
namespace {

Callback<Status> finishing(Completion completion) {
  return [completion = std::move(completion)](const Status& status) mutable {
    completion.finish(status);
  };
}

Callback<Completion> withdrawing(const NodeHandle& node, Bytes ticket) {
  return [publisher = node.publisher, ticket = Ticket::parse(ticket)](Completion completion) {
    ticket ? publisher->withdraw(*ticket, std::move(completion))
           : completion.finish(ticket.status());
  };
}

std::shared_ptr<Fetching> make_fetch(const NodeHandle* node, Bytes ticket) {
  return node != nullptr ? std::make_shared<Fetching>(node->fetcher, ticket) : nullptr;
}

Callback<Completion> beginning(std::shared_ptr<Fetching> fetch, const CallOptions& options) {
  return [fetch = std::move(fetch), options](Completion completion) {
    fetch->begin(options, finishing(std::move(completion)));
  };
}

Callback<Completion> reading(std::shared_ptr<Fetching> fetch, std::span<const Buffer> buffers,
                             const CallOptions& options) {
  return [fetch = std::move(fetch), buffers = std::vector(buffers.begin(), buffers.end()),
          options](Completion completion) {
    fetch->read(buffers, options, finishing(std::move(completion)));
  };
}

Callback<Completion> beginning_and_reading(const std::shared_ptr<Fetching>& fetch,
                                           std::span<const Buffer> buffers,
                                           const CallOptions& options) {
  return [fetch, options, read = reading(fetch, buffers, options)](Completion completion) mutable {
    fetch->begin(options, [read = std::move(read),
                           completion = std::move(completion)](const Status& status) mutable {
      status ? read(std::move(completion)) : completion.finish(status);
    });
  };
}

}  // namespace
}  // namespace cluster

Result<std::string> Node::publish(const Message& message) const try {
  return handle_ ? handle_->publisher->publish(message) : cluster::empty("Node");
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

void Node::withdraw(Bytes ticket, Callback<Status> callback) const {
  cluster::executor_of(handle_.get())
      .run(handle_ ? cluster::withdrawing(*handle_, ticket) : nullptr, std::move(callback));
}

Status Node::withdraw(Bytes ticket) const try {
  return handle_ ? handle_->core()->executor().run(cluster::withdrawing(*handle_, ticket))
                 : cluster::empty("Node");
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

void Node::fetch(Bytes ticket, std::span<const Buffer> buffers,
                 Callback<Result<Descriptor>> callback, const CallOptions& options) const {
  const auto fetch = cluster::make_fetch(handle_.get(), ticket);
  cluster::executor_of(handle_.get())
      .run(cluster::beginning_and_reading(fetch, buffers, options),
           [fetch, callback = std::move(callback)](const Status& status) mutable {
             callback(status ? Result(fetch->descriptor()) : Result<Descriptor>(status));
           });
}

Result<Descriptor> Node::fetch(Bytes ticket, std::span<const Buffer> buffers,
                               const CallOptions& options) const try {
  const auto fetch = cluster::make_fetch(handle_.get(), ticket);
  const Status status =
      fetch ? fetch->executor().run(cluster::beginning_and_reading(fetch, buffers, options))
            : cluster::empty("Node");
  return status ? Result(fetch->descriptor()) : Result<Descriptor>(status);
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

void Node::begin_fetch(Bytes ticket, Callback<Result<Fetch>> callback,
                       const CallOptions& options) const {
  const auto fetch = cluster::make_fetch(handle_.get(), ticket);
  cluster::executor_of(handle_.get())
      .run(cluster::beginning(fetch, options),
           [fetch, callback = std::move(callback)](const Status& status) mutable {
             callback(status ? Result(Fetch(fetch)) : Result<Fetch>(status));
           });
}

Result<Fetch> Node::begin_fetch(Bytes ticket, const CallOptions& options) const try {
  const auto fetch = cluster::make_fetch(handle_.get(), ticket);
  const Status status =
      fetch ? fetch->executor().run(cluster::beginning(fetch, options)) : cluster::empty("Node");
  return status ? Result(Fetch(fetch)) : Result<Fetch>(status);
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

Descriptor Fetch::descriptor() const noexcept {
  return state_ ? state_->descriptor() : Descriptor();
}

void Fetch::read(std::span<const Buffer> buffers, Callback<Status> callback,
                 const CallOptions& options) const {
  (state_ ? state_->executor() : Executor())
      .run(cluster::reading(state_, buffers, options), std::move(callback));
}

Status Fetch::read(std::span<const Buffer> buffers, const CallOptions& options) const try {
  return state_ ? state_->executor().run(cluster::reading(state_, buffers, options))
                : cluster::empty("Fetch");
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

}  // namespace tensorwire
