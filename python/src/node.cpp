#include "node.h"

#include <nanobind/stl/shared_ptr.h>

#include "operation.h"
#include "tensorwire/node.h"

namespace tensorwire::python {

void bind_nodes(nb::module_& module) {
  nb::class_<Node>(module, "Node")
      .def("__init__",
           [](Node* self, Context& context, const nb::bytes& name, const nb::bytes& listen) {
             const NodeOptions options{text_of(name), text_of(listen)};
             new (self) Node(value_of(without_gil([&] { return Node::open(context, options); })));
           })
      .def("name", [](const Node& self) { return to_str(self.name()); })
      .def("address", [](const Node& self) { return to_str(self.address()); })
      .def("add_peer",
           [](const Node& self, const nb::bytes& name, const nb::bytes& address) {
             check(self.add_peer(text_of(name), text_of(address)));
           })
      .def("peers",
           [](const Node& self) {
             nb::list names;
             for (const std::string& name : self.peers()) {
               names.append(to_str(name));
             }
             return names;
           })
      .def(
          "start_pipe",
          [](const Node& self, const nb::bytes& name, Timeout timeout) {
            return Operation::start<Result<Pipe>>(
                deadline_after(timeout), [&](auto callback, const CallOptions& options) {
                  self.pipe(text_of(name), std::move(callback), options);
                });
          },
          nb::arg("name"), nb::arg("timeout").none())
      .def("close", &Node::close, nb::call_guard<Unlocked>());
}

}  // namespace tensorwire::python
