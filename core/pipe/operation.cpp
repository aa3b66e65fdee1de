#include "core/pipe/operation.h"

#include "core/pipe/endpoint.h"

namespace tensorwire::detail {
namespace {

/// Deeper than the window of any sender that keeps up.
constexpr std::size_t max_free = 2048;
/// Each of an operation's buffers keeps this much, enough for a few hundred tensors.
constexpr std::size_t kept_bytes = std::size_t{16} << 10;

template <typename T>
void reset(std::vector<T>& items) noexcept {
  items.clear();
  if (items.capacity() > kept_bytes / sizeof(T)) [[unlikely]] {
    items = std::vector<T>();
  }
}

}  // namespace

void Operation::StopRequest::operator()() const noexcept { owner->request_scan(); }

void Operation::run() noexcept {
  if (ended) {
    owner->deliver(*this);
  } else {
    owner->start(*this);
  }
}

void OperationPool::clear() noexcept {
  const std::lock_guard lock(mutex_);
  for (Shelf* shelf : {&own_, &shared_}) {
    while (Operation* operation = shelf->free.pop()) {
      delete operation;
    }
    shelf->count = 0;
  }
}

Operation& OperationPool::take_for_mail() {
  const std::lock_guard lock(mutex_);
  Operation& operation = shared_.take();
  operation.mailed = true;
  return operation;
}

void OperationPool::give_back(Operation& operation) noexcept {
  operation.ended = operation.pinned = false;
  if (operation.on_device || !operation.targets.empty() || operation.kind == OpKind::set_device_map)
      [[unlikely]] {
    operation.on_device = false;
    operation.wait = DeviceWait::none;
    operation.gates.clear();
    operation.targets.clear();
    operation.device_map.clear();
    reset(operation.device_copies);
  }
  if (operation.kind >= OpKind::expose) {
    operation.abandoned = false;
    reset(operation.rma.offsets);
  }
  operation.holds = 0;
  operation.bytes = 0;
  operation.outcome = nullptr;
  operation.descriptor = Descriptor();
  operation.head.reset(kept_bytes);
  reset(operation.pieces);
  if (operation.transfers.capacity() != 0) {
    reset(operation.transfers);
    reset(operation.late_offers);
  }
  if (!operation.status.ok() || operation.bounded()) {
    operation.status = Status();
    operation.deadline = never;
    operation.stop = std::stop_token();
  }
  if (operation.mailed) {
    const std::lock_guard lock(mutex_);
    shared_.put(operation);
  } else {
    own_.put(operation);
  }
}

void OperationPool::Shelf::put(Operation& operation) noexcept {
  if (count == max_free) [[unlikely]] {
    delete &operation;
  } else {
    ++count;
    free.push_front(operation);
  }
}

}  // namespace tensorwire::detail
