#pragma once

#include <functional>
#include <memory>
#include <new>

#include "platform/fd.h"

/// A thread for driver calls that may wait for a whole device, which neither a loop nor a caller
/// may do. It runs only while it has work. Where it cannot, the work is left undone: that leaks.
namespace tensorwire::detail::background {

/// `job` must not throw. It is destroyed on that thread too.
void run_function(std::function<void()> job) noexcept;
template <typename Job>
void run(Job job) noexcept {
  try {
    run_function(std::move(job));
  } catch (const std::bad_alloc&) {
    return;
  }
}

/// Holds `memory` until the other end of `socket` has shut it down or died.
void keep_until_hang_up(Fd socket, std::shared_ptr<void> memory) noexcept;

/// The process is exiting. Waits briefly for the jobs under way, and starts no more.
void retire() noexcept;

}  // namespace tensorwire::detail::background
