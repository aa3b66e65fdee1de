#include "channels/verbs/exposer.h"
#include "channels/verbs/fetcher.h"
#include "transport/shared/rails/rdma_paths.h"

namespace tensorwire::detail {
namespace {

/// Serves twice: as `verbs` for sources on the host, and as `gpudirect` for those on a GPU.
class VerbsChannel final : public Channel, public Revocable, private RailUser {
 public:
  VerbsChannel(PathHost& host, DeviceType sources)
      : Channel(host, {.for_devices = sources != DeviceType::cpu,
                       .can_store = sources == DeviceType::cpu}),
        sources_(sources),
        rails_(Rails::of(host)),
        exposer_(host, rails_),
        fetcher_(host, rails_, traits.for_devices ? segment_slots : 0) {
    rails_.add(*this);
  }
  ~VerbsChannel() override { rails_.remove(*this); }

  // A rail's own trial is a READ in each direction.
  void start() override { host().accept(); }

  void on_control(std::uint64_t argument, Bytes body) override {
    if (argument == verbs_want && body.size() == sizeof(Want)) {
      exposer_.on_want(ByteReader(body).get<Want>());
    } else if (argument == verbs_grant && body.size() == sizeof(Grant)) {
      fetcher_.on_grant(ByteReader(body).get<Grant>());
    } else {
      host().fault().breach("it sent the verbs channel a malformed frame");
    }
  }

  Turn work() override {
    fetcher_.dispatch();
    return Turn::idle;
  }

  void stop() noexcept override {
    exposer_.stop();
    fetcher_.stop();
  }

  [[nodiscard]] Fit fit(const Piece& source) const noexcept override {
    if (source.device.type != sources_ || rails_.first_working() == nullptr ||
        (traits.for_devices && !suits_gpudirect(source))) {
      return Fit::unable;
    }
    // Other small tensors would be copied twice either way, and the transport needs no grants.
    return source.region != nullptr || source.length > min_registered_bytes ? Fit::fetched
                                                                            : Fit::last_resort;
  }

  bool offer(Transfer& source, ByteBuffer& to) override {
    exposer_.offer(source, to);
    return true;
  }
  bool share(Transfer& source, ByteBuffer& to) override { return exposer_.share(source, to); }
  Withdrawal withdraw(Transfer& source, std::uint64_t /*notice*/) override {
    exposer_.withdraw(source);
    return Withdrawal::unsure;
  }
  bool still_touches(const Transfer& source) override { return exposer_.has_keys(source); }
  bool still_fills(const Batch& batch) override { return fetcher_.still_fills(batch); }
  void release(Transfer& source) override { exposer_.release(source); }
  void forget(const RegionMemory& region) override {
    exposer_.forget(region);
    fetcher_.forget(region);
  }

  [[nodiscard]] bool check(Bytes offer, std::uint64_t length) const noexcept override {
    ByteReader reader(offer);
    return reader.get<VerbsOffer>().address <= ~length && reader.ok() &&
           reader.left() % sizeof(RailKey) == 0;
  }
  void fetch(std::span<Transfer> targets) noexcept override { fetcher_.fetch(targets); }

 private:
  void on_rail_up() override { host().offers_changed(); }
  bool on_rail_down(Rail& rail) override {
    exposer_.on_rail_down(rail);
    fetcher_.on_rail_down(rail);
    return false;
  }
  void on_read(Rail& rail, std::uint8_t tag) override { fetcher_.on_read(rail, tag); }

  const DeviceType sources_;
  Rails& rails_;
  Exposer exposer_;
  Fetcher fetcher_;
};

}  // namespace

std::unique_ptr<PathInstance> make_verbs_channel(PathHost& host) {
  return std::make_unique<VerbsChannel>(host, DeviceType::cpu);
}

std::unique_ptr<PathInstance> make_gpudirect_channel(PathHost& host) {
  return std::make_unique<VerbsChannel>(host, DeviceType::cuda);
}

}  // namespace tensorwire::detail
