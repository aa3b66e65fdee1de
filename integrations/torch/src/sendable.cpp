#include "sendable.h"

#include <ATen/EmptyTensor.h>

namespace tensorwire_torch {
namespace {

constexpr c10::DispatchKeySet transforms({c10::DispatchKey::FuncTorchBatched,
                                          c10::DispatchKey::FuncTorchGradWrapper,
                                          c10::DispatchKey::Batched,
                                          c10::DispatchKey::Functionalize});

}  // namespace

void check_kind(const at::Tensor& tensor) {
  const c10::DispatchKeySet keys = tensor.key_set();
  TORCH_CHECK(!keys.has_any(transforms),
              "cannot send by RPC a tensor that a torch.func transform, such as vmap, grad or "
              "functionalize, has wrapped: send what the transform returns");
  TORCH_CHECK(!tensor.is_nested() && !tensor.is_mkldnn(),
              "cannot send a nested or MKL-DNN tensor by RPC: make it a dense one first");
  TORCH_CHECK(tensor.is_cpu() || tensor.is_cuda(), "cannot send a tensor on ", tensor.device(),
              " by RPC: only those on the cpu or on CUDA devices");
  // Only its Python code knows its parts.
  TORCH_CHECK(!keys.has(c10::DispatchKey::Python) || tensor.has_storage(),
              "cannot send by RPC a sparse tensor of a subclass, such as a fake one: send a plain "
              "torch.Tensor");
}

void check_memory(const at::Tensor& tensor) {
  if (tensor._is_zerotensor()) {
    return;
  }
  const c10::Storage& storage = tensor.storage();
  // A fake tensor names a real device, but its storage is on meta.
  TORCH_CHECK(!storage.device().is_meta(),
              "cannot send a fake tensor by RPC: it has no values. Send a real one");
  // A wrapper's storage has the size of the whole, and no address.
  TORCH_CHECK(storage.data() != nullptr || storage.nbytes() == 0,
              "cannot send by RPC a tensor that owns no memory, such as a DTensor, another wrapper "
              "subclass, or a view of one: send the tensor that it wraps, which a DTensor's "
              "to_local() or full_tensor() gives");
  TORCH_CHECK(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                               tensor.storage_offset()) <= storage.nbytes(),
              "cannot send a tensor whose storage has been freed or shrunk, as FSDP does when it "
              "reshards: send it while it has its memory, or send a clone made then");
}

}  // namespace tensorwire_torch
