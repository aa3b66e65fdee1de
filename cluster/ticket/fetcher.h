#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "cluster/node/node_core.h"
#include "cluster/ticket/ticket.h"

namespace tensorwire::cluster {

/// A pipe to a ticket's owner, which serves one fetch at a time.
struct OwnerLink {
  std::string address{};
  Pipe pipe{};
  /// What the owner's refusal starts with.
  Key mark{};
};

/// A node's idle links to the owners of tickets. It is a service only to hear of the node's end.
class Fetcher final : public Service {
 public:
  using Service::Service;

  /// Its pipe is empty if there is none.
  OwnerLink take(const std::string& address);
  void give_back(OwnerLink link);
  [[nodiscard]] const Status& closed() const noexcept { return closed_; }
  void on_greeting(const Greeting& /*greeting*/, const Pipe& pipe) override { pipe.abort(); }
  void close(const Status& why) override;

 private:
  void scan() override {}

  /// The least recently used comes first.
  std::deque<OwnerLink> idle_;
  Status closed_;
};

/// One fetch. Unless marked, its functions are for the executor's tasks.
class Fetching : public std::enable_shared_from_this<Fetching> {
 public:
  /// From any thread.
  Fetching(std::shared_ptr<Fetcher> fetcher, Bytes ticket)
      : fetcher_(std::move(fetcher)), ticket_(Ticket::parse(ticket)) {}

  /// These two from any thread, once `begin` has succeeded.
  [[nodiscard]] const Executor& executor() const noexcept { return fetcher_->executor(); }
  [[nodiscard]] const Descriptor& descriptor() const noexcept { return descriptor_; }

  void begin(const CallOptions& options, Callback<Status> done);
  void read(std::span<const Buffer> buffers, const CallOptions& options, Callback<Status> done);

 private:
  void dial();
  void ask();
  void on_reply(const Result<Descriptor>& reply);
  void fail(const Status& cause);
  [[nodiscard]] Status explain(const Status& cause) const;

  const std::shared_ptr<Fetcher> fetcher_;
  const Result<Ticket> ticket_;
  OwnerLink link_;
  bool is_reused_ = false;
  CallOptions options_;
  Callback<Status> begun_;
  Descriptor descriptor_;
};

}  // namespace tensorwire::cluster
