#include "tensorwire/node.h"

#include "cluster/base/errors.h"
#include "cluster/node/node_handle.h"

namespace tensorwire {
namespace cluster {

namespace {

Callback<Completion> finding(const NodeHandle& node, std::string_view name,
                             const std::shared_ptr<Pipe>& pipe, const CallOptions& options) {
  return [peers = node.peers, name = std::string(name), pipe, options](Completion completion) {
    peers->find(name, pipe, std::move(completion), options);
  };
}

}  // namespace
}  // namespace cluster

Result<Node> Node::open(Context& context, const NodeOptions& options) try {
  const auto core = cluster::NodeCore::open(context, options.name, options.listen);
  if (!core) {
    return core.status();
  }
  auto handle = std::make_shared<cluster::NodeHandle>(*core);
  (*core)->executor().post([core = *core, peers = handle->peers, publisher = handle->publisher,
                            fetcher = handle->fetcher](const Status&) {
    core->add(cluster::NamedPeers::id, peers);
    core->add(cluster::Ticket::service(), publisher);
    core->add(cluster::derive({}, "fetches"), fetcher);
    core->start();
  });
  return Node(std::move(handle));
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

std::string Node::name() const { return handle_ ? handle_->core()->name() : ""; }

std::string Node::address() const { return handle_ ? handle_->core()->address() : ""; }

Status Node::add_peer(std::string_view name, std::string_view address) const try {
  return handle_ ? handle_->peers->add(name, address) : cluster::empty("Node");
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

std::vector<std::string> Node::peers() const {
  return handle_ ? handle_->peers->names() : std::vector<std::string>();
}

void Node::pipe(std::string_view peer, Callback<Result<Pipe>> callback,
                const CallOptions& options) const {
  const auto pipe = std::make_shared<Pipe>();
  cluster::executor_of(handle_.get())
      .run(handle_ ? cluster::finding(*handle_, peer, pipe, options) : nullptr,
           [pipe, callback = std::move(callback)](const Status& status) mutable {
             callback(status ? Result<Pipe>(std::move(*pipe)) : Result<Pipe>(status));
           });
}

Result<Pipe> Node::pipe(std::string_view peer, const CallOptions& options) const try {
  if (!handle_) {
    return cluster::empty("Node");
  }
  const auto pipe = std::make_shared<Pipe>();
  const Status status =
      handle_->core()->executor().run(cluster::finding(*handle_, peer, pipe, options));
  return status ? Result<Pipe>(std::move(*pipe)) : Result<Pipe>(status);
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

void Node::close() const {
  if (handle_) {
    handle_->core()->executor().run(
        [core = handle_->core()](Completion completion) {
          core->close({Code::closed, "it has been closed"});
          completion.finish({});
        },
        nullptr);
    handle_->core()->listener().close();
  }
}

}  // namespace tensorwire
