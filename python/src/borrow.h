#pragma once

#include "array.h"

// How Python's objects become arrays.

namespace tensorwire::python {

enum class Use {
  send,     ///< Memory that is strided or big-endian is copied, on a GPU only if it is PyTorch's.
  view,     ///< Never a copy.
  fill,     ///< Never a copy, and writable.
  receive,  ///< Writable. Strided memory gets a stand-in, whose `home` says where to copy it.
};

/// Takes a `Tensor`, a buffer or a DLPack producer. On a GPU, the array's stream follows the
/// producer's work so far.
Array borrow(nb::handle object, Use use);

/// Orders the work so far on a tensor that is on a GPU, as `borrow` would, and adds the stream of
/// PyTorch's that must be current for the borrowing. It ignores any other object.
void order_work_on(nb::handle object, nb::list& streams);

/// Owns one export of the buffer protocol.
class HeldBuffer {
 public:
  HeldBuffer() = default;
  HeldBuffer(const HeldBuffer&) = delete;
  HeldBuffer& operator=(const HeldBuffer&) = delete;
  ~HeldBuffer() { PyBuffer_Release(&view_); }

  /// Raises what the exporter does.
  const Py_buffer& hold(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) {
      view_.obj = nullptr;
      throw nb::python_error();
    }
    return view_;
  }

 private:
  Py_buffer view_{};
};

}  // namespace tensorwire::python
