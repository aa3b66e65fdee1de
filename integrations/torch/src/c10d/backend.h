#pragma once

#include <torch/version.h>

#include <atomic>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "work.h"

namespace tensorwire_torch {

/// `torch.distributed`'s backend "tensorwire", on one of the library's groups.
class GroupBackend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using Handle = c10::intrusive_ptr<c10d::Work>;

  /// `options` has all but the store.
  static c10::intrusive_ptr<GroupBackend> join(Runtime& runtime, c10d::Store& store,
                                               tensorwire::GroupOptions options);
  GroupBackend(Runtime& runtime, tensorwire::Group group, std::chrono::milliseconds timeout);

  const std::string getBackendName() const override { return "tensorwire"; }
  std::uint64_t getSequenceNumberForGroup() override { return calls_; }
  void setSequenceNumberForGroup() override {}

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override;
  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;

  Handle allgather(TensorLists& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override;
  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override;
  Handle allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override;
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override;
  Handle gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  Handle scatter(Tensors& outputs, TensorLists& inputs,
                 const c10d::ScatterOptions& options) override;

  Handle reduce_scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ReduceScatterOptions& options) override;
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override;
  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override;

  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  Handle alltoall_base(at::Tensor& output, at::Tensor& input,
                       std::vector<std::int64_t>& output_splits,
                       std::vector<std::int64_t>& input_splits,
                       const c10d::AllToAllOptions& options) override;

  Handle send(Tensors& tensors, int to, int tag) override;
  Handle recv(Tensors& tensors, int from, int tag) override;
  Handle recvAnysource(Tensors& tensors, int tag) override;
  Handle barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) override;

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  c10d::ErrorType getError() override;
  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<std::int64_t>& exclude, int flags,
                                           const c10::intrusive_ptr<Options>& options) override;
  void abort() override { group_.abort(); }
  void shutdown() override;
#endif
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  Handle gather_into_tensor(at::Tensor& output, at::Tensor& input,
                            const c10d::GatherOptions& options) override;
#endif

 private:
  class Builder;

  [[nodiscard]] tensorwire::CallOptions bound(
      std::chrono::milliseconds timeout = c10d::kUnsetTimeout) const;
  Handle receive(Tensors& tensors, int from, int tag);

  Runtime& runtime_;
  const tensorwire::Group group_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<std::uint64_t> calls_ = 0;
  /// The number of the last one that no future's callback made.
  std::atomic<std::uint64_t> last_direct_call_ = 0;
  std::atomic<std::uint32_t> monitored_barriers_ = 0;
  std::mutex mutex_;
  tensorwire::Work last_collective_;
};

}  // namespace tensorwire_torch
