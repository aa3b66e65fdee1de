// The private half of tensorwire_torch. It shares pybind11's registry of types with PyTorch.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "agent.h"
#include "c10d/backend.h"

namespace tensorwire_torch {
namespace {

namespace py = pybind11;

/// In a forked child, both `shutdown` and the destructor would wait for threads that it lacks.
template <auto stop>
void stop_unless_inherited(std::shared_ptr<Agent> agent) {
  if (agent->inherited()) {
    new std::shared_ptr<Agent>(std::move(agent));
  } else {
    (*agent.*stop)();
  }
}

using Unlocked = py::call_guard<py::gil_scoped_release>;

void define_process_groups(py::module_& module) {
  py::class_<Runtime, std::unique_ptr<Runtime, py::nodelete>>(module, "Runtime")
      .def(py::init<>())
      .def("close", &Runtime::close, Unlocked());

  const py::object base = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  const py::class_<GroupBackend, c10::intrusive_ptr<GroupBackend>> backend(module, "GroupBackend",
                                                                           base);

  module.def(
      "join",
      [](Runtime& runtime, const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
         std::string listen, std::string name, std::chrono::milliseconds timeout) {
        return GroupBackend::join(runtime, *store,
                                  {.rank = rank,
                                   .size = size,
                                   .listen = std::move(listen),
                                   .name = std::move(name),
                                   .timeout = timeout});
      },
      Unlocked());
}

void define_rpc(py::module_& module) {
  py::class_<Port>(module, "Port")
      .def(py::init<std::string, const std::string&>(), Unlocked())
      .def(
          "gpu_fault", [](const Port& port) { return port.context->gpus().status().message(); },
          Unlocked())
      .def("addresses", [](const Port& port) { return port.listener.addresses(); })
      .def(
          "close", [](const Port& port) { port.context->close(); }, Unlocked());

  py::class_<Member>(module, "Member")
      .def(py::init<rpc::WorkerInfo, std::string, std::uint64_t, rpc::DeviceMap, rpc::DeviceMap>());

  py::class_<Agent, rpc::RpcAgent, std::shared_ptr<Agent>>(module, "Agent")
      .def(py::init([](const Port& port, std::vector<Member> members, std::size_t rank,
                       std::vector<c10::Device> devices, std::size_t threads, float timeout) {
        Group group{std::move(members), rank, std::move(devices)};
        return std::make_shared<Agent>(port, std::move(group), threads, timeout);
      }))
      .def("get_worker_info", py::overload_cast<>(&rpc::RpcAgent::getWorkerInfo, py::const_))
      .def("get_worker_info",
           [](const Agent& agent, const std::string& name) { return agent.getWorkerInfo(name); })
      .def("get_worker_info",
           [](const Agent& agent, rpc::worker_id_t rank) { return agent.getWorkerInfo(rank); })
      .def("inherited", &Agent::inherited)
      .def("greet", &Agent::greet, Unlocked())
      .def("shutdown", &stop_unless_inherited<&Agent::shutdown>, Unlocked())
      .def("leave", &stop_unless_inherited<&Agent::leave>, Unlocked());
}

}  // namespace
}  // namespace tensorwire_torch

PYBIND11_MODULE(_core, module) {
  tensorwire_torch::define_process_groups(module);
  tensorwire_torch::define_rpc(module);
}
