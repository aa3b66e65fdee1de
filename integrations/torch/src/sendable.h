#pragma once

#include <ATen/core/Tensor.h>

namespace tensorwire_torch {

// Each throws with the cause and the remedy. They read no element, and run no Python.

/// Whether tensors of this kind can be sent. Until this has passed, even its sizes may be unknown.
void check_kind(const at::Tensor& tensor);

/// Whether the memory that a strided tensor claims is there.
void check_memory(const at::Tensor& tensor);

}  // namespace tensorwire_torch
