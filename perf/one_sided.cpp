#include "one_sided.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "batch_timer.h"
#include "callback_chain.h"
#include "failure.h"
#include "protocol.h"

namespace tensorwire::perf {
namespace {

// Makes the calls, each between the next slot of this end and the next of the far end.
class Caller {
 public:
  Caller(const Endpoint& endpoint, Payload& payload)
      : endpoint_(endpoint),
        payload_(payload),
        gets_(payload.workload().test == Test::get),
        far_(decode_ring(require(receive_text(endpoint.pipe, {})))),
        token_(require(ExposureToken::parse(require(receive_text(endpoint.pipe, {}))))),
        far_slot_(payload.number() % far_.slots) {
    get_pieces_.reserve(gets_ ? payload.workload().tensors : 0);
    put_pieces_.reserve(gets_ ? 0 : payload.workload().tensors);
  }

  // Keeps the window full. Calls may end in any order, which matters only to a check.
  Timing stream(Clock::duration duration) && {
    BatchTimer timer(payload_.layout().batch);
    CallbackChain chain(endpoint_);
    chain.run([&] {
      timer.start(duration);
      for (std::size_t i = 0; i < payload_.layout().window; ++i) {
        keep_calling(chain, timer);
      }
    });
    timer.stop();
    return std::move(timer).timing();
  }

  Timing verify_in_rounds(Clock::duration duration) && {
    const std::size_t calls = std::min(payload_.layout().window, far_.slots);
    BatchTimer timer(calls);
    timer.start(duration);
    while (!timer.expired()) {
      if (gets_) {
        get_round(calls);
      } else {
        put_round(calls);
      }
      timer.end_batch();
    }
    timer.stop();
    return std::move(timer).timing();
  }

 private:
  void keep_calling(CallbackChain& chain, BatchTimer& timer) {
    auto callback = chain.then([this, &chain, &timer] {
      timer.count();
      if (!timer.expired()) {
        keep_calling(chain, timer);
      }
    });
    if (gets_) {
      payload_.arrived(get(callback));  // Only counts it.
    } else {
      put(callback);
    }
  }

  void get_round(std::size_t calls) {
    send_text(endpoint_.pipe, encode_round(calls));
    decode_acceptance(require(receive_text(endpoint_.pipe, {})));
    std::vector<const void*> slots;
    slots.reserve(calls);
    CallbackChain chain(endpoint_);
    chain.run([&] {
      while (slots.size() < calls) {
        slots.push_back(get(chain.then([] {})));
      }
    });
    for (const void* slot : slots) {
      payload_.arrived(slot);
    }
  }

  void put_round(std::size_t calls) {
    const std::string round = encode_round(calls);
    CallbackChain chain(endpoint_);
    chain.run([&] {
      for (std::size_t i = 0; i < calls; ++i) {
        put(chain.then([] {}));
      }
      // Written at once, so the check also shows that a message arrives after the puts before it.
      endpoint_.pipe.write({.metadata = round}, chain.then([] {}));
    });
    decode_acceptance(require(receive_text(endpoint_.pipe, {})));
  }

  // Gives the slot that it fills.
  const void* get(Callback<Status> callback) {
    aim(get_pieces_, payload_.incoming());
    endpoint_.pipe.get(token_, get_pieces_, std::move(callback));
    return get_pieces_.front().data;
  }

  void put(Callback<Status> callback) {
    aim(put_pieces_, payload_.outgoing().tensors);
    endpoint_.pipe.put(token_, put_pieces_, std::move(callback));
  }

  template <typename Piece, typename View>
  void aim(std::vector<Piece>& pieces, std::span<const View> views) {
    std::uint64_t offset = far_slot_ * far_.slot_stride;
    far_slot_ = far_slot_ + 1 == far_.slots ? 0 : far_slot_ + 1;
    if (!pieces.empty() && pieces.front().offset == offset &&
        pieces.front().data == views.front().data) {
      return;
    }
    pieces.clear();
    for (const View& view : views) {
      pieces.push_back({offset, view.data, view.length, view.device, view.stream});
      offset += far_.tensor_stride;
    }
  }

  const Endpoint& endpoint_;
  Payload& payload_;
  bool gets_;
  RingShape far_;
  ExposureToken token_;
  std::size_t far_slot_;
  std::vector<GetPiece> get_pieces_;
  std::vector<PutPiece> put_pieces_;
};

// Revokes when dropped, so that no byte lands in buffers that are then freed.
class ScopedExposure {
 public:
  ScopedExposure(const Pipe& pipe, const Region& region, bool writable)
      : pipe_(pipe), token_(require(pipe.expose(region, {.writable = writable}))) {}
  ScopedExposure(const ScopedExposure&) = delete;
  ScopedExposure& operator=(const ScopedExposure&) = delete;
  // With no deadline, it fails only if the context has ended, and the exposure with it.
  ~ScopedExposure() { static_cast<void>(pipe_.revoke(token_)); }

  [[nodiscard]] const ExposureToken& token() const noexcept { return token_; }

 private:
  const Pipe& pipe_;
  ExposureToken token_;
};

}  // namespace

Timing measure_one_sided(const Endpoint& endpoint, Payload& payload, Clock::duration duration) {
  Timing timing = payload.workload().verify ? Caller(endpoint, payload).verify_in_rounds(duration)
                                            : Caller(endpoint, payload).stream(duration);
  send_text(endpoint.pipe, encode_round(0));
  return timing;
}

void answer_one_sided(const Endpoint& endpoint, Payload& payload) {
  const Pipe& pipe = endpoint.pipe;
  const Layout& layout = payload.layout();
  const bool puts = payload.workload().test == Test::put;
  const ScopedExposure exposure(pipe, payload.as_region(*endpoint.context), puts);
  send_text(pipe, encode_ring({layout.slots, layout.slot_stride, layout.tensor_stride}));
  send_text(pipe, exposure.token().bytes().text());
  while (const std::size_t calls = decode_round(require(receive_text(pipe, {})), layout.slots)) {
    for (std::size_t i = 0; i < calls; ++i) {
      if (puts) {
        payload.arrived(payload.incoming().front().data);
      } else {
        payload.outgoing();
      }
    }
    payload.finish_filling();
    send_text(pipe, encode_acceptance());
  }
}

}  // namespace tensorwire::perf
