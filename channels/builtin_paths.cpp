// The list of transports and channels. It is the only file that knows them all.

#include <array>

#include "channels/cma/cma.h"
#include "channels/cuda/gpu_paths.h"
#include "channels/lanes/lanes.h"
#include "channels/local/local.h"
#include "channels/mapped/mapped.h"
#include "channels/stream/stream.h"
#include "core/path/path_set.h"
#include "transport/shared/local_peer.h"
#include "transport/shared/rails/rdma_paths.h"
#include "transport/shm/shm.h"

namespace tensorwire::detail {

std::span<const PathType> builtin_paths() noexcept {
  using enum PathRole;
  using Id = PathId;
  // The id, the name, the role, the path that it needs, its companion, its maker, and the rest.
  static constexpr auto paths = std::to_array<PathType>({
      {Id::tcp, "tcp", transport, Id::none, Id::none, nullptr},
      {Id::local_peer, "local_peer", support, Id::none, Id::none, make_path<LocalPeer>},
      {Id::shm, "shm", transport, Id::local_peer, Id::none, make_shm_transport},
      {Id::rails, "rails", support, Id::none, Id::none, make_rails, find_rdma_obstacle, Id::shm},
      {Id::verbs_transport, "verbs", transport, Id::rails, Id::none, make_verbs_transport},
      {Id::inlined, "inline", channel, Id::none, Id::none, nullptr},
      {Id::stream, "stream", channel, Id::none, Id::none, make_stream_channel},
      {Id::lanes, "lanes", channel, Id::none, Id::tcp, make_lanes_channel},
      {Id::local, "local", channel, Id::none, Id::shm, make_local_channel},
      {Id::cma, "cma", channel, Id::local_peer, Id::shm, make_cma_channel},
      {Id::mapped, "mapped", channel, Id::local_peer, Id::shm, make_mapped_channel},
      {Id::verbs_channel, "verbs", channel, Id::rails, Id::verbs_transport, make_verbs_channel},
      {Id::cuda_local, "cuda_local", channel, Id::none, Id::shm, make_cuda_local_channel,
       find_gpu_obstacle},
      {Id::cuda_ipc, "cuda_ipc", channel, Id::local_peer, Id::shm, make_cuda_ipc_channel,
       find_gpu_obstacle},
      {Id::gpudirect, "gpudirect", channel, Id::rails, Id::verbs_transport, make_gpudirect_channel,
       find_gpu_obstacle},
      // These two fetch by the host channels, which must therefore stop first.
      {Id::cuda_staged, "cuda_staged", channel, Id::none, Id::none, make_cuda_staged_channel},
      {Id::devices, "devices", service, Id::none, Id::none, make_device_link},
  });
  return paths;
}

}  // namespace tensorwire::detail
