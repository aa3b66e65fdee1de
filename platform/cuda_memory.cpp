// Checking, making and sharing device memory.

#include <algorithm>
#include <bit>
#include <optional>

#include "platform/background_worker.h"
#include "platform/cuda_driver.h"
#include "platform/error.h"

namespace tensorwire::detail::gpu {
namespace {

struct Pointer {
  unsigned type = 0;
  int device = -1;
  /// The driver may write a bool or an int here.
  unsigned managed = 0;
  CUdeviceptr start = 0;
  std::size_t size = 0;
};

/// All zero for memory that the driver does not know.
Pointer look_up(CUdeviceptr address) {
  Pointer pointer;
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                        CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  std::array<void*, 5> values{&pointer.type, &pointer.device, &pointer.managed, &pointer.start,
                              &pointer.size};
  const CUresult result =
      cuda().pointer_get_attributes(attributes.size(), attributes.data(), values.data(), address);
  return result == CUDA_SUCCESS ? pointer : Pointer();
}

/// Empty if the driver will not say.
std::optional<bool> flag_of(const void* data, CUpointer_attribute attribute) {
  unsigned value = 0;
  return cuda().pointer_get_attribute != nullptr &&
                 cuda().pointer_get_attribute(&value, attribute, address_of(data)) == CUDA_SUCCESS
             ? std::optional(value != 0)
             : std::nullopt;
}

Status overrun(std::size_t size, std::size_t available) {
  return error(Code::invalid_argument, "has {} bytes, but its allocation ends after {}", size,
               available);
}

/// A reserved range may be mapped in chunks, with holes, and on several devices.
Status check_chunks(CUdeviceptr address, std::size_t size, int device) {
  const Current current(device);
  if (!current.status()) {
    return {current.status().code(), "cannot be checked: " + current.status().message()};
  }
  for (CUdeviceptr next = address; next - address < size;) {
    CUdeviceptr start = 0;
    std::size_t length = 0;
    const CUresult result = cuda().mem_get_address_range(&start, &length, next);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_FOUND &&
        result != CUDA_ERROR_INVALID_VALUE) {
      return {Code::device_error,
              "cannot be checked: " + check(result, "cuMemGetAddressRange", device).message()};
    }
    // The driver knows the first byte, so this is memory that it does not describe in chunks.
    if (result != CUDA_SUCCESS && next == address) {
      return {};
    }
    if (result != CUDA_SUCCESS || start + length <= next ||
        (next != address && look_up(next).device != device)) {
      return overrun(size, next - address);
    }
    next = start + length;
  }
  return {};
}

}  // namespace

Result<Allocation> check_range(const void* data, std::size_t size, Device claimed) {
  const CUdeviceptr address = address_of(data);
  const Pointer pointer = look_up(address);
  const bool managed = pointer.managed != 0;
  const Device actual =
      pointer.type == CU_MEMORYTYPE_DEVICE ? Device{DeviceType::cuda, pointer.device} : Device{};
  if (!managed && actual != claimed) {
    // A device that has failed may no longer know its own memory.
    if (claimed.type == DeviceType::cuda && actual == Device{} &&
        state_of(claimed.index).context != nullptr) {
      const Result<Event> probe = Event::fence(claimed.index, Direction::between_devices);
      if (const Status health = probe ? probe->reached().status() : probe.status(); !health) {
        return Status(health.code(), "cannot be checked: " + health.message());
      }
    }
    return error(Code::invalid_device, "is said to be on {}, but its pointer is {}",
                 to_string(claimed),
                 actual == Device{} ? "not in any GPU's memory" : "on " + to_string(actual));
  }
  if (claimed == Device{}) {
    return Allocation{managed};
  }
  if (const std::size_t available = pointer.start + pointer.size - address; size > available) {
    return overrun(size, available);
  }
  if (Status status = managed ? Status() : check_chunks(address, size, claimed.index); !status) {
    return status;
  }
  return Allocation{managed};
}

Result<std::shared_ptr<std::byte>> allocate(int device, std::size_t size, bool wait) {
  // An IPC handle opens whole blocks of this size, so none may be shared with other memory.
  constexpr std::size_t block = std::size_t{2} << 20;
  size = std::max(size, (size + block - 1) / block * block);
  const Current current(device);
  CUdeviceptr address = 0;
  Status status = current.status() ? check(cuda().mem_alloc(&address, size), "cuMemAlloc", device)
                                   : current.status();
  if (!status) {
    return status;
  }
  std::shared_ptr<std::byte> memory(reinterpret_cast<std::byte*>(address),
                                    [device](std::byte* data) {
                                      background::run([device, data] {
                                        const Current owner(device);
                                        cuda().mem_free(address_of(data));
                                      });
                                    });
  CUstream stream = current.stream(Direction::between_devices);
  status = check(cuda().memset_d8_async(address, 0, size, stream), "cuMemsetD8Async", device);
  if (status && wait) {
    status = check(cuda().stream_synchronize(stream), "cuStreamSynchronize", device);
  }
  if (!status) {
    return status;
  }
  return memory;
}

Result<std::byte*> allocate_pinned(int device, std::size_t size) {
  const Current current(device);
  void* data = nullptr;
  const Status status = current.status()
                            ? check(cuda().mem_host_alloc(&data, size, CU_MEMHOSTALLOC_PORTABLE),
                                    "cuMemHostAlloc", device)
                            : current.status();
  return status ? Result(static_cast<std::byte*>(data)) : status;
}

Result<IpcHandle> export_memory(int device, const std::byte* allocation) {
  const Current current(device);
  CUipcMemHandle handle{};
  const Status status = current.status()
                            ? check(cuda().ipc_get_mem_handle(&handle, address_of(allocation)),
                                    "cuIpcGetMemHandle", device)
                            : current.status();
  return status ? Result(std::bit_cast<IpcHandle>(handle)) : status;
}

Result<Imported> import_memory(int device, const IpcHandle& handle) {
  const Current current(device);
  CUdeviceptr address = 0;
  Status status =
      current.status()
          ? check(cuda().ipc_open_mem_handle(&address, std::bit_cast<CUipcMemHandle>(handle),
                                             CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
                  "cuIpcOpenMemHandle", device)
          : current.status();
  if (!status) {
    return status;
  }
  // The driver's word for its size, not the peer's.
  CUdeviceptr start = 0;
  std::size_t size = 0;
  status =
      check(cuda().mem_get_address_range(&start, &size, address), "cuMemGetAddressRange", device);
  auto* data = reinterpret_cast<std::byte*>(address);
  if (!status) {
    background::run([device, data] { close_import(device, data); });
    return status;
  }
  return Imported{data, static_cast<std::size_t>(start + size - address)};
}

void close_import(int device, std::byte* data) noexcept {
  const Current current(device);
  cuda().ipc_close_mem_handle(address_of(data));
}

bool can_reach(int device, int other) {
  int can = 0;
  return device == other ||
         (cuda().device_can_access_peer(&can, state_of(device).handle, state_of(other).handle) ==
              CUDA_SUCCESS &&
          can != 0);
}

bool is_rdma_capable(int device, const std::byte* data) {
  const Current current(device);
  return flag_of(data, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE).value_or(true);
}

Fd prepare_for_rdma(int device, const std::byte* data, std::size_t size, std::uintptr_t& start) {
  const Current current(device);
  // Memory that is mapped in chunks refuses this, and does not need it.
  if (const unsigned on = 1; flag_of(data, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) != true) {
    cuda().pointer_set_attribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address_of(data));
  }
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
  const Current current(device);
  return current.status()
             ? check(cuda().flush_rdma_writes(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                              CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
                     "cuFlushGPUDirectRDMAWrites", device)
             : current.status();
}

}  // namespace tensorwire::detail::gpu
