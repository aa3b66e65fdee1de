// The transport over a pipe's own TCP or Unix connection. libuv says when the socket is ready, but
// the reads and writes are made here: its streams can raise SIGPIPE, and cannot be polled directly.

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <array>
#include <cerrno>

#include "core/path/pipe_io.h"
#include "platform/error.h"
#include "platform/socket.h"
#include "transport/tcp/send_buffer.h"

namespace tensorwire::detail {
namespace {

constexpr std::size_t buffer_bytes = std::size_t{64} << 10;
/// Copying this much costs less than a system call. More goes straight to or from its place.
constexpr std::size_t max_copied_bytes = std::size_t{8} << 10;
/// After a large read, the next is probably large too, so only about a descriptor is read ahead.
constexpr std::size_t least_read_ahead = 512;

/// A reader that has caught up, with this much still to come, leaves the socket alone for less long
/// than that takes. Each empty read takes the socket's lock from the kernel's work of filling it.
constexpr std::size_t min_awaited_bytes = std::size_t{128} << 10;
constexpr Duration reading_pause = std::chrono::microseconds(12);

class StreamSocket final : public SocketTransport {
 public:
  StreamSocket(PipeIo& io, Fd fd, bool is_unix)
      : io_(io),
        socket_{std::move(fd)},
        is_unix_(is_unix),
        watcher_(io.loop().reactor(), socket_.fd, [this](Events events) { on_ready(events); }) {
    if (!is_unix) {
      set_socket_option(socket_.fd, IPPROTO_TCP, TCP_NODELAY, 1);
    }
    if (!watcher_.status()) {
      fail(watcher_.status());
    }
    watcher_.watch({.read = true});
  }

  ~StreamSocket() override { io_.heartbeat().remove(send_buffer_); }

  Status start_beating(Duration interval, bool gives_receipts) override {
    return io_.heartbeat().add(send_buffer_, socket_.fd, interval / 2, gives_receipts);
  }
  void begin_closing() override { send_buffer_.begin_closing(); }
  void send_receipt() override { send_buffer_.send_receipt(); }
  bool end_output(bool show) override {
    flush();
    if (has_unsent()) {
      return false;
    }
    // One that came as the peer hung up would turn its clean end into a reset.
    send_buffer_.stop_beats();
    end_shown_ = show && tls() == nullptr && ::shutdown(socket_.fd.get(), SHUT_WR) == 0;
    return true;
  }
  void hold_beats(bool held) override {
    held ? send_buffer_.hold_beats() : send_buffer_.release_beats(out_.empty());
  }
  [[nodiscard]] std::uint64_t bytes_received() const noexcept override {
    return bytes_received_ + (tls() != nullptr ? tls()->bytes_received() : 0);
  }

  Status start_tls(bool is_client, const TlsKey& key) override {
    // The peer sends nothing between its proof and the handshake, so these would be a stranger's.
    if (buffered() != 0 || has_unsent()) {
      return {Code::protocol_error, "bytes came in the clear where encryption was to begin"};
    }
    Result<std::unique_ptr<TlsSession>> session = TlsSession::make(socket_.fd, is_client, key);
    if (!session) {
      return session.status();
    }
    socket_.tls = *std::move(session);
    return {};
  }
  Result<bool> finish_tls() override {
    const ssize_t outcome = tls()->shake();
    const int number = outcome == 0 ? ECONNRESET : errno;
    set_may_read(outcome > 0);
    if (outcome > 0 || (number == EAGAIN && !broken_)) {
      return outcome > 0;
    }
    return number == EBADMSG
               ? error(Code::unauthenticated,
                       "the TLS handshake failed ({}): it was altered on the way, or one host's "
                       "openssl.cnf forbids TLS 1.3 with AES-128-GCM",
                       tls()->reason())
               : os_error(Code::peer_lost, "the peer was lost in the TLS handshake", number);
  }
  [[nodiscard]] TlsSession* tls() const noexcept override { return socket_.tls.get(); }

  [[nodiscard]] const Fd& fd() const noexcept override { return socket_.fd; }
  [[nodiscard]] bool is_unix() const noexcept override { return is_unix_; }
  void attach(Fd fd) override { to_send_ = std::move(fd); }
  Fd take_attached() override { return std::move(received_.fd); }

  std::byte* claim(std::size_t size) override {
    if (size > max_copied_bytes || out_.size() + size > buffer_bytes || write_failed_) {
      return nullptr;
    }
    std::byte* place = out_.room(size);
    out_.commit(size);
    return place;
  }

  std::size_t write(std::span<const iovec> parts) override {
    std::size_t total = 0;
    for (std::size_t index = 0; index < parts.size() && total <= max_copied_bytes; ++index) {
      total += parts[index].iov_len;
    }
    if (total <= max_copied_bytes && out_.size() + total <= buffer_bytes) {
      for (const iovec& part : parts) {
        out_.append({part.iov_base, part.iov_len});
      }
      return total;
    }
    return send(parts);
  }

  void flush() override {
    if (has_unsent()) {
      send({});
    }
  }

  bool poll() override {
    const bool was_direct = std::exchange(polled_directly_, io_.loop().may_poll_socket());
    if (read_again_at_ != TimePoint() && Clock::now() >= read_again_at_) {
      read_again_at_ = {};
    }
    set_may_read(may_read() || (polled_directly_ && read_again_at_ == TimePoint()));
    may_write_ = may_write_ || polled_directly_ || was_direct;
    if (muted_ && !polled_directly_ && !broken_) [[unlikely]] {
      muted_ = false;
      watcher_.watch({.read = failure().ok(), .write = stalled_ && !write_failed_});
    }
    return stalled_ && retry();
  }

  void mute() override {
    if (polled_directly_ && !broken_ && !stalled_) {
      muted_ = true;
      watcher_.watch({});
    }
  }

  bool arm(bool writing) override {
    flush();
    muted_ = false;
    if (!broken_) {
      watcher_.watch({.read = failure().ok(), .write = !write_failed_ && (writing || stalled_)});
    }
    return !broken_ || !failure().ok();
  }

  [[nodiscard]] bool delivered() override {
    flush();
    // A Unix socket writes straight into the peer's queue. TCP counts the stream's end as a byte.
    int unacknowledged = 0;
    return !has_unsent() && !write_failed_ &&
           (is_unix_ || (::ioctl(socket_.fd.get(), SIOCOUTQ, &unacknowledged) == 0 &&
                         unacknowledged <= (end_shown_ ? 1 : 0)));
  }

 private:
  void on_ready(Events events) {
    set_may_read(may_read() || events.read);
    may_write_ = may_write_ || events.write;
    broken_ = broken_ || events.broken;
    if (events.write && !broken_) {
      watcher_.watch({.read = failure().ok()});
    }
    io_.activate();
    // The pipe may be polling another transport alone.
    if (stalled_) {
      retry();
    }
  }

  [[nodiscard]] bool has_unsent() const noexcept {
    return !out_.empty() || send_buffer_.needs_flush() || socket_.has_unsent();
  }

  bool retry() {
    const std::size_t before = out_.size();
    flush();
    return out_.size() != before || !has_unsent();
  }

  /// Sends what is buffered, then `parts`. Gives how much of `parts` went.
  std::size_t send(std::span<const iovec> parts) {
    stalled_ = has_unsent();
    if (!may_write_ || write_failed_) {
      return 0;
    }
    const ssize_t sent = socket_.has_unsent() && tls()->flush() < 0
                             ? -1
                             : send_buffer_.send(out_.view(), parts, to_send_.get());
    if (sent < 0) {
      // What the peer sent before it left is still to be read, so reading decides the end.
      may_write_ = errno == EINTR;
      write_failed_ = errno == EPIPE || errno == ECONNRESET || errno == ETIMEDOUT;
      if (errno == EAGAIN && !broken_ && !polled_directly_) {
        watcher_.watch({.read = failure().ok(), .write = true});
      } else if (errno != EAGAIN && errno != EINTR && !write_failed_) {
        write_failed_ = true;
        fail(os_error(Code::peer_lost, "cannot send", errno));
      }
      return 0;
    }
    to_send_ = Fd();
    const std::size_t own = std::min(static_cast<std::size_t>(sent), out_.size());
    if (own != 0) {
      std::memmove(out_.data(), out_.data() + own, out_.size() - own);
      out_.truncate(out_.size() - own);
    }
    stalled_ = has_unsent();
    return static_cast<std::size_t>(sent) - own;
  }

  std::size_t read_more(std::byte* to, std::size_t size) override {
    std::size_t done = take_buffered(to, size);
    while (done < size && may_read() && failure().ok()) {
      const std::size_t direct = size - done > max_copied_bytes ? size - done : 0;
      read_ahead_ = direct != 0 ? least_read_ahead : read_ahead_;
      std::byte* ahead = in_.room(read_ahead_);
      const std::array<iovec, 2> parts{{{to + done, direct}, {ahead, read_ahead_}}};
      const std::size_t count = receive(std::span(parts).subspan(direct != 0 ? 0 : 1));
      set_may_read(count == direct + read_ahead_ || broken_);
      if (may_read() && direct == 0) {
        read_ahead_ = std::min(4 * read_ahead_, buffer_bytes);
      }
      if (count + min_awaited_bytes <= direct) {
        read_again_at_ = Clock::now() + reading_pause;
      }
      done += std::min(count, direct);
      set_buffered(ahead, count - std::min(count, direct));
      done += take_buffered(to + done, size - done);
    }
    return done;
  }

  std::size_t receive(std::span<const iovec> parts) {
    const ssize_t count = socket_.receive(parts, is_unix_ ? &received_ : nullptr);
    if (count > 0) {
      bytes_received_ += static_cast<std::size_t>(count);
      return static_cast<std::size_t>(count);
    }
    if (count == 0 && tls() != nullptr && !tls()->end_was_announced()) {
      fail({Code::peer_lost, "the peer was lost: its connection ended without a close"});
    } else if (count < 0 && errno == EBADMSG) {
      fail({Code::protocol_error, altered_in_transit});
    } else if (count == 0) {
      const int number = send_buffer_.error_taken();
      number == 0 ? end_cleanly() : fail(os_error(Code::peer_lost, "the peer was lost", number));
    } else if (errno != EINTR && (errno != EAGAIN || broken_)) {
      fail(os_error(Code::peer_lost, "the peer was lost", errno == EAGAIN ? ECONNRESET : errno));
    }
    return 0;
  }

  PipeIo& io_;
  Connected socket_;
  const bool is_unix_;
  Watcher watcher_;
  /// False after a call that found nothing to do, until the next poll or event.
  bool may_write_ = true;
  /// If not, only the reactor tells of room to write.
  bool polled_directly_ = false;
  /// Buffered bytes wait for room.
  bool stalled_ = false;
  bool write_failed_ = false;
  bool broken_ = false;
  bool muted_ = false;
  bool end_shown_ = false;
  std::size_t read_ahead_ = 4 * least_read_ahead;
  TimePoint read_again_at_{};
  ByteBuffer in_;
  ByteBuffer out_;
  Fd to_send_;
  Ancillary received_;
  std::uint64_t bytes_received_ = 0;
  SendBuffer send_buffer_{socket_};
};

}  // namespace

std::unique_ptr<SocketTransport> make_socket_transport(PipeIo& io, Fd connected, bool is_unix) {
  return std::make_unique<StreamSocket>(io, std::move(connected), is_unix);
}

}  // namespace tensorwire::detail
