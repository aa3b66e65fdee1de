#pragma once

#include <list>
#include <map>
#include <mutex>

#include "cluster/node/node_core.h"
#include "cluster/ticket/ticket.h"

namespace tensorwire::cluster {

/// The service that owns a node's tickets. A fetch is an ordinary write, on a pipe that carries one
/// at a time. So memory needs no region of its own, and a withdrawal is a stop request that can
/// harm no other transfer.
class Publisher final : public Service {
 public:
  explicit Publisher(const NodeCore& node) : Service(node.executor()), address_(node.address()) {}

  /// From any thread.
  Result<std::string> publish(const Message& message);
  void withdraw(const Ticket& ticket, Completion completion);
  void on_greeting(const Greeting& greeting, const Pipe& pipe) override;
  void close(const Status& why) override;

 private:
  struct Published {
    std::string metadata;
    /// Their names and shapes point into the next two.
    std::vector<Tensor> tensors;
    std::string names;
    std::vector<std::int64_t> extents;
    std::stop_source withdrawal;
    std::size_t writes = 0;
    Waiters withdrawers;
  };
  struct Client {
    Pipe pipe;
    /// What a refusal starts with.
    Key mark;
  };
  using ClientAt = std::list<Client>::iterator;

  void scan() override {}
  std::shared_ptr<Publisher> self() {
    return std::static_pointer_cast<Publisher>(shared_from_this());
  }
  std::shared_ptr<Published> find(const Key& key) const;
  void listen(ClientAt client);
  void serve(ClientAt client, const Key& key);
  void dismiss(ClientAt client, const Status& why);
  void forget_if_free(const Key& key, Published& published);

  const std::string address_;
  std::list<Client> clients_;

  mutable std::mutex mutex_;
  /// By a hash of the key, so that the time of a search says nothing of it.
  std::map<Key, std::shared_ptr<Published>> published_;
  Status closed_;
};

}  // namespace tensorwire::cluster
