#pragma once

#include <vector>

#include "core/pipe/endpoint.h"

namespace tensorwire::detail {

class SelectorCore;

/// An endpoint that selectors can have as a member. Every call comes from the loop's holder.
class Selectable : public Endpoint {
 public:
  /// Whether a call that takes from it would end without waiting for the peer to begin.
  [[nodiscard]] virtual bool is_ready() const noexcept = 0;

 protected:
  using Endpoint::Endpoint;

  [[nodiscard]] bool is_selected() const noexcept { return !selectors_.empty(); }
  /// Call it whenever `is_ready` may have become true.
  void tell_selectors() noexcept;
  /// `is_selected` may have changed.
  virtual void on_selection_changed() noexcept {}

 private:
  friend class SelectorCore;
  void on_last_handle_gone() noexcept final;

  std::vector<SelectorCore*> selectors_;
};

}  // namespace tensorwire::detail
