#include "channels/lanes/lane.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <cerrno>

#include "platform/error.h"
#include "platform/socket.h"

namespace tensorwire::detail {
namespace {

/// A port that drops new connections is given up after about 3 s.
constexpr int syn_retries = 1;

}  // namespace

void Lane::watch(Fd connected) {
  pump_->socket.fd = std::move(connected);
  set_socket_option(socket(), IPPROTO_TCP, TCP_NODELAY, 1);
  watcher_.emplace(io_.loop().reactor(), socket(), [this](Events) { wake_(); });
  failure_ = watcher_->status().message();
}

void Lane::dial(const SocketAddress& address, const LaneOpening& opening, const Token& answer) {
  opening_ = opening;
  answer_ = answer;
  Fd socket = open_socket(address.family(), SOCK_STREAM);
  if (!socket || !set_socket_option(socket, IPPROTO_TCP, TCP_SYNCNT, syn_retries) ||
      (::connect(socket.get(), address.get(), address.length) != 0 && errno != EINPROGRESS)) {
    note_failure(describe_errno(errno));
  } else {
    watch(std::move(socket));
  }
  stage_ = Stage::dialling;
}

void Lane::adopt(Fd connected, const Token& answer) {
  answer_ = answer;
  watch(std::move(connected));
  stage_ = Stage::awaiting_answer;
  const iovec part{&answer_, sizeof answer_};
  if (count_of(send_parts(socket(), {&part, 1})) != part.iov_len && failure_.empty()) {
    failure_ = "a new lane would not take its answer";
  } else if (failure_.empty()) {
    secure(false);
  }
}

std::size_t Lane::count_of(ssize_t outcome) {
  if (outcome > 0) {
    return static_cast<std::size_t>(outcome);
  }
  if (outcome == 0 || (errno != EAGAIN && errno != EINTR)) {
    note_errno(outcome == 0 ? 0 : errno);
  }
  return 0;
}

void Lane::note_errno(int number) {
  note_failure(number == 0         ? "the far end closed it"
               : number == EBADMSG ? std::string(altered_in_transit)
                                   : describe_errno(number));
}

void Lane::note_failure(const std::string& why) {
  failure_ = is_open() ? "a lane broke: " + why
                       : "cannot open a lane (the listener must stay open, and its port must "
                         "always lead to the same process): " +
                             why;
}

// Not by TCP_USER_TIMEOUT, which also ends a connection whose live peer merely does not read.
bool Lane::inspect(Duration interval, int patience) {
  tcp_info info{};
  socklen_t size = sizeof info;
  int unacknowledged = 0;
  if (!is_open() || ::getsockopt(socket().get(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0 ||
      ::ioctl(socket().get(), SIOCOUTQ, &unacknowledged) != 0) {
    return false;
  }
  const bool silent = (info.tcpi_retransmits != 0 || info.tcpi_probes > 1) &&
                      std::chrono::milliseconds(info.tcpi_last_ack_recv) >= interval;
  silences_ = silent ? silences_ + 1 : 0;
  if (unacknowledged != 0 && info.tcpi_state == TCP_CLOSE) {
    note_failure("it was reset");
  } else if (patience != 0 && silences_ >= patience) {
    note_failure("nothing that was sent on it was acknowledged within the peer time-out");
  }
  return unacknowledged != 0;
}

void Lane::greet() {
  if (stage_ == Stage::dialling) {
    // Until the connection is made this finds no room, and afterwards room for all.
    const iovec part{&opening_, sizeof opening_};
    if (count_of(send_parts(socket(), {&part, 1})) != 0) {
      stage_ = Stage::awaiting_answer;
    }
    return;
  }
  const iovec part{reinterpret_cast<std::byte*>(&heard_) + received_, sizeof heard_ - received_};
  received_ += count_of(receive_parts(socket(), {&part, 1}, nullptr));
  if (received_ == sizeof heard_ && heard_ != answer_) {
    failure_ = "something other than the peer answered a lane";
  } else if (received_ == sizeof heard_) {
    secure(true);
  }
}

void Lane::secure(bool is_client) {
  if (!key_) {
    return open();
  }
  Result<std::unique_ptr<TlsSession>> session = TlsSession::make(socket(), is_client, *key_);
  if (!session) {
    return note_failure(session.status().message());
  }
  pump_->socket.tls = *std::move(session);
  stage_ = Stage::securing;
}

void Lane::open() {
  stage_ = Stage::open;
  int workers = *io_.options().workers;
  const auto bell = std::make_shared<Bell>();
  if (workers != 0 && bell->open() == 0 && pump_->hand_to(io_.shared<Workers>(workers), bell)) {
    bell_ = bell;
    watcher_.emplace(io_.loop().reactor(), bell_->fd(), [this](Events) {
      bell_->clear();
      wake_();
    });
    failure_ = watcher_->status().message();
    watcher_->watch({.read = true});
  }
}

bool Lane::advance() {
  if (!has_socket() || !failure_.empty()) {
    return false;
  }
  if (stage_ < Stage::securing) {
    greet();
  }
  if (stage_ == Stage::securing && count_of(pump_->socket.tls->shake()) != 0) {
    open();
  }
  const bool more = is_open() && bell_ == nullptr && pump_->step();
  if (const std::optional<int> number = pump_->failure()) {
    note_errno(*number);
  }
  if (bell_ == nullptr) {
    watcher_->watch(
        is_open() ? pump_->wanted()
                  : Events{.read = stage_ != Stage::dialling, .write = stage_ == Stage::dialling});
  }
  return more;
}

}  // namespace tensorwire::detail
