#include "channels/local/local.h"

#include <mutex>

#include "channels/copy_channel.h"
#include "channels/handle_table.h"
#include "channels/process_registry.h"

namespace tensorwire::detail {
namespace {

/// What one end offers. The other copies under the lock, so taking the lock waits for that copy.
struct Offers {
  std::mutex mutex;
  HandleTable<Bytes> sources;
  NoticeBoard board;
  bool revoked = false;
};

class Local final : public CopyChannel {
 public:
  using CopyChannel::CopyChannel;

  void start() override { trial_.start(host()); }
  void on_control(std::uint64_t /*argument*/, Bytes body) override {
    trial_.on_control(host(), body);
  }

  void stop() noexcept override {
    {
      const std::lock_guard lock(trial_.own().mutex);
      trial_.own().revoked = true;
    }
    CopyChannel::stop();
  }

  [[nodiscard]] Fit fit(const Piece& source) const noexcept override {
    return source.device.type == DeviceType::cpu ? Fit::shared_process : Fit::unable;
  }

  bool offer(Transfer& source, ByteBuffer& to) override {
    const std::lock_guard lock(trial_.own().mutex);
    source.handle = trial_.own().sources.add({source.data, source.length});
    to.put(source.handle);
    return true;
  }

  Withdrawal withdraw(Transfer& source, std::uint64_t notice) override {
    // In this order, so that a copy which is skipped is never taken for good.
    const Withdrawal result = CopyChannel::withdraw(source, notice);
    const std::lock_guard lock(trial_.own().mutex);
    *trial_.own().sources.find(source.handle) = {nullptr, source.length};
    return result;
  }

  void release(Transfer& source) override {
    const std::lock_guard lock(trial_.own().mutex);
    trial_.own().sources.remove(source.handle);
  }

  [[nodiscard]] bool check(Bytes offer, std::uint64_t /*length*/) const noexcept override {
    return offer.size() == sizeof(std::uint64_t);
  }

 private:
  [[nodiscard]] NoticeBoard& board(bool connecting) const noexcept override {
    return (connecting == host().connecting() ? trial_.own() : trial_.peer()).board;
  }

  std::size_t copy(std::span<const Slice> slices, std::string& /*failure*/) override {
    const std::lock_guard lock(trial_.peer().mutex);
    if (trial_.peer().revoked) {
      note_peer_ended();
      return 0;
    }
    for (const Slice& slice : slices) {
      const Bytes* source =
          trial_.peer().sources.find(ByteReader(slice.offer).get<std::uint64_t>());
      if (source == nullptr || slice.offset + slice.length > source->size()) {
        host().fault().breach("it offered bytes that it does not have");
        return 0;
      }
      if (source->data() != nullptr) {
        // Within one process, the two may be the same memory.
        std::memmove(slice.to, source->data() + slice.offset, slice.length);
      }
    }
    return slices.size();
  }

  ProcessTrial<Offers> trial_;
};

}  // namespace

std::unique_ptr<PathInstance> make_local_channel(PathHost& host) { return make_path<Local>(host); }

}  // namespace tensorwire::detail
