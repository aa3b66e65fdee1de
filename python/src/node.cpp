#include "node.h"

#include <nanobind/stl/shared_ptr.h>

#include <map>

#include "batch.h"
#include "message.h"
#include "operation.h"
#include "tensorwire/node.h"

namespace tensorwire::python {

namespace {

/// Python's `_core.Node`.
struct NodeEnd {
  explicit NodeEnd(Node opened) noexcept : node(std::move(opened)) {}
  NodeEnd(const NodeEnd&) = delete;
  NodeEnd& operator=(const NodeEnd&) = delete;
  /// Published memory must not be freed before it is withdrawn.
  ~NodeEnd() {
    for (const auto& [ticket, batch] : published) {
      // It can fail only in a forked child, whose memory no peer reaches.
      static_cast<void>(node.withdraw(ticket));
    }
  }

  nb::bytes publish(nb::handle tree) {
    Batch batch = borrow_message(tree, true);
    const std::string ticket = value_of(node.publish({.tensors = tensors_of(batch)}));
    published.emplace(ticket, std::move(batch));
    return nb::bytes(ticket.data(), ticket.size());
  }
  void withdraw(const std::string& ticket) {
    check(without_gil([&] { return node.withdraw(ticket); }));
    published.extract(ticket);
  }
  void close() {
    without_gil([&] { node.close(); });
    while (!published.empty()) {
      withdraw(std::string(published.begin()->first));
    }
  }

  const Node node;
  /// By ticket.
  std::map<std::string, Batch> published;
};

/// The steps of one fetch. Each either blocks and gives null, or gives the operation that it
/// started.
struct FetchEnd {
  template <bool Blocks, typename Call>
  static std::shared_ptr<Operation> run(Timeout timeout, Call call, std::vector<Array> held = {}) {
    if constexpr (Blocks) {
      check(transfer(deadline_after(timeout), Pace::may_stall, call));
      return nullptr;
    } else {
      return Operation::start(deadline_after(timeout), call, std::move(held));
    }
  }

  template <bool Blocks>
  std::shared_ptr<Operation> begin(const nb::bytes& given, Timeout timeout) {
    const std::string ticket = text_of(given);
    const auto keep = [slot = fetch](const Result<Fetch>& begun) {
      *slot = begun ? *begun : Fetch();
      return Status(begun.status());
    };
    return run<Blocks>(timeout, [&](auto&& first, const auto&... options) {
      if constexpr (sizeof...(options) == 0) {
        return keep(node.begin_fetch(ticket, first));
      } else {
        node.begin_fetch(
            ticket,
            [keep, done = std::forward<decltype(first)>(first)](
                const Result<Fetch>& begun) mutable { done(keep(begun)); },
            options...);
      }
    });
  }

  template <bool Blocks>
  std::shared_ptr<Operation> read(nb::handle into, std::size_t max_bytes, Timeout timeout) {
    const Descriptor descriptor = fetch->descriptor();
    landing = make_room(descriptor.tensors(), into, max_bytes);
    const std::vector<Buffer> buffers = buffers_of(landing);
    return run<Blocks>(
        timeout,
        [&](auto&&... rest) { return fetch->read(buffers, std::forward<decltype(rest)>(rest)...); },
        Blocks ? std::vector<Array>() : landing);
  }

  Node node;
  std::shared_ptr<Fetch> fetch = std::make_shared<Fetch>();
  std::vector<Array> landing{};
};

}  // namespace

void bind_nodes(nb::module_& module) {
  const auto timeout = nb::arg("timeout").none();
  nb::class_<FetchEnd>(module, "Fetch")
      .def("begin", &FetchEnd::begin<true>, nb::arg("ticket"), timeout)
      .def("start_begin", &FetchEnd::begin<false>, nb::arg("ticket"), timeout)
      .def("read", &FetchEnd::read<true>, nb::arg("into").none(), nb::arg("max_bytes"), timeout)
      .def("start_read", &FetchEnd::read<false>, nb::arg("into").none(), nb::arg("max_bytes"),
           timeout)
      .def("finish", [](FetchEnd& self) {
        return Received(self.fetch->descriptor(), std::move(self.landing));
      });
  nb::class_<NodeEnd>(module, "Node")
      .def("__init__",
           [](NodeEnd* self, Context& context, const nb::bytes& name, const nb::bytes& listen) {
             const NodeOptions options{text_of(name), text_of(listen)};
             new (self)
                 NodeEnd(value_of(without_gil([&] { return Node::open(context, options); })));
           })
      .def("name", [](const NodeEnd& self) { return to_str(self.node.name()); })
      .def("address", [](const NodeEnd& self) { return to_str(self.node.address()); })
      .def("add_peer",
           [](const NodeEnd& self, const nb::bytes& name, const nb::bytes& address) {
             check(self.node.add_peer(text_of(name), text_of(address)));
           })
      .def("peers",
           [](const NodeEnd& self) {
             nb::list names;
             for (const std::string& name : self.node.peers()) {
               names.append(to_str(name));
             }
             return names;
           })
      .def(
          "start_pipe",
          [](const NodeEnd& self, const nb::bytes& name, Timeout seconds) {
            return Operation::start<Result<Pipe>>(
                deadline_after(seconds), [&](auto callback, const CallOptions& options) {
                  self.node.pipe(text_of(name), std::move(callback), options);
                });
          },
          nb::arg("name"), timeout)
      .def("publish", &NodeEnd::publish, nb::arg("tree").none())
      .def("withdraw",
           [](NodeEnd& self, const nb::bytes& ticket) { self.withdraw(text_of(ticket)); })
      .def("new_fetch", [](const NodeEnd& self) { return FetchEnd{self.node}; })
      .def("close", &NodeEnd::close);
}

}  // namespace tensorwire::python
