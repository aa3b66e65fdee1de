#pragma once

#include "core/pipe/pipe_core.h"
#include "core/session/shortcuts.h"

// A pipe's side of the session's shortcuts. The caller holds the loop.

namespace tensorwire::detail {

inline bool PipeCore::try_write(const Message& message, bool blocking) noexcept {
  std::size_t bytes = 0;
  try {
    if (!session_.try_write(message, bytes)) {
      return false;
    }
  } catch (const std::bad_alloc&) {
    return false;
  }
  // The first write of a round leaves at once, as in `begin`.
  if (blocking || (loop_.flush_soon(*this) && Loop::in_callback() != nullptr)) {
    session_.flush_transport();
  }
  stats_.note_sent_inline(bytes);
  loop_.activate(*this);
  return true;
}

inline bool PipeCore::try_read_descriptor(Descriptor& descriptor, std::uint32_t spins) noexcept {
  try {
    for (;; --spins) {
      const Session::Attempt attempt = session_.try_read_descriptor(descriptor);
      if (attempt == Session::Attempt::done) {
        loop_.activate(*this);
        return true;
      }
      if (attempt == Session::Attempt::unsuited || spins == 0) {
        return false;
      }
    }
  } catch (const std::bad_alloc&) {
    return false;
  }
}

inline std::uint32_t PipeCore::spins_for_descriptor() noexcept {
  // About two microseconds, for which nothing else on the loop is polled.
  constexpr std::uint32_t spins = 512;
  if (!session_.arrives_unaided() || !context().driver().may_spin()) {
    return 0;
  }
  loop_.activate(*this);
  return spins;
}

inline bool PipeCore::try_read(std::span<const Buffer> buffers) noexcept {
  std::size_t bytes = 0;
  if (!session_.try_read(buffers, bytes)) {
    return false;
  }
  stats_.note_received_inline(bytes);
  loop_.activate(*this);
  if (session_.has_output()) [[unlikely]] {
    loop_.flush_soon(*this);
  }
  return true;
}

inline void PipeCore::call_back_soon(OpKind kind, Callback<Status>& callback) noexcept {
  QuickStatus& quick = context().quick_statuses().take();
  quick.pipe = this;
  quick.kind = kind;
  quick.callback = std::move(callback);
  owe_callback();
  loop_.call(quick);
}

inline void PipeCore::call_back_soon(Descriptor& descriptor,
                                     Callback<Result<Descriptor>>& callback) noexcept {
  QuickDescriptor& quick = context().quick_descriptors().take();
  quick.pipe = this;
  quick.descriptor = std::move(descriptor);
  quick.callback = std::move(callback);
  owe_callback();
  loop_.call(quick);
}

template <typename Argument>
void PipeCore::call_back_quickly(OpKind kind, Callback<Argument>& callback,
                                 Argument argument) noexcept {
  try {
    callback(std::move(argument));
  } catch (...) {
    report_exception(kind);
  }
  callback = nullptr;
  loop_.count_callback();
  loop_.owe(-1);
  note_delivered();
}

}  // namespace tensorwire::detail
