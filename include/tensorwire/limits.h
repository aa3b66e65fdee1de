#pragma once

#include <cstddef>

namespace tensorwire::limits {

/// What one message may hold. A write past one of these five fails at once with
/// `resource_exhausted`. A tensor's length is limited by memory alone.
inline constexpr std::size_t max_tensors = std::size_t{1} << 20;
inline constexpr std::size_t max_metadata_bytes = std::size_t{16} << 20;
/// The metadata, and every tensor's length, name, dtype, shape and devices, as encoded.
inline constexpr std::size_t max_descriptor_bytes = std::size_t{64} << 20;
inline constexpr std::size_t max_name_bytes = 4096;
inline constexpr std::size_t max_dimensions = 64;

// These three are tuning, and a later release may change their values.

/// The largest tensor that can travel with its descriptor, on the `inline` channel.
inline constexpr std::size_t max_inline_tensor_bytes = std::size_t{256} << 10;
/// The most tensor bytes that travel with one descriptor.
inline constexpr std::size_t max_inline_message_bytes = std::size_t{1} << 20;
/// How far a sender may run ahead of a receiver that does not read.
inline constexpr std::size_t eager_allowance_bytes = std::size_t{4} << 20;

/// In one `get` or `put`.
inline constexpr std::size_t max_pieces = max_tensors;
/// That one end of a pipe has at a time.
inline constexpr std::size_t max_exposures = 16384;

/// The ranks of a group, and the named peers of a node.
inline constexpr std::size_t max_peers = 16384;
/// Of one rank's sends to another, those that may wait for their `recv`.
inline constexpr std::size_t max_pending_sends = 65536;

}  // namespace tensorwire::limits
