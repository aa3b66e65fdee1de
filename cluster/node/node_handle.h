#pragma once

#include "cluster/node/named_peers.h"
#include "cluster/ticket/fetcher.h"
#include "cluster/ticket/publisher.h"

namespace tensorwire::cluster {

/// What the copies of one `Node` share.
class NodeHandle : public NodeOwner {
 public:
  using NodeOwner::NodeOwner;

  const std::shared_ptr<NamedPeers> peers = std::make_shared<NamedPeers>(*core());
  const std::shared_ptr<Publisher> publisher = std::make_shared<Publisher>(*core());
  const std::shared_ptr<Fetcher> fetcher = std::make_shared<Fetcher>(core()->executor());
};

/// That of an empty handle refuses everything, in the way that a callback needs.
inline Executor executor_of(const NodeHandle* handle) {
  return handle != nullptr ? handle->core()->executor() : Executor();
}

}  // namespace tensorwire::cluster
