#pragma once

#include <optional>
#include <vector>

#include "array.h"
#include "tensorwire/message.h"

namespace tensorwire::python {

using TensorInfos = std::span<const TensorInfo>;

/// Python's `Message`. Making one copies any stand-ins home.
struct Received {
  Received(Descriptor descriptor, std::vector<Array> arrays);

  Descriptor descriptor;
  nb::list tensors;
  /// The tensor that holds that of a nested message, or None.
  nb::object structure = nb::none();
};

/// How many of a message's tensors are the user's: all but the structure of a tree.
std::size_t count_leaves(TensorInfos tensors) noexcept;

/// Where `recv` is to put a message: the caller's tensors, a GPU's `Device`, or None for the host.
nb::object destination(nb::handle into, nb::handle device);
/// Empty if that is the caller's tensors.
std::optional<Device> fresh_on(nb::handle destination);

/// Fresh memory for each tensor, unless they take more than `max_bytes` in all. Ties share it.
std::vector<Array> allocate_for(TensorInfos tensors, std::size_t max_bytes, Device device = {});
/// The caller's memory for each tensor, with the sender's layout, if it suits the message.
std::vector<Array> borrow_for(TensorInfos tensors, nb::handle into, std::size_t max_bytes);
/// One or the other, as `destination` says.
std::vector<Array> make_room(TensorInfos tensors, nb::handle destination, std::size_t max_bytes);

void bind_messages(nb::module_& module);

}  // namespace tensorwire::python
