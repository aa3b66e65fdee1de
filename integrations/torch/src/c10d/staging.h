#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "tensorwire/tensor.h"

namespace tensorwire_torch {

/// Refuses a tensor that is not a plain one in the host's memory.
void check_dense(const at::Tensor& tensor);
tensorwire::DType dtype_of(const at::Tensor& tensor);

/// The contiguous memory that stands for a collective's tensors. It keeps that memory alive.
class Staging {
 public:
  tensorwire::Tensor input(const at::Tensor& tensor);
  /// With `copy`, it is not the tensor's own memory even if that would do.
  tensorwire::Buffer output(const at::Tensor& tensor, bool copy = false);
  /// For one that is read, and then written if `written`.
  tensorwire::Buffer in_place(const at::Tensor& tensor, bool written);

  [[nodiscard]] bool has_copies() const noexcept { return !copies_.empty(); }
  /// Fills the outputs that were not written where they lie.
  void copy_back() const;

 private:
  tensorwire::Buffer hold(at::Tensor tensor);

  std::vector<at::Tensor> held_;
  /// Each output, and its stand-in.
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

}  // namespace tensorwire_torch
