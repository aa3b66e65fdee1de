#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <string>

#include "errors.h"

// What PyTorch's tensors need beyond DLPack. PyTorch is never imported, only found if it has been.

namespace tensorwire::python {

/// The module `torch`, or invalid.
inline nb::handle find_torch() { return PyDict_GetItemString(PyImport_GetModuleDict(), "torch"); }

/// The same if this is one of its tensors, and otherwise invalid.
inline nb::object torch_of(nb::handle object) {
  const nb::handle torch = find_torch();
  if (!torch.is_valid()) {
    return {};
  }
  const nb::object type = nb::getattr(torch, "Tensor", nb::none());
  return type.is_type() && nb::isinstance(object, type) ? nb::borrow(torch) : nb::object();
}

/// The storage under a PyTorch tensor, as it was when the tensor lent its memory. PyTorch's capsule
/// holds only the tensor, whose storage `set_()` can replace, and `resize_()` can move or free.
class TorchStorage {
 public:
  /// For the memory of any other producer.
  TorchStorage() = default;
  /// Refuses a tensor whose elements, from `start` to `end`, do not lie in a storage of its own.
  TorchStorage(nb::handle tensor, std::uintptr_t start, std::uintptr_t end);

  /// Whether the memory is still there. It raises nothing.
  [[nodiscard]] bool is_intact() const noexcept;
  /// Refuses it if not.
  void check() const {
    if (storage_.is_valid() && !is_intact()) [[unlikely]] {
      refuse(moved);
    }
  }

  static constexpr const char* moved =
      "the storage of the PyTorch tensor that it views has been freed or moved since; make it "
      "again from the tensor";

 private:
  nb::object storage_;
  std::uintptr_t start_ = 0;
  std::uintptr_t end_ = 0;
};

/// "; " and what to pass in place of a PyTorch tensor that wraps others. Empty for anything else.
std::string remedy_for(nb::handle object);

/// Fills in a view that owns nothing, by DLPack's C exchange. False for any object but a `Tensor`
/// or a `Parameter` whose memory is its value, and for a PyTorch that has no exchange.
bool view_by_exchange(nb::handle object, nb::dlpack::dltensor& view);

/// PyTorch exports no tensor that needs a gradient.
inline nb::object without_gradient(nb::handle object) {
  return torch_of(object).is_valid() && nb::getattr(object, "requires_grad", nb::none()).is(Py_True)
             ? object.attr("detach")()
             : nb::borrow(object);
}

/// Lets autograd see that a tensor which it has saved is overwritten.
inline void note_overwritten(nb::handle object) {
  if (const nb::object torch = torch_of(object); torch.is_valid()) {
    torch.attr("autograd").attr("graph").attr("increment_version")(object);
  }
}

/// PyTorch's `Stream` that is current on a GPU. None if it has not started CUDA, or is not there.
nb::object current_torch_stream(int device);
/// Null, which is the legacy default stream, for None.
inline void* handle_of(nb::handle stream) {
  return stream.is_none()
             ? nullptr
             : reinterpret_cast<void*>(nb::cast<std::uintptr_t>(stream.attr("cuda_stream")));
}

/// Gives `call()`. PyTorch exports a GPU's tensor only while that GPU is its current one.
template <typename Call>
nb::object with_device_of(nb::handle producer, Call call) {
  const nb::object torch = torch_of(producer);
  if (!torch.is_valid()) {
    return call();
  }
  const nb::object scope = torch.attr("cuda").attr("device")(producer.attr("device"));
  const auto leave = [&] { scope.attr("__exit__")(nb::none(), nb::none(), nb::none()); };
  scope.attr("__enter__")();
  nb::object result;
  try {
    result = call();
  } catch (const nb::python_error&) {
    leave();
    throw;
  }
  leave();
  return result;
}

}  // namespace tensorwire::python
