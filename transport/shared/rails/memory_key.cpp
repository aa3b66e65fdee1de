#include "transport/shared/rails/memory_key.h"

#include <sys/resource.h>

#include <cerrno>

#include "platform/error.h"
#include "platform/gpu.h"

namespace tensorwire::detail {
namespace {

Status explain_host_refusal(std::size_t size, int number) {
  if (rlimit limit{}; (number == ENOMEM || number == EPERM) &&
                      ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    return error(Code::resource_exhausted,
                 "RDMA needs to pin {} KiB more, and the memlock limit is {} KiB; raise it with "
                 "`ulimit -l unlimited`, or in a container with `--ulimit memlock=-1`",
                 (size + 1023) / 1024, limit.rlim_cur / 1024);
  }
  return error(Code::unreachable, "ibv_reg_mr of {} bytes: {}", size, describe_errno(number));
}

}  // namespace

Result<Domain> make_domain(const std::shared_ptr<Nic>& nic) {
  ibv_pd* domain = verbs().alloc_pd(nic->context.get());
  if (domain == nullptr) {
    return os_error(Code::unreachable, "ibv_alloc_pd", errno);
  }
  return Domain(domain, [nic](ibv_pd* own) { verbs().dealloc_pd(own); });
}

Result<MemoryKey> MemoryKey::make(const Domain& domain, Device device, const std::byte* data,
                                  std::size_t size, unsigned access, std::uint64_t alias) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uint64_t name = alias != 0 ? alias : address;
  std::uintptr_t start = 0;
  const Fd pages =
      device != Device{} ? gpu::prepare_for_rdma(device.index, data, size, start) : Fd();
  ibv_mr* registration = nullptr;
  bool out_of_room = false;
  if (pages && verbs().reg_dmabuf_mr != nullptr) {
    registration = verbs().reg_dmabuf_mr(domain.get(), address - start, size, name, pages.get(),
                                         static_cast<int>(access));
    out_of_room = registration == nullptr && errno == ENOMEM;
  }
  // For a GPU, this goes through nvidia-peermem.
  if (registration == nullptr) {
    registration =
        verbs().reg_mr_iova2(domain.get(), const_cast<std::byte*>(data), size, name, access);
  }
  const int number = errno;
  if (registration != nullptr) {
    ++memory_gauges.registrations;
    memory_gauges.registered_bytes += registration->length;
    return MemoryKey(domain, registration);
  }
  return device == Device{}
             ? explain_host_refusal(size, number)
             : error(out_of_room || number == ENOMEM ? Code::resource_exhausted : Code::unreachable,
                     "the NIC cannot register GPU memory ({}); that takes dma-buf or the "
                     "nvidia-peermem module, and room in the GPU's BAR",
                     describe_errno(number));
}

}  // namespace tensorwire::detail
