#include "cluster/group/shrinking.h"

#include <algorithm>

#include "cluster/base/errors.h"
#include "cluster/group/group_core.h"

namespace tensorwire::cluster {
namespace {

/// For a rank that missed a roll call, in case it was only slow.
constexpr std::chrono::seconds silent_patience(2);

}  // namespace

void Shrinking::call(std::span<const int> exclude, Completion completion,
                     const CallOptions& options) {
  if (taken_) {
    return completion.finish(
        mistake("shrink: this group has been shrunk; use the one that it gave"));
  }
  waiters_.add(group_, std::move(completion), options);
  const int own = group_.rank();
  group_.fail({.from = group_.collectives().called(),
               .cause = failure(Code::cancelled, "{} has begun to shrink the group",
                                group_.name_ranks({&own, 1}))});
  called_ = true;
  exclusions_.assign(exclude.begin(), exclude.end());
  std::sort(exclusions_.begin(), exclusions_.end());
  if (standing_[own] != Standing::out) {
    hear(own, exclusions_);
  }
  coordinator_ = -1;
  advance();
}

bool Shrinking::takes_part() const { return called_ || excluded_[group_.rank()]; }

/// Of two ranks that exclude each other, the one that is heard first stays.
void Shrinking::hear(int rank, std::span<const int> exclusions) {
  standing_[rank] = Standing::called;
  if (!excluded_[rank]) {
    for (const int other : exclusions) {
      excluded_[other] = true;
    }
    note_silent(exclusions);
  }
}

void Shrinking::note_silent(std::span<const int> ranks) {
  for (const int rank : ranks) {
    if (standing_[rank] == Standing::unheard && rank != group_.rank()) {
      standing_[rank] = Standing::silent;
    }
  }
}

void Shrinking::on_link_ended(int rank) {
  if (rank != group_.rank()) {
    standing_[rank] = Standing::out;
    advance();
  }
}

/// It is told, in case it is alive.
void Shrinking::put_out(int rank) {
  if (std::exchange(standing_[rank], Standing::out) != Standing::out && rank != group_.rank() &&
      group_.links().is_ready(rank)) {
    tell(rank);
  }
}

void Shrinking::on_message(const Incoming& message) {
  const int rank = message.rank;
  const bool decides = message.header.type == MessageType::decision;
  FieldReader fields(message.rest);
  const Key token = decides ? fields.get<Key>() : Key{};
  std::vector<int> ranks = fields.get_ranks(group_.size());
  const std::vector<int> exclusions =
      decides ? std::vector<int>() : fields.get_ranks(group_.size());
  if (!fields.ok()) {
    return group_.links().breach(message.link, "it sent a malformed list of ranks");
  }
  const bool knows_it_is_out = std::binary_search(ranks.begin(), ranks.end(), rank);
  const bool is_out_here = std::binary_search(ranks.begin(), ranks.end(), group_.rank());
  if (token_ || standing_[rank] == Standing::out) {
    // Two ranks that have put each other out do not go on saying so.
    if (!decides && (token_ || !(knows_it_is_out || is_out_here))) {
      tell(rank);
    }
    return;
  }
  if (decides) {
    return adopt(token, std::move(ranks));
  }
  // What tells this rank only that it is out need not come from one that has called.
  if (!is_out_here) {
    hear(rank, exclusions);
  }
  for (const int out : ranks) {
    standing_[out] = Standing::out;
  }
  advance();
}

void Shrinking::advance() {
  const int own = group_.rank();
  if (!takes_part()) {
    return;
  }
  if (token_ || standing_[own] == Standing::out) {
    return waiters_.finish(outcome());
  }
  const auto is_in = [](Standing standing) { return standing != Standing::out; };
  const auto first =
      static_cast<int>(std::find_if(standing_.begin(), standing_.end(), is_in) - standing_.begin());
  if (!called_ && first != own) {
    return;
  }
  if (std::exchange(coordinator_, first) != first) {
    group_.scan_at(patience_ends_ = Clock::now() + silent_patience);
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (rank != own && is_in(standing_[rank]) && (first == own || rank == first)) {
        tell(rank);
      }
    }
  }
  if (first != own || !awaited().empty()) {
    return;
  }
  if (const Result<Key> token = random_key()) {
    std::vector<int> members = ranks_that_are(Standing::called);
    std::erase_if(members, [&](int rank) { return excluded_[rank]; });
    adopt(*token, std::move(members));
  } else {
    waiters_.finish(token.status());
  }
}

void Shrinking::adopt(const Key& token, std::vector<int> members) {
  token_ = token;
  members_ = std::move(members);
  const int own = group_.rank();
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != own && (standing_[rank] == Standing::called ||
                        (coordinator_ == own && standing_[rank] != Standing::out))) {
      tell(rank);
    }
  }
  group_.fail({.from = group_.collectives().current(),
               .cause = {Code::cancelled, "the group has been shrunk"}});
  advance();
}

void Shrinking::tell(int rank) {
  FieldWriter fields;
  token_ ? fields.put(std::binary_search(members_.begin(), members_.end(), rank) ? *token_ : Key{})
               .put_ranks(members_)
         : fields.put_ranks(ranks_that_are(Standing::out)).put_ranks(exclusions_);
  group_.links().notify(rank, {.type = token_ ? MessageType::decision : MessageType::shrink},
                        fields.bytes());
}

std::vector<int> Shrinking::ranks_that_are(Standing standing) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (standing_[rank] == standing) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

std::vector<int> Shrinking::awaited() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (coordinator_ == group_.rank() ? standing_[rank] < Standing::called && !excluded_[rank]
                                      : rank == coordinator_) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

Status Shrinking::outcome() const {
  return token_ && std::binary_search(members_.begin(), members_.end(), group_.rank())
             ? Status()
             : Status(Code::cancelled,
                      "shrink: this rank has been left out, since it was excluded, or found "
                      "frozen or cut off");
}

void Shrinking::scan() {
  if (coordinator_ < 0 || token_) {
    return;
  }
  if (group_.is_due(patience_ends_)) {
    patience_ends_ = never;
    for (const int rank : awaited()) {
      if (standing_[rank] == Standing::silent) {
        put_out(rank);
      }
    }
    advance();
  }
  if (!waiters_.empty()) {
    const bool relays =
        coordinator_ != group_.rank() && standing_[coordinator_] == Standing::called;
    waiters_.scan(group_, fmt::format("shrink, which waits for {}{},", group_.name_ranks(awaited()),
                                      relays ? " to hear from the rest" : ""));
  }
}

std::shared_ptr<GroupCore> Shrinking::take_successor() {
  return std::exchange(taken_, true) ? nullptr : group_.make_successor(*token_, members_);
}

}  // namespace tensorwire::cluster
