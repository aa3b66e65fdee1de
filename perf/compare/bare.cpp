// What the host can do with no library. Settings: "memcpy", "cache-line", "tcp" (which polls),
// "unix" and "tls" (which block). Each carries one flow, and only "memcpy" messages of several
// parts.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "contestant.h"

namespace compare {
namespace {

// Runs a flow with `send(data, length)` and `receive(data, length)`, which return when done.
template <typename Wire>
void run_in_turn(Wire& wire, std::span<Flow> flows) {
  Flow& flow = flows.front();
  require(flows.size() == 1 && flow.out.parts().size() == 1, "one flow of one part only");
  const std::size_t length = flow.out.parts().front().length;
  while (flow.take_turn()) {
    if (flow.role == Role::send || flow.role == Role::ping) {
      wire.send(flow.out.next(), length);
    }
    if (flow.role != Role::send) {
      wire.receive(flow.in.next(), length);
    }
    if (flow.role == Role::pong) {
      wire.send(flow.out.next(), length);
    }
  }
  flow.done = true;
}

class Memcpy final : public Contestant {
 public:
  std::string address() override { return {}; }
  void connect(const std::vector<std::string>&) override {}
  [[nodiscard]] bool copies_alone() const override { return true; }

  void run(std::span<Flow> flows) override {
    Flow& flow = flows.front();
    while (flow.role == Role::receive && flow.take_turn()) {
      std::byte* const to = flow.in.next();
      const std::byte* const from = flow.out.next();
      for (const Part& part : flow.in.parts()) {
        std::memcpy(to + part.offset, from + part.offset, part.length);
      }
      asm volatile("" ::: "memory");  // Keeps the compiler from dropping a copy.
    }
    flow.done = true;
  }
};

// The flag shares the data's line, and both directions share that line too.
struct alignas(128) Mailbox {
  std::atomic<std::uint64_t> sent;
  std::uint64_t data;
};

class CacheLine final : public Contestant {
 public:
  CacheLine(const Seat& seat, Mailbox& mailbox)
      : crowded_(seat.crowded), mailbox_(mailbox), seen_(mailbox.sent) {}

  std::string address() override { return {}; }
  void connect(const std::vector<std::string>&) override {}

  void run(std::span<Flow> flows) override {
    const Flow& flow = flows.front();
    require((flow.role == Role::ping || flow.role == Role::pong) &&
                flow.out.parts().front().length == sizeof(Mailbox::data),
            "round trips of 8 bytes only");
    run_in_turn(*this, flows);
  }

  void send(const std::byte* data, std::size_t) {
    std::memcpy(&mailbox_.data, data, sizeof(Mailbox::data));
    mailbox_.sent.store(++seen_, std::memory_order_release);
  }

  void receive(std::byte* data, std::size_t) {
    while (mailbox_.sent.load(std::memory_order_acquire) == seen_) {
      if (crowded_) {
        sched_yield();
      }
    }
    ++seen_;
    std::memcpy(data, &mailbox_.data, sizeof(Mailbox::data));
  }

 private:
  bool crowded_;
  Mailbox& mailbox_;
  std::uint64_t seen_;
};

class Socket : public Contestant {
 public:
  explicit Socket(const Seat& seat)
      : receiver_(seat.receiver),
        tcp_(seat.setting != "unix"),
        flags_(tcp_ && !seat.crowded ? MSG_DONTWAIT : 0),
        fd_(socket(tcp_ ? AF_INET : AF_UNIX, SOCK_STREAM, 0)) {
    require(fd_ >= 0, "cannot make a socket");
  }
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() override { close(fd_); }

  std::string address() override {
    if (!receiver_) {
      return {};
    }
    sockaddr_storage storage{};
    auto* name = reinterpret_cast<sockaddr*>(&storage);
    // A Unix address of only its family asks the kernel for a name.
    socklen_t size = tcp_ ? sizeof(sockaddr_in) : sizeof(sa_family_t);
    storage.ss_family = tcp_ ? AF_INET : AF_UNIX;
    if (tcp_) {
      reinterpret_cast<sockaddr_in*>(name)->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    }
    require(bind(fd_, name, size) == 0 && listen(fd_, 1) == 0, "cannot listen");
    size = sizeof(storage);
    require(getsockname(fd_, name, &size) == 0, "cannot name the socket");
    return {reinterpret_cast<const char*>(name), size};
  }

  void connect(const std::vector<std::string>& addresses) override {
    if (receiver_) {
      const int listener = fd_;
      fd_ = accept(listener, nullptr, nullptr);
      close(listener);
      require(fd_ >= 0, "cannot accept");
    } else {
      const std::string& name = addresses.front();
      require(::connect(fd_, reinterpret_cast<const sockaddr*>(name.data()),
                        static_cast<socklen_t>(name.size())) == 0,
              "cannot connect");
    }
    const int on = 1;
    require(!tcp_ || setsockopt(fd_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) == 0,
            "cannot set TCP_NODELAY");
  }

  void run(std::span<Flow> flows) override { run_in_turn(*this, flows); }

  void send(const std::byte* data, std::size_t length) const {
    for (std::size_t done = 0; done < length;) {
      done += moved(::send(fd_, data + done, length - done, flags_ | MSG_NOSIGNAL));
    }
  }

  void receive(std::byte* data, std::size_t length) const {
    for (std::size_t done = 0; done < length;) {
      done += moved(recv(fd_, data + done, length - done, flags_));
    }
  }

 protected:
  [[nodiscard]] int fd() const { return fd_; }
  [[nodiscard]] bool is_receiver() const { return receiver_; }

 private:
  static std::size_t moved(ssize_t result) {
    if (result > 0) {
      return static_cast<std::size_t>(result);
    }
    require(result < 0 && (errno == EAGAIN || errno == EINTR), "the connection broke");
    return 0;
  }

  bool receiver_;
  bool tcp_;
  int flags_;
  int fd_;
};

// OpenSSL on its own socket layer, with Tensorwire's cipher and as much reading ahead.
class Tls final : public Socket {
 public:
  using Socket::Socket;

  void connect(const std::vector<std::string>& addresses) override {
    Socket::connect(addresses);
    SSL_CTX* context = SSL_CTX_new(TLS_method());
    require(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1,
            "cannot set OpenSSL up");
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, std::size_t{128} << 10);
    SSL_CTX_set_psk_client_callback(
        context, [](SSL*, const char*, char* name, unsigned, unsigned char* key, unsigned) {
          std::memcpy(name, "bare", sizeof "bare");
          return fill_key(key);
        });
    SSL_CTX_set_psk_server_callback(
        context, [](SSL*, const char*, unsigned char* key, unsigned) { return fill_key(key); });
    ssl_.reset(SSL_new(context));
    SSL_CTX_free(context);
    require(ssl_ != nullptr && SSL_set_fd(ssl_.get(), fd()) == 1 &&
                (is_receiver() ? SSL_accept : SSL_connect)(ssl_.get()) == 1,
            "the TLS handshake failed");
  }

  void run(std::span<Flow> flows) override { run_in_turn(*this, flows); }

  void send(const std::byte* data, std::size_t length) const {
    require(SSL_write_ex(ssl_.get(), data, length, &length) == 1, "the connection broke");
  }

  void receive(std::byte* data, std::size_t length) const {
    for (std::size_t done = 0, count = 0; done < length; done += count) {
      require(SSL_read_ex(ssl_.get(), data + done, length - done, &count) == 1,
              "the connection broke");
    }
  }

 private:
  static unsigned fill_key(unsigned char* key) {
    constexpr unsigned size = 32;
    std::memset(key, 1, size);
    return size;
  }

  std::unique_ptr<SSL, decltype(&SSL_free)> ssl_{nullptr, SSL_free};
};

std::unique_ptr<Contestant> make_bare(const Seat& seat, void* shared) {
  if (seat.setting == "memcpy") {
    return std::make_unique<Memcpy>();
  }
  if (seat.setting == "cache-line") {
    require(shared != MAP_FAILED, "cannot map shared memory");
    return std::make_unique<CacheLine>(seat, *static_cast<Mailbox*>(shared));
  }
  if (seat.setting == "tls") {
    return std::make_unique<Tls>(seat);
  }
  require(seat.setting == "tcp" || seat.setting == "unix", "unknown setting: " + seat.setting);
  return std::make_unique<Socket>(seat);
}

}  // namespace
}  // namespace compare

int main(int argc, char** argv) {
  void* shared = mmap(nullptr, sizeof(compare::Mailbox), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return compare::drive(
      argc, argv, [shared](const compare::Seat& seat) { return compare::make_bare(seat, shared); });
}
