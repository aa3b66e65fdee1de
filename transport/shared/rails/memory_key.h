#pragma once

#include <memory>

#include "tensorwire/tensor.h"
#include "transport/shared/rails/ports.h"

namespace tensorwire::detail {

/// A protection domain, which keeps its device open. A key serves every queue pair of its domain.
using Domain = std::shared_ptr<ibv_pd>;

inline Domain shared_domain_of(const std::shared_ptr<Nic>& nic) {
  return {nic, nic->shared_domain.get()};
}
/// One for a single peer.
Result<Domain> make_domain(const std::shared_ptr<Nic>& nic);

/// A registration. When it has gone, its keys open nothing.
class MemoryKey {
 public:
  /// Any thread may call it, and for a GPU it may wait for the device. Work requests name the
  /// memory by `alias`, unless that is 0. `resource_exhausted` means the limit on locked memory,
  /// and says what that is, or else the GPU's BAR space.
  static Result<MemoryKey> make(const Domain& domain, Device device, const std::byte* data,
                                std::size_t size, unsigned access, std::uint64_t alias = 0);

  MemoryKey() noexcept = default;
  MemoryKey(MemoryKey&&) noexcept = default;
  MemoryKey& operator=(MemoryKey other) noexcept {
    std::swap(domain_, other.domain_);
    std::swap(registration_, other.registration_);
    return *this;
  }

  /// Deregisters it now, and gives whether the device agreed.
  [[nodiscard]] bool end() noexcept {
    return registration_ == nullptr || deregister(registration_.release());
  }

  explicit operator bool() const noexcept { return registration_ != nullptr; }
  [[nodiscard]] std::uint32_t local() const noexcept { return registration_->lkey; }
  [[nodiscard]] std::uint32_t remote() const noexcept { return registration_->rkey; }
  [[nodiscard]] ibv_mr* get() const noexcept { return registration_.get(); }

 private:
  MemoryKey(Domain domain, ibv_mr* registration) noexcept
      : domain_(std::move(domain)), registration_(registration) {}

  Domain domain_;
  VerbsOwner<ibv_mr> registration_;
};

}  // namespace tensorwire::detail
