#pragma once

#include <vector>

#include "borrow.h"
#include "tensorwire/message.h"

// How Python's containers of tensors become arrays.

namespace tensorwire::python {

/// That of the last tensor of a nested message, which holds its structure.
inline constexpr std::string_view structure_name = "tensorwire/tree";

struct Batch {
  std::vector<Array> arrays{};
  /// Whether it came from a mapping or a tree, whose keys or paths are then the arrays' names.
  bool keyed = false;
};

bool is_mapping(nb::handle object);
/// Whether it is a container that has anything but tensors, or a key that cannot be a tensor's
/// name.
bool is_nested(nb::handle objects);
/// An iterator, or the values of a dict, as a list. Anything else as it is.
nb::object listed(nb::handle objects);

/// As `borrow`. A refusal names the tensor by its key or path.
Array borrow_named(nb::handle object, Use use, std::string name);
/// Takes one tensor, a list or tuple of them, or a mapping from names to them.
Batch borrow_all(nb::handle objects, Use use);
/// Takes that, or a tree, of which it gives only the tensors.
Batch borrow_tree(nb::handle objects, Use use);
/// The same to send, with the structure of a tree. With `exactly`, anything counts as one.
Batch borrow_message(nb::handle objects, bool exactly = false);
/// Views of the arrays. Those that have names, and are the same memory, are tied.
std::vector<Tensor> tensors_of(const Batch& batch);

/// `order_work_on` for each tensor of a tree. Gives the streams.
nb::list order_gpu_work(nb::handle objects);

}  // namespace tensorwire::python
