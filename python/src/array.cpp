#include "array.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "blocking.h"
#include "borrow.h"
#include "dtype.h"
#include "pytorch.h"
#include "tensorwire/host_memory.h"
#include "tensorwire/limits.h"

namespace tensorwire::python {
namespace {

using Extents = std::vector<std::int64_t>;

void construct(Array* self, nb::handle buffer, const std::optional<std::string>& dtype,
               const std::optional<Extents>& shape) {
  Array array = borrow(buffer, Use::view);
  if (dtype && dtype_named(*dtype) != array.dtype) {
    array.dtype = dtype_named(*dtype);
    array.shape = {static_cast<std::int64_t>(array.nbytes * 8 / bits_of(array.dtype))};
  }
  if (shape) {
    array.shape = *shape;
  }
  if (array.shape.size() > limits::max_dimensions) {
    refuse("a tensor has at most " + std::to_string(limits::max_dimensions) + " dimensions");
  }
  if (!fills(array)) {
    refuse("a buffer of " + std::to_string(array.nbytes) + " bytes is not the size of " +
           describe(array));
  }
  new (self) Array(std::move(array));
}

int get_buffer(PyObject* self, Py_buffer* view, int flags) noexcept {
  const auto deny = [view](const char* reason) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, reason);
    return -1;
  };
  if (!nb::inst_ready(self)) {
    return deny("the tensor is not initialised");
  }
  const Array& array = *nb::inst_ptr<Array>(self);
  const char* format = format_of(array.dtype);
  const bool typed = (flags & PyBUF_FORMAT) != 0;
  if (array.device != Device{}) {
    return deny("the tensor is on a GPU; use DLPack");
  }
  if (!array.storage.is_intact()) {
    return deny(TorchStorage::moved);
  }
  if (typed && format == nullptr) {
    return deny("the buffer protocol lacks this dtype; use DLPack, or Tensor(t, dtype=\"uint8\")");
  }
  if (PyBuffer_FillInfo(view, self, array.data, static_cast<Py_ssize_t>(array.nbytes),
                        array.readonly ? 1 : 0, flags) != 0) {
    return -1;
  }
  if ((flags & PyBUF_ND) == 0 || format == nullptr) {
    return 0;
  }
  const std::size_t rank = array.shape.size();
  auto* numbers = new (std::nothrow) Py_ssize_t[2 * rank + 1];
  if (numbers == nullptr) {
    Py_DECREF(self);
    return deny("out of memory");
  }
  view->internal = numbers;
  view->format = typed ? const_cast<char*>(format) : nullptr;
  view->itemsize = array.dtype.bits / 8;
  view->ndim = static_cast<int>(rank);
  Py_ssize_t stride = view->itemsize;
  for (std::size_t axis = rank; axis-- > 0;) {
    numbers[axis] = array.shape[axis];
    numbers[rank + axis] = stride;
    stride *= std::max<Py_ssize_t>(numbers[axis], 1);
  }
  view->shape = rank != 0 ? numbers : nullptr;
  view->strides = rank != 0 && view->strides != nullptr ? numbers + rank : nullptr;
  if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS && PyBuffer_IsContiguous(view, 'F') == 0) {
    PyBuffer_Release(view);
    return deny("the tensor is in C order");
  }
  return 0;
}

void release_buffer(PyObject* /*self*/, Py_buffer* view) noexcept {
  delete[] static_cast<Py_ssize_t*>(view->internal);
}

template <typename... Traits>
nb::object lend(const Array& array, nb::handle owner) {
  std::size_t extents[limits::max_dimensions];
  std::copy(array.shape.begin(), array.shape.end(), extents);
  return nb::cast(nb::ndarray<nb::array_api, Traits...>(
                      array.data, array.shape.size(), extents, owner, nullptr,
                      {array.dtype.code, array.dtype.bits, array.dtype.lanes},
                      static_cast<int>(array.device.type), array.device.index),
                  nb::rv_policy::reference);
}

/// nanobind has no way to set this flag.
void mark_as_copied(nb::handle capsule) {
  /// How DLPack's `DLManagedTensorVersioned` begins.
  struct Head {
    std::uint32_t version[2];
    void* manager;
    void (*deleter)(void*);
    std::uint64_t flags;
  };
  constexpr std::uint64_t is_copied = 2;
  constexpr const char* name = "dltensor_versioned";
  if (PyCapsule_IsValid(capsule.ptr(), name) != 0) {
    static_cast<Head*>(PyCapsule_GetPointer(capsule.ptr(), name))->flags |= is_copied;
  }
}

/// NumPy calls this when the buffer protocol has failed. Without it, it makes an array of one
/// object.
nb::object to_numpy(nb::pointer_and_handle<Array> self, nb::handle dtype, nb::handle copy) {
  if (self.p->device != Device{}) {
    throw nb::type_error("the tensor is on a GPU, where NumPy cannot reach it; use DLPack");
  }
  self.p->storage.check();
  if (format_of(self.p->dtype) == nullptr) {
    const std::string reason = "NumPy has no " + name_of(self.p->dtype) +
                               "; use another library's from_dlpack, or Tensor(t, dtype=\"uint8\")";
    throw nb::type_error(reason.c_str());
  }
  const nb::object view = nb::module_::import_("builtins").attr("memoryview")(self.h);
  const nb::module_ numpy = nb::module_::import_("numpy");
  return copy.is_none() ? numpy.attr("asarray")(view, dtype)
                        : numpy.attr("array")(view, dtype, nb::arg("copy") = copy);
}

/// DLPack's numbers up to 2 are the default streams, for which the legacy one waits, or none.
void note_consumer(DeviceBlock& block, nb::handle stream) {
  const auto number = stream.is_none() ? 0 : nb::cast<std::intptr_t>(stream);
  void* handle = number > 2 ? reinterpret_cast<void*>(number) : nullptr;
  std::erase(block.used_on, handle);
  block.used_on.push_back(handle);
}

nb::object to_dlpack(nb::pointer_and_handle<Array> self, nb::handle stream, nb::handle max_version,
                     nb::handle dl_device, std::optional<bool> copy) {
  const Array* array = self.p;
  array->storage.check();
  nb::object owner = nb::borrow(self.h);
  if (copy.value_or(false)) {
    if (array->device != Device{}) {
      throw nb::buffer_error("a tensor on a GPU cannot be copied here");
    }
    Array twin = *array;
    allocate(twin);
    std::copy_n(array->data, array->nbytes, twin.data);
    owner = nb::cast(std::move(twin));
    array = nb::inst_ptr<Array>(owner);
  }
  if (array->readonly && (max_version.is_none() || nb::object(max_version[0]) < nb::int_(1))) {
    throw nb::buffer_error("a read-only tensor needs a consumer of DLPack 1.0 or later");
  }
  // The library's own copies have ended when a call returns, so only the lender has work to order.
  if (array->producer.is_valid()) {
    with_device_of(array->producer,
                   [&] { return array->producer.attr("__dlpack__")(nb::arg("stream") = stream); });
  }
  if (array->block != nullptr) {
    note_consumer(*array->block, stream);
  }
  const nb::object lent = array->readonly ? lend<nb::ro>(*array, owner) : lend<>(*array, owner);
  nb::object capsule = lent.attr("__dlpack__")(nb::arg("max_version") = max_version,
                                               nb::arg("dl_device") = dl_device);
  if (copy.value_or(false)) {
    mark_as_copied(capsule);
  }
  return capsule;
}

}  // namespace

bool fills(const Array& array) {
  std::uint64_t bits = bits_of(array.dtype);
  bool empty = false;
  for (const std::int64_t extent : array.shape) {
    empty = empty || extent == 0;
    if (extent < 0 || (extent != 0 && __builtin_mul_overflow(bits, extent, &bits))) {
      return false;
    }
  }
  return (empty ? 0 : bits / 8 + (bits % 8 != 0 ? 1 : 0)) == array.nbytes;
}

std::vector<Buffer> buffers_of(const std::vector<Array>& arrays) {
  std::vector<Buffer> buffers(arrays.size());
  std::transform(arrays.begin(), arrays.end(), buffers.begin(), buffer_of);
  return buffers;
}

Array layout_of(const TensorInfo& info) {
  Array array{.nbytes = info.length, .name = std::string(info.name)};
  if (info.dtype && info.shape) {
    array.dtype = *info.dtype;
    array.shape.assign(info.shape->begin(), info.shape->end());
    return array;
  }
  if (info.dtype && bits_of(*info.dtype) % 8 == 0) {
    array.dtype = *info.dtype;
  }
  array.shape = {static_cast<std::int64_t>(info.length / (bits_of(array.dtype) / 8))};
  return array;
}

void allocate(Array& array) {
  std::shared_ptr<std::byte> memory = value_of(allocate_host_memory(array.nbytes));
  array.data = memory.get();
  array.owner = std::move(memory);
  array.readonly = false;
  array.storage = {};
}

void allocate(Array& array, Device gpu, void* stream) {
  std::shared_ptr<DeviceBlock> block = value_of(
      without_gil([&] { return allocate_device_memory(gpu.index, array.nbytes, stream); }));
  array.data = block->data;
  array.device = gpu;
  array.stream = block->ready_after;
  array.block = block.get();
  array.owner = std::move(block);
}

bool all_on_host(const std::vector<Array>& arrays) {
  return std::all_of(arrays.begin(), arrays.end(),
                     [](const Array& array) { return array.device == Device{}; });
}

void copy_all(const std::vector<Array>& from, const std::vector<Array>& to) {
  const Unlocked unlocked;
  for (std::size_t i = 0; i < from.size(); ++i) {
    std::copy_n(from[i].data, from[i].nbytes, to[i].data);
  }
}

nb::tuple shape_of(const Array& array) { return nb::tuple(nb::cast(array.shape)); }

std::string describe(const Array& array) {
  std::string extents;
  for (const std::int64_t extent : array.shape) {
    extents.append(extents.empty() ? "" : ", ").append(std::to_string(extent));
  }
  return name_of(array.dtype) + "[" + extents + "]";
}

void bind_arrays(nb::module_& module) {
  static const PyType_Slot slots[] = {
      {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
      {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)},
      {0, nullptr},
  };
  nb::class_<Array>(module, "Tensor", nb::type_slots(slots),
                    "Contiguous memory with a dtype and a shape. Other libraries share it through\n"
                    "DLPack, or through the buffer protocol where that has the dtype.")
      .def("__init__", construct, nb::arg("buffer"), nb::kw_only(), nb::arg("dtype") = nb::none(),
           nb::arg("shape") = nb::none(),
           "View a contiguous buffer or tensor, with no copy, as this dtype and shape.")
      .def_prop_ro(
          "name", [](const Array& self) { return to_str(self.name); },
          "Its key in the dict that was sent, or an empty string.")
      .def_prop_ro(
          "dtype", [](const Array& self) { return name_of(self.dtype); }, "Such as 'bfloat16'.")
      .def_prop_ro("shape", shape_of)
      .def_ro("nbytes", &Array::nbytes)
      .def_prop_ro(
          "device", [](const Array& self) { return to_string(self.device); }, "'cpu' or 'cuda:N'.")
      .def("__dlpack__", to_dlpack, nb::kw_only(), nb::arg("stream") = nb::none(),
           nb::arg("max_version") = nb::none(), nb::arg("dl_device") = nb::none(),
           nb::arg("copy") = nb::none())
      .def("__array__", to_numpy, nb::arg("dtype") = nb::none(), nb::arg("copy") = nb::none())
      .def("__dlpack_device__",
           [](const Array& self) {
             return nb::make_tuple(static_cast<int>(self.device.type), self.device.index);
           })
      .def("__repr__", [](const Array& self) {
        const std::string name = self.name.empty() ? "" : "\"" + escape(self.name) + "\" ";
        return "<tensorwire.Tensor " + name + describe(self) + " on " + to_string(self.device) +
               ">";
      });
  const nb::class_<RegionArray, Array> region(
      module, "Region",
      "A tensor whose memory a context knows, from `Context.allocate` or `Context.register`.");
}

}  // namespace tensorwire::python
