#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "platform/address.h"
#include "platform/fd.h"

// Sockets here never block, never raise SIGPIPE, and close on fork and exec. Failures leave
// `errno` set.

namespace tensorwire::detail {

Fd open_socket(int family, int type);
Fd accept_socket(const Fd& listening, SocketAddress& from);
/// Another descriptor for the same socket.
Fd copy_socket(const Fd& socket);
bool open_socket_pair(int type, Fd& one, Fd& other);
bool set_socket_option(const Fd& socket, int level, int name, int value);
/// "ADDRESS: CAUSE", for the `errno` of a failed `connect`: `resource_exhausted` if this host is to
/// blame, and otherwise `unreachable`.
Status connect_error(const SocketAddress& address, int number);

/// Sends `parts`, with a copy of the descriptor `attached` unless it is -1.
ssize_t send_parts(const Fd& socket, std::span<const iovec> parts, int attached = -1);

/// What came with the bytes on a Unix socket.
struct Ancillary {
  Fd fd;
  /// The sender as the kernel vouches for it, given SO_PASSCRED; 0 if hidden from this process.
  pid_t pid = 0;
};

ssize_t receive_parts(const Fd& socket, std::span<const iovec> parts, Ancillary* ancillary);

/// One end of a TCP connection, in network order. An IPv4 address is mapped into IPv6.
struct TcpEnd {
  std::array<std::uint8_t, 16> address{};
  std::uint16_t port = 0;

  friend bool operator==(const TcpEnd&, const TcpEnd&) = default;
};

/// All zero for a socket of another kind.
TcpEnd own_end(const Fd& socket);
TcpEnd peer_end(const Fd& socket);
/// The process at the other end of a Unix socket; 0 if hidden from this one.
pid_t peer_process(const Fd& socket);

/// A bound and listening stream socket. One with a path removes it when it stops.
class ListeningSocket {
 public:
  static Result<ListeningSocket> open(const Address& address);

  ListeningSocket() = default;
  ListeningSocket(ListeningSocket&&) noexcept = default;
  ListeningSocket& operator=(ListeningSocket&&) = delete;
  ~ListeningSocket() { close(); }

  [[nodiscard]] const Fd& fd() const noexcept { return fd_; }
  [[nodiscard]] const std::string& address() const noexcept { return addresses_.front(); }
  /// Where peers can reach it, best first.
  [[nodiscard]] const std::vector<std::string>& addresses() const noexcept { return addresses_; }
  /// Whether other hosts may be able to.
  [[nodiscard]] bool is_public() const noexcept { return is_public_; }

  /// Frees the address, but keeps the descriptor, which another thread may be using.
  void stop() noexcept;
  void close() noexcept;

 private:
  int bind_and_listen(const SocketAddress& address);

  Fd fd_;
  std::vector<std::string> addresses_;
  bool is_public_ = false;
  std::string path_;
  ino_t inode_ = 0;
};

}  // namespace tensorwire::detail
