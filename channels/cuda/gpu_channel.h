#pragma once

#include "core/base/queue.h"
#include "core/path/path.h"

namespace tensorwire::detail {

/// A channel for sources on a GPU. It starts its fetches in `work`, where it may also end them.
class GpuChannel : public Channel {
 public:
  using Channel::Channel;

  [[nodiscard]] bool is_for_devices() const noexcept final { return true; }

  void fetch(Transfer& target) noexcept final {
    new_.push(target);
    host().want_work();
  }

  void stop() noexcept override {
    while (Transfer* target = new_.pop()) {
      target->owner->fetched(*target, host().fault().status());
    }
    host().want_work();
  }

 protected:
  /// Null if there is none.
  Transfer* next_fetch() noexcept { return new_.pop(); }

  /// The channel does not suit this buffer, which is nobody's fault.
  static void pass_on(Transfer& target, std::string_view why) {
    target.owner->fetched(target, Status(Code::discarded, why));
  }

 private:
  Queue<Transfer> new_;
};

}  // namespace tensorwire::detail
