#include "platform/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstring>
#include <memory>
#include <tuple>

namespace tensorwire::detail {
namespace {

const sockaddr_in& as_v4(const SocketAddress& address) {
  return *reinterpret_cast<const sockaddr_in*>(address.get());
}
const sockaddr_in6& as_v6(const SocketAddress& address) {
  return *reinterpret_cast<const sockaddr_in6*>(address.get());
}

bool is_wildcard(const SocketAddress& address) {
  return (address.family() == AF_INET && as_v4(address).sin_addr.s_addr == INADDR_ANY) ||
         (address.family() == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&as_v6(address).sin6_addr));
}

/// The interfaces that have a default route.
std::vector<std::string> default_interfaces() {
  std::vector<std::string> names;
  const auto scan = [&names](const char* path, const auto& is_default) {
    const std::unique_ptr<FILE, int (*)(FILE*)> table(std::fopen(path, "re"), std::fclose);
    std::array<char, 256> line{};
    std::array<char, IFNAMSIZ> name{};
    while (table != nullptr && std::fgets(line.data(), line.size(), table.get()) != nullptr) {
      if (is_default(line.data(), name.data())) {
        names.emplace_back(name.data());
      }
    }
  };
  scan("/proc/thread-self/net/route", [](const char* line, char* name) {
    std::array<char, 9> mask{};
    return std::sscanf(line, "%15s %*s %*s %*s %*s %*s %*s %8s", name, mask.data()) == 2 &&
           std::strcmp(mask.data(), "00000000") == 0;
  });
  scan("/proc/thread-self/net/ipv6_route", [](const char* line, char* name) {
    std::array<char, 3> prefix{};
    return std::sscanf(line, "%*s %2s %*s %*s %*s %*s %*s %*s %*s %15s", prefix.data(), name) ==
               2 &&
           std::strcmp(prefix.data(), "00") == 0;
  });
  return names;
}

/// With `qualified`, a domain may follow.
bool is_own_name(const std::string& host, bool qualified) {
  std::array<char, HOST_NAME_MAX + 1> own{};
  ::gethostname(own.data(), own.size() - 1);
  const std::size_t length = std::strlen(own.data());
  return length != 0 && ::strncasecmp(host.c_str(), own.data(), length) == 0 &&
         (host.size() == length || (qualified && host[length] == '.')) &&
         !host.ends_with(".localhost") && ::strncasecmp(host.c_str(), "localhost", 9) != 0;
}

/// Calls `visit(interface, address)` for each IP address of an interface that is up, loopback
/// addresses aside, with this port in it. Gives false, and `errno`, if they cannot be listed.
template <typename Visit>
bool for_each_address(in_port_t port, Visit visit) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) {
    return false;
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) || (entry->ifa_flags & IFF_UP) == 0) {
      continue;
    }
    SocketAddress address;
    address.length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memcpy(address.get(), entry->ifa_addr, address.length);
    // The port lies at the same place in both families.
    reinterpret_cast<sockaddr_in*>(address.get())->sin_port = port;
    if (!is_loopback(address)) {
      visit(*entry, address);
    }
  }
  return true;
}

/// That of IPv6, which takes IPv4 too; and that of IPv4, for a host without IPv6.
Result<std::vector<SocketAddress>> wildcards(std::uint16_t port) {
  std::vector<SocketAddress> found;
  for (const char* host : {"::", "0.0.0.0"}) {
    Result<std::vector<SocketAddress>> wildcard = resolve({.host = host, .port = port});
    if (!wildcard) {
      return wildcard;
    }
    found.push_back(wildcard->front());
  }
  return found;
}

}  // namespace

bool is_loopback(const SocketAddress& address) noexcept {
  constexpr std::uint8_t loopback_net = 127;
  if (address.family() == AF_INET) {
    return ntohl(as_v4(address).sin_addr.s_addr) >> 24 == loopback_net;
  }
  const in6_addr& host = as_v6(address).sin6_addr;
  return address.family() == AF_INET6 &&
         (IN6_IS_ADDR_LOOPBACK(&host) ||
          (IN6_IS_ADDR_V4MAPPED(&host) && host.s6_addr[12] == loopback_net));
}

std::vector<std::string> reachable_addresses(const SocketAddress& bound) {
  if (!is_wildcard(bound)) {
    return {to_string(bound)};
  }
  const in_port_t port = as_v4(bound).sin_port;
  const std::vector<std::string> defaults = default_interfaces();
  using Rank = std::tuple<bool, bool, bool, bool>;
  std::vector<std::pair<Rank, std::string>> found;
  const bool listed =
      for_each_address(port, [&](const ifaddrs& entry, const SocketAddress& address) {
        const int family = address.family();
        // A link-local address needs the peer's own name for the interface.
        if (family == AF_INET ||
            (family == bound.family() && !IN6_IS_ADDR_LINKLOCAL(&as_v6(address).sin6_addr))) {
          const bool is_default =
              std::find(defaults.begin(), defaults.end(), entry.ifa_name) != defaults.end();
          found.emplace_back(Rank((entry.ifa_flags & IFF_LOOPBACK) != 0, !is_default,
                                  (entry.ifa_flags & IFF_RUNNING) == 0, family != bound.family()),
                             to_string(address));
        }
      });
  if (!listed) {
    return {};
  }
  std::stable_sort(found.begin(), found.end(),
                   [](const auto& one, const auto& other) { return one.first < other.first; });
  std::vector<std::string> addresses;
  addresses.reserve(found.size());
  for (auto& [rank, address] : found) {
    addresses.push_back(std::move(address));
  }
  if (addresses.empty()) {
    // An IPv6 wildcard takes IPv4 too, and its own loopback address may be switched off.
    addresses.push_back("127.0.0.1:" + std::to_string(ntohs(port)));
  }
  return addresses;
}

bool is_own_address(const SocketAddress& address) {
  bool found = false;
  for_each_address(as_v4(address).sin_port, [&](const ifaddrs&, const SocketAddress& own) {
    found = found || to_string(own) == to_string(address);
  });
  return found;
}

Result<std::vector<SocketAddress>> addresses_to_bind(const Address& address) {
  if (address.host == "*") {
    return wildcards(address.port);
  }
  Result<std::vector<SocketAddress>> found = resolve(address);
  // A longer name that does not resolve may be a typo, which must not open every interface.
  if (found.status().code() == Code::resource_exhausted || resolve_literal(address) ||
      !is_own_name(address.host, found.ok())) {
    return found;
  }
  if (found) {
    std::erase_if(*found, is_loopback);
  }
  return found && !found->empty() ? found : wildcards(address.port);
}

}  // namespace tensorwire::detail
