#include "platform/socket.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>

#include "platform/error.h"
#include "platform/interfaces.h"

namespace tensorwire::detail {
namespace {

/// The kernel lowers this to net.core.somaxconn.
constexpr int backlog = 4096;

/// A socket file that a dead process left: nothing answers on it.
bool is_stale(const std::string& path, const SocketAddress& address) {
  struct stat file {};
  if (::lstat(path.c_str(), &file) != 0 || !S_ISSOCK(file.st_mode)) {
    return false;
  }
  const Fd probe = open_socket(AF_UNIX, SOCK_STREAM);
  return probe && ::connect(probe.get(), address.get(), address.length) != 0 &&
         errno == ECONNREFUSED;
}

void take_ancillary(msghdr& message, Ancillary& ancillary) {
  for (cmsghdr* item = CMSG_FIRSTHDR(&message); item != nullptr;
       item = CMSG_NXTHDR(&message, item)) {
    if (item->cmsg_level == SOL_SOCKET && item->cmsg_type == SCM_RIGHTS) {
      // All but the last are closed.
      for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= item->cmsg_len; at += sizeof(int)) {
        int fd = -1;
        std::memcpy(&fd, CMSG_DATA(item) + at, sizeof fd);
        struct stat file {};
        if (::fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode)) {
          fd = ForkGuard().keep_from_children(fd);
        }
        ancillary.fd = Fd(fd);
      }
    } else if (item->cmsg_level == SOL_SOCKET && item->cmsg_type == SCM_CREDENTIALS) {
      ucred credentials{};
      std::memcpy(&credentials, CMSG_DATA(item), sizeof credentials);
      ancillary.pid = credentials.pid;
    }
  }
}

TcpEnd end_of(const Fd& socket, int (*get_name)(int, sockaddr*, socklen_t*)) {
  SocketAddress name;
  TcpEnd end;
  get_name(socket.get(), name.get(), &name.length);
  if (name.family() == AF_INET6) {
    const auto* native = reinterpret_cast<const sockaddr_in6*>(name.get());
    std::memcpy(end.address.data(), &native->sin6_addr, sizeof native->sin6_addr);
    end.port = native->sin6_port;
  } else if (name.family() == AF_INET) {
    const auto* native = reinterpret_cast<const sockaddr_in*>(name.get());
    end.address[10] = end.address[11] = 0xff;
    std::memcpy(&end.address[12], &native->sin_addr, sizeof native->sin_addr);
    end.port = native->sin_port;
  }
  return end;
}

Status no_free_port(std::string_view what) {
  return error(Code::resource_exhausted,
               "{}: this host has no free port left; widen net.ipv4.ip_local_port_range", what);
}

}  // namespace

Status connect_error(const SocketAddress& address, int number) {
  const std::string what = escape(to_string(address));
  if (number == EADDRNOTAVAIL) {
    // This also means that there is no address to dial from, but then UDP has none either.
    const Fd probe = open_socket(address.family(), SOCK_DGRAM);
    if (probe && ::connect(probe.get(), address.get(), address.length) == 0) {
      return no_free_port(what);
    }
  }
  return os_error(Code::unreachable, what, number);
}

TcpEnd own_end(const Fd& socket) { return end_of(socket, ::getsockname); }

TcpEnd peer_end(const Fd& socket) { return end_of(socket, ::getpeername); }

pid_t peer_process(const Fd& socket) {
  ucred credentials{};
  socklen_t length = sizeof credentials;
  ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &length);
  return credentials.pid;
}

Fd open_socket(int family, int type) {
  const ForkGuard guard;
  return Fd(guard.keep_from_children(::socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)));
}

Fd accept_socket(const Fd& listening, SocketAddress& from) {
  const ForkGuard guard;
  return Fd(guard.keep_from_children(
      ::accept4(listening.get(), from.get(), &from.length, SOCK_NONBLOCK | SOCK_CLOEXEC)));
}

Fd copy_socket(const Fd& socket) {
  const ForkGuard guard;
  return Fd(guard.keep_from_children(::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0)));
}

bool open_socket_pair(int type, Fd& one, Fd& other) {
  std::array<int, 2> pair{-1, -1};
  {
    const ForkGuard guard;
    ::socketpair(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair.data());
    pair = {guard.keep_from_children(pair[0]), guard.keep_from_children(pair[1])};
  }
  one = Fd(pair[0]);
  other = Fd(pair[1]);
  return one && other;
}

bool set_socket_option(const Fd& socket, int level, int name, int value) {
  return ::setsockopt(socket.get(), level, name, &value, sizeof value) == 0;
}

ssize_t send_parts(const Fd& socket, std::span<const iovec> parts, int attached) {
  constexpr int flags = MSG_NOSIGNAL | MSG_DONTWAIT;
  if (parts.size() == 1 && attached < 0) {
    return ::send(socket.get(), parts[0].iov_base, parts[0].iov_len, flags);
  }
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  if (attached >= 0) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    cmsghdr* item = CMSG_FIRSTHDR(&message);
    item->cmsg_level = SOL_SOCKET;
    item->cmsg_type = SCM_RIGHTS;
    item->cmsg_len = CMSG_LEN(sizeof attached);
    std::memcpy(CMSG_DATA(item), &attached, sizeof attached);
  }
  return ::sendmsg(socket.get(), &message, flags);
}

ssize_t receive_parts(const Fd& socket, std::span<const iovec> parts, Ancillary* ancillary) {
  if (parts.size() == 1 && ancillary == nullptr) {
    return ::recv(socket.get(), parts[0].iov_base, parts[0].iov_len, MSG_DONTWAIT);
  }
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred)) + CMSG_SPACE(sizeof(int))> control{};
  if (ancillary != nullptr) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
  }
  const ssize_t received = ::recvmsg(socket.get(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (received >= 0 && ancillary != nullptr) {
    take_ancillary(message, *ancillary);
  }
  return received;
}

Result<ListeningSocket> ListeningSocket::open(const Address& address) {
  const Result<std::vector<SocketAddress>> candidates = addresses_to_bind(address);
  if (!candidates) {
    const Status& why = candidates.status();
    return why.code() == Code::unreachable ? Status(Code::invalid_argument, why.message()) : why;
  }
  Status failure;
  for (const SocketAddress& candidate : *candidates) {
    ListeningSocket socket;
    int number = socket.bind_and_listen(candidate);
    if (number == EADDRINUSE && !address.path.empty() && is_stale(address.path, candidate)) {
      ::unlink(address.path.c_str());
      number = socket.bind_and_listen(candidate);
    }
    if (number == 0) {
      if (struct stat file{}; !address.path.empty() && ::lstat(address.path.c_str(), &file) == 0) {
        std::error_code ignored;
        socket.path_ = std::filesystem::absolute(address.path, ignored);
        socket.inode_ = file.st_ino;
      }
      return socket;
    }
    const std::string what = fmt::format("cannot listen on {}", escape(to_string(candidate)));
    failure = number == EADDRINUSE && address.path.empty() && address.port == 0
                  ? no_free_port(what)
                  : os_error(Code::invalid_argument, what, number);
    // Another address of the same name would leave two servers answering to it.
    if (number == EADDRINUSE) {
      break;
    }
  }
  return failure;
}

int ListeningSocket::bind_and_listen(const SocketAddress& address) {
  Fd fd = open_socket(address.family(), SOCK_STREAM);
  if (!fd) {
    return errno;
  }
  if (address.family() != AF_UNIX) {
    set_socket_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  }
  if (address.family() == AF_INET6) {
    set_socket_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  }
  SocketAddress bound;
  if (::bind(fd.get(), address.get(), address.length) != 0 || ::listen(fd.get(), backlog) != 0 ||
      ::getsockname(fd.get(), bound.get(), &bound.length) != 0) {
    return errno;
  }
  addresses_ = reachable_addresses(bound);
  if (addresses_.empty()) {
    return errno;
  }
  fd_ = std::move(fd);
  is_public_ = bound.family() != AF_UNIX && !is_loopback(bound);
  return 0;
}

void ListeningSocket::stop() noexcept {
  if (!fd_) {
    return;
  }
  // The path may have passed to another server since.
  if (struct stat file{};
      !path_.empty() && ::lstat(path_.c_str(), &file) == 0 && file.st_ino == inode_) {
    ::unlink(path_.c_str());
  }
  path_.clear();
  ::shutdown(fd_.get(), SHUT_RDWR);
}

void ListeningSocket::close() noexcept {
  stop();
  fd_ = Fd();
}

}  // namespace tensorwire::detail
