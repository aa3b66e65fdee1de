#include "metrics_server.h"

#include <fmt/format.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <memory>

#include "threads.h"

namespace tensorwire::perf {
namespace {

/// All that one client gets. The others wait meanwhile.
constexpr std::chrono::milliseconds client_time(500);
constexpr std::size_t max_request_bytes = 8192;

}  // namespace

MetricsServer::MetricsServer(const Context& context, const std::string& address)
    : context_(context) {
  const std::size_t colon = address.rfind(':');
  const std::string host = address.substr(0, colon);
  const std::string port = colon != std::string::npos ? address.substr(colon + 1) : "";
  if (host.empty() || port.empty() || port.size() > 5 ||
      port.find_first_not_of("0123456789") != std::string::npos || std::stoi(port) > UINT16_MAX) {
    throw UsageError(fmt::format("--metrics: '{}' is not HOST:PORT", escape(address)));
  }
  const std::string name = host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
  addrinfo hints{};
  hints.ai_flags = AI_PASSIVE;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int code =
          ::getaddrinfo(name == "*" ? nullptr : name.c_str(), port.c_str(), &hints, &found)) {
    throw Failure(fmt::format("--metrics: {}: {}", escape(address), ::gai_strerror(code)));
  }
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owned(found, ::freeaddrinfo);
  const int on = 1;
  socket_ = ::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (socket_ < 0 || ::setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket_, found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(socket_, SOMAXCONN) != 0 ||
      ::getsockname(socket_, found->ai_addr, &found->ai_addrlen) != 0) {
    throw Failure(fmt::format("--metrics: cannot listen on {}: {}", escape(address),
                              std::generic_category().message(errno)));
  }
  // The port lies at the same place in both families.
  url_ = fmt::format("http://{}:{}/metrics", host,
                     ntohs(reinterpret_cast<sockaddr_in*>(found->ai_addr)->sin_port));
  thread_ = start_thread([this](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (const int client = ::accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
          client >= 0) {
        answer(client);
        ::close(client);
      } else {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    }
  });
}

MetricsServer::~MetricsServer() {
  thread_.request_stop();
  ::shutdown(socket_, SHUT_RDWR);
  thread_.join();
  ::close(socket_);
}

void MetricsServer::answer(int client) const try {
  const auto deadline = std::chrono::steady_clock::now() + client_time;
  const auto is_ready = [&](short events) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    pollfd watched{client, events, 0};
    return left.count() > 0 && ::poll(&watched, 1, static_cast<int>(left.count())) == 1;
  };
  std::string request;
  while (request.find("\r\n\r\n") == std::string::npos) {
    std::array<char, 1024> chunk{};
    const ssize_t count = is_ready(POLLIN) ? ::recv(client, chunk.data(), chunk.size(), 0) : -1;
    if (count <= 0 || request.size() > max_request_bytes) {
      return;
    }
    request.append(chunk.data(), static_cast<std::size_t>(count));
  }
  const bool is_known =
      request.starts_with("GET /metrics ") || request.starts_with("GET /metrics?");
  const std::string body = is_known ? context_.metrics() : "there is only GET /metrics\n";
  const std::string response = fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
      "Content-Length: {}\r\nConnection: close\r\n\r\n{}",
      is_known ? "200 OK" : "404 Not Found", body.size(), body);
  for (std::string_view rest = response; !rest.empty() && is_ready(POLLOUT);) {
    const ssize_t count = ::send(client, rest.data(), rest.size(), MSG_NOSIGNAL);
    rest.remove_prefix(count > 0 ? static_cast<std::size_t>(count) : rest.size());
  }
} catch (const std::bad_alloc&) {
  return;  // That client gets no answer.
}

}  // namespace tensorwire::perf
