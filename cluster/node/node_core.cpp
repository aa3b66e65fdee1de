#include "cluster/node/node_core.h"

#include "cluster/base/errors.h"

namespace tensorwire::cluster {
namespace {

/// A node greets as soon as it has connected, so this is as long as a handshake may take.
constexpr std::chrono::seconds greeting_time(30);
/// Past this, further pipes wait in the listener.
constexpr std::size_t max_silent_pipes = 1024;
/// After an accept that found no memory or descriptors.
constexpr std::chrono::milliseconds accept_pause(100);

/// As many of them as a greeting holds.
std::string join_addresses(const Listener& listener) {
  std::string joined;
  for (const std::string& address : listener.addresses()) {
    if (joined.size() + 1 + address.size() <= max_address_bytes) {
      joined += (joined.empty() ? "" : ",") + address;
    }
  }
  return joined;
}

}  // namespace

Result<std::shared_ptr<NodeCore>> NodeCore::open(Context& context, const std::string& name,
                                                 std::string_view listen) {
  if (name.size() > max_name_bytes) {
    return mistake("the name has {} bytes, and the limit is {}", name.size(), max_name_bytes);
  }
  Result<Executor> executor = context.executor();
  Result<Listener> listener = executor ? context.listen(listen) : executor.status();
  if (!listener) {
    return listener.status();
  }
  return std::make_shared<NodeCore>(*std::move(executor), *std::move(listener),
                                    name.empty() ? context.name() : name);
}

NodeCore::NodeCore(Executor executor, Listener listener, std::string name)
    : executor_(std::move(executor)),
      listener_(std::move(listener)),
      name_(std::move(name)),
      address_(join_addresses(listener_)) {}

void NodeCore::accept() {
  if (accepting_ || !closed_.ok() || silent_ >= max_silent_pipes) {
    return;
  }
  listener_.accept([self = shared_from_this()](const Result<Pipe>& pipe) {
    self->accepting_ = false;
    if (pipe) {
      self->await_greeting(*pipe);
      self->accept();
    } else if (pipe.status().code() == Code::resource_exhausted) {
      self->executor_.post([self](const Status&) { self->accept(); }, {accept_pause});
    } else {
      self->close({Code::closed, "its node or its context has been closed"});
    }
  });
  accepting_ = true;
}

void NodeCore::await_greeting(const Pipe& pipe) {
  pipe.read_into({},
                 [self = shared_from_this(), pipe](const Result<Descriptor>& message) {
                   --self->silent_;
                   message ? self->route(*message, pipe) : pipe.abort();
                   self->accept();
                 },
                 {greeting_time});
  ++silent_;
}

void NodeCore::route(const Descriptor& message, const Pipe& pipe) {
  const std::optional<Greeting> greeting = Greeting::decode(message);
  if (!greeting || !closed_.ok()) {
    pipe.abort();
  } else if (const auto found = services_.find(greeting->service); found != services_.end()) {
    std::shared_ptr(found->second)->on_greeting(*greeting, pipe);
  } else if (removed_.contains(greeting->service)) {
    Answer{.verdict = Answer::Verdict::refused, .detail = "it has closed the group"}.send(pipe);
  } else {
    Answer{.verdict = Answer::Verdict::later, .detail = "it has no such service"}.send(pipe);
  }
}

void NodeCore::add(const Key& id, const std::shared_ptr<Service>& service) {
  if (closed_.ok()) {
    services_.emplace(id, service);
  } else {
    service->close(closed_);
  }
}

void NodeCore::remove(const Key& id) {
  if (services_.erase(id) != 0) {
    removed_.insert(id);
  }
}

void NodeCore::close(const Status& why) {
  closed_ = why;
  listener_.close();
  for (const auto& [id, service] : std::exchange(services_, {})) {
    service->close(why);
  }
}

}  // namespace tensorwire::cluster
