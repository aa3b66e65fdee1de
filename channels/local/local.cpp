#include "channels/local/local.h"

#include <mutex>

#include "channels/copy_channel.h"
#include "channels/process_registry.h"
#include "core/base/handle_table.h"

namespace tensorwire::detail {
namespace {

/// What one end offers. The other copies under the lock, so taking the lock waits for that copy.
struct Offers {
  std::mutex mutex;
  HandleTable<Bytes> sources;
  /// As `Channel::notices_due`.
  std::uint64_t notices = 0;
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

  bool share(Transfer& source, ByteBuffer& to) override { return offer(source, to); }

  void withdraw(Transfer& source, std::uint64_t notice) override {
    const std::lock_guard lock(trial_.own().mutex);
    *trial_.own().sources.find(source.handle) = {nullptr, source.length};
    trial_.own().notices = notice;
  }

  std::uint64_t notices_due() override {
    const std::lock_guard lock(trial_.peer().mutex);
    return trial_.peer().notices;
  }

  void release(Transfer& source) override {
    const std::lock_guard lock(trial_.own().mutex);
    trial_.own().sources.remove(source.handle);
  }

  [[nodiscard]] bool check(Bytes offer, std::uint64_t /*length*/) const noexcept override {
    return offer.size() == sizeof(std::uint64_t);
  }

 private:
  std::size_t copy(std::span<const Slice> slices, std::string& /*failure*/) override {
    const std::lock_guard lock(trial_.peer().mutex);
    if (trial_.peer().revoked) {
      note_revoked();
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
