#include "selector.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "pipe_end.h"
#include "tensorwire/selector.h"

namespace tensorwire::python {
namespace {

using Keys = std::vector<Selector::Key>;

/// Empty if the time ran out.
Keys wait_for_keys(const Selector& self, Timeout timeout) {
  std::optional<Result<Keys>> keys;
  const bool ended = wait_in_slices(deadline_after(timeout), [&](Deadline until) {
    keys = self.wait(CallOptions{until});
    return keys->status().code() != Code::timed_out;
  });
  return ended ? value_of(std::move(*keys)) : Keys();
}

/// It ends when a member is ready, and does not say which.
std::shared_ptr<Operation> start_waiting(const Selector& self) {
  return Operation::start({}, [&](Callback<Status> callback, const CallOptions& options) {
    self.wait([done = std::move(callback)](
                  const Result<Keys>& keys) mutable { done(Status(keys.status())); },
              options);
  });
}

}  // namespace

void bind_selectors(nb::module_& module) {
  nb::class_<Selector>(module, "Selector")
      .def("add", [](const Selector& self, const PipeEnd& end,
                     Selector::Key key) { check(self.add(end.pipe, key)); })
      .def("add", [](const Selector& self, const Listener& listener,
                     Selector::Key key) { check(self.add(listener, key)); })
      .def("remove", [](const Selector& self, const PipeEnd& end) { check(self.remove(end.pipe)); })
      .def("remove",
           [](const Selector& self, const Listener& listener) { check(self.remove(listener)); })
      .def("wait", wait_for_keys, nb::arg("timeout").none())
      .def("start_wait", start_waiting)
      .def("close", &Selector::close);
}

}  // namespace tensorwire::python
