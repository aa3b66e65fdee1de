#include "core/pipe/listener_core.h"

#include <cerrno>

#include "core/pipe/pipe_core.h"
#include "core/session/access.h"

namespace tensorwire::detail {
namespace {

/// Past this many pipes that nobody has accepted, new connections wait in the kernel.
constexpr std::size_t max_unaccepted = 4096;
/// Connections that have not greeted and proved themselves. Past this many, the oldest must go.
constexpr std::size_t max_strangers = 256;
/// So that a flood of connections leaves turns for the pipes.
constexpr int accepts_per_event = 32;
/// How long to leave the socket alone when descriptors or memory have run out.
constexpr Duration pause_time = std::chrono::milliseconds(50);

}  // namespace

ListenerCore::ListenerCore(ContextCore& context, ListeningSocket socket, bool is_unix)
    : Selectable(context, false),
      socket_(std::move(socket)),
      is_unix_(is_unix),
      name_(escape(address())) {}

void ListenerCore::open() noexcept {
  Status status = context().enrol(*this);
  if (status) {
    status = unless_out_of_memory([this] {
      watcher_.emplace(loop_.reactor(), socket_.fd(), [this](Events) { accept_connections(); });
      return watcher_->status();
    });
  }
  if (!status) {
    failure_ = status.code() == Code::closed ? Status() : status;
    return shut_down(never);
  }
  update_watcher();
  if (socket_.is_public() && !context().settings().key) {
    context().warn_of_open_port(address());
  }
}

void ListenerCore::update_watcher() noexcept {
  if (watcher_) {
    watcher_->watch(
        {.read = resume_at_ == never && greeting_.size() + connected_.size() < max_unaccepted});
  }
}

void ListenerCore::accept_connections() noexcept {
  try {
    for (int count = 0; count < accepts_per_event && resume_at_ == never && !closed_; ++count) {
      if (strangers_.size() == max_strangers && !drop_oldest_stranger()) {
        resume_at_ = Clock::now() + pause_time;
        break;
      }
      strangers_.reserve(max_strangers);
      SocketAddress from;
      Fd socket = accept_socket(socket_.fd(), from);
      if (socket) {
        auto pipe =
            std::make_unique<PipeCore>(context(), is_unix_ ? address() : to_string(from), false);
        greeting_.insert(pipe.get());
        strangers_.emplace_back(pipe.get(), Clock::now());
        pipe.release()->adopt(*this, std::move(socket), is_unix_);
      } else if (errno == EAGAIN) {
        break;
      } else if (errno != ECONNABORTED && errno != EINTR) {
        pause(errno);
        // Their descriptors may be what is lacking.
        while (drop_oldest_stranger()) {
        }
      }
    }
  } catch (const std::bad_alloc&) {
    resume_at_ = Clock::now() + pause_time;
  }
  scan_at(resume_at_);
  update_watcher();
}

bool ListenerCore::drop_oldest_stranger() noexcept {
  if (strangers_.empty() || Clock::now() - strangers_.front().second < stranger_grace) {
    return false;
  }
  strangers_.front().first->abort(
      Code::timed_out,
      "the listener gave up waiting for the handshake, since newer connections needed the place");
  return true;
}

void ListenerCore::on_admitted(PipeCore& pipe) noexcept {
  std::erase_if(strangers_, [&](const auto& stranger) { return stranger.first == &pipe; });
}

void ListenerCore::pause(int number) {
  resume_at_ = Clock::now() + pause_time;
  // EINVAL means that another thread has stopped the socket, and `shut_down` is on its way.
  if (number != EINVAL && !std::exchange(warned_, true)) {
    context().log(LogLevel::warning, fmt::format("listener on {}: new connections must wait: {}",
                                                 name_, describe_errno(number)));
  }
}

void ListenerCore::on_connected(PipeCore& pipe) {
  connected_.push_back(&pipe);
  greeting_.erase(&pipe);
  match();
  tell_selectors();
}

void ListenerCore::on_failed(PipeCore& pipe) noexcept {
  on_admitted(pipe);
  greeting_.erase(&pipe);
  update_watcher();
}

void ListenerCore::match() noexcept {
  while (!connected_.empty() && !accepts_.empty()) {
    Request& accept = *accepts_.pop();
    try {
      accept.pipe = Access::pipe(
          std::make_shared<PipeHandle>(context().shared_from_this(), *connected_.front()));
      connected_.pop_front();
    } catch (const std::bad_alloc&) {
      accept.status = out_of_memory();
    }
    end_request(accept);
  }
  update_watcher();
}

void ListenerCore::begin(Request& request) noexcept {
  if (!request.status.ok()) {
    end_request(request);
  } else if (!failure_.ok()) {
    request.status = failure_;
    end_request(request);
  } else if (closed_ || request.stop.stop_requested()) {
    refuse(request, closed_ ? Code::closed : Code::cancelled);
  } else {
    accepts_.push(request);
    match();
  }
}

void ListenerCore::refuse(Request& accept, Code code) noexcept {
  accepts_.remove(accept);
  accept.status = code == Code::closed ? error(code, "listener on {}: it was closed", name_)
                                       : error(code, "listener on {}: {}", name_,
                                               expiry_of(accept.kind, code).message());
  end_request(accept);
}

void ListenerCore::check_times(TimerScan& scan) noexcept {
  if (scan.passed(resume_at_)) {
    resume_at_ = never;
    update_watcher();
  }
}

void ListenerCore::callback_threw(OpKind kind, std::string_view what) noexcept {
  const Status failure =
      error(Code::callback_failed, "listener on {}: the callback of {} threw: {}", name_,
            name_of(kind), what);
  context().log(LogLevel::error, failure.message());
}

void ListenerCore::stop_listening() noexcept {
  const std::lock_guard lock(socket_mutex_);
  socket_.stop();
}

void ListenerCore::shut_down(TimePoint /*deadline*/) noexcept {
  if (std::exchange(closed_, true)) {
    return;
  }
  watcher_.reset();
  {
    const std::lock_guard lock(socket_mutex_);
    socket_.close();
  }
  while (Request* accept = accepts_.pop()) {
    refuse(*accept, Code::closed);
  }
  for (PipeCore* pipe : greeting_) {
    pipe->orphan();
  }
  for (PipeCore* pipe : connected_) {
    pipe->orphan();
  }
  greeting_.clear();
  strangers_.clear();
  connected_.clear();
  tell_selectors();
  note_finished();
}

}  // namespace tensorwire::detail
