#include "transport/shared/rails/fabric.h"

#include <fcntl.h>

#include <cerrno>

#include "platform/error.h"

namespace tensorwire::detail {
namespace {

/// Makes `watcher` call `on_ready` when `fd` is readable.
Status watch_events(std::optional<Watcher>& watcher, Reactor& reactor, int fd,
                    std::function<void(Events)> on_ready) {
  ::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) | O_NONBLOCK);
  watcher.emplace(reactor, fd, [handle = std::move(on_ready)](Events events) {
    try {
      handle(events);
    } catch (const std::bad_alloc&) {
      return;  // A trial's deadline, or a failed work request, will tell the same.
    }
  });
  watcher->watch({.read = true});
  return watcher->status();
}

}  // namespace

std::vector<Port> Fabric::ports(const RdmaOptions& options, bool ipv4) {
  return find_ports(options, ipv4, [this](ibv_device* device) { return open(device); });
}

Result<std::shared_ptr<Nic>> Fabric::open(ibv_device* device) {
  std::shared_ptr<Watched> nic = nics_[device->name].lock();
  if (nic == nullptr) {
    const Result<std::shared_ptr<Nic>> opened = Nic::open(device);
    if (!opened) {
      return opened.status();
    }
    nic = std::make_shared<Watched>(std::move(**opened), *this);
    if (Status status = nic->watch(); !status) {
      return status;
    }
    nics_[device->name] = nic;
  }
  return std::shared_ptr<Nic>(std::move(nic));
}

Status Fabric::Watched::watch() {
  channel_.reset(verbs().create_comp_channel(context.get()));
  if (channel_ == nullptr) {
    return os_error(Code::unreachable, "ibv_create_comp_channel", errno);
  }
  const Status status = watch_events(completions_, fabric_.reactor_, channel_->fd,
                                     [this](Events) { read_completion_events(); });
  return !status ? status
                 : watch_events(events_, fabric_.reactor_, context->async_fd,
                                [this](Events events) { read_async_events(events.broken); });
}

void Fabric::Watched::read_completion_events() noexcept {
  ibv_cq* queue = nullptr;
  void* observer = nullptr;
  while (verbs().get_cq_event(channel_.get(), &queue, &observer) == 0) {
    // At once, since a queue with unacknowledged events cannot be destroyed.
    verbs().ack_cq_events(queue, 1);
    static_cast<QueueObserver*>(observer)->on_completion_event();
  }
  if (errno != EAGAIN && errno != EINTR) {
    completions_->watch({});
  }
}

void Fabric::Watched::read_async_events(bool broken) {
  ibv_async_event event{};
  while (verbs().get_async_event(context.get(), &event) == 0) {
    verbs().ack_async_event(&event);
    const char* what = verbs().event_type_str(event.event_type);
    switch (event.event_type) {
      case IBV_EVENT_QP_FATAL:
      case IBV_EVENT_QP_REQ_ERR:
      case IBV_EVENT_QP_ACCESS_ERR:
        static_cast<QueueObserver*>(event.element.qp->qp_context)->on_queue_error(what);
        break;
      case IBV_EVENT_CQ_ERR:
        static_cast<QueueObserver*>(event.element.cq->cq_context)->on_queue_error(what);
        break;
      case IBV_EVENT_PORT_ERR:
        for (PortObserver* observer : fabric_.observers_) {
          observer->on_port_down(*this, event.element.port_num, "its link went down");
        }
        break;
      case IBV_EVENT_PORT_ACTIVE:
        for (PortObserver* observer : fabric_.observers_) {
          observer->on_port_up();
        }
        break;
      case IBV_EVENT_DEVICE_FATAL:
        return lose("its device failed or was removed");
      default:
        break;
    }
  }
  if (broken || (errno != EAGAIN && errno != EINTR)) {
    lose("its device stopped answering");
  }
}

void Fabric::Watched::lose(const char* what) {
  completions_->watch({});
  events_->watch({});
  fabric_.nics_.erase(name);
  for (PortObserver* observer : fabric_.observers_) {
    observer->on_port_down(*this, 0, what);
  }
}

Result<VerbsOwner<rdma_cm_id>> Fabric::make_connection_id(ConnectionObserver& observer) {
  if (!rdmacm().failure.empty()) {
    return Status(Code::unreachable, rdmacm().failure);
  }
  if (connections_ == nullptr) {
    VerbsOwner<rdma_event_channel> channel(rdmacm().create_event_channel());
    if (channel == nullptr) {
      return os_error(Code::unreachable, "rdma_create_event_channel", errno);
    }
    if (Status status = watch_events(connection_events_, reactor_, channel->fd,
                                     [this](Events) { read_connection_events(); });
        !status) {
      connection_events_.reset();
      return status;
    }
    connections_ = std::move(channel);
  }
  rdma_cm_id* id = nullptr;
  if (rdmacm().create_id(connections_.get(), &id, &observer, RDMA_PS_TCP) != 0) {
    return os_error(Code::unreachable, "rdma_create_id", errno);
  }
  return VerbsOwner<rdma_cm_id>(id);
}

void Fabric::read_connection_events() {
  rdma_cm_event* event = nullptr;
  while (rdmacm().get_cm_event(connections_.get(), &event) == 0) {
    // An id with an unacknowledged event cannot be destroyed, so the observer gets a copy.
    rdma_cm_event copy = *event;
    std::array<std::byte, 256> private_data{};
    if (copy.param.conn.private_data != nullptr) {
      std::memcpy(private_data.data(), copy.param.conn.private_data,
                  copy.param.conn.private_data_len);
    }
    copy.param.conn.private_data = private_data.data();
    rdmacm().ack_cm_event(event);
    VerbsOwner<rdma_cm_id> request(copy.event == RDMA_CM_EVENT_CONNECT_REQUEST ? copy.id : nullptr);
    static_cast<ConnectionObserver*>(copy.id->context)
        ->on_connection_event(copy, std::move(request));
  }
}

}  // namespace tensorwire::detail
