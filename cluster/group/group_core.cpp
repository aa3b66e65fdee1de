#include "cluster/group/group_core.h"

#include <algorithm>
#include <ctime>

#include "cluster/base/errors.h"

namespace tensorwire::cluster {
namespace {

/// A rank that exits without closing may have done its part of the last collective, which the
/// others get this long to finish. It is also how long a rank waits to hear why a peer dropped a
/// message.
constexpr std::chrono::milliseconds grace(300);
constexpr std::chrono::seconds default_close_time(5);

Topology topology_of(const Roster& roster) {
  std::vector<int> hosts;
  for (const Member& member : roster.members) {
    hosts.push_back(member.host);
  }
  return Topology(hosts);
}

}  // namespace

GroupCore::GroupCore(std::shared_ptr<NodeOwner> node, Roster roster, int rank,
                     std::chrono::milliseconds timeout)
    : Service(node->core()->executor()),
      roster_(std::move(roster)),
      id_(derive(roster_.token, "id")),
      topology_(topology_of(roster_)),
      rank_(rank),
      timeout_(std::min<std::chrono::milliseconds>(timeout, std::chrono::years(100))),
      node_(std::move(node)) {}

CallOptions GroupCore::bound(const CallOptions& options) const {
  if (!options.deadline.never() || timeout_.count() == 0) {
    return options;
  }
  // The coarse clock is a tenth of a small collective quicker to read, and lags by at most a tick.
  constexpr std::chrono::milliseconds longest_tick(10);
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return {TimePoint(std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec) +
                    longest_tick + timeout_),
          options.stop};
}

Status GroupCore::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

std::string GroupCore::name_ranks(std::span<const int> ranks) const {
  return list_ranks(ranks, [this](int rank) { return escape(roster_.members[rank].name); });
}

/// Rank 0 has a link to every rank, so that it hears of any death, and can tell all the others.
void GroupCore::open(const std::map<int, Pipe>& pipes) {
  node_->core()->add(id_, self());
  for (const auto& [rank, pipe] : closed_.ok() ? pipes : std::map<int, Pipe>()) {
    links_.attach(rank, pipe);
  }
  if (rank_ != 0) {
    links_.reach(0);
  }
}

std::shared_ptr<GroupCore> GroupCore::make_child(const Key& token,
                                                 std::span<const int> ranks) const {
  Roster roster{.token = token};
  for (const int rank : ranks) {
    roster.members.push_back(roster_.members[rank]);
  }
  const auto own = static_cast<int>(std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin());
  return std::make_shared<GroupCore>(node_, std::move(roster), own, timeout_);
}

Result<std::shared_ptr<GroupCore>> GroupCore::make_subgroup(std::span<const int> ranks) {
  const std::lock_guard lock(mutex_);
  if (node_ == nullptr) {
    return status_;
  }
  const std::uint64_t count = subgroups_[{ranks.begin(), ranks.end()}]++;
  return make_child(
      derive(roster_.token, FieldWriter().put_text("subgroup").put(count).put_ranks(ranks).bytes()),
      ranks);
}

std::shared_ptr<GroupCore> GroupCore::make_successor(const Key& token, std::span<const int> ranks) {
  std::shared_ptr<GroupCore> successor = make_child(token, ranks);
  successor->predecessor_ = self();
  kept_for_successor_ = true;
  successor->open();
  return successor;
}

void GroupCore::release_predecessor() {
  if (const std::shared_ptr<GroupCore> predecessor = std::exchange(predecessor_, nullptr)) {
    predecessor->kept_for_successor_ = false;
    predecessor->finish_closing();
  }
}

void GroupCore::start(std::shared_ptr<Call> call) noexcept try {
  if (call->options.stop.stop_possible()) [[unlikely]] {
    call->on_stop.emplace(call->options.stop, ScanSoon{weak_from_this()});
  }
  scan_at(call->options.deadline.time());
  if (!closed_.ok()) [[unlikely]] {
    call->end(explain(*call, closed_));
  } else if (is_collective(call->kind())) {
    collectives_.add(call);
  } else {
    point_to_point_.add(call);
  }
} catch (const std::bad_alloc&) {
  // The other ranks may be waiting for it.
  fail({.from = collectives_.called(), .cause = no_memory()});
  if (!call->ended) {
    call->end(no_memory());
  }
}

void GroupCore::scan() {
  if (is_due(suspected_at_)) {
    suspected_at_ = never;
    fail(lost_.empty() ? suspected_ : Fault{.cause = explain_loss(lost_[0])});
  }
  collectives_.scan();
  point_to_point_.scan();
  roll_call_.scan();
  shrinking_.scan();
}

void GroupCore::on_message(const Incoming& message) {
  const MessageType type = message.header.type;
  if (type <= MessageType::progress) [[likely]] {
    collectives_.on_message(message);
  } else if (type <= MessageType::credit) {
    point_to_point_.on_message(message);
  } else if (type == MessageType::fault) {
    on_fault(message);
  } else if (type <= MessageType::present) {
    roll_call_.on_message(message);
  } else if (type <= MessageType::decision) {
    shrinking_.on_message(message);
  } else {
    links_.breach(message.link, "it sent a message of an unknown type");
  }
}

void GroupCore::on_link_ready(int rank) {
  if (!notice_.empty()) {
    links_.notify(rank, {.type = MessageType::fault, .number = fault_.from}, notice_);
  }
  point_to_point_.on_link_ready(rank);
  collectives_.advance();
}

// Failures.

void GroupCore::on_link_ended(int rank, bool was_ready) {
  gone_ += rank != rank_ ? 1 : 0;
  if (!closed_.ok()) {
    return;
  }
  // A rank that was never reached may have left in good order.
  if (was_ready && links_.ending(rank).code() != Code::closed) {
    lost_.push_back(rank);
    fail_soon({});
  }
  collectives_.advance();
  point_to_point_.on_link_ended(rank);
  roll_call_.on_link_ended(rank);
  shrinking_.on_link_ended(rank);
}

/// A rank may have gone because another did, so the first to be lost is named too.
Status GroupCore::explain_loss(int rank) const {
  const Status& ending = links_.ending(rank);
  const std::string name = name_ranks({&rank, 1});
  const std::string first =
      lost_.empty() || lost_[0] == rank
          ? ""
          : fmt::format("{} was lost, and then ", name_ranks({lost_.data(), 1}));
  if (ending.code() == Code::closed) {
    return failure(first.empty() ? Code::closed : Code::peer_lost, "{}{} closed the group", first,
                   name);
  }
  const bool is_own_fault =
      ending.code() == Code::protocol_error || ending.code() == Code::resource_exhausted;
  return failure(is_own_fault ? ending.code() : Code::peer_lost, "{}{} was lost: {}", first, name,
                 ending.message());
}

void GroupCore::on_failed_transfer(std::uint64_t number, int peer, const Status& status) {
  Fault fault{.from = number,
              .cause = failure(status.code(), "a transfer between {} and {} failed: {}",
                               name_ranks({&rank_, 1}), name_ranks({&peer, 1}), status.message())};
  const Code code = status.code();
  const bool is_peers_doing = code == Code::discarded || code == Code::cancelled ||
                              code == Code::closed || code == Code::peer_lost;
  is_peers_doing ? fail_soon(std::move(fault)) : fail(fault);
}

void GroupCore::fail_soon(Fault fault) {
  if (suspected_at_ == never) {
    suspected_ = std::move(fault);
    scan_at(suspected_at_ = Clock::now() + grace);
  }
}

void GroupCore::fail(const Fault& fault) noexcept try {
  const std::string_view text = std::string_view(fault.cause.message()).substr(0, max_reason_bytes);
  take_fault(fault,
             FieldWriter().put(fault.cause.code()).put_text(text).put_ranks(fault.silent).bytes());
} catch (const std::bad_alloc&) {
  if (failure_of(fault.from).ok()) {
    fault_ = {.from = fault.from, .cause = fault.cause};
  }
  collectives_.advance();
}

void GroupCore::on_fault(const Incoming& message) {
  FieldReader fields(message.rest);
  const auto code = fields.get<Code>();
  const std::string_view text = fields.get_text(max_reason_bytes);
  std::vector<int> silent = fields.get_ranks(size());
  if (!fields.ok() || code == Code::ok) {
    return links_.breach(message.link, "it sent a malformed fault");
  }
  // It is passed on as it came, so that it is escaped only once.
  std::string notice = FieldWriter().put(code).put_text(text).put_ranks(silent).bytes();
  take_fault({message.header.number,
              {code > Code::revoked ? Code::peer_lost : code, escape(text)},
              std::move(silent)},
             std::move(notice));
}

/// A later fault counts only if it fails a collective that the first did not.
void GroupCore::take_fault(const Fault& fault, std::string notice) {
  shrinking_.note_silent(fault.silent);
  if (!closed_.ok() || !failure_of(std::max(fault.from, collectives_.current())).ok()) {
    return;
  }
  fault_ = fault;
  notice_ = std::move(notice);
  {
    const std::lock_guard lock(mutex_);
    status_ = fault.cause;
  }
  for (int rank = 0; rank < size(); ++rank) {
    if (rank != rank_ && links_.is_ready(rank)) {
      links_.notify(rank, {.type = MessageType::fault, .number = fault_.from}, notice_);
    }
  }
  collectives_.advance();
  point_to_point_.fail(fault_.cause);
}

// Closing.

void GroupCore::close(Deadline deadline, Completion completion) {
  close_by_ = closed_.ok() ? deadline : close_by_;
  closers_.add(*this, std::move(completion), {});
  close({Code::closed, "this rank has closed the group"});
}

void GroupCore::close(const Status& why) {
  const std::shared_ptr<GroupCore> alive = self();
  if (closed_.ok()) {
    closed_ = why;
    const Status cause(Code::cancelled, why.message());
    if (failure_of(collectives_.current()).ok()) {
      fault_ = {.cause = cause};
      notice_.clear();
    }
    {
      const std::lock_guard lock(mutex_);
      status_ = status_.ok() ? why : status_;
    }
    shrinking_.cancel(cause);
    point_to_point_.fail(cause);
    collectives_.advance();
    release_predecessor();
  }
  close_links_if_idle();
}

void GroupCore::close_links_if_idle() noexcept try {
  if (!collectives_.idle() || !point_to_point_.idle()) {
    return;
  }
  if (kept_for_successor_ || closing_ == Closing::done) {
    return closers_.finish({});
  }
  if (std::exchange(closing_, Closing::begun) == Closing::begun) {
    return;
  }
  links_.close(close_by_.never() ? Deadline(default_close_time) : close_by_,
               [self = self()](const Status& status) {
                 self->closing_ = Closing::done;
                 std::shared_ptr<NodeOwner> node;
                 {
                   const std::lock_guard lock(self->mutex_);
                   node.swap(self->node_);
                 }
                 // The last use of the group may be here, inside one of its own functions.
                 self->executor().post([self, node, status](const Status&) {
                   node->core()->remove(self->id_);
                   self->closers_.finish(status);
                 });
               });
} catch (const std::bad_alloc&) {
  closing_ = Closing::not_begun;
  closers_.finish(no_memory());
}

}  // namespace tensorwire::cluster
