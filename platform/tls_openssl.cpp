#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

#include "platform/error.h"
#include "platform/tls.h"

namespace tensorwire::detail {
namespace {

constexpr std::size_t record_bytes = SSL3_RT_MAX_PLAIN_LENGTH;
/// Encrypted for one system call, and read by one. Either stays in a core's own cache.
constexpr std::size_t batch_bytes = std::size_t{128} << 10;
constexpr std::string_view psk_identity = "tensorwire";
/// TLS_AES_128_GCM_SHA256, as the wire names it.
constexpr std::array<unsigned char, 2> cipher_id{0x13, 0x01};

/// Holds off OpenSSL's clean-up at exit, which a context's threads may outlive. That runs only if
/// the program began to use OpenSSL before this library did.
class InUse {
 public:
  InUse() noexcept { ++users; }
  ~InUse() { --users; }
  InUse(const InUse&) = delete;
  InUse& operator=(const InUse&) = delete;

  /// False once it is too late.
  explicit operator bool() const noexcept { return !is_over; }

  static void end_all() noexcept {
    is_over = true;
    // In a forked child, the count may be of threads that it lacks.
    for (int tries = 1000; users != 0 && tries != 0; --tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

 private:
  static inline std::atomic<int> users = 0;
  static inline std::atomic<bool> is_over = false;
};

Status process_is_exiting() { return {Code::closed, "the process is exiting"}; }

/// OpenSSL's errors are kept for each thread, where the program's own calls would find them.
Status openssl_failure() {
  const char* reason = ::ERR_reason_error_string(::ERR_peek_last_error());
  ::ERR_clear_error();
  return error(Code::resource_exhausted, "OpenSSL failed: {}",
               reason != nullptr ? reason : "no reason");
}

/// OpenSSL reads and writes through this, since its own socket layer can raise SIGPIPE. A write
/// always succeeds, into a buffer. Otherwise OpenSSL would have to be given the same bytes again,
/// and a caller's may have been taken back by then.
class OpenSslSession final : public TlsSession {
 public:
  OpenSslSession(const Fd& socket, const TlsKey& key, std::uint64_t records_per_key) noexcept
      : socket_(socket), key_(key), records_per_key_(records_per_key) {}
  ~OpenSslSession() override {
    if (const InUse in_use; in_use) {
      ::SSL_free(ssl_);
    }
    ::explicit_bzero(key_.data(), key_.size());
  }

  bool open(bool is_client) noexcept {
    // Neither is ever freed, since a context's threads may outlive `main`.
    static SSL_CTX* const context = make_context();
    static BIO_METHOD* const method = make_method();
    ssl_ = context != nullptr && method != nullptr ? ::SSL_new(context) : nullptr;
    BIO* bio = ssl_ != nullptr ? ::BIO_new(method) : nullptr;
    if (bio == nullptr) {
      return false;
    }
    ::BIO_set_data(bio, this);
    ::BIO_set_init(bio, 1);
    ::SSL_set_bio(ssl_, bio, bio);
    // No authority is trusted, so a server that offers a certificate in place of the key is
    // refused.
    ::SSL_set_verify(ssl_, is_client ? SSL_VERIFY_PEER : SSL_VERIFY_NONE, nullptr);
    is_client ? ::SSL_set_connect_state(ssl_) : ::SSL_set_accept_state(ssl_);
    return true;
  }

  ssize_t shake() noexcept override {
    const std::lock_guard lock(mutex_);
    const InUse in_use;
    if (!in_use) {
      return fail(ESHUTDOWN);
    }
    last_read_ = {};
    const bool done = ::SSL_do_handshake(ssl_) == 1;
    if (push(-1) < 0 && errno != EAGAIN) {
      return -1;
    }
    if (!done) {
      return explain();
    }
    ::OPENSSL_cleanse(key_.data(), key_.size());
    return ::SSL_session_reused(ssl_) == 1 ? 1 : fail(EBADMSG);
  }

  ssize_t send(std::span<const iovec> parts, int attached) noexcept override {
    const std::lock_guard lock(mutex_);
    const InUse in_use;
    if (!in_use) {
      return fail(ESHUTDOWN);
    }
    std::size_t taken = 0;
    Cursor cursor{parts};
    // What is left over is flushed later, and a failure is then met again.
    while (push(-1) > 0 && !cursor.at_end() && taken < 4 * batch_bytes) {
      const std::size_t count = seal(cursor);
      if (count == 0) {
        return fail(EPIPE);
      }
      taken += count;
      if (push(std::exchange(attached, -1)) < 0) {
        break;
      }
    }
    return taken != 0 || !has_unsent() ? static_cast<ssize_t>(taken) : -1;
  }

  ssize_t flush() noexcept override {
    const std::lock_guard lock(mutex_);
    return push(-1);
  }

  ssize_t receive(std::span<const iovec> parts, Ancillary* ancillary) noexcept override {
    const std::lock_guard lock(mutex_);
    const InUse in_use;
    if (!in_use) {
      return fail(ESHUTDOWN);
    }
    ancillary_ = ancillary;
    last_read_ = {};
    std::size_t total = 0;
    for (Cursor cursor{parts}; !cursor.at_end();) {
      // A read that came short has emptied the socket.
      if (total != 0 && !last_read_.was_full && ::SSL_has_pending(ssl_) == 0) {
        break;
      }
      std::size_t count = 0;
      if (is_broken_ || ::SSL_read_ex(ssl_, cursor.data(), cursor.left(), &count) != 1) {
        const ssize_t outcome = explain();
        // Nothing may announce a failure again, so the caller must hear of it now. What it loses
        // would have been cut short in any case.
        return total != 0 && !is_broken_ ? static_cast<ssize_t>(total) : outcome;
      }
      total += count;
      cursor.skip(count);
    }
    return static_cast<ssize_t>(total);
  }

  void announce_end() noexcept override {
    const std::lock_guard lock(mutex_);
    if (const InUse in_use; in_use && !is_broken_ && ::SSL_shutdown(ssl_) < 0) {
      ::ERR_clear_error();
    }
    push(-1);
  }
  bool end_was_announced() noexcept override {
    const std::lock_guard lock(mutex_);
    return heard_end();
  }
  const char* reason() noexcept override {
    const std::lock_guard lock(mutex_);
    return reason_ != nullptr ? reason_ : "no reason";
  }

  Result<TlsKey> derive_key(Bytes purpose) override {
    constexpr std::string_view label = "EXPERIMENTAL tensorwire";
    const std::lock_guard lock(mutex_);
    const InUse in_use;
    if (!in_use) {
      return process_is_exiting();
    }
    TlsKey key{};
    return ::SSL_export_keying_material(ssl_, key.data(), key.size(), label.data(), label.size(),
                                        reinterpret_cast<const unsigned char*>(purpose.data()),
                                        purpose.size(), 1) == 1
               ? Result(key)
               : openssl_failure();
  }

 private:
  struct Cursor {
    [[nodiscard]] bool at_end() noexcept {
      for (; !parts.empty() && left() == 0; parts = parts.subspan(1)) {
        offset = 0;
      }
      return parts.empty();
    }
    [[nodiscard]] std::byte* data() const noexcept {
      return static_cast<std::byte*>(parts[0].iov_base) + offset;
    }
    [[nodiscard]] std::size_t left() const noexcept { return parts[0].iov_len - offset; }
    void skip(std::size_t count) noexcept { offset += count; }

    std::span<const iovec> parts;
    std::size_t offset = 0;
  };

  static SSL_CTX* make_context() noexcept {
    ::OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
    ::OPENSSL_atexit(InUse::end_all);
    SSL_CTX* context = ::SSL_CTX_new(::TLS_method());
    if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
        ::SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1) {
      ::SSL_CTX_free(context);
      return nullptr;
    }
    // The host's configuration could have set either. Without the first, there is forward secrecy.
    ::SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    ::SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_read_ahead(context, 1);
    ::SSL_CTX_set_default_read_buffer_len(context, batch_bytes);
    ::SSL_CTX_set_psk_use_session_callback(
        context, [](SSL* ssl, const EVP_MD*, const unsigned char** name, std::size_t* length,
                    SSL_SESSION** session) {
          *name = identity();
          *length = psk_identity.size();
          return offer_key(ssl, session);
        });
    ::SSL_CTX_set_psk_find_session_callback(
        context, [](SSL* ssl, const unsigned char*, std::size_t, SSL_SESSION** session) {
          return offer_key(ssl, session);
        });
    return context;
  }

  static const unsigned char* identity() noexcept {
    return reinterpret_cast<const unsigned char*>(psk_identity.data());
  }
  static OpenSslSession& of(BIO* bio) noexcept {
    return *static_cast<OpenSslSession*>(::BIO_get_data(bio));
  }

  static int offer_key(SSL* ssl, SSL_SESSION** to) noexcept {
    const TlsKey& key = of(::SSL_get_rbio(ssl)).key_;
    SSL_SESSION* session = ::SSL_SESSION_new();
    if (session == nullptr || ::SSL_SESSION_set1_master_key(session, key.data(), key.size()) != 1 ||
        ::SSL_SESSION_set_cipher(session, ::SSL_CIPHER_find(ssl, cipher_id.data())) != 1 ||
        ::SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) != 1) {
      ::SSL_SESSION_free(session);
      return 0;
    }
    *to = session;
    return 1;
  }

  static BIO_METHOD* make_method() noexcept {
    BIO_METHOD* method = ::BIO_meth_new(::BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "tensorwire");
    if (method != nullptr) {
      ::BIO_meth_set_write(
          method, [](BIO* bio, const char* from, int size) { return of(bio).keep(from, size); });
      ::BIO_meth_set_read(method,
                          [](BIO* bio, char* to, int size) { return of(bio).pull(bio, to, size); });
      ::BIO_meth_set_ctrl(method, [](BIO*, int command, long, void*) {
        return command == BIO_CTRL_FLUSH ? 1L : 0L;
      });
    }
    return method;
  }

  int keep(const char* from, int size) noexcept try {
    sealed_.insert(sealed_.end(), from, from + size);
    has_unsent_.store(true, std::memory_order_relaxed);
    return size;
  } catch (const std::bad_alloc&) {
    return -1;
  }

  int pull(BIO* bio, char* to, int size) noexcept {
    const iovec part{to, static_cast<std::size_t>(size)};
    const ssize_t count = input_end_ ? 0 : receive_parts(socket_, {&part, 1}, ancillary_);
    const int number = count < 0 ? errno : 0;
    last_read_ = {.found_nothing = count <= 0, .was_full = count == size};
    BIO_clear_retry_flags(bio);
    if (count > 0) {
      bytes_received_.store(bytes_received() + count, std::memory_order_relaxed);
      return static_cast<int>(count);
    }
    if (!input_end_ && number != EAGAIN && number != EINTR) {
      input_end_ = number;
    }
    // The end is reported as a pause, since OpenSSL would write nothing more after it.
    BIO_set_retry_read(bio);
    return -1;
  }

  /// Encrypts a batch, in whole records where it can. Gives how many bytes, or 0 for a failure.
  std::size_t seal(Cursor& cursor) noexcept {
    std::size_t total = 0;
    while (total < batch_bytes && !cursor.at_end()) {
      std::array<std::byte, record_bytes> gathered;
      const std::byte* from = cursor.data();
      std::size_t size = 0;
      if (cursor.left() >= record_bytes || cursor.parts.size() == 1) {
        cursor.skip(size = std::min(cursor.left(), record_bytes));
      } else {
        for (from = gathered.data(); size < record_bytes && !cursor.at_end();) {
          const std::size_t count = std::min(cursor.left(), record_bytes - size);
          std::memcpy(gathered.data() + size, cursor.data(), count);
          cursor.skip(count);
          size += count;
        }
      }
      if (is_broken_ ||
          (++records_ % records_per_key_ == 0 &&
           ::SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED) != 1) ||
          ::SSL_write_ex(ssl_, from, size, &size) != 1) {
        ::ERR_clear_error();
        return 0;
      }
      total += size;
    }
    return total;
  }

  ssize_t push(int attached) noexcept {
    if (sealed_.empty()) {
      return 1;
    }
    const iovec rest{sealed_.data() + pushed_, sealed_.size() - pushed_};
    const ssize_t count = send_parts(socket_, {&rest, 1}, attached);
    if (count < 0) {
      return count;
    }
    if ((pushed_ += static_cast<std::size_t>(count)) != sealed_.size()) {
      return fail(EAGAIN);
    }
    sealed_.clear();
    pushed_ = 0;
    has_unsent_.store(false, std::memory_order_relaxed);
    return 1;
  }

  [[nodiscard]] bool heard_end() const noexcept {
    return !is_broken_ && (::SSL_get_shutdown(ssl_) & SSL_RECEIVED_SHUTDOWN) != 0;
  }

  /// For a read or a handshake that gave nothing. `SSL_get_error` would need the thread's errors to
  /// be cleared before every call.
  ssize_t explain() noexcept {
    if (!is_broken_ && last_read_.found_nothing) {
      return !input_end_ ? fail(EAGAIN) : *input_end_ != 0 ? fail(*input_end_) : 0;
    }
    reason_ = is_broken_ ? reason_ : ::ERR_reason_error_string(::ERR_peek_last_error());
    // A fatal alert is marked as a shutdown too.
    is_broken_ = is_broken_ || ::SSL_in_init(ssl_) == 1 || !heard_end();
    ::ERR_clear_error();
    return is_broken_ ? fail(EBADMSG) : 0;
  }

  static ssize_t fail(int number) noexcept {
    errno = number;
    return -1;
  }

  const Fd& socket_;
  TlsKey key_;
  const std::uint64_t records_per_key_;

  std::mutex mutex_;
  SSL* ssl_ = nullptr;
  /// Records that the socket has yet to take, from `pushed_` on.
  std::vector<char> sealed_;
  std::size_t pushed_ = 0;
  std::uint64_t records_ = 0;
  Ancillary* ancillary_ = nullptr;
  struct {
    bool found_nothing = false;
    bool was_full = false;
  } last_read_;
  /// The `errno` with which the socket's input ended, or 0 for a clean end.
  std::optional<int> input_end_;
  bool is_broken_ = false;
  const char* reason_ = nullptr;
};

}  // namespace

bool TlsSession::is_available() noexcept { return true; }

Result<std::unique_ptr<TlsSession>> TlsSession::make(const Fd& socket, bool is_client,
                                                     const TlsKey& key,
                                                     std::uint64_t records_per_key) {
  const InUse in_use;
  if (!in_use) {
    return process_is_exiting();
  }
  auto session = std::make_unique<OpenSslSession>(socket, key, records_per_key);
  if (!session->open(is_client)) {
    return openssl_failure();
  }
  return std::unique_ptr<TlsSession>(std::move(session));
}

}  // namespace tensorwire::detail
