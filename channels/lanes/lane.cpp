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

/// Each way, after which the other lanes and pipes get a turn.
constexpr std::size_t lane_bytes_per_turn = std::size_t{512} << 10;
/// For each system call, of what is sent or received only to keep count.
constexpr std::size_t filler_bytes = std::size_t{16} << 10;
/// A port that drops new connections is given up after about 3 s.
constexpr int syn_retries = 1;

}  // namespace

void Lane::watch(Fd socket) {
  socket_ = std::move(socket);
  set_socket_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
  watcher_.emplace(io_.loop().reactor(), socket_, [this](Events) { owner_.wake(); });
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

void Lane::adopt(Fd socket, const Token& answer) {
  answer_ = answer;
  watch(std::move(socket));
  stage_ = Stage::open;
  const iovec part{&answer_, sizeof answer_};
  if (count_of(send_parts(socket_, {&part, 1})) != part.iov_len && failure_.empty()) {
    failure_ = "a new lane would not take its answer";
  }
}

std::size_t Lane::count_of(ssize_t outcome) {
  if (outcome > 0) {
    return static_cast<std::size_t>(outcome);
  }
  if (outcome == 0 || (errno != EAGAIN && errno != EINTR)) {
    note_failure(outcome == 0 ? "the far end closed it" : describe_errno(errno));
  }
  return 0;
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
  if (!is_open() || ::getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0 ||
      ::ioctl(socket_.get(), SIOCOUTQ, &unacknowledged) != 0) {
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
    if (count_of(send_parts(socket_, {&part, 1})) != 0) {
      stage_ = Stage::awaiting_answer;
    }
    return;
  }
  const iovec part{reinterpret_cast<std::byte*>(&heard_) + received_, sizeof heard_ - received_};
  received_ += count_of(receive_parts(socket_, {&part, 1}, nullptr));
  if (received_ == sizeof heard_ && heard_ != answer_) {
    failure_ = "something other than the peer answered a lane";
  } else if (received_ == sizeof heard_) {
    stage_ = Stage::open;
  }
}

bool Lane::advance() {
  if (!has_socket() || !failure_.empty()) {
    return false;
  }
  if (!is_open()) {
    greet();
  }
  bool more = is_open() && send();
  more = (is_open() && failure_.empty() && receive()) || more;
  watcher_->watch({.read = stage_ == Stage::awaiting_answer || !expected.empty(),
                   .write = stage_ == Stage::dialling || (is_open() && can_send())});
  return more;
}

bool Lane::send() {
  for (std::size_t room = lane_bytes_per_turn; can_send();) {
    if (room == 0) {
      return true;
    }
    Owed& first = owed.front();
    static constexpr std::array<std::byte, filler_bytes> zeros{};
    const bool is_filler = first.next == nullptr;
    const iovec part{const_cast<std::byte*>(is_filler ? zeros.data() : first.next),
                     std::min({first.left, room, is_filler ? zeros.size() : room})};
    const std::size_t count = count_of(send_parts(socket_, {&part, 1}));
    first.next += is_filler ? 0 : count;
    first.left -= count;
    room -= count;
    if (count < part.iov_len) {
      break;
    }
    if (first.left == 0) {
      owner_.on_sent(first.handle);
      owed.pop();
    }
  }
  return false;
}

bool Lane::receive() {
  for (std::size_t room = lane_bytes_per_turn; !expected.empty();) {
    if (room == 0) {
      return true;
    }
    FetchRange& stripe = expected.front();
    std::array<std::byte, filler_bytes> bin;
    const bool is_filler = stripe.target().abandoned();
    const iovec part{is_filler ? bin.data() : stripe.data(),
                     std::min({stripe.length(), room, is_filler ? bin.size() : room})};
    const FetchRange received = stripe.take(count_of(receive_parts(socket_, {&part, 1}, nullptr)));
    room -= received.length();
    expected_bytes -= received.length();
    if (stripe.length() == 0) {
      expected.pop();
    }
    if (received.length() != 0) {
      owner_.on_received(received);
    }
    if (received.length() < part.iov_len) {
      break;
    }
  }
  return false;
}

}  // namespace tensorwire::detail
