#include "cluster/group/roll_call.h"

#include <fmt/ranges.h>
#include <bit>

#include "cluster/base/errors.h"
#include "cluster/group/group_core.h"

namespace tensorwire::cluster {

/// A rank answers from its context's thread, but may have to be dialled first.
Clock::duration RollCall::answer_time() const noexcept {
  return std::chrono::milliseconds(300 + 2 * group_.size());
}

void RollCall::on_timeout(std::uint64_t number) {
  if (!replies_.empty()) {
    number_ = std::min(number_, number);
    return;
  }
  number_ = number;
  complainant_ = group_.rank();
  if (group_.rank() == 0) {
    return begin();
  }
  group_.links().notify(0, {.type = MessageType::timed_out, .number = number});
  // Low ranks go first, so that few do it at once.
  const auto turn = static_cast<int>(std::bit_width(static_cast<unsigned>(group_.rank())));
  group_.scan_at(begin_at_ = Clock::now() + std::chrono::milliseconds(50 + 25 * turn));
}

void RollCall::begin() {
  begin_at_ = never;
  replies_.assign(group_.size(), Reply::none);
  awaited_ = group_.size();
  group_.scan_at(conclude_at_ = Clock::now() + answer_time());
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank == group_.rank()) {
      note(rank, group_.collectives().called() > number_ ? Reply::arrived : Reply::absent);
    } else if (!group_.links().ending(rank).ok()) {
      note(rank, Reply::gone);
    } else {
      group_.links().notify(rank, {.type = MessageType::roll_call});
    }
  }
}

void RollCall::on_message(const Incoming& message) {
  const Header& header = message.header;
  if (header.type == MessageType::present) {
    note(message.rank, header.number > number_ ? Reply::arrived : Reply::absent);
  } else if (header.type == MessageType::roll_call) {
    group_.links().notify(message.rank,
                          {.type = MessageType::present, .number = group_.collectives().called()});
    if (begin_at_ != never) {
      group_.scan_at(begin_at_ = Clock::now() + 2 * answer_time());
    }
  } else if (replies_.empty() && group_.failure_of(header.number).ok()) {
    number_ = header.number;
    complainant_ = message.rank;
    begin();
  }
}

void RollCall::on_link_ended(int rank) { note(rank, Reply::gone); }

void RollCall::note(int rank, Reply reply) {
  if (!replies_.empty() && replies_[rank] == Reply::none) {
    replies_[rank] = reply;
    if (--awaited_ == 0) {
      conclude();
    }
  }
}

void RollCall::scan() {
  if (group_.is_due(begin_at_)) {
    group_.failure_of(number_).ok() ? begin() : void(begin_at_ = never);
  }
  if (group_.is_due(conclude_at_)) {
    conclude();
  }
}

void RollCall::conclude() {
  conclude_at_ = never;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (replies_[rank] == Reply::none && group_.links().is_late(rank)) {
      replies_[rank] = Reply::absent;
    }
  }
  std::vector<std::string> findings;
  const auto report = [&](Reply reply, std::string_view one, std::string_view many) {
    std::vector<int> ranks;
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (replies_[rank] == reply) {
        ranks.push_back(rank);
      }
    }
    if (!ranks.empty()) {
      findings.push_back(
          fmt::format("{} {}", group_.name_ranks(ranks), ranks.size() == 1 ? one : many));
    }
    return ranks;
  };
  report(Reply::absent, "had not called it", "had not called it");
  report(Reply::gone, "had gone", "had gone");
  std::vector<int> silent = report(Reply::none, "did not answer, so it is frozen or cut off",
                                   "did not answer, so they are frozen or cut off");
  if (findings.empty()) {
    findings.push_back(fmt::format("every rank had called it, but it took longer than {} allowed",
                                   group_.name_ranks({&complainant_, 1})));
  }
  // A rank that has finished it, as one may have by now, fails at its next.
  replies_.clear();
  group_.fail(
      {.from = number_,
       .cause = failure(Code::timed_out, "collective {} timed out: when the timeout passed, {}",
                        number_ + 1, fmt::join(findings, "; ")),
       .silent = std::move(silent)});
}

}  // namespace tensorwire::cluster
