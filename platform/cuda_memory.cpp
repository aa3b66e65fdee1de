// Making device memory and pinned memory, and readying it for a NIC.

#include <algorithm>
#include <optional>

#include "platform/background_worker.h"
#include "platform/cuda_driver.h"
#include "platform/memory_gauges.h"

namespace tensorwire::detail::gpu {
namespace {

/// Empty if the driver will not say.
std::optional<bool> flag_of(const void* data, CUpointer_attribute attribute) {
  unsigned value = 0;
  return cuda().pointer_get_attribute != nullptr &&
                 cuda().pointer_get_attribute(&value, attribute, address_of(data)) == CUDA_SUCCESS
             ? std::optional(value != 0)
             : std::nullopt;
}

/// Without this, a `cudaMemcpy` may return before a NIC can see its bytes.
void make_memops_synchronous(const std::byte* data) {
  constexpr unsigned on = 1;
  // `CU_CTX_SYNC_MEMOPS`, which older headers lack.
  constexpr unsigned whole_context = 0x80;
  // Memory that is mapped in chunks has no such flag of its own.
  if (unsigned flags = 0;
      flag_of(data, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) != true &&
      cuda().pointer_set_attribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address_of(data)) !=
          CUDA_SUCCESS &&
      cuda().ctx_set_flags != nullptr && cuda().ctx_get_flags(&flags) == CUDA_SUCCESS &&
      (flags & whole_context) == 0) {
    cuda().ctx_set_flags((flags & ~unsigned{CU_CTX_MAP_HOST}) | whole_context);
  }
}

}  // namespace

Result<std::shared_ptr<std::byte>> allocate(int device, std::size_t size) {
  // An IPC handle opens whole blocks of this size, so none may be shared with other memory.
  constexpr std::size_t block = std::size_t{2} << 20;
  size = std::max(size, (size + block - 1) / block * block);
  const RelaxedCurrent current(device);
  CUdeviceptr address = 0;
  Status status = current.status() ? check(cuda().mem_alloc(&address, size), "cuMemAlloc", device)
                                   : current.status();
  if (!status) {
    return status;
  }
  std::shared_ptr<std::byte> memory(reinterpret_cast<std::byte*>(address),
                                    [device](std::byte* data) {
                                      background::run([device, data] {
                                        const RelaxedCurrent owner(device);
                                        cuda().mem_free(address_of(data));
                                      });
                                    });
  CUstream stream = current.stream(Direction::between_devices);
  status = check(cuda().memset_d8_async(address, 0, size, stream), "cuMemsetD8Async", device);
  if (status) {
    status = check(cuda().stream_synchronize(stream), "cuStreamSynchronize", device);
  }
  if (!status) {
    return status;
  }
  return memory;
}

Result<std::byte*> allocate_pinned(int device, std::size_t size) {
  const RelaxedCurrent current(device);
  void* data = nullptr;
  const Status status = current.status()
                            ? check(cuda().mem_host_alloc(&data, size, CU_MEMHOSTALLOC_PORTABLE),
                                    "cuMemHostAlloc", device)
                            : current.status();
  memory_gauges.cuda_pinned_bytes += status ? size : 0;
  return status ? Result(static_cast<std::byte*>(data)) : status;
}

Result<std::shared_ptr<void>> pin(int device, std::shared_ptr<const Mapping> memory) {
  const RelaxedCurrent current(device);
  void* data = memory->data();
  const Status status =
      current.status()
          ? check(cuda().mem_host_register(data, memory->size(), CU_MEMHOSTREGISTER_PORTABLE),
                  "cuMemHostRegister", device)
          : current.status();
  if (!status) {
    return status;
  }
  memory_gauges.cuda_pinned_bytes += memory->size();
  return std::shared_ptr<void>(data, [device, held = std::move(memory)](void*) {
    background::run([device, held] {
      const RelaxedCurrent owner(device);
      cuda().mem_host_unregister(held->data());
      memory_gauges.cuda_pinned_bytes -= held->size();
    });
  });
}

bool is_rdma_capable(int device, const std::byte* data) {
  const Current current(device);
  return flag_of(data, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE).value_or(true);
}

Fd prepare_for_rdma(int device, const std::byte* data, std::size_t size, std::uintptr_t& start) {
  const RelaxedCurrent current(device);
  make_memops_synchronous(data);
  const auto page = static_cast<std::uintptr_t>(::sysconf(_SC_PAGESIZE));
  start = address_of(data) / page * page;
  const std::size_t length = (address_of(data) + size - start + page - 1) / page * page;
  int fd = -1;
  return state_of(device).has_dma_buf &&
                 cuda().mem_get_handle_for_address_range(
                     &fd, start, length, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0) == CUDA_SUCCESS
             ? Fd(fd)
             : Fd();
}

Status flush_rdma_writes(int device) {
  if (!state_of(device).needs_flush) {
    return {};
  }
  const RelaxedCurrent current(device);
  return current.status()
             ? check(cuda().flush_rdma_writes(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                              CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES),
                     "cuFlushGPUDirectRDMAWrites", device)
             : current.status();
}

}  // namespace tensorwire::detail::gpu
