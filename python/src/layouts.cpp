#include "layouts.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "batch.h"
#include "dtype.h"
#include "message.h"
#include "tensorwire/limits.h"

namespace tensorwire::python {
namespace {

/// A tensor's name in UTF-8, its dtype, shape and bytes, and the one that it is tied to.
using Layout = std::tuple<nb::bytes, std::string, std::vector<std::int64_t>, std::size_t,
                          std::optional<std::uint32_t>>;

nb::tuple lend_tree(nb::handle tree) {
  Batch batch = borrow_message(tree, true);
  std::vector<std::optional<std::uint32_t>> ties;
  for (const Tensor& tensor : tensors_of(batch)) {
    ties.push_back(tensor.tied_to);
  }
  return nb::make_tuple(std::move(batch.arrays), ties);
}

std::vector<Array> room_for(const std::vector<Layout>& layouts, nb::handle into,
                            std::size_t max_bytes) {
  std::vector<TensorInfo> tensors;
  for (const auto& [name, dtype, shape, length, tie] : layouts) {
    const Array layout{.nbytes = length, .dtype = dtype_named(dtype), .shape = shape};
    if (shape.size() > limits::max_dimensions || !fills(layout) ||
        (tie && (*tie >= tensors.size() || tensors[*tie].length != length))) {
      fail(Code::protocol_error, "the root described a tensor that cannot be");
    }
    tensors.push_back({.length = length,
                       .name = {name.c_str(), name.size()},
                       .dtype = layout.dtype,
                       .shape = Shape(shape),
                       .tied_to = tie});
  }
  return make_room(tensors, into, max_bytes);
}

}  // namespace

void bind_layouts(nb::module_& module) {
  module.def("lend_tree", lend_tree, nb::arg("tree").none());
  module.def("room_for", room_for, nb::arg("layouts"), nb::arg("into").none(),
             nb::arg("max_bytes"));
  module.def("message_of",
             [](std::vector<Array> arrays) { return Received({}, std::move(arrays)); });
  module.def("is_same_memory",
             [](const Array& one, const Array& other) { return one.data == other.data; });
}

}  // namespace tensorwire::python
