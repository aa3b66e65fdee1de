#include "tensorwire/group.h"

#include <algorithm>
#include <set>

#include "cluster/base/errors.h"
#include "cluster/group/group_core.h"
#include "cluster/group/meeting.h"

namespace tensorwire {
namespace cluster {

/// What the copies of one `Group` share.
class GroupHandle {
 public:
  explicit GroupHandle(std::shared_ptr<GroupCore> group) noexcept : core(std::move(group)) {}
  GroupHandle(const GroupHandle&) = delete;
  GroupHandle& operator=(const GroupHandle&) = delete;
  ~GroupHandle() {
    try {
      core->executor().run(closing({}), nullptr);
    } catch (const std::bad_alloc&) {
      return;  // It closes with its context.
    }
  }

  [[nodiscard]] Callback<Completion> closing(Deadline deadline) const {
    return [core = core, deadline](Completion done) { core->close(deadline, std::move(done)); };
  }

  const std::shared_ptr<GroupCore> core;
};

namespace {

/// That of an empty handle refuses everything, in the way that a callback needs.
const Executor& executor_of(const std::shared_ptr<GroupHandle>& handle) {
  static const Executor none;
  return handle != nullptr ? handle->core->executor() : none;
}

Callback<Completion> ending_with(Status status) {
  return [status = std::move(status)](Completion done) { done.finish(status); };
}

Status prepare_for(const GroupHandle* handle, Call& call, const GroupCall& given,
                   const CallOptions& options) {
  if (handle == nullptr) {
    return empty("Group");
  }
  call.options = handle->core->bound(options);
  return call.prepare(given, handle->core->rank(), handle->core->size());
}

/// The call lies on the caller's stack, and the group lets go of it before the caller goes on.
Status run_blocking(const GroupHandle* handle, Call& call, const GroupCall& given,
                    const CallOptions& options) try {
  if (Status status = prepare_for(handle, call, given, options); !status) {
    return status;
  }
  return handle->core->executor().run([&group = *handle->core, &call](Completion done) {
    call.caller = std::move(done);
    group.start(std::shared_ptr<Call>(std::shared_ptr<void>(), &call));
  });
} catch (const std::bad_alloc&) {
  return no_memory();
}

/// It has ended already if it was refused.
std::shared_ptr<Call> make_call(const std::shared_ptr<GroupHandle>& handle, const GroupCall& given,
                                const CallOptions& options) {
  auto call = std::make_shared<Call>();
  call->group = handle != nullptr ? handle->core : nullptr;
  if (Status status = prepare_for(handle.get(), *call, given, options); !status) {
    call->refused = true;
    call->end(std::move(status));
  }
  return call;
}

/// With `waits`, the task ends only when the call does.
Callback<Completion> starting(std::shared_ptr<Call> call, bool waits) {
  return [call = std::move(call), waits](Completion done) mutable {
    if (call->ended.load(std::memory_order_relaxed) || !waits) {
      done.finish(call->status);
    }
    if (!call->ended.load(std::memory_order_relaxed)) {
      call->caller = std::move(done);
      call->group->start(call);
    }
  };
}

Callback<Completion> waiting_for(std::shared_ptr<Call> call, const CallOptions& options) {
  return [call = std::move(call), options](Completion done) {
    call->ended ? done.finish(call->status)
                : call->waiters.add(*call->group, std::move(done), options);
  };
}

Status check_ranks(std::string_view call, std::span<const int> ranks, int size) {
  std::set<int> seen;
  for (const int rank : ranks) {
    if (rank < 0 || rank >= size) {
      return mistake("{}: there is no rank {} in a group of {}", call, rank, size);
    }
    if (!seen.insert(rank).second) {
      return mistake("{}: rank {} is given twice", call, rank);
    }
  }
  return {};
}

/// Once this has succeeded, `take_successor` gives the new group.
Callback<Completion> deciding(const std::shared_ptr<GroupHandle>& handle,
                              std::span<const int> exclude, const CallOptions& options) {
  const Status status = handle ? check_ranks("shrink", exclude, handle->core->size()) : Status();
  if (!handle || !status) {
    return ending_with(status);
  }
  return [core = handle->core, ranks = std::vector(exclude.begin(), exclude.end()),
          options = handle->core->bound(options)](Completion done) {
    core->closed().ok() ? core->shrinking().call(ranks, std::move(done), options)
                        : done.finish(core->closed());
  };
}

Result<std::shared_ptr<GroupHandle>> take_successor(GroupCore& core) {
  if (!core.closed().ok()) {
    return core.closed();
  }
  const std::shared_ptr<GroupCore> successor = core.shrinking().take_successor();
  if (successor == nullptr) {
    return mistake("shrink: another call has been given the new group");
  }
  return std::make_shared<GroupHandle>(successor);
}

}  // namespace
}  // namespace cluster

bool Work::done() const noexcept {
  return call_ == nullptr || call_->ended.load(std::memory_order_acquire);
}

bool Work::refused() const noexcept { return call_ != nullptr && call_->refused; }

void Work::wait(Callback<Status> callback, const CallOptions& options) const {
  if (call_ == nullptr || call_->group == nullptr) {
    return Executor().run(nullptr, std::move(callback));
  }
  call_->group->executor().run(cluster::waiting_for(call_, options), std::move(callback));
}

Status Work::wait(const CallOptions& options) const try {
  if (done()) {
    return call_ != nullptr ? call_->status : cluster::empty("Work");
  }
  return call_->group->executor().run(cluster::waiting_for(call_, options));
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

void Work::cancel() const {
  if (!done()) {
    call_->cancelled = true;
    // A task, so that the scan comes after the call's start.
    call_->group->executor().run(
        [group = call_->group](Completion done) {
          group->scan_soon();
          done.finish({});
        },
        nullptr);
  }
}

int Work::source() const noexcept { return call_ != nullptr && done() ? call_->peer : any_rank; }

Result<Group> Group::join(Context& context, const GroupOptions& group,
                          const CallOptions& options) try {
  Result<cluster::Meeting> meeting = cluster::meet(context, group, options);
  if (!meeting) {
    return meeting.status();
  }
  Group joined(std::make_shared<cluster::GroupHandle>(std::make_shared<cluster::GroupCore>(
      meeting->node, std::move(meeting->roster), group.rank, group.timeout)));
  cluster::GroupCore& core = *joined.handle_->core;
  const Status status = core.executor().run([&](Completion done) {
    core.open(meeting->pipes);
    meeting->node->core()->start();
    done.finish({});
  });
  return status ? Result(std::move(joined)) : status;
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

int Group::rank() const noexcept { return handle_ ? handle_->core->rank() : 0; }

int Group::size() const noexcept { return handle_ ? handle_->core->size() : 0; }

std::vector<int> Group::original_ranks() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    ranks.push_back(handle_->core->roster().members[rank].original_rank);
  }
  return ranks;
}

Status Group::status() const { return handle_ ? handle_->core->status() : cluster::empty("Group"); }

std::vector<Path> Group::paths(int rank) const {
  return (handle_ ? handle_->core->links().pipe_to(rank) : Pipe()).paths();
}

Stats Group::stats(int rank) const {
  return (handle_ ? handle_->core->links().pipe_to(rank) : Pipe()).stats();
}

Status Group::check(const GroupCall& call) const try {
  cluster::Call made;
  return cluster::prepare_for(handle_.get(), made, call, {});
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

void Group::run(const GroupCall& call, Callback<Status> callback,
                const CallOptions& options) const {
  cluster::executor_of(handle_).run(
      cluster::starting(cluster::make_call(handle_, call, options), true), std::move(callback));
}

Status Group::run(const GroupCall& call, const CallOptions& options) const {
  cluster::Call made;
  return cluster::run_blocking(handle_.get(), made, call, options);
}

Work Group::start(const GroupCall& call, const CallOptions& options) const {
  Work work(cluster::make_call(handle_, call, options));
  if (!work.done()) {
    handle_->core->executor().run(cluster::starting(work.call_, false), nullptr);
  }
  return work;
}

void Group::recv(Buffer output, int from, int tag, Callback<Result<int>> callback,
                 const CallOptions& options) const {
  const std::shared_ptr<cluster::Call> call = cluster::make_call(
      handle_, {.kind = GroupCall::Kind::recv, .outputs = {&output, 1}, .rank = from, .tag = tag},
      options);
  cluster::executor_of(handle_).run(
      cluster::starting(call, true),
      [call, callback = std::move(callback)](const Status& status) mutable {
        callback(status ? Result<int>(call->peer) : Result<int>(status));
      });
}

Result<int> Group::recv(Buffer output, int from, int tag, const CallOptions& options) const {
  cluster::Call made;
  const Status status = cluster::run_blocking(
      handle_.get(), made,
      {.kind = GroupCall::Kind::recv, .outputs = {&output, 1}, .rank = from, .tag = tag}, options);
  return status ? Result<int>(made.peer) : Result<int>(status);
}

Result<Group> Group::subgroup(std::span<const int> ranks) const try {
  Status status =
      handle_ ? cluster::check_ranks("subgroup", ranks, size()) : cluster::empty("Group");
  if (status && std::find(ranks.begin(), ranks.end(), rank()) == ranks.end()) {
    status = cluster::mistake("subgroup: only its own ranks make it, and {} is not one", rank());
  }
  const auto core = status ? handle_->core->make_subgroup(ranks) : status;
  if (!core) {
    return core.status();
  }
  (*core)->executor().run(
      [core = *core](Completion done) {
        core->open();
        done.finish({});
      },
      nullptr);
  return Group(std::make_shared<cluster::GroupHandle>(*core));
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

void Group::shrink(std::span<const int> exclude, Callback<Result<Group>> callback,
                   const CallOptions& options) const {
  cluster::executor_of(handle_).run(
      cluster::deciding(handle_, exclude, options),
      [core = handle_ ? handle_->core : nullptr,
       callback = std::move(callback)](const Status& status) mutable {
        auto handle = status ? cluster::take_successor(*core) : status;
        callback(handle ? Result(Group(*std::move(handle))) : handle.status());
      });
}

Result<Group> Group::shrink(std::span<const int> exclude, const CallOptions& options) const try {
  const Executor& executor = cluster::executor_of(handle_);
  Status status = handle_ ? executor.run(cluster::deciding(handle_, exclude, options))
                          : cluster::empty("Group");
  Group successor;
  if (status) {
    status = executor.run([&](Completion done) {
      const auto handle = cluster::take_successor(*handle_->core);
      successor = handle ? Group(*handle) : Group();
      done.finish(handle.status());
    });
  }
  return status ? Result(std::move(successor)) : status;
} catch (const std::bad_alloc&) {
  return cluster::no_memory();
}

void Group::close(Callback<Status> callback, const CallOptions& options) const {
  cluster::executor_of(handle_).run(handle_ ? handle_->closing(options.deadline) : nullptr,
                                    std::move(callback));
}

Status Group::close(const CallOptions& options) const {
  return handle_ ? handle_->core->executor().run(handle_->closing(options.deadline))
                 : cluster::empty("Group");
}

void Group::abort(std::string_view reason) const {
  if (handle_) {
    const int own = rank();
    const Status cause =
        cluster::failure(Code::cancelled, "{} aborted the group{}{}",
                         handle_->core->name_ranks({&own, 1}), reason.empty() ? "" : ": ", reason);
    handle_->core->executor().run(
        [core = handle_->core, cause](Completion done) {
          core->fail({.from = core->collectives().current(), .cause = cause});
          done.finish({});
        },
        nullptr);
  }
}

}  // namespace tensorwire
