#pragma once

#include "core/path/path.h"
#include "tensorwire/context.h"

// What the list of paths needs of RDMA. A build without the verbs headers has these too, and
// reports that as the obstacle.

namespace tensorwire::detail {

Status find_rdma_obstacle(const ContextOptions& options);
/// The connections between two hosts' ports, which the two below share.
std::unique_ptr<PathInstance> make_rails(PathHost& host);
/// A ring in each direction, written with RDMA WRITE.
std::unique_ptr<PathInstance> make_verbs_transport(PathHost& host);
/// RDMA READ by the receiver, striped over the rails.
std::unique_ptr<PathInstance> make_verbs_channel(PathHost& host);
/// The same, from device memory.
std::unique_ptr<PathInstance> make_gpudirect_channel(PathHost& host);

}  // namespace tensorwire::detail
