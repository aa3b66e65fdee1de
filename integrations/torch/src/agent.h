#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "callee.h"
#include "caller.h"
#include "shutdown_barrier.h"

namespace tensorwire_torch {

/// A context that listens. It comes before the agent, which needs every worker's address.
struct Port {
  /// Throws if a setting is bad, or the address cannot be had.
  Port(std::string name, const std::string& address);

  std::shared_ptr<tensorwire::Context> context;
  tensorwire::Listener listener;
};

/// What PyTorch sees. None of its calls may be made with the GIL.
class Agent final : public rpc::RpcAgent {
 public:
  Agent(const Port& port, Group group, std::size_t threads, float timeout);
  ~Agent() override;

  FuturePtr send(const rpc::WorkerInfo& to, MessagePtr message, float timeout,
                 const rpc::DeviceMap& map) override;
  /// Throws unless a call to that worker can be made.
  void greet(rpc::worker_id_t rank);

  using RpcAgent::getWorkerInfo;
  const rpc::WorkerInfo& getWorkerInfo(const std::string& name) const override;
  const rpc::WorkerInfo& getWorkerInfo(rpc::worker_id_t rank) const override;
  std::vector<rpc::WorkerInfo> getWorkerInfos() const override;
  rpc::DeviceMap getDeviceMap(const rpc::WorkerInfo& to) const override;
  const std::vector<c10::Device>& getDevices() const override { return group_->devices; }
  std::unordered_map<std::string, std::string> getMetrics() override;

  void startImpl() override;
  void join(bool shutdown, float timeout) override;
  void sync() override { join(false, 0); }
  void shutdownImpl() override;
  /// As `shutdown`, but it does not wait long for the handlers that are running.
  void leave();
  /// Whether this is a forked child, which has none of the agent's threads.
  [[nodiscard]] bool inherited() const;

 private:
  void addGilWaitTime(std::chrono::microseconds wait) override;
  const Member& member(std::int64_t rank) const;
  void check_not_inherited() const;

  const std::shared_ptr<tensorwire::Context> context_;
  const std::shared_ptr<const Group> group_;
  const std::shared_ptr<Workers> workers_;
  const std::shared_ptr<Caller> caller_;
  const std::shared_ptr<ShutdownBarrier> barrier_;
  const std::shared_ptr<Callee> callee_;
  std::unordered_map<std::string, std::size_t> ranks_;

  const unsigned forks_at_start_;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> leaving_ = false;
  std::atomic<std::int64_t> gil_waits_ = 0;
  std::atomic<std::int64_t> gil_wait_us_ = 0;
};

}  // namespace tensorwire_torch
