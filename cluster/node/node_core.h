#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "cluster/base/timed.h"
#include "cluster/node/greeting.h"
#include "tensorwire/context.h"

namespace tensorwire::cluster {

/// What a node's peers can ask for: a group, or a pipe by name.
class Service : public Timed {
 public:
  using Timed::Timed;

  /// Must send an `Answer`. The greeting's proof has not been checked.
  virtual void on_greeting(const Greeting& greeting, const Pipe& pipe) = 0;
  virtual void close(const Status& why) = 0;

 private:
  void on_context_closed() final { close({Code::closed, "its context has been closed"}); }
};

/// A listener, and the services to which it hands its pipes. Unless marked, its functions are for
/// the executor's tasks.
class NodeCore : public std::enable_shared_from_this<NodeCore> {
 public:
  /// From any thread. It accepts nothing until `start`.
  static Result<std::shared_ptr<NodeCore>> open(Context& context, const std::string& name,
                                                std::string_view listen);
  NodeCore(Executor executor, Listener listener, std::string name);

  // From any thread.

  [[nodiscard]] const Executor& executor() const noexcept { return executor_; }
  [[nodiscard]] const Listener& listener() const noexcept { return listener_; }
  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] const std::string& address() const noexcept { return address_; }

  void start() { accept(); }
  /// If the node is closed, so is the service.
  void add(const Key& id, const std::shared_ptr<Service>& service);
  /// Peers that ask for it are refused from now on.
  void remove(const Key& id);
  void close(const Status& why);

 private:
  void accept();
  void await_greeting(const Pipe& pipe);
  void route(const Descriptor& message, const Pipe& pipe);

  const Executor executor_;
  const Listener listener_;
  const std::string name_;
  const std::string address_;
  std::map<Key, std::shared_ptr<Service>> services_;
  std::set<Key> removed_;
  /// Pipes that have been accepted, and have not greeted.
  std::size_t silent_ = 0;
  bool accepting_ = false;
  Status closed_;
};

/// Closes the node when the last of its users has gone.
class NodeOwner {
 public:
  explicit NodeOwner(std::shared_ptr<NodeCore> core) noexcept : core_(std::move(core)) {}
  NodeOwner(const NodeOwner&) = delete;
  NodeOwner& operator=(const NodeOwner&) = delete;
  /// The node sees its listener close, so this needs no memory.
  ~NodeOwner() { core_->listener().close(); }

  [[nodiscard]] const std::shared_ptr<NodeCore>& core() const noexcept { return core_; }

 private:
  const std::shared_ptr<NodeCore> core_;
};

}  // namespace tensorwire::cluster
