#include <algorithm>

#include "channels/cuda/device_copier.h"
#include "channels/cuda/gpu_channel.h"
#include "channels/cuda/gpu_paths.h"
#include "channels/cuda/ipc/sharing.h"
#include "channels/cuda/slot_receiver.h"
#include "platform/socket.h"
#include "transport/shared/local_peer.h"

namespace tensorwire::detail {
namespace {

/// A device copies this in about as long as the two ends take to pass a slot between them.
constexpr std::size_t arena_slot_bytes = std::size_t{8} << 20;

// An offer is the source device's UUID, and then a `DevicePlace` in a region or a handle to ask
// for.
constexpr std::size_t region_offer_bytes = sizeof(gpu::Uuid) + sizeof(DevicePlace);
constexpr std::size_t arena_offer_bytes = sizeof(gpu::Uuid) + sizeof(std::uint64_t);
/// As a source's handle.
constexpr std::uint64_t in_region = ~std::uint64_t{0};

/// Only memory that the library allocated is exported. The user may free any other at will, and a
/// handle to it would open its whole allocation. Nor is a region that has been exposed, since a
/// handle lets the peer write to it for good.
class CudaIpc final : public GpuChannel,
                      public Revocable,
                      private SlotSender::Medium,
                      private SlotReceiver::Medium {
 public:
  explicit CudaIpc(PathHost& host)
      : GpuChannel(host),
        local_peer_(LocalPeer::of(host)),
        exports_(std::make_shared<Exports>(host)),
        imports_(host, parting_),
        sender_(host, *this, gpu::Direction::between_devices, arena_slot_bytes),
        receiver_(host, *this) {}

  ~CudaIpc() override {
    if (!exports_->empty()) {
      parting_->exports = exports_;
      prepare_parting();
    }
  }

  // A trial would start the driver in processes that never use a GPU. The first import serves.
  void start() override {
    if (local_peer_.peer_pid() == ::getpid()) {
      host().refuse("the peer is in this process, which cannot open its own handles");
    } else {
      host().accept();
    }
  }

  void on_control(std::uint64_t argument, Bytes body) override {
    switch (argument) {
      case slot_want:
        return sender_.on_want(body);
      case slot_ready:
        return receiver_.on_ready(body);
      case slot_free:
        return sender_.on_free(body);
      case share_close:
        return imports_.on_close(ByteReader(body).get<std::uint64_t>());
      case share_closed:
        return exports_->on_closed(ByteReader(body).get<std::uint64_t>());
      default:
        return host().fault().breach("it sent cuda_ipc step {}", argument);
    }
  }

  Turn work() override {
    begin_fetches([this](Transfer& target) { begin(target); });
    const bool receiving = copier_.collect([this] {
      if (local_peer_.revoked()) {
        host().fault().raise(Code::peer_lost, "the peer took its tensor back in mid-read");
      }
      return host().fault().status();
    });
    imports_.report();
    return sender_.work() || receiving ? Turn::busy : Turn::idle;
  }

  void stop() noexcept override {
    GpuChannel::stop();
    receiver_.stop();
  }

  bool still_fills(const Batch& batch) override { return copier_.fills(batch); }

  // The sender's side.

  [[nodiscard]] Fit fit(const Piece& source) const noexcept override {
    return source.device.type == DeviceType::cuda ? Fit::mapped : Fit::unable;
  }

  bool offer(Transfer& source, ByteBuffer& to) override {
    to.put(gpu::survey().gpus[static_cast<std::size_t>(source.device.index)].uuid);
    const RegionMemory* region = source.region != nullptr ? source.region->memory.get() : nullptr;
    if (const std::optional<DevicePlace> place =
            region != nullptr && region->device_memory != nullptr && !source.region->was_exposed
                ? exports_->offer(*region, source.data)
                : std::nullopt) {
      source.handle = in_region;
      to.put(*place);
    } else {
      source.handle = sender_.offer(source);
      to.put(source.handle);
    }
    return true;
  }

  bool share(Transfer& source, ByteBuffer& to) override { return offer(source, to); }
  Withdrawal withdraw(Transfer& source, std::uint64_t /*notice*/) override {
    sender_.withdraw(source.handle);
    return Withdrawal::unsure;
  }
  bool still_touches(const Transfer& source) override { return sender_.still_reads(source.handle); }

  void release(Transfer& source) override {
    if (source.handle == in_region) {
      exports_->release(*source.region->memory);
    } else {
      sender_.release(source.handle);
    }
  }
  void forget(const RegionMemory& region) override { exports_->forget(region); }

  // The receiver's side.

  [[nodiscard]] bool check(Bytes offer, std::uint64_t /*length*/) const noexcept override {
    return offer.size() == region_offer_bytes || offer.size() == arena_offer_bytes;
  }

 private:
  Result<std::byte*> acquire(std::size_t slot, int device) override {
    const Result<const Exports::Arena*> arena =
        exports_->arena(device, slot_count * arena_slot_bytes);
    if (!arena) {
      return arena.status();
    }
    places_[slot] = (*arena)->place;
    places_[slot].offset = slot * arena_slot_bytes;
    return (*arena)->memory.get() + places_[slot].offset;
  }
  Status lend(std::size_t slot, std::size_t /*length*/, PathMask /*avoided*/,
              ByteBuffer& to) override {
    to.put(places_[slot]);
    return {};
  }
  void reclaim(std::size_t /*slot*/) override {}

  bool prepare_parting() {
    if (!parting_->socket) {
      parting_->socket = copy_socket(local_peer_.socket());
    }
    return static_cast<bool>(parting_->socket);
  }

  void begin(Transfer& target) {
    if (target.device.type != DeviceType::cuda) {
      return pass_on(target, "the buffer is on the host");
    }
    ByteReader reader(target.offer);
    const auto uuid = reader.get<gpu::Uuid>();
    const std::vector<gpu::Facts>& gpus = gpu::survey().gpus;
    const auto source = std::find_if(gpus.begin(), gpus.end(),
                                     [&](const gpu::Facts& each) { return each.uuid == uuid; });
    if (source == gpus.end()) {
      pass_on(target, "the sender's GPU is not visible to the receiver");
    } else if (!gpu::can_reach(target.device.index, static_cast<int>(source - gpus.begin()))) {
      pass_on(target, "the receiver's GPU has no peer access to the sender's");
    } else if (target.offer.size() == region_offer_bytes) {
      fetch_part(target, reader.rest());
    } else {
      receiver_.fetch(target);
    }
  }

  [[nodiscard]] bool check_way(Bytes way, std::size_t /*length*/) const override {
    return way.size() == sizeof(DevicePlace);
  }

  void fetch_part(Transfer& part, Bytes way) override {
    const auto place = ByteReader(way).get<DevicePlace>();
    const Result<std::shared_ptr<Imports::Import>> import =
        prepare_parting() ? imports_.open(place, part.device.index)
                          : Status(Code::unreachable, describe_errno(EMFILE));
    if (!import) {
      if (local_peer_.revoked()) {
        host().fault().raise(Code::peer_lost, "the peer took its tensor back in mid-read");
      } else if (!imports_.has_opened_any()) {
        host().refuse(import.status().message());
      }
      return part.owner->fetched(part, import.status());
    }
    const gpu::Imported& memory = (*import)->memory;
    if (place.offset > memory.size || part.offset + part.length > memory.size - place.offset) {
      host().fault().breach("it offered a range outside its {} bytes of GPU memory", memory.size);
      return part.owner->fetched(part, host().fault().status());
    }
    copier_.add(part, memory.data + place.offset + part.offset, part.device.index, *import);
    host().wake();
  }

  LocalPeer& local_peer_;
  const std::shared_ptr<Parting> parting_ = std::make_shared<Parting>();
  std::shared_ptr<Exports> exports_;
  Imports imports_;
  std::array<DevicePlace, slot_count> places_{};
  DeviceCopier copier_;
  SlotSender sender_;
  SlotReceiver receiver_;
};

}  // namespace

std::unique_ptr<PathInstance> make_cuda_ipc_channel(PathHost& host) {
  return make_path<CudaIpc>(host);
}

}  // namespace tensorwire::detail
