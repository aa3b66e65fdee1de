#include "core/wire/incoming.h"
#include "tensorwire/message.h"

namespace tensorwire {

Descriptor::Descriptor(const Descriptor& other) noexcept : data_(other.data_) {
  if (data_ != nullptr) {
    data_->references.fetch_add(1, std::memory_order_relaxed);
  }
}

void Descriptor::release() noexcept { data_->release(); }

Bytes Descriptor::metadata() const noexcept { return data_ != nullptr ? data_->metadata : Bytes(); }

std::span<const TensorInfo> Descriptor::tensors() const noexcept {
  return data_ != nullptr ? data_->tensors : std::span<const TensorInfo>();
}

}  // namespace tensorwire
