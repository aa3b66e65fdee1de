#include "tensorwire/context.h"

#include <functional>

#include "core/pipe/executor_core.h"
#include "core/pipe/listener_core.h"
#include "core/pipe/pipe_core.h"
#include "core/pipe/selector_core.h"
#include "core/pipe/submit.h"
#include "core/session/access.h"

namespace tensorwire {

namespace {

/// Gives a new endpoint its handle, and has the loop call `open(endpoint)`. All that can throw
/// comes before the handle owns it.
template <typename Handle, typename Core, typename Open>
std::shared_ptr<Handle> launch(const std::shared_ptr<detail::ContextCore>& context,
                               std::unique_ptr<Core> core, Open open) {
  auto opening = detail::make_task([endpoint = core.get(), open] { std::invoke(open, *endpoint); });
  auto handle = std::make_shared<Handle>(context, std::move(core));
  context->driver().submit(std::move(opening));
  return handle;
}

}  // namespace

Pipe detail::dial(const std::shared_ptr<ContextCore>& context, std::string_view address,
                  const CallOptions& options) {
  auto pipe = std::make_unique<PipeCore>(*context, std::string(address), true);
  return Access::pipe(launch<PipeHandle>(context, std::move(pipe),
                                         [options](PipeCore& core) { core.dial(options); }));
}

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

std::string Context::name() const { return core_ != nullptr ? core_->settings().name : ""; }

bool Context::has_secret() const noexcept { return core_ != nullptr && core_->settings().key; }

std::string Context::metrics() const {
  return core_ != nullptr && !core_->inherited() ? core_->render_metrics(paths()) : "";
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
  return detail::Access::listener(
      launch<detail::ListenerHandle>(core_, std::move(listener), &detail::ListenerCore::open));
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

Pipe Context::connect(std::string_view address, const CallOptions& options) {
  return core_ == nullptr || core_->inherited() ? Pipe() : detail::dial(core_, address, options);
}

Result<Executor> Context::executor() try {
  if (Status usable = status(); !usable) {
    return usable;
  }
  auto executor = std::make_unique<detail::ExecutorCore>(*core_);
  return detail::Access::executor(
      launch<detail::ExecutorHandle>(core_, std::move(executor), &detail::ExecutorCore::open));
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

Result<Selector> Context::selector() try {
  if (Status usable = status(); !usable) {
    return usable;
  }
  auto selector = std::make_unique<detail::SelectorCore>(*core_);
  return detail::Access::selector(
      launch<detail::SelectorHandle>(core_, std::move(selector), &detail::SelectorCore::open));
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
  if (callbacks != 0) {
    return callbacks;
  }
  const Status usable = core->status();
  return usable ? Result(callbacks) : usable;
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
