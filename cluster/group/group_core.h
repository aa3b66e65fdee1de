#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cluster/group/collectives.h"
#include "cluster/group/links.h"
#include "cluster/group/point_to_point.h"
#include "cluster/group/roll_call.h"
#include "cluster/group/shrinking.h"
#include "cluster/node/node_core.h"

namespace tensorwire::cluster {

/// Why a group has failed. Each rank that hears of it tells all that it has links to.
struct Fault {
  /// The first collective that it fails. Those before it can finish.
  std::uint64_t from = 0;
  Status cause{};
  /// The ranks that did not answer a roll call.
  std::vector<int> silent{};
};

/// One rank of a group. It holds the parts together, and decides what a failure means for them.
/// Unless marked, its functions are for the executor's tasks.
class GroupCore final : public Service {
 public:
  /// From any thread. It does nothing until `open`.
  GroupCore(std::shared_ptr<NodeOwner> node, Roster roster, int rank,
            std::chrono::milliseconds timeout);

  // From any thread.

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return topology_.size(); }
  [[nodiscard]] const Roster& roster() const noexcept { return roster_; }
  [[nodiscard]] const Key& id() const noexcept { return id_; }
  [[nodiscard]] const Topology& topology() const noexcept { return topology_; }
  /// The options, with the group's time-out if they have no deadline.
  [[nodiscard]] CallOptions bound(const CallOptions& options) const;
  [[nodiscard]] Status status() const;
  /// Such as "rank 2 (node1:4711)".
  [[nodiscard]] std::string name_ranks(std::span<const int> ranks) const;
  /// The ranks have been checked, and this one is among them.
  Result<std::shared_ptr<GroupCore>> make_subgroup(std::span<const int> ranks);

  /// `pipes` are those that joining has made, by rank.
  void open(const std::map<int, Pipe>& pipes = {});
  void start(std::shared_ptr<Call> call) noexcept;
  void fail(const Fault& fault) noexcept;
  void close(Deadline deadline, Completion completion);
  void close(const Status& why) override;

  // For the parts.

  Links& links() noexcept { return links_; }
  Collectives& collectives() noexcept { return collectives_; }
  RollCall& roll_call() noexcept { return roll_call_; }
  Shrinking& shrinking() noexcept { return shrinking_; }

  /// Success, or what keeps that collective from finishing.
  [[nodiscard]] const Status& failure_of(std::uint64_t number) const noexcept {
    return number >= fault_.from ? fault_.cause : success_;
  }
  [[nodiscard]] const Status& closed() const noexcept { return closed_; }
  /// For a rank whose link has ended.
  [[nodiscard]] Status explain_loss(int rank) const;
  /// Whether the links to all the other ranks have ended.
  [[nodiscard]] bool is_deserted() const noexcept { return size() > 1 && gone_ == size() - 1; }

  void on_message(const Incoming& message);
  void on_link_ready(int rank);
  void on_link_ended(int rank, bool was_ready);
  void on_failed_transfer(std::uint64_t number, int peer, const Status& status);
  std::shared_ptr<GroupCore> make_successor(const Key& token, std::span<const int> ranks);
  void release_predecessor();
  /// Follows the end of any call.
  void finish_closing() noexcept {
    if (!closed_.ok()) [[unlikely]] {
      close_links_if_idle();
    }
  }

 private:
  void on_greeting(const Greeting& greeting, const Pipe& pipe) override {
    links_.on_greeting(greeting, pipe);
  }
  void scan() override;

  std::shared_ptr<GroupCore> make_child(const Key& token, std::span<const int> ranks) const;
  void on_fault(const Incoming& message);
  void take_fault(const Fault& fault, std::string notice);
  void fail_soon(Fault fault);
  void close_links_if_idle() noexcept;
  std::shared_ptr<GroupCore> self() {
    return std::static_pointer_cast<GroupCore>(shared_from_this());
  }

  const Roster roster_;
  const Key id_;
  const Topology topology_;
  const int rank_;
  const std::chrono::milliseconds timeout_;
  const Status success_;

  Scratch scratch_;
  Links links_{*this, size()};
  Collectives collectives_{*this, scratch_};
  PointToPoint point_to_point_{*this, scratch_, size()};
  RollCall roll_call_{*this};
  Shrinking shrinking_{*this, size()};

  /// Its cause is a success until then. The notice is what other ranks are sent of it.
  Fault fault_;
  std::string notice_;
  /// One that is held back, in case a better explanation comes.
  Fault suspected_;
  TimePoint suspected_at_ = never;
  /// Ranks whose links broke, in that order; and a count of all that have ended.
  std::vector<int> lost_;
  int gone_ = 0;

  Status closed_;
  Deadline close_by_;
  Waiters closers_;
  enum class Closing : std::uint8_t { not_begun, begun, done } closing_ = Closing::not_begun;
  std::shared_ptr<GroupCore> predecessor_;
  bool kept_for_successor_ = false;

  mutable std::mutex mutex_;
  /// Null once it has closed.
  std::shared_ptr<NodeOwner> node_;
  Status status_;
  /// How many subgroups have been made of each list of ranks.
  std::map<std::vector<int>, std::uint64_t> subgroups_;
};

}  // namespace tensorwire::cluster
