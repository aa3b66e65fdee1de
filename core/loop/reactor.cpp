#include "core/loop/reactor.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <uv.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <utility>

#include "platform/error.h"

namespace tensorwire::detail {
namespace {

/// More descriptors than any libuv opens for its first loop.
constexpr std::size_t descriptors_needed = 8;

/// libuv needs a closed handle's memory until its next run.
template <typename State>
void close_and_delete(State* state) {
  uv_close(reinterpret_cast<uv_handle_t*>(&state->handle),
           [](uv_handle_t* handle) { delete static_cast<State*>(handle->data); });
}

}  // namespace

struct Reactor::State {
  uv_loop_t loop;
  // With no active handle, libuv asks not to be slept on.
  uv_prepare_t keep_alive;
  /// Of the table in which libuv finds a watcher by its descriptor.
  std::size_t table_size = 0;
};

Reactor::Reactor() = default;

Status Reactor::open() {
  // libuv aborts when it closes a descriptor below 3, and opens some again after each fork. So any
  // closed standard stream is filled for good.
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; ++stream) {
    if (::fcntl(stream, F_GETFD) < 0) {
      ::open("/dev/null", O_RDWR);
    }
  }
  // It also aborts if its first loop cannot make a pipe, so prove that there is room.
  {
    std::array<Fd, descriptors_needed> probes;
    for (Fd& probe : probes) {
      probe = Fd(::eventfd(0, EFD_CLOEXEC));
      if (!probe) {
        return os_error(Code::resource_exhausted, "cannot make an event loop", errno);
      }
    }
  }
  auto state = std::make_unique<State>();
  if (const int failure = uv_loop_init(&state->loop); failure != 0) {
    return os_error(Code::resource_exhausted, "cannot make an event loop", -failure);
  }
  uv_prepare_init(&state->loop, &state->keep_alive);
  uv_prepare_start(&state->keep_alive, [](uv_prepare_t*) {});
  state_ = std::move(state);
  ++changes_;
  return {};
}

Reactor::~Reactor() {
  if (state_ != nullptr) {
    uv_close(reinterpret_cast<uv_handle_t*>(&state_->keep_alive), nullptr);
    uv_run(&state_->loop, UV_RUN_NOWAIT);
    uv_loop_close(&state_->loop);
  }
}

void Reactor::run() noexcept {
  applied_ = changes_;
  if (state_ != nullptr) {
    uv_run(&state_->loop, UV_RUN_NOWAIT);
  }
}

int Reactor::fd() const noexcept { return state_ != nullptr ? uv_backend_fd(&state_->loop) : -1; }

TimePoint Reactor::next_timer() const noexcept {
  if (state_ == nullptr) {
    return never;
  }
  uv_update_time(&state_->loop);
  const int milliseconds = uv_backend_timeout(&state_->loop);
  return milliseconds < 0 ? never : Clock::now() + std::chrono::milliseconds(milliseconds);
}

struct Watcher::State {
  uv_poll_t handle{};
  std::function<void(Events)> on_ready;
  Events wanted;
};

Watcher::Watcher(Reactor& reactor, int fd, std::function<void(Events)> on_ready)
    : reactor_(reactor), fd_(fd) {
  auto state = std::make_unique<State>();
  state->on_ready = std::move(on_ready);
  const std::size_t table_size = std::bit_ceil(static_cast<std::size_t>(fd) + 3);
  const bool table_grows = table_size > reactor.state_->table_size;
  if (table_grows) {
    // libuv aborts if its table of descriptors cannot grow, so prove that there is room.
    void* volatile room = ::operator new(table_size * sizeof(void*));
    ::operator delete(room);
  }
  if (const int failure = uv_poll_init(&reactor.state_->loop, &state->handle, fd)) {
    status_ = os_error(Code::resource_exhausted, "cannot watch a socket", -failure);
    return;
  }
  state_ = state.release();
  state_->handle.data = state_;
  if (table_grows) {
    reactor.state_->table_size = table_size;
    watch({.read = true});
    watch({});
  }
}

Watcher::~Watcher() {
  if (state_ != nullptr) {
    close_and_delete(state_);
    // libuv 1.45 to 1.48 may put this off until the descriptor has closed. If a forked child holds
    // it too, it would then stay in the set, and wake every sleep.
    ::epoll_ctl(reactor_.fd(), EPOLL_CTL_DEL, fd_, nullptr);
    ++reactor_.changes_;
  }
}

void Watcher::watch(Events wanted) noexcept {
  if (state_ == nullptr || wanted == state_->wanted) {
    return;
  }
  state_->wanted = wanted;
  ++reactor_.changes_;
  const int mask = (wanted.read ? UV_READABLE : 0) | (wanted.write ? UV_WRITABLE : 0);
  if (mask == 0) {
    uv_poll_stop(&state_->handle);
    return;
  }
  uv_poll_start(&state_->handle, mask, [](uv_poll_t* handle, int status, int events) {
    auto* state = static_cast<State*>(handle->data);
    if (status < 0) {
      uv_poll_stop(handle);
      state->wanted = {};
      state->on_ready({.read = true, .write = true, .broken = true});
    } else {
      state->on_ready({.read = (events & UV_READABLE) != 0, .write = (events & UV_WRITABLE) != 0});
    }
  });
}

struct Timer::State {
  uv_timer_t handle{};
  std::function<void()> on_due;
};

Timer::Timer(Reactor& reactor, std::function<void()> on_due) : reactor_(reactor) {
  if (reactor.state_ != nullptr) {
    state_ = new State{.on_due = std::move(on_due)};
    uv_timer_init(&reactor.state_->loop, &state_->handle);
    state_->handle.data = state_;
  }
}

Timer::~Timer() {
  if (state_ != nullptr) {
    close_and_delete(state_);
    ++reactor_.changes_;
  }
}

void Timer::set(TimePoint time) noexcept {
  if (state_ == nullptr) {
    return;
  }
  if (time == never) {
    uv_timer_stop(&state_->handle);
    return;
  }
  ++reactor_.changes_;
  uv_update_time(state_->handle.loop);
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(time - Clock::now());
  // Some releases of libuv never leave a timer that restarts itself with no delay.
  uv_timer_start(
      &state_->handle, [](uv_timer_t* handle) { static_cast<State*>(handle->data)->on_due(); },
      static_cast<std::uint64_t>(std::max<std::int64_t>(left.count(), 1)), 0);
}

}  // namespace tensorwire::detail
