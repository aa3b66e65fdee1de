#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorwire/status.h"

namespace tensorwire::detail {

/// An address as the user gives it: a host and a port, or the path of a Unix socket.
struct Address {
  std::string host{};
  std::uint16_t port = 0;
  std::string path{};
};

/// An address as the kernel takes it.
struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  [[nodiscard]] int family() const noexcept { return storage.ss_family; }
  [[nodiscard]] sockaddr* get() noexcept { return reinterpret_cast<sockaddr*>(&storage); }
  [[nodiscard]] const sockaddr* get() const noexcept {
    return reinterpret_cast<const sockaddr*>(&storage);
  }
};

/// "HOST:PORT", "[IPV6]:PORT" or "unix:PATH". White space round it, and "tcp://", are dropped.
Result<Address> parse_address(std::string_view text);

/// What to dial: one address, or several with a host and a port that are joined by commas.
Result<std::vector<Address>> parse_addresses(std::string_view text);

/// In the form that `parse_address` takes.
std::string to_string(const SocketAddress& address);

/// Never blocks: empty for a name that must be looked up.
std::optional<SocketAddress> resolve_literal(const Address& address);

/// Blocks while it looks a name up. Success holds at least one address.
Result<std::vector<SocketAddress>> resolve(const Address& address);

/// A Unix address that lives in the network namespace, not in any file system.
SocketAddress abstract_address(std::string_view name);

}  // namespace tensorwire::detail
