// Puts a pipe's frames on a rail: at first, and again after they have had to leave one. The
// dialling end proposes a rail and gives its ring; the other answers with its own, or with nothing.

#include "core/path/path_set.h"
#include "transport/shared/rails/rails.h"
#include "transport/shared/rails/rdma_paths.h"
#include "transport/verbs/write_ring.h"

namespace tensorwire::detail {
namespace {

struct RingEnd {
  std::uint64_t address;
  std::uint32_t key;
  std::uint32_t rail;
};

class VerbsTransport final : public TransportPath, private RailUser {
 public:
  explicit VerbsTransport(PathHost& host) : TransportPath(host), rails_(Rails::of(host)) {
    rails_.add(*this);
  }
  ~VerbsTransport() override { rails_.remove(*this); }

  void start() override {
    if (host().paths().usable(PathId::shm)) {
      host().refuse("shm is faster");
    } else if (host().connecting()) {
      propose();
    }
  }

  void on_control(std::uint64_t /*argument*/, Bytes body) override {
    ByteReader reader(body);
    const auto peer = reader.get<RingEnd>();
    if (state_ != (host().connecting() ? State::proposed : State::idle)) {
      host().fault().breach("it set up an RDMA ring out of turn");
    } else if (!host().connecting()) {
      answer(peer);
    } else if (reader.finished()) {
      begin(peer);
    } else {
      // If that was for want of the rail, the news of its failure came first.
      const bool rail_was_lost = ring_.rail() == nullptr;
      ring_.detach(Status(Code::unreachable, "the peer declined"));
      state_ = State::idle;
      if (rail_was_lost) {
        propose();
      }
    }
  }

  Transport& transport() noexcept override { return ring_; }

 private:
  enum class State : std::uint8_t { idle, proposed, carrying };

  class Ring final : public WriteRing {
   public:
    explicit Ring(VerbsTransport& owner) noexcept : owner_(owner) {}
    bool catch_up() override { return rail() != nullptr && owner_.rails_.poll(*rail()); }
    void released() override {
      owner_.state_ = State::idle;
      owner_.on_rail_up();
    }

   private:
    VerbsTransport& owner_;
  };

  /// Gives whether it has told the peer of this end's ring.
  bool open(Rail* rail) {
    const Result<RemoteAddress> own =
        rail != nullptr ? ring_.open(*rail) : Status(Code::unreachable, "its rail failed");
    if (own) {
      host().send(0, bytes_of(RingEnd{own->address, own->key, rail->id()}));
      return true;
    }
    rails_.warn_of_memlock(own.status(), "the verbs transport is not used");
    if (!has_begun_) {
      host().refuse(own.status().message());
    }
    return false;
  }

  void propose() {
    if (open(rails_.first_working())) {
      state_ = State::proposed;
    }
  }

  void answer(const RingEnd& peer) {
    if (open(rails_.working(peer.rail))) {
      begin(peer);
    } else if (has_begun_) {
      host().send(0, {});
    }
  }

  /// If the rail has failed meanwhile, the stream moves all the same, and at once resumes.
  void begin(const RingEnd& peer) {
    ring_.connect({peer.address, peer.key});
    state_ = State::carrying;
    if (std::exchange(has_begun_, true)) {
      host().take_over();
    } else {
      host().accept();
    }
  }

  void on_rail_up() override {
    if (has_begun_ && state_ == State::idle && host().connecting()) {
      propose();
    }
  }

  bool on_rail_down(Rail& rail) override {
    if (&rail == ring_.rail()) {
      ring_.detach(error(Code::unreachable, "rail {} to {}: {}", rail.counters().port,
                         rail.counters().peer_port, rail.failure()));
    }
    return has_begun_ && rail.id() == ring_.last_rail();
  }

  void on_immediate(Rail& rail, std::uint32_t value) override {
    if (&rail == ring_.rail()) {
      ring_.on_packet(value);
    }
  }

  Rails& rails_;
  Ring ring_{*this};
  State state_ = State::idle;
  bool has_begun_ = false;
};

}  // namespace

std::unique_ptr<PathInstance> make_verbs_transport(PathHost& host) {
  return make_path<VerbsTransport>(host);
}

}  // namespace tensorwire::detail
