#include "core/pipe/quick_callback.h"

#include "core/pipe/pipe_shortcuts.h"

namespace tensorwire::detail {

void QuickStatus::run() noexcept {
  pipe->call_back_quickly(kind, callback, Status());
  pipe->context().quick_statuses().give_back(*this);
}

void QuickDescriptor::run() noexcept {
  pipe->note_shown();
  pipe->call_back_quickly(OpKind::read_descriptor, callback, Result(std::move(descriptor)));
  pipe->context().quick_descriptors().give_back(*this);
}

}  // namespace tensorwire::detail
