#include "batch.h"

#include <algorithm>
#include <numeric>

namespace tensorwire::python {
namespace {

/// As in _tree.py, which refuses a tree that is past them.
constexpr int max_depth = 64;
constexpr std::size_t max_nodes = std::size_t{8} << 20;

bool is_list(nb::handle object) {
  return nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object);
}

/// NumPy's scalars are tensors, though some are floats too.
bool is_branch_or_value(nb::handle object) {
  PyObject* const given = object.ptr();
  return PyObject_CheckBuffer(given) == 0 &&
         (object.is_none() || PyLong_Check(given) || PyFloat_Check(given) ||
          PyUnicode_Check(given) || is_list(object) || is_mapping(object));
}

std::string name_from(nb::handle key) {
  if (PyUnicode_Check(key.ptr()) == 0) {
    throw nb::type_error("a tensor's name must be a str");
  }
  const auto encoded =
      nb::steal<nb::bytes>(PyUnicode_AsEncodedString(key.ptr(), "utf-8", "surrogateescape"));
  if (!encoded.is_valid()) {
    throw nb::python_error();
  }
  return {encoded.c_str(), encoded.size()};
}

/// As `borrow`. A refusal says which tensor it was, by what `label()` gives.
template <typename Label>
Array borrow_one_of(nb::handle object, Use use, Label label) {
  try {
    return borrow(object, use);
  } catch (const nb::python_error& error) {
    if (!error.type().is(PyExc_TypeError) && !error.matches(error_type(Code::invalid_argument)) &&
        !error.matches(error_type(Code::invalid_device))) {
      throw;
    }
    PyErr_Format(error.type().ptr(), "tensor %s: %S", label().c_str(), error.value().ptr());
    throw nb::python_error();
  }
}

bool is_dict_values(nb::handle object) {
  return PyType_IsSubtype(Py_TYPE(object.ptr()), &PyDictValues_Type) != 0;
}

/// Gives false, and goes no further, for a tree that is past its limits.
bool order_tree(nb::handle objects, nb::list& streams, int depth, std::size_t& nodes) {
  if (depth > max_depth || ++nodes > max_nodes) {
    return false;
  }
  if (!is_list(objects) && !is_mapping(objects) && !is_dict_values(objects)) {
    order_work_on(objects, streams);
    return true;
  }
  const nb::object children = is_mapping(objects) ? objects.attr("values")() : nb::borrow(objects);
  for (const nb::handle child : children) {
    if (!order_tree(child, streams, depth + 1, nodes)) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool is_mapping(nb::handle object) {
  // `Py_TPFLAGS_MAPPING`, which the stable ABI has but does not name.
  constexpr unsigned long flag = 1UL << 6;
  return (PyType_GetFlags(Py_TYPE(object.ptr())) & flag) != 0;
}

bool is_nested(nb::handle objects) {
  if (is_list(objects)) {
    for (const nb::handle child : objects) {
      if (is_branch_or_value(child)) {
        return true;
      }
    }
  }
  if (is_mapping(objects)) {
    for (const nb::handle item : objects.attr("items")()) {
      if (!nb::isinstance<nb::str>(item[0]) || is_branch_or_value(nb::object(item[1])) ||
          PyUnicode_CompareWithASCIIString(nb::object(item[0]).ptr(), structure_name.data()) == 0) {
        return true;
      }
    }
  }
  return false;
}

nb::object listed(nb::handle objects) {
  return PyIter_Check(objects.ptr()) != 0 || is_dict_values(objects) ? nb::object(nb::list(objects))
                                                                     : nb::borrow(objects);
}

Array borrow_named(nb::handle object, Use use, std::string name) {
  Array array = borrow_one_of(object, use, [&] { return '"' + escape(name) + '"'; });
  array.name = std::move(name);
  return array;
}

Batch borrow_all(nb::handle objects, Use use) {
  Batch batch;
  if (const nb::object given = listed(objects); is_list(given)) {
    batch.arrays.reserve(nb::len(given));
    for (const nb::handle object : given) {
      batch.arrays.push_back(
          borrow_one_of(object, use, [&] { return std::to_string(batch.arrays.size()); }));
    }
  } else if (is_mapping(given)) {
    batch.keyed = true;
    for (const nb::handle item : given.attr("items")()) {
      batch.arrays.push_back(
          borrow_named(nb::object(item[1]), use, name_from(nb::object(item[0]))));
    }
  } else {
    batch.arrays.push_back(borrow(given, use));
  }
  return batch;
}

Batch borrow_tree(nb::handle objects, Use use) {
  const nb::object given = listed(objects);
  return borrow_all(is_nested(given) ? helper("tensorwire._tree", "only_tensors")(given) : given,
                    use);
}

Batch borrow_message(nb::handle objects, bool exactly) {
  const nb::object given = listed(objects);
  const bool is_flat = !is_nested(given);
  return borrow_all(
      is_flat && !exactly ? given : helper("tensorwire._tree", "flatten")(given, is_flat),
      Use::send);
}

std::vector<Tensor> tensors_of(const Batch& batch) {
  std::vector<Tensor> tensors;
  tensors.reserve(batch.arrays.size());
  for (const Array& array : batch.arrays) {
    tensors.push_back({array.data, array.nbytes, array.name, array.dtype, Shape(array.shape),
                       array.device, array.stream});
  }
  if (batch.keyed && tensors.size() > 1) {
    const auto memory_of = [&](std::uint32_t index) {
      const Tensor& tensor = tensors[index];
      return std::tuple(tensor.data, tensor.length, tensor.device.type, tensor.device.index);
    };
    std::vector<std::uint32_t> order(tensors.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, memory_of);
    for (std::size_t place = 1; place < order.size(); ++place) {
      const std::uint32_t before = order[place - 1];
      if (tensors[before].length != 0 && memory_of(before) == memory_of(order[place])) {
        tensors[order[place]].tied_to = tensors[before].tied_to.value_or(before);
      }
    }
  }
  return tensors;
}

nb::list order_gpu_work(nb::handle objects) {
  nb::list streams;
  std::size_t nodes = 0;
  order_tree(objects, streams, 0, nodes);
  return streams;
}

}  // namespace tensorwire::python
