#pragma once

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "tensorwire/diagnostics.h"

namespace tensorwire::detail {

/// The environment variables that the library reads.
namespace variable {
inline constexpr const char* transports = "TENSORWIRE_TRANSPORTS";
inline constexpr const char* channels = "TENSORWIRE_CHANNELS";
inline constexpr const char* secret = "TENSORWIRE_SECRET";
inline constexpr const char* peer_timeout = "TENSORWIRE_PEER_TIMEOUT";
inline constexpr const char* lanes = "TENSORWIRE_LANES";
inline constexpr const char* encrypt = "TENSORWIRE_ENCRYPT";
inline constexpr const char* workers = "TENSORWIRE_WORKERS";
inline constexpr const char* trace = "TENSORWIRE_TRACE";
inline constexpr const char* log = "TENSORWIRE_LOG";
inline constexpr const char* rdma_devices = "TENSORWIRE_RDMA_DEVICES";
inline constexpr const char* rdma_gid_index = "TENSORWIRE_RDMA_GID_INDEX";
inline constexpr const char* rdma_traffic_class = "TENSORWIRE_RDMA_TRAFFIC_CLASS";
inline constexpr const char* rdma_pkey = "TENSORWIRE_RDMA_PKEY";
inline constexpr const char* rdma_service_level = "TENSORWIRE_RDMA_SERVICE_LEVEL";
inline constexpr const char* rdma_timeout = "TENSORWIRE_RDMA_TIMEOUT";
inline constexpr const char* rdma_queue_pairs = "TENSORWIRE_RDMA_QUEUE_PAIRS";

inline constexpr std::array all{transports,
                                channels,
                                secret,
                                peer_timeout,
                                lanes,
                                encrypt,
                                workers,
                                trace,
                                log,
                                rdma_devices,
                                rdma_gid_index,
                                rdma_traffic_class,
                                rdma_pkey,
                                rdma_service_level,
                                rdma_timeout,
                                rdma_queue_pairs};
}  // namespace variable

/// A line for each variable that is set and that is none of those, but for its name might be: a
/// warning if it is near one, since its option is then not in force. No value is ever shown.
std::vector<std::pair<LogLevel, std::string>> remark_on_variables();

}  // namespace tensorwire::detail
