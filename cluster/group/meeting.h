#pragma once

#include <map>
#include <memory>

#include "cluster/group/protocol.h"
#include "cluster/node/node_core.h"

namespace tensorwire::cluster {

/// What a rank has once all have joined.
struct Meeting {
  /// It has not been started.
  std::shared_ptr<NodeOwner> node{};
  Roster roster{};
  /// Rank 0 has one to each other rank, and they have one to it.
  std::map<int, Pipe> pipes{};
};

/// Every rank dials rank 0, which then sends them all the roster. It blocks.
Result<Meeting> meet(Context& context, const GroupOptions& group, const CallOptions& options);

}  // namespace tensorwire::cluster
