#include "channels/cuda/ipc/sharing.h"

#include <sys/socket.h>

#include <algorithm>
#include <climits>

#include "platform/background_worker.h"

namespace tensorwire::detail {
namespace {

/// Regions that a peer has open, or is closing. Past that, tensors go through the arena.
constexpr std::size_t max_exports = 64;
/// Room for an honest peer's exports on each of 16 devices.
constexpr std::size_t max_imports = 16 * (max_exports + 16);

}  // namespace

Parting::~Parting() {
  ::shutdown(socket.get(), SHUT_WR);
  if (exports == nullptr) {
    return;
  }
  // With no socket to tell of it, the peer never lets go, and the memory is kept for good.
  background::keep_until_hang_up(std::move(socket), std::move(exports));
}

std::optional<DevicePlace> Exports::offer(const RegionMemory& region, const std::byte* data) {
  if (!regions_.contains(region.id)) {
    const Result<gpu::IpcHandle> handle = make_room()
                                              ? gpu::export_memory(region.device.index, region.data)
                                              : Status(Code::unreachable, "");
    if (!handle) {
      return std::nullopt;
    }
    regions_.add(region.id, {region.device_memory, {++last_label_, 0, *handle}});
  }
  DevicePlace place = regions_.use(region.id).place;
  place.offset = static_cast<std::uint64_t>(data - region.data);
  return place;
}

/// When it is full, this starts to close the least recently used, for a later tensor's sake.
bool Exports::make_room() {
  if (regions_.size() + closing_.size() < max_exports) {
    return true;
  }
  if (closing_.empty()) {
    close(regions_.evict());
  }
  return false;
}

void Exports::close(const std::optional<Export>& gone) {
  if (gone) {
    closing_.emplace(gone->place.label, gone->memory);
    host_.send(share_close, bytes_of(gone->place.label));
  }
}

Result<const Exports::Arena*> Exports::arena(int device, std::size_t size) {
  if (!arenas_.contains(device)) {
    const Result<std::shared_ptr<std::byte>> memory = gpu::allocate(device, size, false);
    const Result<gpu::IpcHandle> handle =
        memory ? gpu::export_memory(device, memory->get()) : memory.status();
    if (!handle) {
      return Status(Code::unreachable, handle.status().message());
    }
    arenas_.emplace(device, Arena{*memory, {++last_label_, 0, *handle}});
  }
  return &arenas_.at(device);
}

Imports::Import::~Import() {
  background::run(
      [on = device, data = memory.data, held = std::pair(std::move(parting), std::move(notice))] {
        gpu::close_import(on, data);
      });
}

Result<std::shared_ptr<Imports::Import>> Imports::open(const DevicePlace& place, int device) {
  const std::pair key(place.label, device);
  if (const auto found = open_.find(key); found != open_.end()) {
    return found->second;
  }
  if (open_.size() + closing_.size() >= max_imports) {
    return Status(Code::unreachable, "too much of the peer's GPU memory is open");
  }
  const Result<gpu::Imported> memory = gpu::import_memory(device, place.handle);
  if (!memory) {
    return Status(Code::unreachable, memory.status().message());
  }
  has_opened_any_ = true;
  return open_[key] = std::make_shared<Import>(device, *memory, parting_);
}

void Imports::on_close(std::uint64_t label) {
  if (closing_.size() >= max_imports) {
    return host_.fault().breach("it closed more GPU memory than it can have shared");
  }
  const auto notice = std::make_shared<bool>();
  for (auto entry = open_.lower_bound({label, INT_MIN});
       entry != open_.end() && entry->first.first == label;) {
    entry->second->notice = notice;
    entry = open_.erase(entry);
  }
  closing_.emplace_back(label, notice);
  host_.wake();
}

void Imports::report() {
  if (closing_.empty() || host_.fault()) {
    return;
  }
  std::erase_if(closing_, [this](const auto& entry) {
    const bool closed = entry.second.expired();
    if (closed) {
      host_.send(share_closed, bytes_of(entry.first));
    }
    return closed;
  });
  if (!closing_.empty()) {
    poll_timer_.set();
  }
}

}  // namespace tensorwire::detail
