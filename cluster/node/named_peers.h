#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "cluster/node/node_core.h"
#include "cluster/node/pairing.h"

namespace tensorwire::cluster {

/// The service behind `Node::pipe`.
class NamedPeers final : public Service {
 public:
  static constexpr Key id{};

  explicit NamedPeers(const NodeCore& node)
      : Service(node.executor()), name_(node.name()), address_(node.address()) {}

  // From any thread.

  Status add(std::string_view name, std::string_view address);
  [[nodiscard]] std::vector<std::string> names() const;

  /// Once `completion` has succeeded, `pipe` has been set.
  void find(const std::string& name, const std::shared_ptr<Pipe>& pipe, Completion completion,
            const CallOptions& options);
  void on_greeting(const Greeting& greeting, const Pipe& pipe) override;
  void close(const Status& why) override;

 private:
  struct Peer {
    Pipe pipe;
    /// Earlier pipes that it closed, and whose last messages have not been read. Oldest first.
    std::vector<Pipe> unread;
    std::shared_ptr<Pairing> pairing;
    /// The address that the pairing dials.
    std::string dialled;
    Waiters waiters;
    /// Where the waiters want the pipe.
    std::vector<std::weak_ptr<Pipe>> results;
    Status last_failure;
    TimePoint redial_at = never;
  };

  void scan() override;
  [[nodiscard]] std::string address_of(const std::string& name) const;
  bool make_room(const std::string& name);
  void forget_idle();
  void dial(const std::string& name, Peer& peer);
  void on_dialled(const std::string& name, const Result<Pipe>& pipe);
  void connect(Peer& peer, const Pipe& pipe);
  /// Moves a pipe that has ended to `unread`, and drops what has been read.
  void retire(Peer& peer);

  const std::string name_;
  const std::string address_;
  std::map<std::string, Peer> peers_;
  Status closed_;

  struct Entry {
    std::string address;
    /// By `add`, and not by the peer's own word.
    bool added = false;
  };
  mutable std::mutex mutex_;
  std::map<std::string, Entry, std::less<>> directory_;
};

}  // namespace tensorwire::cluster
