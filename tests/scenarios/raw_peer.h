#pragma once

#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>

#include "support/checks.h"
#include "support/scale.h"
#include "support/system.h"

// A peer made of bare sockets, from docs/wire-format.md and with none of the library's code. It
// reaches only ports on loopback.

namespace tensorwire::test::raw {

enum class Type : std::uint8_t {
  message = 1,
  done = 3,
  control = 5,
  verdict = 6,
  move = 9,
  close = 11,
  fail = 12,
  beat = 13,
  proof = 14,
};
enum Path : std::uint8_t {
  tcp = 0,
  link = 1,
  shm = 2,
  inlined = 8,
  stream = 9,
  mapped = 12,
  lanes = 18
};

struct Header {
  Type type{};
  Path path{};
  std::uint16_t flags = 0;
  std::uint32_t length = 0;
  std::uint64_t argument = 0;
};

struct Frame : Header {
  std::string body;
};

/// The values' bytes, with nothing between them.
template <typename... Values>
std::string pack(const Values&... values) {
  return (std::string(reinterpret_cast<const char*>(&values), sizeof values) + ...);
}

template <typename... Values>
std::string words(Values... values) {
  return pack(static_cast<std::uint64_t>(values)...);
}

template <typename Value>
Value unpack(std::string_view bytes, std::size_t offset = 0) {
  Value value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value, offset);
  return value;
}

inline std::string field(std::uint16_t tag, const std::string& value) {
  return pack(tag, static_cast<std::uint16_t>(value.size())) + value;
}

/// Every hello names `tcp` and `inline`.
inline std::string hello(std::uint32_t more_paths = 0, const std::string& more_fields = "",
                         std::array<std::uint16_t, 2> versions = {1, 1}) {
  const std::string fields = field(2, words(4 * mib)) +
                             field(3, pack(1U << tcp | 1U << inlined | more_paths)) + more_fields;
  return "TNSRWIRE" + pack(versions, static_cast<std::uint32_t>(fields.size())) + fields;
}

inline std::string frame(Header header, const std::string& body = "") {
  header.length = static_cast<std::uint32_t>(body.size());
  return pack(header) + body;
}

inline sockaddr_in loopback_port(std::uint16_t port) {
  return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
}

inline File open_socket(int family = AF_INET, int type = SOCK_STREAM) {
  return File(checked(::socket(family, type | SOCK_CLOEXEC, 0), "socket"));
}

inline bool is_readable(const File& socket, std::chrono::milliseconds within = patience()) {
  pollfd entry{.fd = socket.fd(), .events = POLLIN, .revents = 0};
  return ::poll(&entry, 1, static_cast<int>(within.count())) == 1;
}

inline File make_memfd(std::size_t size, int seals = F_SEAL_SHRINK) {
  File file(checked(::memfd_create("raw", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create"));
  checked(::ftruncate(file.fd(), static_cast<off_t>(size)), "ftruncate");
  checked(::fcntl(file.fd(), F_ADD_SEALS, seals), "fcntl");
  return file;
}

inline void write_at(const File& file, off_t offset, const std::string& bytes) {
  checked(static_cast<int>(::pwrite(file.fd(), bytes.data(), bytes.size(), offset)), "pwrite");
}

/// Its waits throw when patience runs out.
class Connection {
 public:
  explicit Connection(File socket) : socket_(std::move(socket)) {}
  /// To the port of this address.
  explicit Connection(const std::string& address) : socket_(open_socket()) {
    const sockaddr_in target = loopback_port(
        static_cast<std::uint16_t>(std::stoi(address.substr(address.rfind(':') + 1))));
    checked(::connect(socket_.fd(), reinterpret_cast<const sockaddr*>(&target), sizeof target),
            "connect");
  }

  [[nodiscard]] const File& socket() const { return socket_; }

  /// The other end may have hung up already, which the next read shows.
  void send(std::string_view bytes) const {
    ::send(socket_.fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
  void control(Path path, std::uint64_t argument, const std::string& body = "") const {
    send(frame({.type = Type::control, .path = path, .argument = argument}, body));
  }
  void accept(Path path) const { send(frame({.type = Type::verdict, .path = path, .flags = 1})); }

  /// Fewer bytes only if the connection has ended.
  std::string receive(std::size_t size) const {
    std::string bytes;
    for (ssize_t count = 1; count > 0 && bytes.size() < size;) {
      if (!is_readable(socket_)) {
        throw std::runtime_error("gave up waiting for bytes, or for the connection's end");
      }
      std::array<char, 4096> piece{};
      count = ::recv(socket_.fd(), piece.data(), std::min(piece.size(), size - bytes.size()), 0);
      bytes.append(piece.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    }
    return bytes;
  }
  std::string receive_to_end() const { return receive(std::string::npos); }
  std::string receive_hello() const {
    const std::string opening = receive(16);
    return opening + receive(unpack<std::uint32_t>(opening, 12));
  }
  Frame receive_frame() const {
    const std::string bytes = receive(sizeof(Header));
    if (bytes.size() != sizeof(Header)) {
      throw std::runtime_error("the connection ended where a frame was due");
    }
    const auto header = unpack<Header>(bytes);
    return {header, receive(header.length)};
  }
  /// Skips other frames.
  Frame await(Type type, Path path = tcp) const {
    Frame next = receive_frame();
    while (next.type != type || next.path != path) {
      next = receive_frame();
    }
    return next;
  }

  /// The other end gives up, with this code and a reason that contains these words.
  [[nodiscard]] Verdict is_failed_with(Code code, Words reason) const {
    const Frame last = await(Type::fail);
    receive_to_end();
    return fails_with(Status(static_cast<Code>(last.flags), last.body), code, reason);
  }

  void greet(std::uint32_t more_paths = 0, const std::string& more_fields = "") const {
    send(hello(more_paths, more_fields));
    receive_hello();
    accept(tcp);
    accept(inlined);
  }

  /// The dialling end's part of the same-host trial, up to the verdict.
  void offer_link(const File& page) {
    const std::string invitation = await(Type::control, link).body;
    sockaddr_un name{AF_UNIX, {}};
    const int length = std::snprintf(
        name.sun_path + 1, sizeof name.sun_path - 1, "tensorwire-%016llx%016llx",
        unpack<unsigned long long>(invitation), unpack<unsigned long long>(invitation, 8));
    side_ = open_socket(AF_UNIX, SOCK_SEQPACKET);
    checked(::connect(side_.fd(), reinterpret_cast<sockaddr*>(&name),
                      static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)),
            "connect");
    pass(invitation.substr(16) + end_of(::getsockname) + end_of(::getpeername) + pack(0), page);
    control(link, 2);
  }

  void open_link() {
    offer_link(make_memfd(4096));
    await(Type::control, link);
    accept(link);
  }

  void pass(std::string packet, const File& file) const {
    iovec part{packet.data(), packet.size()};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> room{};
    msghdr message{nullptr, 0, &part, 1, room.data(), room.size(), 0};
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    const int fd = file.fd();
    std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    checked(static_cast<int>(::sendmsg(side_.fd(), &message, MSG_NOSIGNAL)), "sendmsg");
  }

  void wake() const { ::send(side_.fd(), "", 1, MSG_NOSIGNAL); }

 private:
  std::string end_of(int (*get_name)(int, sockaddr*, socklen_t*)) const {
    sockaddr_in address{};
    socklen_t size = sizeof address;
    checked(get_name(socket_.fd(), reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
    return std::string(10, '\0') + "\xff\xff" + pack(address.sin_addr, address.sin_port);
  }

  File socket_;
  File side_;
};

/// A port on which the test plays the listening end.
class Port {
 public:
  Port() {
    sockaddr_in bound = loopback_port(0);
    socklen_t size = sizeof bound;
    checked(::bind(socket_.fd(), reinterpret_cast<sockaddr*>(&bound), size), "bind");
    checked(::listen(socket_.fd(), 16), "listen");
    checked(::getsockname(socket_.fd(), reinterpret_cast<sockaddr*>(&bound), &size), "getsockname");
    address_ = "127.0.0.1:" + std::to_string(ntohs(bound.sin_port));
  }

  [[nodiscard]] const File& socket() const { return socket_; }
  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] Connection accept() const {
    if (!is_readable(socket_)) {
      throw std::runtime_error("gave up waiting for a connection");
    }
    return Connection(
        File(checked(::accept4(socket_.fd(), nullptr, nullptr, SOCK_CLOEXEC), "accept")));
  }

 private:
  File socket_ = open_socket();
  std::string address_;
};

}  // namespace tensorwire::test::raw
