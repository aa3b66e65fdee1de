// A pipe at work. pipe_core_life.cpp has how it begins and ends.

#include "core/pipe/pipe_core.h"

#include "core/pipe/devices.h"

namespace tensorwire::detail {
namespace {

/// A blocking write that has waited this long may be one half of a deadlock.
constexpr std::chrono::seconds stall_time(5);

}  // namespace

void PipeCore::begin(Operation& operation) noexcept {
  const bool writing = operation.kind == OpKind::write;
  if (writing) {
    stats_.note_started(operation, operation.mailed);
  }
  if (!operation.status.ok() || (operation.bounded() && refuse_if_expired(operation)))
      [[unlikely]] {
    complete(operation);
    return;
  }
  if (!context().regions().empty()) {
    pin_regions(operation);
  }
  activate();
  session_.start(operation);
  // The first write of a round of callbacks leaves at once, in case the callback goes on for long.
  // Those after it leave together.
  if (enrolled_ && session_.has_output() && loop_.flush_soon(*this) &&
      (writing || operation.kind >= OpKind::revoke) && Loop::in_callback() != nullptr) {
    session_.flush();
  }
  if (writing && !operation.ended && operation.outcome != nullptr && slow_write_ == nullptr &&
      !warned_of_stall_) {
    slow_write_ = &operation;
    warn_at_ = Clock::now() + stall_time;
    scan_at(warn_at_);
  }
  if (!operation.ended && operation.outcome != nullptr && operation.outcome->rest != nullptr) {
    detachable_ = &operation;
    scan_at(operation.outcome->detach_at);
  }
  observe();
}

/// An expired call that would move data does nothing. One that only waits is tried once, unless it
/// has been cancelled. A pipe that has nothing more to give says that instead.
bool PipeCore::refuse_if_expired(Operation& operation) noexcept {
  const bool moves_data = operation.kind == OpKind::write || operation.kind == OpKind::read ||
                          operation.kind == OpKind::get || operation.kind == OpKind::put;
  if (operation.kind == OpKind::close || operation.kind == OpKind::revoke ||
      (session_.fault() && (session_.exhausted() || operation.kind != OpKind::read)) ||
      (!moves_data && !operation.stop.stop_requested())) {
    return false;
  }
  const Code code = ExpiryScan(Clock::now()).judge(operation);
  if (code != Code::ok) {
    operation.status = expiry_of(session_.fault(), operation.kind, code, " before it began");
  }
  return code != Code::ok;
}

void PipeCore::pin_regions(Operation& operation) noexcept {
  for (Piece& piece : operation.pieces) {
    piece.region = context().regions().pin(piece.data, piece.length);
    operation.pinned = operation.pinned || piece.region != nullptr;
  }
}

void PipeCore::complete(Request& request) noexcept {
  auto& operation = static_cast<Operation&>(request);
  if (operation.kind == OpKind::set_device_map && operation.status.ok()) [[unlikely]] {
    adopt_device_map(operation);
  }
  stats_.note_ended(operation);
  if (operation.pinned) {
    for (const Piece& piece : operation.pieces) {
      if (piece.region != nullptr) {
        context().regions().unpin(*piece.region);
      }
    }
  }
  if (&operation == slow_write_) {
    slow_write_ = nullptr;
  } else if (&operation == detachable_) {
    detachable_ = nullptr;
  }
  end_operation(operation);
}

void PipeCore::exposure_ended(RegionEntry* region) noexcept {
  token_issuer_.retire();
  if (region != nullptr) {
    context().regions().unpin(*region);
  }
}

void PipeCore::adopt_device_map(Operation& operation) noexcept {
  try {
    auto map = std::make_shared<const std::vector<DeviceMapping>>(operation.device_map);
    const std::lock_guard lock(view_mutex_);
    has_device_map_ = !map->empty();
    device_map_ = std::move(map);
  } catch (const std::bad_alloc&) {
    operation.status = out_of_memory();
  }
}

std::shared_ptr<const std::vector<DeviceMapping>> PipeCore::device_map() const {
  const std::lock_guard lock(view_mutex_);
  return device_map_;
}

bool PipeCore::poll() noexcept {
  const bool worked = session_.poll();
  observe();
  return worked;
}

bool PipeCore::arm() noexcept {
  const bool armed = session_.arm();
  observe();
  return armed;
}

void PipeCore::flush() noexcept {
  session_.flush();
  observe();
}

void PipeCore::forget(const RegionMemory& region) noexcept {
  session_.forget(region);
  if (enrolled_ && session_.has_output()) {
    activate();
    loop_.flush_soon(*this);
  }
  observe();
}

void PipeCore::expire(ExpiryScan& scan) noexcept {
  activate();
  // What has arrived in time counts, however late the loop comes to look at it.
  session_.poll();
  session_.expire(scan);
  if (detachable_ != nullptr && scan.passed(detachable_->outcome->detach_at)) {
    detach(*std::exchange(detachable_, nullptr));
  }
  observe();
  try {
    expire_connection(scan);
    if (slow_write_ != nullptr && scan.passed(warn_at_)) {
      slow_write_ = nullptr;
      warned_of_stall_ = true;
      warn(fmt::format(
          "pipe to {}: a blocking write has been stalled for {} s, waiting for the peer to read "
          "it. Two peers that both write first must use the form of write that takes a callback",
          session_.fault().peer(), stall_time.count()));
    }
  } catch (const std::bad_alloc&) {
    session_.abort(out_of_memory());
  }
  observe();
}

void PipeCore::callback_threw(OpKind kind, std::string_view what) noexcept {
  const Status cause =
      error(Code::callback_failed, "the callback of {} threw: {}", name_of(kind), what);
  context().log(LogLevel::error,
                session_.fault().describe(cause.code(), cause.message()).message());
  abort(cause.code(), cause.message());
}

std::string PipeCore::find_device_fault(Device device) { return detail::find_device_fault(device); }

void PipeCore::warn(std::string text) { context().log(LogLevel::warning, text); }

void PipeCore::paths_changed() {
  std::vector<Path> paths = session_.paths();
  const std::lock_guard lock(view_mutex_);
  paths_ = std::move(paths);
  peer_name_ = session_.peer_name();
}

Status PipeCore::status() const {
  const std::lock_guard lock(view_mutex_);
  return status_;
}

std::string PipeCore::peer_name() const {
  const std::lock_guard lock(view_mutex_);
  return peer_name_;
}

std::vector<Path> PipeCore::paths() const {
  const std::lock_guard lock(view_mutex_);
  return paths_;
}

}  // namespace tensorwire::detail
