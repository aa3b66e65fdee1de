#include "bandwidth.h"

#include <utility>

#include "batch_timer.h"
#include "callback_chain.h"

namespace tensorwire::perf {
namespace {

class Sender {
 public:
  Sender(const Endpoint& endpoint, Payload& payload) : chain_(endpoint), payload_(payload) {}

  Timing run(Clock::duration duration) && {
    chain_.run([this, duration] {
      timer_.start(duration);
      for (std::size_t i = 0; i < payload_.layout().window; ++i) {
        send();
      }
    });
    return std::move(timer_).timing();
  }

 private:
  void send() {
    chain_.pipe().write(payload_.outgoing(), chain_.then([this] { on_sent(); }));
  }

  void on_sent() {
    timer_.count();
    if (!timer_.expired()) [[likely]] {
      send();
    } else if (!std::exchange(stopped_, true)) {
      chain_.pipe().write({}, chain_.then([] {}));
      chain_.pipe().read_descriptor(chain_.then_with_descriptor([this](const Descriptor&) {
        timer_.stop();
        chain_.pipe().read({}, chain_.then([] {}));
      }));
    }
  }

  CallbackChain chain_;
  Payload& payload_;
  BatchTimer timer_{payload_.layout().batch};
  bool stopped_ = false;
};

class Receiver {
 public:
  Receiver(const Endpoint& endpoint, Payload& payload) : chain_(endpoint), payload_(payload) {}

  void run() && {
    chain_.run([this] { expect(); });
  }

 private:
  void expect() {
    chain_.pipe().read_descriptor(chain_.then_with_descriptor(
        [this](const Descriptor& descriptor) { on_descriptor(descriptor); }));
  }

  void on_descriptor(const Descriptor& descriptor) {
    if (descriptor.tensors().empty()) [[unlikely]] {
      // Reads complete in order, so this one completes last.
      chain_.pipe().read({}, chain_.then([this] { chain_.pipe().write({}, chain_.then([] {})); }));
      return;
    }
    const std::span<const Buffer> buffers = payload_.incoming();
    chain_.pipe().read(buffers,
                       chain_.then([this, slot = buffers.front().data] { on_read(slot); }));
    if (++reading_ < payload_.layout().window) {
      expect();
    }
  }

  void on_read(const void* slot) {
    payload_.arrived(slot);
    if (reading_-- == payload_.layout().window) {
      expect();
    }
  }

  CallbackChain chain_;
  Payload& payload_;
  std::size_t reading_ = 0;
};

}  // namespace

Timing measure_bandwidth(const Endpoint& endpoint, Payload& payload, Clock::duration duration) {
  return Sender(endpoint, payload).run(duration);
}

void answer_bandwidth(const Endpoint& endpoint, Payload& payload) {
  Receiver(endpoint, payload).run();
}

}  // namespace tensorwire::perf
