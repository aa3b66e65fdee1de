#pragma once

#include <ATen/ThreadLocalState.h>

#include <cfenv>

namespace tensorwire_torch {

/// The settings that PyTorch keeps for each thread, such as grad mode, as a new thread has them.
/// It belongs to the thread that made it. None of these calls may be made with the GIL.
class CleanThreadState {
 public:
  /// A thread inherits `floating_point` from its starter, which may be a handler that changed it.
  explicit CleanThreadState(const std::fenv_t& floating_point);

  /// Undoes what a handler or a callback has left on this thread.
  void restore() const;

 private:
  const at::ThreadLocalState pytorch_;
  const std::fenv_t floating_point_;
};

/// Clears `torch.get_default_device()`, which Python keeps apart from the mode that applies it.
/// PyTorch removes that mode after a future's callback, so `restore` cannot tell that there was
/// one. Only Python code can see the rest, and a thread that runs none should not wait for the GIL.
/// So a thread calls `suspect_default_device` after callbacks, and `clear_default_device` before
/// a handler in Python.
void suspect_default_device() noexcept;
void clear_default_device();

}  // namespace tensorwire_torch
