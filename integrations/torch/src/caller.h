#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "link.h"

namespace tensorwire_torch {

/// Sends requests, and ends each call once: by its reply, its time-out or its callee's loss.
class Caller final : public Link::Owner, public std::enable_shared_from_this<Caller> {
 public:
  Caller(std::shared_ptr<tensorwire::Context> context, std::shared_ptr<const Group> group,
         std::shared_ptr<Workers> workers)
      : context_(std::move(context)),
        group_(std::move(group)),
        workers_(std::move(workers)),
        routes_(group_->members.size()) {}

  /// A time-out of zero means never. Throws if the message cannot be sent at all.
  FuturePtr call(const Member& callee, MessagePtr request, std::chrono::milliseconds timeout,
                 const rpc::DeviceMap& map);
  /// Fails the calls whose time has passed. It is what the workers' alarm must do.
  void expire();
  /// Fails every call, refuses later ones, and gives up its links.
  std::vector<std::shared_ptr<Link>> close();
  std::vector<std::shared_ptr<Link>> links();

  // These count PyTorch's calls alone, until their futures' callbacks have run.

  std::size_t active();
  /// Waits until none is active, and gives how many there have been; or nothing, at the deadline.
  std::optional<std::uint64_t> await_rest(Clock::time_point deadline);

 private:
  struct Call {
    FuturePtr future;
    std::size_t callee = 0;
    bool counted = false;
    bool retried = false;
    std::chrono::milliseconds timeout{};
    Clock::time_point deadline = never;
  };

  /// The link is made by the first call. Once it has ended, every call fails at once,
  /// unless it ended for lack of a resource: then the next call makes another.
  struct Route {
    std::shared_ptr<Link> link;
    std::optional<std::string> loss;
  };

  [[nodiscard]] bool expects(const Header& header) const override;
  void received(Link& link, std::shared_ptr<PackedMessage> packed) override;
  void ended(Link& link, const tensorwire::Status& reason) override;

  std::string describe_failure(std::size_t callee, const std::string& reason) const;
  void complete(const Call& call, PackedMessage& reply) const;

  // These need the lock.
  std::optional<Call> withdraw(std::int64_t id);
  void fail(std::int64_t id, const std::string& reason);
  void post_error(Call call, std::string error);
  template <typename End>
  void post_end(Workers::Kind kind, Call call, End end);

  const std::shared_ptr<tensorwire::Context> context_;
  const std::shared_ptr<const Group> group_;
  const std::shared_ptr<Workers> workers_;
  std::atomic<std::int64_t> next_id_ = 0;

  std::mutex mutex_;
  std::vector<Route> routes_;
  std::unordered_map<std::int64_t, Call> calls_;
  std::set<std::pair<Clock::time_point, std::int64_t>> deadlines_;
  bool closed_ = false;
  std::uint64_t begun_ = 0;
  std::size_t active_ = 0;
  std::condition_variable at_rest_;
};

}  // namespace tensorwire_torch
