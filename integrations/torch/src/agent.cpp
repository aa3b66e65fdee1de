#include "agent.h"

#include <pthread.h>
#include <torch/csrc/distributed/rpc/request_callback_impl.h>

#include <algorithm>
#include <cmath>
#include <latch>
#include <map>

#include "thread_state.h"

namespace tensorwire_torch {
namespace {

using namespace std::chrono_literals;

/// For the peers to take what has been written, and for handlers to end when the process does.
constexpr Clock::duration farewell = 5s;

/// Zero means never, and so does a century.
std::chrono::milliseconds to_timeout(float seconds) {
  constexpr double century = 100.0 * 365 * 24 * 3600;
  if (seconds == 0 || !(seconds < century)) {
    return 0ms;
  }
  return std::chrono::milliseconds(std::llround(std::max(1000.0 * seconds, 1.0)));
}

/// How many forks lie between the first agent's process and this one. Every call asks, so this
/// takes the place of a system call for the process's id.
unsigned forks() {
  static unsigned count = 0;
  static const int error = ::pthread_atfork(nullptr, nullptr, [] { ++count; });
  TORCH_CHECK(error == 0, "cannot watch for forks: out of memory");
  return count;
}

/// The last two wrap another request.
bool may_run_python(rpc::MessageType type) {
  return type == rpc::PYTHON_CALL || type == rpc::PYTHON_REMOTE_CALL ||
         type == rpc::FORWARD_AUTOGRAD_REQ || type == rpc::RUN_WITH_PROFILING_REQ;
}

Callee::Handler make_handler(std::shared_ptr<ShutdownBarrier> barrier) {
  return [barrier = std::move(barrier), pytorch = std::make_shared<rpc::RequestCallbackImpl>()](
             rpc::Message& request, std::vector<c10::Stream> streams, Callee::Answer answer) {
    if (!control::includes(request.type())) {
      if (may_run_python(request.type())) {
        clear_default_device();
      }
      answer((*pytorch)(request, std::move(streams)));
      return;
    }
    TORCH_CHECK(request.type() <= control::liveness, "unknown request type ", +request.type());
    const auto reply = c10::make_intrusive<rpc::JitFuture>(at::AnyClassType::get());
    // First, since the chair closes its links as soon as it has ended the votes' futures.
    answer(reply);
    if (request.type() == control::vote) {
      barrier->take_vote(control::flag_of(request), reply);
    } else if (request.type() == control::greeting) {
      reply->markCompleted(control::message(control::answer));
    }
  };
}

void close_links(const std::vector<std::shared_ptr<Link>>& links) {
  const auto open = std::make_shared<std::latch>(std::ssize(links));
  for (const std::shared_ptr<Link>& link : links) {
    link->pipe().close([open](const tensorwire::Status&) { open->count_down(); },
                       {.deadline = farewell});
  }
  open->wait();
}

}  // namespace

Port::Port(std::string name, const std::string& address)
    : context(std::make_shared<tensorwire::Context>(
          tensorwire::ContextOptions{.name = std::move(name), .mode = tensorwire::Mode::poll})) {
  const tensorwire::Result<tensorwire::Listener> listening = context->listen(address);
  if (!listening) {
    throw std::runtime_error(listening.status().message());
  }
  listener = *listening;
}

// The callee has its own handler, since a thread in that may outlive the agent.
Agent::Agent(const Port& port, Group group, std::size_t threads, float timeout)
    : RpcAgent(group.self().info, nullptr, to_timeout(timeout)),
      context_(port.context),
      group_(std::make_shared<const Group>(std::move(group))),
      workers_(std::make_shared<Workers>(context_, threads)),
      caller_(std::make_shared<Caller>(context_, group_, workers_)),
      barrier_(std::make_shared<ShutdownBarrier>(group_, caller_)),
      callee_(std::make_shared<Callee>(port.listener, group_, workers_, make_handler(barrier_))),
      forks_at_start_(forks()) {
  for (const Member& one : group_->members) {
    ranks_.emplace(one.info.name_, one.info.id_);
  }
}

Agent::~Agent() {
  if (rpcAgentRunning_) {
    leave();
  }
}

FuturePtr Agent::send(const rpc::WorkerInfo& to, MessagePtr message, float timeout,
                      const rpc::DeviceMap& map) {
  check_not_inherited();
  TORCH_CHECK(message->isRequest(), "an RPC agent's send takes only requests");
  const Member& callee = member(to.id_);
  // A backward pass brings its own map: the inverse of the forward one.
  return caller_->call(callee, std::move(message),
                       timeout == rpc::kUnsetRpcTimeout ? getRpcTimeout() : to_timeout(timeout),
                       map.empty() ? callee.request_map : map);
}

void Agent::greet(rpc::worker_id_t rank) {
  caller_->call(member(rank), control::message(control::greeting), getRpcTimeout(), {})
      ->waitAndThrow();
}

const Member& Agent::member(std::int64_t rank) const {
  TORCH_CHECK(rank >= 0 && rank < std::ssize(group_->members), workerInfo_.name_,
              " could not find destination id ", rank, " among ", group_->members.size(),
              " workers");
  return group_->members[static_cast<std::size_t>(rank)];
}

bool Agent::inherited() const { return forks() != forks_at_start_; }

void Agent::check_not_inherited() const {
  TORCH_CHECK(!inherited(), "a forked child cannot use the RPC agent that it inherited from ",
              workerInfo_.name_, ": make the call in the parent");
}

const rpc::WorkerInfo& Agent::getWorkerInfo(const std::string& name) const {
  const auto found = ranks_.find(name);
  TORCH_CHECK(found != ranks_.end(), workerInfo_.name_, " could not find destination name ", name);
  return group_->members[found->second].info;
}

const rpc::WorkerInfo& Agent::getWorkerInfo(rpc::worker_id_t rank) const {
  return member(rank).info;
}

std::vector<rpc::WorkerInfo> Agent::getWorkerInfos() const {
  std::vector<rpc::WorkerInfo> infos;
  for (const Member& one : group_->members) {
    infos.push_back(one.info);
  }
  return infos;
}

rpc::DeviceMap Agent::getDeviceMap(const rpc::WorkerInfo& to) const {
  return member(to.id_).request_map;
}

std::unordered_map<std::string, std::string> Agent::getMetrics() {
  check_not_inherited();
  std::map<std::string, std::uint64_t> counts{
      {"agent.thread_pool_size", workers_->share()},
      {"agent.num_idle_threads", workers_->share() - workers_->running(Workers::request)},
      {"agent.client_active_calls", caller_->active()},
      {"agent.server_active_calls", callee_->active()},
      {"agent.server_active_async_calls", callee_->deferred()},
  };
  std::unordered_map<std::string, std::string> metrics;
  for (const auto& links : {caller_->links(), callee_->links()}) {
    for (const std::shared_ptr<Link>& link : links) {
      const std::string peer = link->pipe().peer_name();
      if (!ranks_.contains(peer)) {
        continue;
      }
      for (const tensorwire::Path& path : link->pipe().paths()) {
        if (path.active && path.kind == tensorwire::PathKind::transport) {
          metrics["tensorwire." + peer + ".transport"] = path.name;
        }
      }
      for (const tensorwire::ChannelStats& channel : link->pipe().stats().channels) {
        if (channel.bytes_sent != 0 || channel.bytes_received != 0) {
          const std::string prefix = "tensorwire." + peer + "." + channel.name;
          counts[prefix + ".bytes_sent"] += channel.bytes_sent;
          counts[prefix + ".bytes_received"] += channel.bytes_received;
        }
      }
    }
  }
  for (const auto& [name, count] : counts) {
    metrics[name] = std::to_string(count);
  }
  if (isGILProfilingEnabled()) {
    const auto waits = static_cast<double>(std::max<std::int64_t>(gil_waits_, 1));
    metrics["agent.gil_average_wait_time_us"] =
        std::to_string(static_cast<double>(gil_wait_us_) / waits);
  }
  return metrics;
}

void Agent::addGilWaitTime(std::chrono::microseconds wait) {
  gil_wait_us_ += wait.count();
  ++gil_waits_;
}

void Agent::startImpl() {
  callee_->start();
  workers_->start([caller = caller_] { caller->expire(); });
}

void Agent::join(bool /*shutdown*/, float timeout) {
  check_not_inherited();
  const std::chrono::milliseconds limit = to_timeout(timeout);
  barrier_->hold(limit == 0ms ? never : Clock::now() + limit);
}

void Agent::shutdownImpl() {
  if (stopped_.exchange(true)) {
    return;
  }
  workers_->expect_to_block();
  std::vector<std::shared_ptr<Link>> links = callee_->close();
  for (std::shared_ptr<Link>& link : caller_->close()) {
    links.push_back(std::move(link));
  }
  if (!workers_->standing_in()) {
    close_links(links);
  }
  workers_->stop_polling();
  context_->close();
  workers_->finish(leaving_ ? Clock::now() + farewell : never);
}

void Agent::leave() {
  leaving_ = true;
  shutdown();
}

}  // namespace tensorwire_torch
