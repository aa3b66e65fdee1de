#include "channels/cuda/gpu_channel.h"
#include "channels/cuda/gpu_paths.h"
#include "channels/cuda/pinned_slot.h"
#include "channels/cuda/slot_receiver.h"
#include "core/path/path_set.h"
#include "core/wire/descriptor_codec.h"

namespace tensorwire::detail {
namespace {

/// Each filled slot is offered by a host channel, as a host tensor would be.
class Staged final : public GpuChannel,
                     public Revocable,
                     private SlotSender::Medium,
                     private SlotReceiver::Medium {
 public:
  explicit Staged(PathHost& host)
      : GpuChannel(host),
        sender_(host, *this, gpu::Direction::to_host, PinnedSlot::bytes),
        receiver_(host, *this) {}

  // Only the host channels need a trial.
  void start() override { host().accept(); }

  void on_control(std::uint64_t argument, Bytes body) override {
    switch (argument) {
      case slot_want:
        return sender_.on_want(body);
      case slot_ready:
        return receiver_.on_ready(body);
      case slot_free:
        return sender_.on_free(body);
      default:
        return host().fault().breach("it sent cuda_staged step {}", argument);
    }
  }

  Turn work() override {
    begin_fetches([this](Transfer& target) { receiver_.fetch(target); });
    return sender_.work() ? Turn::busy : Turn::idle;
  }

  void stop() noexcept override {
    GpuChannel::stop();
    receiver_.stop();
  }

  [[nodiscard]] Fit fit(const Piece& source) const noexcept override {
    return source.device.type == DeviceType::cuda ? Fit::copied : Fit::unable;
  }
  bool offer(Transfer& source, ByteBuffer& to) override {
    source.handle = sender_.offer(source);
    to.put(source.handle);
    return true;
  }
  bool share(Transfer& source, ByteBuffer& to) override { return offer(source, to); }
  Withdrawal withdraw(Transfer& source, std::uint64_t /*notice*/) override {
    sender_.withdraw(source.handle);
    return Withdrawal::unsure;
  }
  bool still_touches(const Transfer& source) override { return sender_.still_reads(source.handle); }
  void release(Transfer& source) override { sender_.release(source.handle); }
  [[nodiscard]] bool check(Bytes offer, std::uint64_t /*length*/) const noexcept override {
    return offer.size() == sizeof(std::uint64_t);
  }

 private:
  struct Slot {
    PinnedSlot memory;
    Transfer lent;
  };

  Result<std::byte*> acquire(std::size_t slot, int device) override {
    const bool has_none = std::all_of(slots_.begin(), slots_.end(), [](const Slot& each) {
      return each.memory.data() == nullptr;
    });
    Result<PinnedSlot> memory = PinnedSlot::borrow(device, gpu::Direction::to_host, has_none);
    if (!memory) {
      return memory.status();
    }
    slots_[slot].memory = std::move(*memory);
    return slots_[slot].memory.data();
  }

  Status lend(std::size_t slot, std::size_t length, PathMask avoided, ByteBuffer& to) override {
    Transfer& lent = slots_[slot].lent;
    lent = {Piece{slots_[slot].memory.data(), length}};
    lent.tried = avoided;
    return host().paths().offer(lent, to)
               ? Status()
               : Status(Code::unreachable, "no permitted host channel works");
  }

  void reclaim(std::size_t slot) override {
    host().paths().release(slots_[slot].lent);
    // After a breach, the host channel may be reading it still.
    if (!host().fault()) {
      slots_[slot] = {};
    }
  }

  [[nodiscard]] bool check_way(Bytes way, std::size_t length) const override {
    ByteReader reader(way);
    const Route route = read_route(reader);
    return reader.finished() && host().paths().check(route, length) &&
           !host().paths().channel(route.channel)->traits.for_devices;
  }

  void fetch_part(Transfer& part, Bytes way) override {
    ByteReader reader(way);
    const Route route = read_route(reader);
    part.channel = route.channel;
    part.offer = route.offer;
    host().paths().fetch({&part, 1});
  }

  std::array<Slot, slot_count> slots_;
  SlotSender sender_;
  SlotReceiver receiver_;
};

}  // namespace

std::unique_ptr<PathInstance> make_cuda_staged_channel(PathHost& host) {
  return make_path<Staged>(host);
}

}  // namespace tensorwire::detail
