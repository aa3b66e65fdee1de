#pragma once

#include <list>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "cluster/group/call.h"
#include "cluster/group/scratch.h"

namespace tensorwire::cluster {

class GroupCore;

/// A group's `send` and `recv`. A small message goes at once, within an allowance, and waits at the
/// receiver. A large one is only offered, and goes when a `recv` accepts it.
class PointToPoint {
 public:
  PointToPoint(GroupCore& group, Scratch& scratch, int size)
      : group_(group), scratch_(scratch), peers_(size) {}

  void add(std::shared_ptr<Call> call);
  void on_message(const Incoming& message);
  void on_link_ready(int rank);
  void on_link_ended(int rank);
  /// Ends every call, as soon as its buffer is free.
  void fail(const Status& cause);
  void scan();
  [[nodiscard]] bool idle() const noexcept { return calls_.empty(); }

 private:
  /// A message that no `recv` has taken.
  struct Unclaimed {
    int rank = 0;
    Header header;
    /// For one that was sent at once.
    Scratch::Lease memory;
    bool landed = false;
    /// The `recv` that took it while it was landing.
    std::optional<std::uint64_t> claimant{};
  };
  struct Pending {
    enum class State : std::uint8_t {
      /// A `send` waits for its link, and a `recv` for a message.
      queued,
      /// A `send` waits to be accepted, and a `recv` for the bytes of the message that it has
      /// taken.
      matched,
      moving,
    };

    std::shared_ptr<Call> call;
    State state = State::queued;
    /// For a `recv`: whom it asked for, and the message that it has taken.
    int wanted = 0;
    std::shared_ptr<Unclaimed> message{};
    std::stop_source stop{std::nostopstate};
    /// Why it is being stopped.
    Status ending{};
  };
  /// By the order of their calls, which is also a `send`'s number.
  using Calls = std::map<std::uint64_t, Pending>;
  struct Peer {
    std::size_t sends = 0;
    std::size_t unclaimed = 0;
    /// Of the allowance: used by this rank; and used by the peer, and freed of that.
    std::size_t spent = 0;
    std::size_t held = 0;
    std::size_t freed = 0;
  };
  /// What has one tag, oldest first.
  struct Tagged {
    std::list<std::uint64_t> receives;
    std::list<std::shared_ptr<Unclaimed>> messages;
  };

  void start_send(Calls::iterator send);
  void write(Calls::iterator send, MessageType type);
  void on_answer(const Incoming& message);

  void post_receive(Calls::iterator receive);
  void on_new_message(const Incoming& message);
  void keep(const Incoming& message, const std::shared_ptr<Unclaimed>& unclaimed);
  bool claim(Calls::iterator receive, const std::shared_ptr<Unclaimed>& message);
  void deliver(Calls::iterator receive);
  void read(Calls::iterator receive, const Incoming& message);
  void on_payload(const Incoming& message);
  void on_retraction(const Incoming& message);
  void release(const Unclaimed& message);

  [[nodiscard]] Header header_for(MessageType type, std::uint64_t number,
                                  const Signature& call = {}) const noexcept;
  [[nodiscard]] Status find_obstacle(int peer) const;
  [[nodiscard]] Status mismatch(int sender, const Signature& sent, int receiver,
                                const Signature& wanted) const;
  void on_moved(std::uint64_t id, const Status& status);
  void give_up(Calls::iterator entry, const Status& cause);
  void end(Calls::iterator entry, const Status& cause);
  template <typename Visit>
  void for_each_call(Visit visit);

  GroupCore& group_;
  Scratch& scratch_;
  std::vector<Peer> peers_;
  Calls calls_;
  std::uint64_t next_id_ = 0;
  std::unordered_map<int, Tagged> tags_;
  /// The `recv` that waits for each sender's message of each number.
  std::map<std::pair<int, std::uint64_t>, std::uint64_t> accepted_;
};

}  // namespace tensorwire::cluster
