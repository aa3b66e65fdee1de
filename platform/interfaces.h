#pragma once

#include <string>
#include <vector>

#include "platform/address.h"

namespace tensorwire::detail {

[[nodiscard]] bool is_loopback(const SocketAddress& address) noexcept;

/// Where peers can reach a socket that is bound to `bound`, best first. For a wildcard, those are
/// this host's addresses, and loopback only if it has no other. If the system cannot list them,
/// there are none, and `errno` says why.
std::vector<std::string> reachable_addresses(const SocketAddress& bound);

/// Whether one of this host's interfaces, other than loopback, has this IP address.
[[nodiscard]] bool is_own_address(const SocketAddress& address);

/// What to bind for an address that the user gave. "*" is the wildcard. Whoever listens on this
/// host's own name wants other hosts to come, so that means the wildcard too if the name leads to
/// loopback, or nowhere.
Result<std::vector<SocketAddress>> addresses_to_bind(const Address& address);

}  // namespace tensorwire::detail
