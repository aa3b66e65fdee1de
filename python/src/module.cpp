// The module `tensorwire._core`, and its contexts and listeners, which the package wraps.

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "batch.h"
#include "group.h"
#include "layouts.h"
#include "node.h"
#include "pipe_end.h"
#include "selector.h"
#include "tensorwire/context.h"

namespace tensorwire::python {
namespace {

/// Bounds the memory of a log that Python is too busy to take.
constexpr std::size_t max_waiting_lines = 10000;

void make_context(Context* self, const nb::bytes& name, const nb::bytes& transports,
                  const nb::bytes& channels, const nb::bytes& secret,
                  std::optional<std::int64_t> peer_timeout_ms, std::optional<int> log_level,
                  const MailboxHandle& log, std::optional<int> lanes, std::optional<bool> encrypt,
                  std::optional<int> workers, const nb::bytes& rdma_devices,
                  const std::array<std::optional<int>, 6>& rdma) {
  ContextOptions options{
      .name = text_of(name),
      .transports = text_of(transports),
      .channels = text_of(channels),
      .log_sink =
          [mailbox = log.mailbox](LogLevel level, std::string_view line) {
            mailbox->post({{static_cast<std::uint64_t>(level), std::string(line)}},
                          max_waiting_lines);
          },
      .rdma = {text_of(rdma_devices), rdma[0], rdma[1], rdma[2], rdma[3], rdma[4], rdma[5]},
      .secret = text_of(secret),
      .lanes = lanes,
      .encrypt = encrypt,
      .workers = workers,
  };
  if (peer_timeout_ms) {
    options.peer_timeout = std::chrono::milliseconds(*peer_timeout_ms);
  }
  if (log_level) {
    options.log_level = static_cast<LogLevel>(*log_level);
  }
  Context context = without_gil([&] { return Context(std::move(options)); });
  check(context.status());
  new (self) Context(std::move(context));
}

RegionArray allocate_region(Context& self, std::size_t nbytes, std::optional<int> gpu,
                            bool mappable) {
  const Device device = gpu ? Device{DeviceType::cuda, *gpu} : Device{};
  const Region region = value_of(without_gil([&] {
    return self.allocate(nbytes, {device, mappable});
  }));
  return {{.data = region.data(),
           .nbytes = nbytes,
           .shape = {static_cast<std::int64_t>(nbytes)},
           .device = device,
           .owner = std::make_shared<Region>(region)},
          region};
}

RegionArray register_region(Context& self, nb::handle tensor, bool mappable) {
  Array array = borrow(tensor, Use::view);
  Region region = value_of(without_gil([&] {
    return self.register_memory(array.data, array.nbytes, {array.device, mappable});
  }));
  return {std::move(array), std::move(region)};
}

Pipe accept(const Listener& self, Timeout timeout) {
  std::optional<Result<Pipe>> pipe;
  wait_in_slices(deadline_after(timeout), [&](Deadline until) {
    pipe = self.accept(CallOptions{until});
    return pipe->status().code() != Code::timed_out;
  });
  return value_of(std::move(*pipe));
}

void bind_contexts(nb::module_& module) {
  const auto timeout = nb::arg("timeout").none();
  const auto unlocked = nb::call_guard<Unlocked>();
  nb::class_<Listener>(module, "Listener")
      .def("address", [](const Listener& self) { return to_str(self.address()); })
      .def("addresses",
           [](const Listener& self) {
             nb::list addresses;
             for (const std::string& address : self.addresses()) {
               addresses.append(to_str(address));
             }
             return addresses;
           })
      .def("accept", accept, timeout)
      .def(
          "start_accept",
          [](const Listener& self, Timeout seconds) {
            return Operation::start<Result<Pipe>>(deadline_after(seconds),
                                                  [&](auto callback, const CallOptions& options) {
                                                    self.accept(std::move(callback), options);
                                                  });
          },
          timeout)
      .def_static("accepted", [](Operation& operation) { return operation.take_pipe(); })
      .def("close", &Listener::close, unlocked);
  nb::class_<Context>(module, "Context")
      .def("__init__", make_context, nb::arg("name"), nb::arg("transports"), nb::arg("channels"),
           nb::arg("secret"), nb::arg("peer_timeout_ms").none(), nb::arg("log_level").none(),
           nb::arg("log"), nb::arg("lanes").none(), nb::arg("encrypt").none(),
           nb::arg("workers").none(), nb::arg("rdma_devices"), nb::arg("rdma"))
      .def("name", [](const Context& self) { return to_str(self.name()); })
      .def("metrics", [](const Context& self) { return to_str(self.metrics()); })
      .def("listen",
           [](Context& self, const nb::bytes& address) {
             const std::string text = text_of(address);
             return value_of(without_gil([&] { return self.listen(text); }));
           })
      .def(
          "connect",
          [](Context& self, const nb::bytes& address, Timeout seconds) {
            const std::string text = text_of(address);
            const Deadline deadline = deadline_after(seconds);
            return without_gil([&] { return self.connect(text, {deadline}); });
          },
          nb::arg("address"), timeout)
      .def("allocate", allocate_region, nb::arg("nbytes"), nb::arg("gpu").none(),
           nb::arg("mappable"))
      .def("selector", [](Context& self) { return value_of(self.selector()); })
      .def("register", register_region)
      .def("paths", [](const Context& self) { return to_list(self.paths()); })
      .def("close", &Context::close, unlocked);
}

}  // namespace
}  // namespace tensorwire::python

NB_MODULE(_core, module) {  // NOLINT(readability-identifier-naming)
  namespace python = tensorwire::python;
  // What a daemon thread holds at exit is never freed, and is no bug.
  nanobind::set_leak_warnings(false);
  python::watch_main_thread();
  python::bind_arrays(module);
  python::bind_messages(module);
  python::bind_operations(module);
  python::bind_pipes(module);
  python::bind_selectors(module);
  python::bind_contexts(module);
  python::bind_nodes(module);
  python::bind_groups(module);
  python::bind_layouts(module);
  module.def("order_gpu_work", python::order_gpu_work, nanobind::arg("tensors").none());
  module.def("seconds", python::seconds_of, nanobind::arg("timeout").none(),
             nanobind::arg("argument") = "timeout");
  module.def("version", [] { return python::to_str(tensorwire::version()); });
}
