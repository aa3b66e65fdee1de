#include "tensorwire/context.h"

#include "core/pipe/listener_core.h"
#include "core/pipe/pipe_core.h"
#include "core/pipe/selector_core.h"
#include "core/pipe/submit.h"
#include "core/session/access.h"

namespace tensorwire {

Context::Context(ContextOptions options) : core_(detail::ContextCore::create(options)) {}

Context::Context(Context&& other) noexcept = default;

Context& Context::operator=(Context&& other) noexcept {
  if (this != &other) {
    const Context replaced(std::move(*this));
    core_ = std::move(other.core_);
  }
  return *this;
}

Context::~Context() {
  if (core_ != nullptr) {
    core_->release();
  }
}

Status Context::status() const {
  return core_ != nullptr ? core_->status() : detail::empty_handle("Context");
}

Result<Listener> Context::listen(std::string_view address) try {
  if (Status usable = status(); !usable) {
    return usable;
  }
  const Result<detail::Address> parsed = detail::parse_address(address);
  if (!parsed) {
    return parsed.status();
  }
  Result<detail::ListeningSocket> socket = detail::ListeningSocket::open(*parsed);
  if (!socket) {
    return socket.status();
  }
  auto listener =
      std::make_unique<detail::ListenerCore>(*core_, std::move(*socket), !parsed->path.empty());
  auto opening = detail::make_task([core = listener.get()] { core->open(); });
  auto handle = std::make_shared<detail::ListenerHandle>(core_, std::move(listener));
  core_->driver().submit(std::move(opening));
  return detail::Access::listener(std::move(handle));
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

Pipe Context::connect(std::string_view address, const CallOptions& options) {
  if (core_ == nullptr || core_->inherited()) {
    return {};
  }
  auto pipe = std::make_unique<detail::PipeCore>(*core_, std::string(address), true);
  auto dialling = detail::make_task([core = pipe.get(), options] { core->dial(options); });
  auto handle = std::make_shared<detail::PipeHandle>(core_, std::move(pipe));
  core_->driver().submit(std::move(dialling));
  return detail::Access::pipe(std::move(handle));
}

Result<Selector> Context::selector() try {
  if (Status usable = status(); !usable) {
    return usable;
  }
  auto selector = std::make_unique<detail::SelectorCore>(*core_);
  auto opening = detail::make_task([core = selector.get()] { core->open(); });
  auto handle = std::make_shared<detail::SelectorHandle>(core_, std::move(selector));
  core_->driver().submit(std::move(opening));
  return detail::Access::selector(std::move(handle));
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

Result<std::size_t> Context::poll(Deadline deadline) {
  if (core_ == nullptr || core_->inherited()) {
    return status();
  }
  if (core_->settings().mode != Mode::poll) {
    return Status(Code::invalid_argument, "poll needs a context that was made with Mode::poll");
  }
  if (detail::Loop::in_callback() != nullptr) {
    return Status(Code::invalid_argument, "poll cannot be called inside a callback");
  }
  // A callback may destroy this context.
  const std::shared_ptr<detail::ContextCore> core = core_;
  // A context that cannot be used still owes callbacks, but there is nothing to wait for.
  const std::size_t callbacks =
      core->driver().poll(core->settings().status ? deadline.time() : detail::TimePoint());
  if (Status usable = callbacks == 0 ? core->status() : Status(); !usable) {
    return usable;
  }
  return callbacks;
}

Result<int> Context::poll_fd() try {
  if (Status usable = status(); !usable) {
    return usable;
  }
  if (core_->settings().mode != Mode::poll) {
    return Status(Code::invalid_argument, "poll_fd needs a context that was made with Mode::poll");
  }
  return core_->driver().open_poll_fd();
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

std::vector<Path> Context::paths() const {
  std::vector<Path> paths;
  if (core_ == nullptr) {
    return paths;
  }
  for (const auto& [type, refusal, named] : core_->settings().paths) {
    if (detail::is_listed(type->role)) {
      paths.push_back({
          .name = std::string(type->name),
          .kind =
              type->role == detail::PathRole::transport ? PathKind::transport : PathKind::channel,
          .active = refusal.empty(),
          .reason = refusal,
      });
    }
  }
  return paths;
}

std::vector<RdmaPort> Context::rdma_ports() const {
  return core_ != nullptr ? detail::list_rdma_ports(core_->settings().options.rdma)
                          : std::vector<RdmaPort>();
}

void Context::close() {
  if (const std::shared_ptr<detail::ContextCore> core = core_) {
    core->close();
  }
}

}  // namespace tensorwire
