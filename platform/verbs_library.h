#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <memory>
#include <string>

// libibverbs and librdmacm, loaded on first use so that one binary runs with or without them.
// Posting and polling need no entry here: they go through the device's own table.

#include "platform/memory_gauges.h"

namespace tensorwire::detail {

struct VerbsLibrary {
  /// Why it cannot be used; empty if it can.
  std::string failure;
  /// Of rdma-core, such as 44; 0 if the name of its file does not tell.
  int release;
  decltype(&::ibv_get_device_list) get_device_list;
  decltype(&::ibv_free_device_list) free_device_list;
  decltype(&::ibv_open_device) open_device;
  decltype(&::ibv_close_device) close_device;
  decltype(&::ibv_query_device) query_device;
  decltype(&::ibv_query_port) query_port;
  decltype(&::ibv_get_async_event) get_async_event;
  decltype(&::ibv_ack_async_event) ack_async_event;
  decltype(&::ibv_event_type_str) event_type_str;
  decltype(&::ibv_alloc_pd) alloc_pd;
  decltype(&::ibv_dealloc_pd) dealloc_pd;
  /// The one form that takes the optional flags, such as relaxed ordering.
  decltype(&::ibv_reg_mr_iova2) reg_mr_iova2;
  decltype(&::ibv_dereg_mr) dereg_mr;
  decltype(&::ibv_create_comp_channel) create_comp_channel;
  decltype(&::ibv_destroy_comp_channel) destroy_comp_channel;
  decltype(&::ibv_create_cq) create_cq;
  decltype(&::ibv_destroy_cq) destroy_cq;
  decltype(&::ibv_get_cq_event) get_cq_event;
  decltype(&::ibv_ack_cq_events) ack_cq_events;
  decltype(&::ibv_create_qp) create_qp;
  decltype(&::ibv_destroy_qp) destroy_qp;
  decltype(&::ibv_modify_qp) modify_qp;
  decltype(&::ibv_wc_status_str) wc_status_str;
  decltype(&::_ibv_query_gid_table) query_gid_table;
  decltype(&::ibv_query_pkey) query_pkey;
  // These may be null.
  decltype(&::ibv_query_ece) query_ece;
  decltype(&::ibv_set_ece) set_ece;
  decltype(&::ibv_reg_dmabuf_mr) reg_dmabuf_mr;
};

struct RdmacmLibrary {
  std::string failure;
  decltype(&::rdma_create_event_channel) create_event_channel;
  decltype(&::rdma_destroy_event_channel) destroy_event_channel;
  decltype(&::rdma_create_id) create_id;
  decltype(&::rdma_destroy_id) destroy_id;
  decltype(&::rdma_bind_addr) bind_addr;
  decltype(&::rdma_set_option) set_option;
  decltype(&::rdma_listen) listen;
  decltype(&::rdma_resolve_addr) resolve_addr;
  decltype(&::rdma_resolve_route) resolve_route;
  decltype(&::rdma_init_qp_attr) init_qp_attr;
  decltype(&::rdma_connect) connect;
  decltype(&::rdma_accept) accept;
  decltype(&::rdma_establish) establish;
  decltype(&::rdma_get_cm_event) get_cm_event;
  decltype(&::rdma_ack_cm_event) ack_cm_event;
  decltype(&::rdma_event_str) event_str;
};

const VerbsLibrary& verbs();
const RdmacmLibrary& rdmacm();

/// Gives whether the device agreed.
inline bool deregister(ibv_mr* registration) noexcept {
  memory_gauges.registered_bytes -= registration->length;
  return verbs().dereg_mr(registration) == 0;
}

struct VerbsDeleter {
  void operator()(ibv_device** list) const { verbs().free_device_list(list); }
  void operator()(ibv_context* context) const { verbs().close_device(context); }
  void operator()(ibv_pd* domain) const { verbs().dealloc_pd(domain); }
  void operator()(ibv_mr* registration) const { deregister(registration); }
  void operator()(ibv_mw* window) const { ibv_dealloc_mw(window); }
  void operator()(ibv_comp_channel* channel) const { verbs().destroy_comp_channel(channel); }
  void operator()(ibv_cq* queue) const { verbs().destroy_cq(queue); }
  void operator()(ibv_qp* pair) const { verbs().destroy_qp(pair); }
  void operator()(rdma_event_channel* channel) const { rdmacm().destroy_event_channel(channel); }
  void operator()(rdma_cm_id* id) const { rdmacm().destroy_id(id); }
};

template <typename T>
using VerbsOwner = std::unique_ptr<T, VerbsDeleter>;

}  // namespace tensorwire::detail
