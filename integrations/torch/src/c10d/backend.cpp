// The life of a backend, and its monitored barrier. collectives.cpp has the rest.

#include "backend.h"

#include <c10/util/StringUtil.h>

#include "../error_text.h"

namespace tensorwire_torch {
namespace {

template <typename Use>
auto using_store(Use use) -> decltype(use()) {
  try {
    return use();
  } catch (const std::exception& error) {
    return tensorwire::Status(tensorwire::Code::unreachable, "the store failed: " + what(error));
  }
}

tensorwire::Group group_from(tensorwire::Result<tensorwire::Group> made) {
  check_status(made.status());
  return *std::move(made);
}

}  // namespace

c10::intrusive_ptr<GroupBackend> GroupBackend::join(Runtime& runtime, c10d::Store& store,
                                                    tensorwire::GroupOptions options) {
  using Found = tensorwire::Result<std::optional<std::string>>;
  options.store.set = [&](std::string_view key, std::string_view value) {
    return using_store([&] {
      store.set(std::string(key), std::string(value));
      return tensorwire::Status();
    });
  };
  options.store.get = [&](std::string_view key) {
    return using_store([&] {
      const std::string name(key);
      return Found(store.check({name}) ? std::optional(store.get_to_str(name)) : std::nullopt);
    });
  };
  // Each call is given its own deadline, since a backend's time-out can change.
  const std::chrono::milliseconds timeout = std::exchange(options.timeout, kNoTimeout);
  const tensorwire::Deadline deadline = timeout != kNoTimeout ? timeout : tensorwire::Deadline();
  return c10::make_intrusive<GroupBackend>(
      runtime, group_from(tensorwire::Group::join(runtime.context(), options, {deadline})),
      timeout);
}

GroupBackend::GroupBackend(Runtime& runtime, tensorwire::Group group,
                           std::chrono::milliseconds timeout)
    : c10d::Backend(group.rank(), group.size()),
      runtime_(runtime),
      group_(std::move(group)),
      timeout_(timeout) {
  init();
}

tensorwire::CallOptions GroupBackend::bound(std::chrono::milliseconds timeout) const {
  timeout = timeout != c10d::kUnsetTimeout ? timeout : timeout_.load();
  return {timeout != kNoTimeout ? timeout : tensorwire::Deadline()};
}

/// It leaves the group usable. Programs look for gloo's words in these errors.
void GroupBackend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) {
  runtime_.refuse_if_inherited();
  const int tag = -1 - static_cast<int>(monitored_barriers_++ % INT32_MAX);
  const std::chrono::milliseconds timeout =
      options.timeout != c10d::kUnsetTimeout ? options.timeout : timeout_.load();
  int first_missing = -1;
  if (rank_ != 0) {
    tensorwire::Status status = group_.send({}, 0, tag, bound());
    status = status ? group_.recv({&first_missing, sizeof first_missing}, 0, tag, bound()).status()
                    : status;
    TORCH_CHECK_WITH(
        DistBackendError, status.ok() && first_missing < 0, "Rank ", rank_,
        " successfully reached monitoredBarrier, but received errors while waiting "
        "for send/recv from rank 0: ",
        status ? c10::str("rank ", first_missing, " did not reach it in time") : status.message());
    return;
  }
  const tensorwire::CallOptions until{timeout};
  std::vector<tensorwire::Work> arrivals;
  for (int rank = 1; rank < size_; ++rank) {
    const tensorwire::Buffer nothing{};
    arrivals.push_back(group_.start({.kind = tensorwire::GroupCall::Kind::recv,
                                     .outputs = {&nothing, 1},
                                     .rank = rank,
                                     .tag = tag},
                                    until));
  }
  std::vector<int> missing;
  std::string cause;
  for (int rank = 1; rank < size_; ++rank) {
    if (const tensorwire::Status status = arrivals[rank - 1].wait(); !status) {
      missing.push_back(rank);
      cause = cause.empty() ? status.message() : cause;
    }
  }
  // Those that are late hear of it when they come.
  first_missing = missing.empty() ? -1 : missing[0];
  for (int rank = 1; rank < size_; ++rank) {
    const tensorwire::Status told =
        group_.send({&first_missing, sizeof first_missing}, rank, tag, bound());
    if (missing.empty()) {
      check_status(told);
    }
  }
  const bool names_all = wait_for_all && missing.size() > 1;
  TORCH_CHECK_WITH(DistBackendError, missing.empty(),
                   timeout.count() == 0 ? "Rank 0 timed out in monitoredBarrier after 0 ms. " : "",
                   wait_for_all ? "Ranks " : "Rank ",
                   names_all ? c10::Join(", ", missing) : std::to_string(first_missing),
                   " failed to pass monitoredBarrier in ", timeout.count(), " ms: ", cause);
}

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10
c10::intrusive_ptr<c10d::Backend::Options> GroupBackend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
}

c10d::ErrorType GroupBackend::getError() {
  const tensorwire::Code code = group_.status().code();
  return code == tensorwire::Code::ok          ? c10d::ErrorType::SUCCESS
         : code == tensorwire::Code::timed_out ? c10d::ErrorType::TIMEOUT
                                               : c10d::ErrorType::COMM_ERROR;
}

c10::intrusive_ptr<c10d::Backend> GroupBackend::split(
    const c10::intrusive_ptr<c10d::Store>& /*store*/, const std::vector<int>& ranks,
    const c10::intrusive_ptr<Options>& options) {
  if (std::find(ranks.begin(), ranks.end(), rank_) == ranks.end()) {
    return nullptr;
  }
  return c10::make_intrusive<GroupBackend>(runtime_, group_from(group_.subgroup(ranks)),
                                           options ? options->timeout : timeout_.load());
}

c10::intrusive_ptr<c10d::Backend> GroupBackend::shrink(const std::vector<std::int64_t>& exclude,
                                                       int /*flags*/,
                                                       const c10::intrusive_ptr<Options>& options) {
  const std::vector<int> ranks(exclude.begin(), exclude.end());
  const tensorwire::Group smaller = group_from(group_.shrink(ranks, bound()));
  // PyTorch numbers the new group by the list that it was given.
  TORCH_CHECK_WITH(DistBackendError, smaller.size() + std::ssize(ranks) == size_,
                   "tensorwire: more ranks have gone than shrink_group was told to exclude. Of "
                   "those that first joined, these remain: ",
                   c10::Join(", ", smaller.original_ranks()));
  return c10::make_intrusive<GroupBackend>(runtime_, smaller,
                                           options ? options->timeout : timeout_.load());
}

/// As with gloo, the collectives that have been started are finished first.
void GroupBackend::shutdown() {
  std::unique_lock lock(mutex_);
  const tensorwire::Work last = last_collective_;
  lock.unlock();
  // Neither failure is news: the first is that of a work, and the second of a frozen peer.
  static_cast<void>(last.wait());
  static_cast<void>(group_.close());
}
#endif

}  // namespace tensorwire_torch
