#include "thread_state.h"

#include <ATen/autocast_mode.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/distributed/autograd/context/container.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>

#include <utility>

namespace tensorwire_torch {
namespace {

constexpr std::int64_t no_autograd_context = -1;

thread_local bool may_have_default_device = false;

/// What `at::ThreadLocalState` leaves out.
void leave_autocast() {
  // The depth can be read only by changing it.
  int depth = at::autocast::increment_nesting();
  const bool used = depth > 1 || !c10::impl::tls_local_dispatch_key_set().excluded_.isSupersetOf(
                                     c10::autocast_dispatch_keyset);
  while (depth > 0) {
    depth = at::autocast::decrement_nesting();
  }
  if (used) {
    at::autocast::clear_cache();
  }
  at::autocast::set_autocast_cache_enabled(true);
}

}  // namespace

CleanThreadState::CleanThreadState(const std::fenv_t& floating_point)
    : floating_point_(floating_point) {
  std::fesetenv(&floating_point_);
}

void CleanThreadState::restore() const {
  if (at::impl::PythonTorchFunctionTLS::stack_len() != 0) {
    suspect_default_device();
  }
  leave_autocast();
  at::ThreadLocalState::setThreadLocalState(pytorch_);
  torch::distributed::autograd::DistAutogradContainer::forceCurrentContextId(no_autograd_context);
  torch::jit::setGraphExecutorOptimize(true);
  std::fesetenv(&floating_point_);
}

void suspect_default_device() noexcept { may_have_default_device = true; }

void clear_default_device() {
  if (std::exchange(may_have_default_device, false)) {
    const pybind11::gil_scoped_acquire gil;
    const pybind11::object torch = pybind11::module_::import("torch");
    // Not `set_default_device(None)`, which may bring back an earlier mode.
    pybind11::getattr(torch, "_GLOBAL_DEVICE_CONTEXT").attr("device_context") = pybind11::none();
  }
}

}  // namespace tensorwire_torch
