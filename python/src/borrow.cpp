#include "borrow.h"

#include <nanobind/ndarray.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <span>

#include "blocking.h"
#include "dtype.h"
#include "pytorch.h"
#include "tensorwire/limits.h"

namespace tensorwire::python {
namespace {

/// DLPack's numbers for CUDA's legacy default stream, which the library calls null, and for none.
constexpr int legacy_stream = 1;
constexpr int no_stream = -1;

/// Whether this is an offset from a null pointer, as a view of freed storage is. Linux puts nothing
/// so low but a program and its heap, so other addresses cost no system call.
bool is_offset_from_null(std::byte* data) {
  constexpr std::uintptr_t largest_offset = std::uintptr_t{1} << 38;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  if (address >= largest_offset || (address >= reinterpret_cast<std::uintptr_t>(&PyType_Type) &&
                                    address < reinterpret_cast<std::uintptr_t>(::sbrk(0)))) {
    return false;
  }
  // With MS_ASYNC, this only checks that the page is mapped.
  return ::msync(data - address % ::getpagesize(), 1, MS_ASYNC) != 0 && errno == ENOMEM;
}

/// In bytes. Empty means C order.
using Strides = std::span<const std::int64_t>;

bool is_contiguous(const Array& array, Strides strides, std::int64_t item_size) {
  std::int64_t expected = item_size;
  for (std::size_t axis = strides.size(); array.nbytes != 0 && axis-- > 0;) {
    if (array.shape[axis] != 1 && strides[axis] != expected) {
      return false;
    }
    expected *= array.shape[axis];
  }
  return true;
}

template <std::size_t Size>
std::byte* gather_row(std::byte* to, const std::byte* from, std::int64_t count, std::int64_t step) {
  for (std::int64_t i = 0; i < count; ++i, to += Size) {
    std::memcpy(to, from + i * step, Size);
  }
  return to;
}

std::byte* gather(std::byte* to, const std::byte* from, Shape shape, Strides strides,
                  std::int64_t item_size) {
  if (shape.empty()) {
    return std::copy_n(from, item_size, to);
  }
  if (shape.size() == 1) {
    if (strides[0] == item_size) {
      return std::copy_n(from, shape[0] * item_size, to);
    }
    switch (item_size) {
      case 1:
        return gather_row<1>(to, from, shape[0], strides[0]);
      case 2:
        return gather_row<2>(to, from, shape[0], strides[0]);
      case 4:
        return gather_row<4>(to, from, shape[0], strides[0]);
      case 8:
        return gather_row<8>(to, from, shape[0], strides[0]);
      default:
        break;
    }
  }
  for (std::int64_t i = 0; i < shape[0]; ++i) {
    to = gather(to, from + i * strides[0], shape.subspan(1), strides.subspan(1), item_size);
  }
  return to;
}

void swap_bytes(const Array& array) {
  const std::size_t word = array.dtype.bits / (is_complex(array.dtype) ? 16 : 8);
  for (std::size_t offset = 0; offset < array.nbytes; offset += word) {
    std::reverse(array.data + offset, array.data + offset + word);
  }
}

/// Makes the array contiguous and little-endian, or refuses it.
void normalise(Array& array, Strides strides, std::int64_t item_size, bool big_endian, Use use) {
  if (array.nbytes != 0 && array.device == Device{} && is_offset_from_null(array.data)) {
    refuse("the tensor has elements, but no memory for them");
  }
  const bool contiguous = is_contiguous(array, strides, item_size);
  if (contiguous && !big_endian) [[likely]] {
    return;
  }
  if (use == Use::receive && !big_endian) {
    array.is_strided = true;
    return;
  }
  if (use != Use::send) {
    refuse(contiguous ? "the tensor is big-endian, and cannot be used in place"
                      : "the tensor is not contiguous in C order, and cannot be used in place");
  }
  if (array.device != Device{} || bits_of(array.dtype) % 8 != 0) {
    refuse(
        "a tensor of elements smaller than a byte, or on a GPU and not PyTorch's, must be "
        "contiguous");
  }
  const Array source = array;
  allocate(array);
  const Unlocked unlocked;
  if (contiguous) {
    std::copy_n(source.data, source.nbytes, array.data);
  } else {
    gather(array.data, source.data, array.shape, strides, item_size);
  }
  if (big_endian) {
    swap_bytes(array);
  }
}

void check_rank(std::size_t rank) {
  if (rank > limits::max_dimensions) {
    refuse("a tensor has at most " + std::to_string(limits::max_dimensions) + " dimensions");
  }
}

Array from_buffer(const Py_buffer& view, std::shared_ptr<void> owner, Use use) {
  const char* text = view.format != nullptr ? view.format : "B";
  const std::optional<Format> format = parse_format(text, view.itemsize);
  if (!format) {
    refuse(std::strcmp(text, "O") == 0
               ? "an array of Python objects holds pointers, which mean nothing to a peer"
               : "items of buffer format \"" + escape(text) +
                     "\" are not numbers of a DLPack type");
  }
  const auto rank = static_cast<std::size_t>(view.ndim);
  check_rank(rank);
  Array array{
      .data = static_cast<std::byte*>(view.buf),
      .nbytes = static_cast<std::size_t>(view.len),
      .dtype = format->dtype,
      .shape = {view.shape, view.shape + rank},
      .readonly = view.readonly != 0,
      .owner = std::move(owner),
  };
  static_assert(std::is_same_v<Py_ssize_t, std::int64_t>);
  normalise(array, Strides(view.strides, view.strides != nullptr ? rank : 0), view.itemsize,
            format->big_endian, use);
  return array;
}

Device device_of(int type, int index) {
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) {
    return {};
  }
  if (type != nb::device::cuda::value && type != nb::device::cuda_managed::value) {
    fail(Code::invalid_device,
         "DLPack's device type " + std::to_string(type) + " is neither the cpu nor CUDA");
  }
  return {DeviceType::cuda, index};
}

nb::object call_dlpack(nb::handle producer, nb::handle stream, Use use) {
  const nb::object method = producer.attr("__dlpack__");
  const nb::handle copy = use == Use::send ? Py_None : Py_False;
  try {
    return method(nb::arg("stream") = stream, nb::arg("copy") = copy,
                  nb::arg("max_version") =
                      nb::make_tuple(nb::dlpack::major_version, nb::dlpack::minor_version));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) {
      throw;
    }
  }
  return method(nb::arg("stream") = stream);  // As producers before DLPack 1.0 take it.
}

[[noreturn]] void refuse_for(nb::python_error& error, nb::handle object) {
  if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) {
    throw std::move(error);
  }
  refuse(std::string("this ") + type_name_of(object) +
         " cannot lend its memory: " + nb::str(error.value()).c_str() + remedy_for(object));
}

bool is_on_gpu(nb::handle producer) {
  nb::object type;
  try {
    type = nb::int_(producer.attr("__dlpack_device__")()[0]);
  } catch (nb::python_error& error) {
    refuse_for(error, producer);
  }
  return device_of(nb::cast<int>(type), 0) != Device{};
}

nb::object ask_for_capsule(nb::handle producer, bool on_gpu, Use use) {
  try {
    if (!on_gpu) {
      return call_dlpack(producer, nb::none(), use);
    }
    // A producer makes the stream that it is given wait for its own. PyTorch's can be followed
    // instead, so that its default stream never waits for a side stream.
    const nb::int_ stream(torch_of(producer).is_valid() ? no_stream : legacy_stream);
    return with_device_of(producer, [&] { return call_dlpack(producer, stream, use); });
  } catch (nb::python_error& error) {
    refuse_for(error, producer);
  }
}

/// Gives PyTorch's current stream for its tensors. Any other producer's work so far is ordered
/// before the legacy default stream, and this gives None.
nb::object order_work_of(nb::handle producer) {
  if (torch_of(producer).is_valid()) {
    return current_torch_stream(nb::cast<int>(producer.attr("__dlpack_device__")()[1]));
  }
  ask_for_capsule(producer, true, Use::send);
  return nb::none();
}

/// The addresses that the array's elements span, from the lowest to just past the highest.
std::pair<std::uintptr_t, std::uintptr_t> extent_of(const Array& array, Strides strides,
                                                    std::int64_t item_size) {
  const auto origin = reinterpret_cast<std::uintptr_t>(array.data);
  if (strides.empty() || array.nbytes == 0) {
    return {origin, origin + array.nbytes};
  }
  std::pair extent(origin, origin + item_size);
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    (strides[axis] < 0 ? extent.first : extent.second) +=
        static_cast<std::uintptr_t>(array.shape[axis] - 1) * strides[axis];
  }
  return extent;
}

Array from_dlpack(nb::handle producer, Use use) {
  // PyTorch exports such a view's memory without its sign.
  if (nb::hasattr(producer, "is_neg") && producer.attr("is_neg")().is(Py_True)) {
    refuse("the tensor is a lazily negated view; call resolve_neg() on it");
  }
  const bool on_gpu = is_on_gpu(producer);
  const nb::object capsule = ask_for_capsule(producer, on_gpu, use);
  const auto held = std::make_shared<nb::ndarray<nb::ro>>();
  nb::ndarray<> writable;
  if (nb::try_cast(capsule, writable, false)) {
    *held = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(capsule, *held, false)) {
    refuse("__dlpack__ gave no usable DLPack capsule");
  }
  check_rank(held->ndim());
  const DType dtype{held->dtype().code, held->dtype().bits, held->dtype().lanes};
  Array array{
      .data = static_cast<std::byte*>(const_cast<void*>(held->data())),
      .nbytes = (held->size() * bits_of(dtype) + 7) / 8,
      .dtype = dtype,
      .shape = {held->shape_ptr(), held->shape_ptr() + held->ndim()},
      .device = device_of(held->device_type(), held->device_id()),
      .readonly = !writable.is_valid(),
      .owner = held,
      .producer = on_gpu ? nb::borrow(producer) : nb::object(),
  };
  // A producer may pad each such element to a byte, and the flag that says so is not seen here.
  if (bits_of(dtype) % 8 != 0 || bits_of(dtype) == 0) {
    refuse("elements of " + name_of(dtype) +
           " are not whole bytes; give their packed bytes to tensorwire.Tensor");
  }
  const auto item_size = static_cast<std::int64_t>(bits_of(dtype) / 8);
  std::int64_t strides[limits::max_dimensions];
  const std::size_t count = held->stride_ptr() != nullptr ? held->ndim() : 0;
  for (std::size_t axis = 0; axis < count; ++axis) {
    strides[axis] = held->stride(axis) * item_size;
  }
  if (torch_of(producer).is_valid()) {
    const auto [start, end] = extent_of(array, Strides(strides, count), item_size);
    array.storage = TorchStorage(producer, start, end);
    if (on_gpu && use == Use::send && !is_contiguous(array, Strides(strides, count), item_size)) {
      return from_dlpack(producer.attr("contiguous")(), Use::view);
    }
    array.stream = on_gpu ? handle_of(current_torch_stream(array.device.index)) : nullptr;
  }
  normalise(array, Strides(strides, count), item_size, false, use);
  if (use >= Use::fill) {
    note_overwritten(producer);
  }
  return array;
}

/// For one of PyTorch's own tensors on the host. It makes no capsule, and so is several times as
/// quick. Anything unusual is left to `from_dlpack`, which has the words for it.
std::optional<Array> from_exchange(nb::handle tensor, Use use) {
  nb::dlpack::dltensor view;
  if (!view_by_exchange(tensor, view) || view.device.device_type != nb::device::cpu::value ||
      view.dtype.bits % 8 != 0 || view.ndim > static_cast<int>(limits::max_dimensions)) {
    return std::nullopt;
  }
  const auto rank = static_cast<std::size_t>(view.ndim);
  const std::int64_t item_size = view.dtype.bits / 8 * view.dtype.lanes;
  Array array{.data = static_cast<std::byte*>(view.data) + view.byte_offset,
              .nbytes = static_cast<std::size_t>(item_size),
              .dtype = {view.dtype.code, view.dtype.bits, view.dtype.lanes},
              .shape = {view.shape, view.shape + rank}};
  std::int64_t in_bytes[limits::max_dimensions];
  const Strides strides(in_bytes, view.strides != nullptr ? rank : 0);
  for (std::size_t axis = 0; axis < rank; ++axis) {
    array.nbytes *= static_cast<std::size_t>(view.shape[axis]);
    in_bytes[axis] = strides.empty() ? 0 : view.strides[axis] * item_size;
  }
  const auto [start, end] = extent_of(array, strides, item_size);
  array.storage = TorchStorage(tensor, start, end);
  normalise(array, strides, item_size, false, use);
  if (use >= Use::fill) {
    note_overwritten(tensor);
  }
  return array;
}

bool is_masked(nb::handle object) {
  return PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_HEAPTYPE) != 0 &&
         nb::hasattr(object, "recordmask");
}

/// NumPy exports these as eight bytes, with no word of their type.
bool is_time_scalar(nb::handle object, const Py_buffer& view) {
  if (view.len != 8 || view.itemsize != 1) [[likely]] {
    return false;
  }
  const std::string type = type_name_of(object);
  return type.ends_with("datetime64") || type.ends_with("timedelta64");
}

Array from_anything(nb::handle object, Use use) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) {
    if (std::optional<Array> array = from_exchange(object, use)) {
      return *std::move(array);
    }
    if (!nb::hasattr(object, "__dlpack__")) {
      PyErr_Format(PyExc_TypeError,
                   "a tensor needs DLPack or the buffer protocol, and %s has neither",
                   type_name_of(object).c_str());
      throw nb::python_error();
    }
    return from_dlpack(without_gradient(object), use);
  }
  if (nb::isinstance<Array>(object)) {
    Array array = nb::cast<const Array&>(object);
    array.storage.check();
    array.home = {};
    if (array.producer.is_valid()) {
      array.stream = handle_of(order_work_of(array.producer));
    } else if (array.block != nullptr && !array.block->used_on.empty()) {
      array.stream = array.block->used_on.back();
    }
    return array;
  }
  if (is_masked(object)) {
    refuse("a masked array would lose its mask; use its data and its mask as two tensors");
  }
  auto held = std::make_shared<HeldBuffer>();
  const Py_buffer* view = nullptr;
  try {
    view = &held->hold(object, PyBUF_RECORDS_RO);
  } catch (nb::python_error& error) {
    if (!nb::hasattr(object, "__dlpack__")) {
      refuse_for(error, object);
    }
  }
  if (view != nullptr && is_time_scalar(object, *view)) {
    refuse("dates and durations are not numbers of a DLPack type");
  }
  return view != nullptr ? from_buffer(*view, std::move(held), use) : from_dlpack(object, use);
}

}  // namespace

Array borrow(nb::handle object, Use use) {
  Array array = from_anything(object, use);
  if (use >= Use::fill && array.readonly) {
    refuse("the tensor is read-only, so nothing can be received into it");
  }
  if (array.is_strided) [[unlikely]] {
    const nb::object stand_in = helper("tensorwire._copies", "contiguous_like")(object);
    array = from_anything(stand_in, Use::fill);
    array.home = nb::make_tuple(object, stand_in);
  }
  return array;
}

void order_work_on(nb::handle object, nb::list& streams) {
  nb::handle producer;
  if (nb::isinstance<Array>(object)) {
    producer = nb::cast<const Array&>(object).producer;
  } else if (PyObject_CheckBuffer(object.ptr()) == 0 && nb::hasattr(object, "__dlpack_device__") &&
             is_on_gpu(object)) {
    producer = object;
  }
  if (const nb::object stream = producer.is_valid() ? order_work_of(producer) : nb::none();
      !stream.is_none() && PySequence_Contains(streams.ptr(), stream.ptr()) == 0) {
    streams.append(stream);
  }
}

}  // namespace tensorwire::python
