#include "staging.h"

#include <ATen/ATen.h>
#include <ATen/DLConvertor.h>

namespace tensorwire_torch {
namespace {

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

at::Tensor blank_like(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options());
}

at::Tensor plain_copy(const at::Tensor& tensor) {
  const at::NoGradGuard no_grad;
  return blank_like(tensor).copy_(tensor);
}

}  // namespace

void check_dense(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu(), "the tensorwire backend takes CPU tensors, not one on ",
              tensor.device(), "; for GPUs, use the backend \"cpu:tensorwire,cuda:nccl\"");
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
              "the tensorwire backend takes dense tensors, and sparse COO ones in all_reduce");
  const auto needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.element_size(), tensor.storage_offset());
  TORCH_CHECK(tensor.numel() == 0 || (tensor.has_storage() && tensor.storage().nbytes() >= needed),
              "the tensor has elements, but its storage has been freed or shrunk");
}

tensorwire::DType dtype_of(const at::Tensor& tensor) {
  const DLDataType type = at::getDLDataType(tensor);
  return {type.code, type.bits, type.lanes};
}

tensorwire::Buffer Staging::hold(at::Tensor tensor) {
  const at::Tensor& held = held_.emplace_back(std::move(tensor));
  return {const_cast<void*>(held.const_data_ptr()), held.nbytes()};
}

tensorwire::Tensor Staging::input(const at::Tensor& tensor) {
  check_dense(tensor);
  const tensorwire::Buffer memory = hold(is_plain(tensor) ? tensor : plain_copy(tensor));
  return {memory.data, memory.length};
}

tensorwire::Buffer Staging::output(const at::Tensor& tensor, bool copy) {
  check_dense(tensor);
  if (is_plain(tensor) && !copy) {
    tensor.mutable_data_ptr();  // Ends any sharing by copy-on-write.
    return hold(tensor);
  }
  return hold(copies_.emplace_back(tensor, blank_like(tensor)).second);
}

tensorwire::Buffer Staging::in_place(const at::Tensor& tensor, bool written) {
  check_dense(tensor);
  if (is_plain(tensor)) {
    return written ? output(tensor) : hold(tensor);
  }
  return hold(written ? copies_.emplace_back(tensor, plain_copy(tensor)).second
                      : plain_copy(tensor));
}

void Staging::copy_back() const {
  // As bytes that land in place, this is unknown to autograd.
  const at::AutoDispatchBelowADInplaceOrView unseen;
  for (auto [output, stand_in] : copies_) {
    for (std::int64_t dim = 0; dim < output.dim(); ++dim) {
      if (output.stride(dim) == 0 && output.size(dim) > 1) {
        output = output.narrow(dim, 0, 1);
        stand_in = stand_in.narrow(dim, 0, 1);
      }
    }
    output.copy_(stand_in);
  }
}

}  // namespace tensorwire_torch
