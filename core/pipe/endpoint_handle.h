#pragma once

#include <memory>

#include "core/pipe/context_core.h"

namespace tensorwire::detail {

/// What the copies of a public handle share. It keeps the context alive, and tells the endpoint
/// when the last copy has gone. The endpoint then deletes itself, once it has finished.
template <typename Core>
class EndpointHandle {
 public:
  EndpointHandle(std::shared_ptr<ContextCore> context, Core& core) noexcept
      : context_(std::move(context)), core_(core) {}
  EndpointHandle(std::shared_ptr<ContextCore> context, std::unique_ptr<Core> core) noexcept
      : EndpointHandle(std::move(context), *core.release()) {}
  ~EndpointHandle() {
    if (!context_->inherited()) {
      core_.drop();
    }
  }
  EndpointHandle(const EndpointHandle&) = delete;
  EndpointHandle& operator=(const EndpointHandle&) = delete;

  [[nodiscard]] const std::shared_ptr<ContextCore>& context() const noexcept { return context_; }
  [[nodiscard]] Core& core() const noexcept { return core_; }

 private:
  std::shared_ptr<ContextCore> context_;
  Core& core_;
};

}  // namespace tensorwire::detail
