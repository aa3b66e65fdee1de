#include "caller.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/rpc/utils.h>

#include <algorithm>
#include <thread>

#include "error_text.h"
#include "thread_state.h"

namespace tensorwire_torch {
namespace {

std::exception_ptr as_error(const std::string& text) {
  return std::make_exception_ptr(std::runtime_error(text));
}

bool is_retried(rpc::MessageType type) {
  return type == rpc::RREF_FORK_REQUEST || type == rpc::RREF_CHILD_ACCEPT ||
         type == rpc::RREF_USER_DELETE;
}

/// After its last retry, PyTorch throws from the future's callback. If the future has failed before
/// that is attached, it runs on PyTorch's own thread, and ends the process. That thread lets go of
/// the future once it has attached the callback.
void await_callback(const FuturePtr& future) {
  using namespace std::chrono_literals;
  const Clock::time_point deadline = Clock::now() + 10s;
  while (future.use_count() > 1 && Clock::now() < deadline) {
    std::this_thread::sleep_for(100us);
  }
}

}  // namespace

FuturePtr Caller::call(const Member& callee, MessagePtr request, std::chrono::milliseconds timeout,
                       const rpc::DeviceMap& map) {
  workers_->check_may_block();
  const auto rank = static_cast<std::size_t>(callee.info.id_);
  const std::int64_t id = next_id_++;
  const bool counted = !control::includes(request->type());
  const bool retried = is_retried(request->type());
  const Header header{
      .token = callee.token, .id = id, .caller = static_cast<std::uint32_t>(group_->rank)};
  std::shared_ptr<PackedMessage> packed = pack(header, std::move(request), map, callee);
  auto future = c10::make_intrusive<rpc::JitFuture>(at::AnyClassType::get(), group_->devices);
  const Clock::time_point deadline = timeout.count() != 0 ? Clock::now() + timeout : never;

  std::unique_lock lock(mutex_);
  TORCH_CHECK(!closed_, group_->self().info.name_, " cannot call ", callee.info.name_,
              ": RPC is no longer running on this node");
  Route& route = routes_[rank];
  if (route.link == nullptr && !route.loss) {
    route.link = std::make_shared<Link>(context_->connect(callee.address), shared_from_this(),
                                        group_, workers_);
    route.link->start();
  }
  const std::shared_ptr<Link> link = route.link;
  calls_.emplace(id, Call{future, rank, counted, retried, timeout, deadline});
  begun_ += counted ? 1 : 0;
  active_ += counted ? 1 : 0;
  if (route.loss) {
    fail(id, *route.loss);
  } else if (deadline != never) {
    const auto entry = deadlines_.emplace_hint(deadlines_.end(), deadline, id);
    if (entry == deadlines_.begin()) {
      workers_->set_alarm(deadline);
    }
  }
  lock.unlock();

  if (link != nullptr) {
    link->write(std::move(packed), [self = shared_from_this(), id](const std::string& reason) {
      const std::lock_guard held(self->mutex_);
      self->fail(id, reason);
    });
  }
  workers_->expect_to_block();
  return future;
}

void Caller::expire() {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    Call call = *withdraw(deadlines_.begin()->second);
    // Programs, and PyTorch itself, look for the start of this sentence.
    const std::string text =
        c10::str("RPC ran for more than set timeout (", call.timeout.count(),
                 " ms): ", group_->members[call.callee].info.name_, " has not replied");
    post_error(std::move(call), rpc::makeRPCError(text, rpc::RPCErrorType::TIMEOUT));
  }
  if (!deadlines_.empty()) {
    workers_->set_alarm(deadlines_.begin()->first);
  }
}

std::vector<std::shared_ptr<Link>> Caller::close() {
  std::vector<std::shared_ptr<Link>> open;
  const std::lock_guard lock(mutex_);
  closed_ = true;
  while (!calls_.empty()) {
    fail(calls_.begin()->first, group_->self().info.name_ + " has shut RPC down");
  }
  for (Route& route : routes_) {
    if (route.link != nullptr) {
      open.push_back(std::move(route.link));
    }
  }
  return open;
}

std::vector<std::shared_ptr<Link>> Caller::links() {
  std::vector<std::shared_ptr<Link>> open;
  const std::lock_guard lock(mutex_);
  for (const Route& route : routes_) {
    if (route.link != nullptr) {
      open.push_back(route.link);
    }
  }
  return open;
}

std::size_t Caller::active() {
  const std::lock_guard lock(mutex_);
  return active_;
}

std::optional<std::uint64_t> Caller::await_rest(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return at_rest_.wait_until(lock, deadline, [this] { return active_ == 0; })
             ? std::optional(begun_)
             : std::nullopt;
}

bool Caller::expects(const Header& header) const { return (header.type & rpc::RESPONSE_TYPE) != 0; }

void Caller::received(Link& /*link*/, std::shared_ptr<PackedMessage> packed) {
  const std::lock_guard lock(mutex_);
  if (!packed->fault.empty()) {
    fail(packed->header.id, packed->fault);
  } else if (std::optional<Call> call = withdraw(packed->header.id)) {
    post_end(Workers::reply, std::move(*call),
             [this, packed](const Call& ending) { complete(ending, *packed); });
  }
}

void Caller::ended(Link& link, const tensorwire::Status& reason) {
  const std::lock_guard lock(mutex_);
  const auto route = std::find_if(routes_.begin(), routes_.end(),
                                  [&](const Route& one) { return one.link.get() == &link; });
  if (route == routes_.end()) {
    return;
  }
  route->link = nullptr;
  if (reason.code() != tensorwire::Code::resource_exhausted) {
    route->loss = reason.message();
  }
  std::vector<std::int64_t> lost;
  for (const auto& [id, call] : calls_) {
    if (&routes_[call.callee] == &*route) {
      lost.push_back(id);
    }
  }
  for (const std::int64_t id : lost) {
    fail(id, reason.message());
  }
}

std::string Caller::describe_failure(std::size_t callee, const std::string& reason) const {
  return c10::str("RPC to ", group_->members[callee].info.name_, " failed: ", reason);
}

void Caller::complete(const Call& call, PackedMessage& reply) const {
  if (reply.header.type == rpc::MessageType::EXCEPTION) {
    call.future->setError(as_error({reply.payload.begin(), reply.payload.end()}));
    return;
  }
  // Not Message::getStorages, which knows only some of the layouts.
  std::vector<rpc::JitFuture::WeakStorage> storages;
  if (!reply.streams.empty()) {
    for (const c10::Storage& storage : reply.parts.storages) {
      storages.push_back(storage.getWeakStorageImpl());
    }
  }
  MessagePtr message;
  try {
    message = unpack(reply);
  } catch (const std::exception& error) {
    call.future->setError(as_error(describe_failure(call.callee, what(error))));
    return;
  }
  // The future records its events on the current streams.
  const c10::MultiStreamGuard guard(reply.streams);
  call.future->markCompleted(std::move(message), std::move(storages));
}

std::optional<Caller::Call> Caller::withdraw(std::int64_t id) {
  auto entry = calls_.extract(id);
  if (entry.empty()) {
    return std::nullopt;
  }
  deadlines_.erase({entry.mapped().deadline, id});
  return std::move(entry.mapped());
}

void Caller::fail(std::int64_t id, const std::string& reason) {
  if (std::optional<Call> call = withdraw(id)) {
    std::string error = describe_failure(call->callee, reason);
    post_error(std::move(*call), std::move(error));
  }
}

void Caller::post_error(Call call, std::string error) {
  post_end(Workers::failure, std::move(call), [error = std::move(error)](const Call& ending) {
    if (ending.retried) {
      await_callback(ending.future);
    }
    ending.future->setError(as_error(error));
  });
}

/// Ending a future runs the user's callbacks, which may block, or make further calls.
template <typename End>
void Caller::post_end(Workers::Kind kind, Call call, End end) {
  workers_->post(kind, [self = shared_from_this(), call = std::move(call), end = std::move(end)] {
    const auto count = c10::make_scope_exit([&] {
      const std::lock_guard lock(self->mutex_);
      if (call.counted && --self->active_ == 0) {
        self->at_rest_.notify_all();
      }
    });
    suspect_default_device();
    end(call);
  });
}

}  // namespace tensorwire_torch
