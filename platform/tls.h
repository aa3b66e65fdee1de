#pragma once

#include <array>
#include <atomic>
#include <cerrno>
#include <memory>

#include "platform/socket.h"
#include "tensorwire/message.h"

namespace tensorwire::detail {

/// What both ends of one TLS session know beforehand.
using TlsKey = std::array<std::uint8_t, 32>;

/// TLS 1.3 on a socket, by OpenSSL: a pre-shared key, a fresh key exchange, and no certificates.
/// Any thread may use it. Its calls end as the socket's own do, and `errno` is EBADMSG for bytes
/// that the peer did not send.
class TlsSession {
 public:
  /// Whether this build has OpenSSL.
  static bool is_available() noexcept;
  /// AES-GCM allows one key about 2^24 records.
  static Result<std::unique_ptr<TlsSession>> make(const Fd& socket, bool is_client,
                                                  const TlsKey& key,
                                                  std::uint64_t records_per_key = 1U << 22);

  TlsSession() = default;
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  virtual ~TlsSession() = default;

  /// Advances the handshake, and gives 1 once that is done. EAGAIN waits for input.
  virtual ssize_t shake() noexcept = 0;
  /// What it takes, it has encrypted, though some of that may wait for `flush`.
  virtual ssize_t send(std::span<const iovec> parts, int attached) noexcept = 0;
  /// Gives 1 if nothing is left.
  virtual ssize_t flush() noexcept = 0;
  /// Gives less than was asked for only if it holds no whole record.
  virtual ssize_t receive(std::span<const iovec> parts, Ancillary* ancillary) noexcept = 0;
  /// Tells the peer that the stream's end is this end's doing.
  virtual void announce_end() noexcept = 0;
  /// Whether the peer has done so. Anyone in the middle can end a connection.
  [[nodiscard]] virtual bool end_was_announced() noexcept = 0;
  /// OpenSSL's word for an EBADMSG.
  [[nodiscard]] virtual const char* reason() noexcept = 0;
  /// For another session between the same two ends, which each `purpose` keeps apart.
  [[nodiscard]] virtual Result<TlsKey> derive_key(Bytes purpose) = 0;

  [[nodiscard]] bool has_unsent() const noexcept {
    return has_unsent_.load(std::memory_order_relaxed);
  }
  /// Whole records or not.
  [[nodiscard]] std::uint64_t bytes_received() const noexcept {
    return bytes_received_.load(std::memory_order_relaxed);
  }

 protected:
  std::atomic<bool> has_unsent_ = false;
  std::atomic<std::uint64_t> bytes_received_ = 0;
};

/// A connected socket, whose bytes go through TLS once it has a session.
struct Connected {
  [[nodiscard]] ssize_t send(std::span<const iovec> parts, int attached = -1) const noexcept {
    return tls != nullptr ? tls->send(parts, attached) : send_parts(fd, parts, attached);
  }
  [[nodiscard]] ssize_t receive(std::span<const iovec> parts,
                                Ancillary* ancillary = nullptr) const noexcept {
    return tls != nullptr ? tls->receive(parts, ancillary) : receive_parts(fd, parts, ancillary);
  }
  [[nodiscard]] bool has_unsent() const noexcept { return tls != nullptr && tls->has_unsent(); }

  Fd fd{};
  std::unique_ptr<TlsSession> tls{};
};

inline constexpr std::string_view altered_in_transit =
    "its encrypted bytes were altered, repeated or dropped on the way";

}  // namespace tensorwire::detail
