#include "platform/address.h"

#include <netdb.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstddef>
#include <cstring>
#include <memory>

#include "platform/error.h"
#include "platform/text.h"

namespace tensorwire::detail {
namespace {

constexpr std::string_view unix_prefix = "unix:";
constexpr std::size_t max_path_bytes = sizeof(sockaddr_un::sun_path) - 1;
constexpr std::size_t max_host_bytes = 253;

Status malformed(std::string_view text, std::string_view why) {
  return error(Code::invalid_argument,
               "the address \"{}\" is malformed: {}; give HOST:PORT, [IPV6]:PORT or unix:PATH",
               escape(text.substr(0, 2 * max_host_bytes)), why);
}

bool is_unix(std::string_view text) { return text.starts_with(unix_prefix); }

SocketAddress unix_address(std::string_view name, std::size_t skipped) {
  sockaddr_un native{};
  native.sun_family = AF_UNIX;
  const std::size_t copied = name.copy(native.sun_path + skipped, max_path_bytes);
  SocketAddress address;
  std::memcpy(&address.storage, &native, sizeof native);
  address.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + copied + 1);
  return address;
}

int look_up(const Address& address, int flags, std::vector<SocketAddress>& found) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  addrinfo* first = nullptr;
  const int outcome =
      ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &first);
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, ::freeaddrinfo);
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    SocketAddress one;
    std::memcpy(&one.storage, entry->ai_addr, entry->ai_addrlen);
    one.length = entry->ai_addrlen;
    const auto same = [&](const SocketAddress& other) {
      return std::memcmp(&one.storage, &other.storage, sizeof one.storage) == 0;
    };
    if (std::none_of(found.begin(), found.end(), same)) {
      found.push_back(one);
    }
  }
  return outcome;
}

}  // namespace

Result<Address> parse_address(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) {
    return malformed(text, "it holds a NUL byte");
  }
  std::string_view rest = trim(text);
  if (is_unix(rest)) {
    const std::string_view path = trim(rest.substr(unix_prefix.size()));
    if (path.empty() || path.size() > max_path_bytes) {
      return malformed(text, fmt::format("a socket's path has 1 to {} bytes", max_path_bytes));
    }
    return Address{.path = std::string(path)};
  }
  if (rest.find(',') != std::string_view::npos) {
    return malformed(text, "a listener takes one address, and *:PORT means all of this host's");
  }
  if (const std::size_t length = rest.find("://"); length != std::string_view::npos) {
    if (normalise(rest.substr(0, length)) != "tcp") {
      return malformed(text, "its only scheme is tcp://, from which every faster path is found");
    }
    rest.remove_prefix(length + std::string_view("://").size());
    rest.remove_suffix(rest.ends_with('/') ? 1 : 0);
  }
  const std::size_t colon = rest.rfind(':');
  if (colon == std::string_view::npos || rest.ends_with(']')) {
    return malformed(text,
                     rest.starts_with('/') ? "a path needs unix: before it" : "it has no port");
  }
  Address address;
  const std::string_view port = trim(rest.substr(colon + 1));
  const auto [end, failure] = std::from_chars(port.data(), port.data() + port.size(), address.port);
  if (failure != std::errc() || end != port.data() + port.size()) {
    return malformed(text, "its port is not a number from 0 to 65535");
  }
  std::string_view host = trim(rest.substr(0, colon));
  if (host.find_first_of(white_space) != std::string_view::npos ||
      host.find(';') != std::string_view::npos) {
    return malformed(text, "it holds a space or a semicolon, and a list is joined by commas");
  }
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != std::string_view::npos) {
    return malformed(text, "an IPv6 address goes in brackets");
  }
  if (host.empty()) {
    return malformed(text, "it has no host, and a listener on every address is *:PORT");
  }
  const auto odd = [](char c) { return c <= ' ' || c > '~' || std::strchr("[]/,\\\"", c); };
  if (host.size() > max_host_bytes || std::any_of(host.begin(), host.end(), odd)) {
    return malformed(text, "its host is neither a name nor an IP address");
  }
  address.host = host;
  if (bracketed) {
    const std::optional<SocketAddress> literal = resolve_literal(address);
    if (!literal || literal->family() != AF_INET6) {
      return malformed(text, "its brackets do not hold an IPv6 address");
    }
  }
  return address;
}

Result<std::vector<Address>> parse_addresses(std::string_view text) {
  // A path may hold commas.
  const std::vector entries = is_unix(trim(text)) ? std::vector{text} : split_list(text);
  if (entries.empty()) {
    return malformed(text, "it is empty");
  }
  std::vector<Address> addresses;
  for (const std::string_view entry : entries) {
    Result<Address> address = parse_address(entry);
    if (!address) {
      return address.status();
    }
    if (entries.size() > 1 && !address->path.empty()) {
      return malformed(text, "a list cannot hold a Unix address");
    }
    if (address->path.empty() && address->port == 0) {
      return error(Code::invalid_argument,
                   "the address \"{}\" has port 0, which only a listener may give", escape(entry));
    }
    addresses.push_back(std::move(*address));
  }
  return addresses;
}

std::string to_string(const SocketAddress& address) {
  if (address.family() == AF_UNIX) {
    const auto* native = reinterpret_cast<const sockaddr_un*>(address.get());
    return fmt::format(
        "{}{}", unix_prefix,
        std::string_view(native->sun_path, ::strnlen(native->sun_path, max_path_bytes)));
  }
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (::getnameinfo(address.get(), address.length, host.data(), host.size(), port.data(),
                    port.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return "an unknown address";
  }
  return address.family() == AF_INET6 ? fmt::format("[{}]:{}", host.data(), port.data())
                                      : fmt::format("{}:{}", host.data(), port.data());
}

std::optional<SocketAddress> resolve_literal(const Address& address) {
  if (!address.path.empty()) {
    return unix_address(address.path, 0);
  }
  std::vector<SocketAddress> found;
  look_up(address, AI_NUMERICHOST, found);
  return found.empty() ? std::nullopt : std::optional(found.front());
}

Result<std::vector<SocketAddress>> resolve(const Address& address) {
  if (const std::optional<SocketAddress> literal = resolve_literal(address)) {
    return std::vector{*literal};
  }
  std::vector<SocketAddress> found;
  errno = 0;
  const int outcome = look_up(address, 0, found);
  const int number = outcome == EAI_MEMORY ? ENOMEM : errno;
  if (!found.empty()) {
    return found;
  }
  const std::string what = fmt::format("cannot resolve \"{}\"", address.host);
  // With no descriptor to read its files by, glibc may say that the name does not exist.
  return outcome == EAI_SYSTEM || is_shortage(number)
             ? os_error(Code::unreachable, what, number)
             : error(Code::unreachable, "{}: {}", what, ::gai_strerror(outcome));
}

SocketAddress abstract_address(std::string_view name) { return unix_address(name, 1); }

}  // namespace tensorwire::detail
