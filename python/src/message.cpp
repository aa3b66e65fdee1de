#include "message.h"

#include <nanobind/stl/string.h>

#include <unordered_set>

#include "batch.h"
#include "dtype.h"

namespace tensorwire::python {
namespace {

/// Python's `TensorInfo`. Its device is the sender's.
struct Announced {
  Array layout;
};

/// A dtype or a shape that the sender has not given matches any.
bool suits(const Array& buffer, const Array& tensor, const TensorInfo& info) {
  return buffer.nbytes == tensor.nbytes &&
         (!info.dtype ||
          (buffer.dtype == tensor.dtype &&
           (!info.shape || buffer.shape == tensor.shape || buffer.shape.size() == 1)));
}

Array with_layout(Array memory, Array layout) {
  memory.dtype = layout.dtype;
  memory.shape = std::move(layout.shape);
  memory.name = std::move(layout.name);
  return memory;
}

/// `into` may have more than is needed.
std::vector<Array> borrow_by_name(nb::handle into, TensorInfos tensors, bool is_tree) {
  const nb::object find = is_tree ? helper("tensorwire._tree", "by_path")(into).attr("get")
                                  : nb::object(into.attr("get"));
  std::unordered_set<std::string_view> names;
  std::vector<Array> arrays;
  for (const TensorInfo& tensor : tensors) {
    const nb::object buffer = find(to_str(tensor.name));
    if (buffer.is_none() || !names.insert(tensor.name).second) {
      refuse("`into` has no buffer for the tensor named \"" + escape(tensor.name) + "\"");
    }
    arrays.push_back(borrow_named(buffer, Use::receive, std::string(tensor.name)));
  }
  return arrays;
}

nb::bytes metadata_of(const Descriptor& descriptor) {
  return nb::bytes(descriptor.metadata().data(), descriptor.metadata().size());
}

nb::list announced_in(const Descriptor& descriptor) {
  nb::list tensors;
  for (const TensorInfo& info : descriptor.tensors().first(count_leaves(descriptor.tensors()))) {
    Announced tensor{layout_of(info)};
    tensor.layout.device = info.source;
    tensors.append(nb::cast(std::move(tensor)));
  }
  return tensors;
}

nb::dict by_name(const Received& message) {
  nb::dict named;
  for (const nb::handle tensor : message.tensors) {
    const std::string& name = nb::cast<const Array&>(tensor).name;
    const nb::str key = to_str(name);
    if (named.contains(key)) {
      refuse(name.empty() ? "the message's tensors have no names"
                          : "two tensors are named \"" + escape(name) + "\"");
    }
    named[key] = tensor;
  }
  return named;
}

std::string summarise(const char* type, const Descriptor& descriptor) {
  return std::string("<tensorwire.") + type + " of " +
         std::to_string(count_leaves(descriptor.tensors())) + " tensors and " +
         std::to_string(descriptor.metadata().size()) + " bytes of metadata>";
}

}  // namespace

Received::Received(Descriptor descriptor, std::vector<Array> arrays)
    : descriptor(std::move(descriptor)) {
  for (Array& array : arrays) {
    if (array.home.is_valid()) [[unlikely]] {
      helper("tensorwire._copies", "copy_home")(*std::exchange(array.home, {}));
    }
    const bool is_last = &array == &arrays.back();
    if (is_last && array.name == structure_name) [[unlikely]] {
      structure = nb::cast(std::move(array));
    } else {
      tensors.append(nb::cast(std::move(array)));
    }
  }
}

std::size_t count_leaves(TensorInfos tensors) noexcept {
  return tensors.size() - (!tensors.empty() && tensors.back().name == structure_name ? 1 : 0);
}

nb::object destination(nb::handle into, nb::handle device) {
  if (device.is_none()) [[likely]] {
    return listed(into);
  }
  if (!into.is_none()) {
    refuse("give `into` or `device`, not both: the tensors of `into` are on a device already");
  }
  const nb::object gpu = nb::module_::import_("tensorwire._arguments").attr("gpu_of")(device);
  return gpu.is_none() ? gpu : nb::cast(Device{DeviceType::cuda, nb::cast<int>(gpu)});
}

std::optional<Device> fresh_on(nb::handle destination) {
  if (destination.is_none()) {
    return Device{};
  }
  return nb::isinstance<Device>(destination) ? std::optional(nb::cast<Device>(destination))
                                             : std::nullopt;
}

std::vector<Array> allocate_for(TensorInfos tensors, std::size_t max_bytes, Device device) {
  std::size_t room = max_bytes;
  for (const TensorInfo& info : tensors) {
    if (info.length > room && !info.tied_to) {
      fail(Code::resource_exhausted,
           "the message's tensors take more than max_message_bytes, which is " +
               std::to_string(max_bytes) + "; receive it with `into`, or discard it");
    }
    room -= info.tied_to ? 0 : info.length;
  }
  std::vector<Array> arrays;
  arrays.reserve(tensors.size());
  void* stream = device != Device{} ? handle_of(current_torch_stream(device.index)) : nullptr;
  const std::size_t leaves = count_leaves(tensors);
  for (const TensorInfo& info : tensors) {
    Array array = layout_of(info);
    if (info.tied_to) [[unlikely]] {
      array = with_layout(arrays[*info.tied_to], std::move(array));
    } else {
      device != Device{} && arrays.size() < leaves ? allocate(array, device, stream)
                                                   : allocate(array);
    }
    arrays.push_back(std::move(array));
  }
  return arrays;
}

std::vector<Array> borrow_for(TensorInfos tensors, nb::handle into, std::size_t max_bytes) {
  const TensorInfos leaves = tensors.first(count_leaves(tensors));
  const bool is_tree = leaves.size() != tensors.size();
  std::vector<Array> arrays = is_mapping(into) || (is_tree && is_nested(into))
                                  ? borrow_by_name(into, leaves, is_tree)
                                  : borrow_all(into, Use::receive).arrays;
  if (arrays.size() != leaves.size()) {
    refuse("the message has " + std::to_string(leaves.size()) + " tensors, but `into` has " +
           std::to_string(arrays.size()));
  }
  for (std::size_t index = 0; index < leaves.size(); ++index) {
    Array tensor = layout_of(leaves[index]);
    if (!suits(arrays[index], tensor, leaves[index])) {
      refuse("tensor " +
             (tensor.name.empty() ? std::to_string(index) : '"' + escape(tensor.name) + '"') +
             " is " + describe(tensor) + ", but its buffer is " + describe(arrays[index]));
    }
    arrays[index] = with_layout(std::move(arrays[index]), std::move(tensor));
  }
  if (is_tree) {
    TensorInfo structure = tensors.back();
    structure.tied_to.reset();
    arrays.push_back(std::move(allocate_for({&structure, 1}, max_bytes)[0]));
  }
  return arrays;
}

std::vector<Array> make_room(TensorInfos tensors, nb::handle destination, std::size_t max_bytes) {
  const std::optional<Device> fresh = fresh_on(destination);
  return fresh ? allocate_for(tensors, max_bytes, *fresh)
               : borrow_for(tensors, destination, max_bytes);
}

void bind_messages(nb::module_& module) {
  const nb::class_<Device> fresh(module, "Fresh");
  module.def("destination", destination, nb::arg("into").none(), nb::arg("device").none());
  nb::class_<Announced>(module, "TensorInfo", "What is known of a tensor before it is received.")
      .def_prop_ro("name", [](const Announced& self) { return to_str(self.layout.name); })
      .def_prop_ro("dtype", [](const Announced& self) { return name_of(self.layout.dtype); })
      .def_prop_ro("shape", [](const Announced& self) { return shape_of(self.layout); })
      .def_prop_ro("nbytes", [](const Announced& self) { return self.layout.nbytes; })
      .def_prop_ro(
          "device", [](const Announced& self) { return to_string(self.layout.device); },
          "Where the sender has it.")
      .def("__repr__", [](const Announced& self) {
        return "<tensorwire.TensorInfo " + describe(self.layout) + ">";
      });
  nb::class_<Descriptor>(module, "Descriptor", "A message without its tensors' bytes.")
      .def_prop_ro("metadata", metadata_of)
      .def_prop_ro("tensors", announced_in, "A new list of `TensorInfo`.")
      .def("__repr__", [](const Descriptor& self) { return summarise("Descriptor", self); });
  nb::class_<Received>(module, "Message", "A received message. It outlives its pipe and context.")
      .def_prop_ro("metadata", [](const Received& self) { return metadata_of(self.descriptor); })
      .def_ro("tensors", &Received::tensors, "A list of `Tensor`, in the order of sending.")
      .def("as_dict", by_name, "The tensors by name. An error if two have the same name.")
      .def(
          "tree",
          [](const Received& self, nb::handle framework) {
            return helper("tensorwire._tree", "rebuild")(self.tensors, self.structure, framework);
          },
          nb::arg("framework") = nb::none(),
          "What was sent, with each tensor as a `Tensor`, or as one of \"torch\" or \"numpy\".\n\n"
          "A flat message gives a dict if its tensors have names, and otherwise a list.")
      .def("__repr__", [](const Received& self) { return summarise("Message", self.descriptor); });
}

}  // namespace tensorwire::python
