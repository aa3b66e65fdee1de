#include "core/pipe/dialer.h"

#include <algorithm>
#include <cerrno>

#include "core/pipe/context_core.h"
#include "platform/interfaces.h"
#include "platform/socket.h"
#include "platform/thread.h"

namespace tensorwire::detail {
namespace {

using namespace std::chrono_literals;

/// Pauses between rounds double within these: quick for a server that is starting, and light on
/// one that a thousand workers wait for.
constexpr Duration first_pause = 5ms;
constexpr Duration longest_pause = 500ms;
/// A silent address gives way to the next after this, which allows for one lost SYN.
constexpr Duration patience = 2s;
constexpr Duration longest_hello_patience = 1min;

bool is_connected(const Fd& socket) {
  SocketAddress peer;
  return ::getpeername(socket.get(), peer.get(), &peer.length) == 0;
}

/// Dialling a free local port can, by chance, connect a socket to itself.
bool is_connected_to_itself(const Fd& socket) {
  const TcpEnd own = own_end(socket);
  return own.port != 0 && own == peer_end(socket);
}

/// An address that this host has too, as every host has Docker's bridge, leads back here. In a list
/// of another host's addresses it is the least likely to be the peer, so it goes last.
void put_own_addresses_last(std::vector<Address>& targets) {
  if (targets.size() > 1) {
    std::stable_partition(targets.begin(), targets.end(), [](const Address& target) {
      const std::optional<SocketAddress> literal = resolve_literal(target);
      return !literal || !is_own_address(*literal);
    });
  }
}

}  // namespace

Dialer::Dialer(ContextCore& context, std::vector<Address> targets, bool persistent,
               std::function<void(Result<Fd>)> on_done)
    : context_(context),
      targets_(std::move(targets)),
      persistent_(persistent),
      on_done_(std::move(on_done)),
      self_(std::make_shared<Dialer*>(this)),
      failures_(targets_.size()),
      pause_(first_pause),
      hello_patience_(patience),
      timer_(context.loop().reactor(), [this] { guarded([this] { on_timer(); }); }) {
  put_own_addresses_last(targets_);
}

Dialer::~Dialer() { *self_ = nullptr; }

template <typename Step>
void Dialer::guarded(Step step) noexcept {
  try {
    step();
  } catch (const std::bad_alloc&) {
    finish(out_of_memory());
  }
}

void Dialer::start() noexcept {
  guarded([this] { begin_round(); });
}

TimePoint Dialer::hello_deadline() const noexcept {
  return is_alone() ? never : Clock::now() + hello_patience_;
}

void Dialer::reject(const Status& why) noexcept {
  guarded([&] {
    greeting_ = false;
    met_silence_ = met_silence_ || why.code() == Code::unreachable;
    // In poll mode, this end may have been away since it dialled.
    const bool was_late =
        why.code() == Code::peer_lost && Clock::now() - dialled_at_ >= stranger_grace;
    note_failure(error(why.code(), "{}: {}{}", escape(to_string(address())), why.message(),
                       was_late ? " (a busy listener gives up waiting after a second)" : ""));
    dialled_twice_ = was_late && !dialled_twice_;
    next_ -= dialled_twice_ ? 1 : 0;
    try_next();
  });
}

Status Dialer::give_up() {
  if (greeting_) {
    note_failure(error(Code::unreachable, "{}: the peer did not finish the handshake",
                       escape(to_string(address()))));
  } else if (socket_) {
    failures_.note_if_new(
        next_target_ - 1, to_string(address()),
        error(Code::unreachable, "{}: it did not answer", escape(to_string(address()))));
  }
  return error(failures_.code(Code::timed_out), "connect timed out: {}",
               failures_.empty() ? "its name was still being looked up" : failures_.text());
}

void Dialer::begin_round() {
  if (std::exchange(met_silence_, false)) {
    hello_patience_ = std::min(2 * hello_patience_, longest_hello_patience);
  }
  next_target_ = 0;
  look_up_next();
}

void Dialer::look_up_next() {
  while (next_target_ < targets_.size() && failures_.rules_out(next_target_)) {
    ++next_target_;
  }
  if (next_target_ == targets_.size()) {
    end_round();
    return;
  }
  const Address& target = targets_[next_target_++];
  if (const std::optional<SocketAddress> literal = resolve_literal(target)) {
    on_resolved(std::vector{*literal});
    return;
  }
  // The way back is made here, where having no memory for it can be reported.
  const auto found = std::make_shared<Result<std::vector<SocketAddress>>>(out_of_memory());
  std::unique_ptr<Task> report = make_task([self = self_, found] {
    if (Dialer* dialer = *self) {
      dialer->guarded([&] { dialer->on_resolved(std::move(*found)); });
    }
  });
  // Not on libuv's thread pool: a lookup there cannot be abandoned, and would hold up shutdown.
  const bool started =
      start_detached("tensorwire-dns", [address = target, found, report = std::move(report),
                                        weak = context_.weak_from_this()]() mutable {
        *found = unless_out_of_memory([&] { return resolve(address); });
        if (const std::shared_ptr<ContextCore> context = weak.lock()) {
          context->driver().post(*report.release());
        }
      });
  if (!started) {
    on_resolved(no_thread("to look a name up"));
  }
}

void Dialer::on_resolved(Result<std::vector<SocketAddress>> addresses) {
  if (!addresses) {
    failures_.note(next_target_ - 1, {}, addresses.status());
    look_up_next();
    return;
  }
  failures_.forget(next_target_ - 1, {});
  addresses_ = std::move(*addresses);
  next_ = 0;
  try_next();
}

void Dialer::try_next() {
  watcher_.reset();
  while (next_++ < addresses_.size()) {
    dialled_at_ = Clock::now();
    socket_ = open_socket(address().family(), SOCK_STREAM);
    if (!socket_ || (::connect(socket_.get(), address().get(), address().length) != 0 &&
                     errno != EINPROGRESS)) {
      note_failure(connect_error(address(), errno));
      continue;
    }
    watcher_.emplace(context_.loop().reactor(), socket_,
                     [this](Events) { guarded([this] { on_writable(); }); });
    if (!watcher_->status()) {
      note_failure(watcher_->status());
      continue;
    }
    watcher_->watch({.write = true});
    const bool is_last = next_ == addresses_.size() && next_target_ == targets_.size();
    // A lone address is left to the kernel's own retries.
    timer_.set(is_alone() || (is_last && !persistent_ && !met_silence_) ? never
                                                                        : dialled_at_ + patience);
    return;
  }
  socket_ = Fd();
  timer_.set(never);
  look_up_next();
}

void Dialer::on_writable() {
  int number = 0;
  socklen_t length = sizeof number;
  if (::getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &number, &length) != 0) {
    number = errno;
  }
  if (number == 0 && !is_connected_to_itself(socket_)) {
    watcher_.reset();
    greeting_ = true;
    finish(std::move(socket_));
    return;
  }
  note_failure(connect_error(address(), number != 0 ? number : ECONNREFUSED));
  try_next();
}

void Dialer::on_timer() {
  if (!socket_) {
    begin_round();
  } else if (is_connected(socket_)) {
    on_writable();  // In time, but the loop has been away.
  } else {
    note_failure(connect_error(address(), ETIMEDOUT));
    try_next();
  }
}

void Dialer::note_failure(const Status& status) {
  failures_.note(next_target_ - 1, to_string(address()), status);
}

void Dialer::end_round() {
  // What stayed silent may be the peer, busy for now. The pipe's deadline bounds this.
  if (met_silence_ || (persistent_ && !failures_.rules_out_all())) {
    timer_.set(Clock::now() + pause_);
    pause_ = std::min(2 * pause_, longest_pause);
    return;
  }
  const bool hung_up = targets_.size() == 1 && failures_.has(Code::peer_lost);
  finish(error(failures_.code(hung_up ? Code::peer_lost : Code::unreachable), "cannot connect: {}",
               failures_.text()));
}

void Dialer::finish(Result<Fd> result) {
  timer_.set(never);
  // A copy, since the call may destroy this. It is small enough to need no allocation.
  const auto on_done = on_done_;
  on_done(std::move(result));
}

}  // namespace tensorwire::detail
