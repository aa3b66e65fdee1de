#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

namespace tensorwire_torch {

/// Tensors taken apart. docs/wire-format.md gives the meaning of the words.
struct TensorParts {
  std::vector<std::int64_t> words;
  /// Each once, however many tensors view it.
  std::vector<c10::Storage> storages;
  /// GPU storages from which some of those are copied. The copies have only been queued.
  std::vector<c10::Storage> sources;
};

/// Throws for a kind of tensor that cannot be sent.
TensorParts take_apart(std::span<const at::Tensor> tensors);

/// Throws unless the words describe tensors that lie inside the storages.
std::vector<at::Tensor> put_together(const TensorParts& parts);

}  // namespace tensorwire_torch
