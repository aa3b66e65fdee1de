#include "transport/shared/rails/queue_pair.h"

#include <arpa/inet.h>
#include <sys/resource.h>

#include <cerrno>
#include <span>

#include "platform/error.h"
#include "platform/gpu.h"

namespace tensorwire::detail {
namespace {

/// A completion costs a write over the bus, and retires every request before it.
constexpr std::uint32_t signal_interval = 32;
constexpr int poll_batch = 32;
/// No device reports how much it can inline, so these are tried in turn.
constexpr std::array<std::uint32_t, 3> inline_sizes{220, 60, 0};

/// A request's id is its number, then a bit that marks a READ, then its tag. A receive's is 0.
constexpr int number_shift = 9;
constexpr std::uint64_t read_bit = 1U << 8;

}  // namespace

void QueuePair::fail(std::string why) {
  if (failure_.empty()) {
    failure_ = std::move(why);
  }
}

void QueuePair::fail(const char* call, int number) {
  fail(fmt::format("{}: {}", call, describe_errno(number)));
}

void QueuePair::open(const Port& port, QueueObserver& observer) {
  ibv_context* context = port.nic->context.get();
  domain_ =
      std::make_shared<Domain>(Domain{port.nic, VerbsOwner<ibv_pd>(verbs().alloc_pd(context))});
  if (domain_->domain == nullptr) {
    return fail("ibv_alloc_pd", errno);
  }
  queue_.reset(verbs().create_cq(context, send_depth + receive_depth, &observer,
                                 static_cast<Fabric::Watched&>(*port.nic).channel(), 0));
  if (queue_ == nullptr) {
    return fail("ibv_create_cq", errno);
  }
  create_pair(port, observer);
  for (std::uint32_t posted = 0; posted < receive_depth; posted += receive_batch) {
    post_receives();
  }
}

void QueuePair::create_pair(const Port& port, QueueObserver& observer) {
  for (const std::uint32_t size : inline_sizes) {
    ibv_qp_init_attr wanted{};
    wanted.qp_context = &observer;
    wanted.send_cq = wanted.recv_cq = queue_.get();
    wanted.cap = {send_depth, receive_depth, 1, 1, size};
    wanted.qp_type = IBV_QPT_RC;
    pair_.reset(verbs().create_qp(domain_->domain.get(), &wanted));
    if (pair_ != nullptr) {
      max_inline_ = wanted.cap.max_inline_data;
      break;
    }
  }
  if (pair_ == nullptr) {
    return fail("ibv_create_qp for a reliable connection", errno);
  }
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_INIT;
  attributes.port_num = static_cast<std::uint8_t>(port.info.port);
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  modify(attributes, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

void QueuePair::modify(ibv_qp_attr& attributes, int mask) {
  if (const int number = failure_.empty() ? verbs().modify_qp(pair_.get(), &attributes, mask) : 0) {
    fail("ibv_modify_qp", number);
  }
}

void QueuePair::silence() noexcept {
  if (pair_ != nullptr) {
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_ERR;
    verbs().modify_qp(pair_.get(), &attributes, IBV_QP_STATE);
  }
}

ibv_mr* QueuePair::register_pages(const void* data, std::size_t size, int access,
                                  std::uint64_t alias) {
  ibv_pd* const domain = domain_->domain.get();
  return alias != 0 ? verbs().reg_mr_iova(domain, const_cast<void*>(data), size, alias, access)
                    : verbs().reg_mr(domain, const_cast<void*>(data), size, access);
}

Result<MemoryKey> QueuePair::register_memory(const void* data, std::size_t size, int access,
                                             std::uint64_t alias) {
  ibv_mr* registration = register_pages(data, size, access, alias);
  if (registration != nullptr) {
    counters_.registrations.add(1);
    return MemoryKey(domain_, registration);
  }
  const int number = errno;
  if (rlimit limit{}; (number == ENOMEM || number == EPERM) &&
                      ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    return error(Code::resource_exhausted,
                 "RDMA needs to pin {} KiB more, and the memlock limit is {} KiB; raise it with "
                 "`ulimit -l unlimited`, or in a container with `--ulimit memlock=-1`",
                 (size + 1023) / 1024, limit.rlim_cur / 1024);
  }
  return error(Code::unreachable, "ibv_reg_mr of {} bytes: {}", size, describe_errno(number));
}

Result<MemoryKey> QueuePair::register_device_memory(int device, const std::byte* data,
                                                    std::size_t size, int access,
                                                    std::uint64_t alias) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  std::uintptr_t start = 0;
  const Fd pages = gpu::prepare_for_rdma(device, data, size, start);
  ibv_mr* registration = nullptr;
  bool out_of_room = false;
  if (pages && verbs().reg_dmabuf_mr != nullptr) {
    registration = verbs().reg_dmabuf_mr(domain_->domain.get(), address - start, size,
                                         alias != 0 ? alias : address, pages.get(), access);
    out_of_room = registration == nullptr && errno == ENOMEM;
  }
  if (registration == nullptr) {
    registration = register_pages(data, size, access, alias);
  }
  if (registration == nullptr) {
    const int number = errno;
    return error(out_of_room || number == ENOMEM ? Code::resource_exhausted : Code::unreachable,
                 "the NIC cannot register GPU memory ({}); that takes dma-buf or the "
                 "nvidia-peermem module, and room in the GPU's BAR",
                 describe_errno(number));
  }
  counters_.registrations.add(1);
  return MemoryKey(domain_, registration);
}

ibv_send_wr& QueuePair::add(ibv_wr_opcode opcode, LocalRange local, RemoteAddress remote,
                            bool signalled) {
  if (chained_ == max_chain) {
    ring_doorbell();
  }
  signalled = signalled || unsignalled_ + 1 == signal_interval;
  unsignalled_ = signalled ? 0 : unsignalled_ + 1;
  if (opcode != IBV_WR_RDMA_READ) {
    counters_.sends.add(1);
    counters_.signalled_sends.add(signalled ? 1 : 0);
  }
  ranges_[chained_] = {reinterpret_cast<std::uintptr_t>(local.data), local.length, local.key};
  ibv_send_wr& request = requests_[chained_];
  request.wr_id = ++posted_ << number_shift;
  request.next = nullptr;
  request.sg_list = &ranges_[chained_];
  // To some devices, a range of no bytes is one of 2 GiB.
  request.num_sge = local.length != 0 ? 1 : 0;
  request.opcode = opcode;
  request.send_flags = signalled ? IBV_SEND_SIGNALED : 0;
  request.wr.rdma = {remote.address, remote.key};
  if (chained_ != 0) {
    requests_[chained_ - 1].next = &request;
  }
  ++chained_;
  return request;
}

std::uint64_t QueuePair::write(LocalRange from, RemoteAddress to, std::uint32_t immediate) {
  ibv_send_wr& request = add(IBV_WR_RDMA_WRITE_WITH_IMM, from, to, false);
  request.imm_data = htonl(immediate);
  if (from.length != 0 && from.length <= max_inline_) {
    request.send_flags |= IBV_SEND_INLINE;
  }
  return posted_;
}

std::uint64_t QueuePair::read(LocalRange to, RemoteAddress from, std::uint8_t tag) {
  add(IBV_WR_RDMA_READ, to, from, true).wr_id |= read_bit | tag;
  return posted_;
}

std::uint64_t QueuePair::store(LocalRange from, RemoteAddress to) {
  add(IBV_WR_RDMA_WRITE, from, to, false);
  return posted_;
}

std::uint64_t QueuePair::mark(RemoteAddress to) {
  add(IBV_WR_RDMA_WRITE, {}, to, true);
  return posted_;
}

void QueuePair::ring_doorbell() {
  if (std::exchange(chained_, 0) == 0 || !failure_.empty() || pair_ == nullptr) {
    return;
  }
  counters_.doorbells.add(1);
  ibv_send_wr* refused = nullptr;
  if (const int number = ibv_post_send(pair_.get(), requests_.data(), &refused)) {
    fail("ibv_post_send", std::abs(number));
  }
}

void QueuePair::post_receives() {
  std::array<ibv_recv_wr, receive_batch> requests{};
  for (std::size_t index = 1; index < requests.size(); ++index) {
    requests[index - 1].next = &requests[index];
  }
  ibv_recv_wr* refused = nullptr;
  if (const int number =
          failure_.empty() ? ibv_post_recv(pair_.get(), requests.data(), &refused) : 0) {
    fail("ibv_post_recv", std::abs(number));
  }
}

bool QueuePair::poll(Handler& handler) {
  if (pair_ == nullptr) {
    return false;
  }
  std::array<ibv_wc, poll_batch> completions;
  const int count = ibv_poll_cq(queue_.get(), poll_batch, completions.data());
  if (count <= 0) {
    if (count < 0) {
      fail("ibv_poll_cq failed");
    }
    return false;
  }
  counters_.completions.add(static_cast<std::uint64_t>(count));
  for (const ibv_wc& completion : std::span(completions).first(static_cast<std::size_t>(count))) {
    if (completion.status != IBV_WC_SUCCESS) {
      fail(verbs().wc_status_str(completion.status));
    } else if (completion.wr_id != 0) {
      completed_ = completion.wr_id >> number_shift;
      if ((completion.wr_id & read_bit) != 0) {
        handler.on_read(static_cast<std::uint8_t>(completion.wr_id));
      }
    } else {
      if (++receives_used_ == receive_batch) {
        receives_used_ = 0;
        post_receives();
      }
      if (completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
        handler.on_immediate(ntohl(completion.imm_data));
      }
    }
  }
  return true;
}

void QueuePair::arm() {
  if (const int number = pair_ != nullptr ? ibv_req_notify_cq(queue_.get(), 0) : 0) {
    fail("ibv_req_notify_cq", std::abs(number));
  }
}

}  // namespace tensorwire::detail
