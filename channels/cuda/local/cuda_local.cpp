#include "channels/cuda/device_copier.h"
#include "channels/cuda/gpu_channel.h"
#include "channels/cuda/gpu_paths.h"
#include "channels/handle_table.h"
#include "channels/process_registry.h"

namespace tensorwire::detail {
namespace {

/// What one end offers. The other starts its copies under the lock and notes them here, so that the
/// first can wait for them without the other's help.
struct DeviceOffers {
  std::mutex mutex;
  HandleTable<Piece> sources;
  /// The latest on each device.
  std::map<int, std::shared_ptr<const CopyBatch>> copies;
  bool revoked = false;
};

class CudaLocal final : public GpuChannel {
 public:
  using GpuChannel::GpuChannel;

  void start() override { trial_.start(host()); }
  void on_control(std::uint64_t /*argument*/, Bytes body) override {
    trial_.on_control(host(), body);
  }

  void stop() noexcept override {
    {
      const std::lock_guard lock(trial_.own().mutex);
      trial_.own().revoked = true;
    }
    stopped_ = true;
    GpuChannel::stop();
    if (is_read_by_peer()) {
      host().wake();
    }
  }

  bool still_fills(const Batch& batch) override { return copier_.fills(batch); }

  Turn work() override {
    start_copies();
    // A copy that began before a revocation is good: the sender waits for it.
    const bool copying = copier_.collect([] { return Status(); });
    return copying || (stopped_ && is_read_by_peer()) ? Turn::busy : Turn::idle;
  }

  [[nodiscard]] Fit fit(const Piece& source) const noexcept override {
    return source.device.type == DeviceType::cuda ? Fit::shared_process : Fit::unable;
  }

  bool offer(Transfer& source, ByteBuffer& to) override {
    const std::lock_guard lock(trial_.own().mutex);
    source.handle = trial_.own().sources.add(source);
    to.put(source.handle);
    return true;
  }

  void release(Transfer& source) override {
    const std::lock_guard lock(trial_.own().mutex);
    trial_.own().sources.remove(source.handle);
  }

  [[nodiscard]] bool check(Bytes offer, std::uint64_t /*length*/) const noexcept override {
    return offer.size() == sizeof(std::uint64_t);
  }

 private:
  [[nodiscard]] bool is_read_by_peer() const noexcept {
    const std::lock_guard lock(trial_.own().mutex);
    std::erase_if(trial_.own().copies, [](const auto& entry) {
      return entry.second == nullptr || entry.second->is_idle();
    });
    return !trial_.own().copies.empty();
  }

  void start_copies() {
    if (!has_fetches()) {
      return;
    }
    DeviceOffers& offers = trial_.peer();
    const std::lock_guard lock(offers.mutex);
    begin_fetches([&](Transfer& target) {
      const Piece* source = offers.sources.find(ByteReader(target.offer).get<std::uint64_t>());
      if (offers.revoked) {
        host().fault().raise(Code::peer_lost, "the peer took its tensor back in mid-read");
      } else if (source == nullptr || target.offset + target.length > source->length) {
        host().fault().breach("it offered bytes that it does not have");
      }
      if (host().fault()) {
        target.owner->fetched(target, host().fault().status());
      } else if (target.device.type != DeviceType::cuda) {
        pass_on(target, "the buffer is on the host");
      } else {
        std::shared_ptr<const CopyBatch>& latest = offers.copies[target.device.index];
        latest = copier_.add(target, source->data + target.offset, source->device.index);
      }
    });
    copier_.close();
  }

  ProcessTrial<DeviceOffers> trial_;
  DeviceCopier copier_;
  bool stopped_ = false;
};

}  // namespace

std::unique_ptr<PathInstance> make_cuda_local_channel(PathHost& host) {
  return make_path<CudaLocal>(host);
}

}  // namespace tensorwire::detail
