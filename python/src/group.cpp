#include "group.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "batch.h"
#include "pipe_end.h"
#include "tensorwire/group.h"

namespace tensorwire::python {
namespace {

using Kind = GroupCall::Kind;

/// The library's calls for one of Python's, and the memory that they use.
class GroupWork {
 public:
  GroupWork() = default;
  GroupWork(const GroupWork&) = delete;
  GroupWork& operator=(const GroupWork&) = delete;
  ~GroupWork() {
    if (!done() && forks_ == fork_count()) {
      stop();
    }
  }

  /// They end in order.
  [[nodiscard]] bool done() const noexcept { return parts.empty() || parts.back().done(); }

  /// Raises the first part's error that has one, or else that of the wait.
  void wait(Deadline deadline) {
    Status waited;
    const bool ended = done() || wait_in_slices(deadline, [&](Deadline until) {
                         waited = parts.back().wait({until});
                         return done() || waited.code() != Code::timed_out;
                       });
    check(ended && done() ? Status() : waited);
    const std::vector<Array> freed = std::exchange(held, {});
    for (const Work& part : parts) {
      check(part.wait());
    }
  }
  /// For a blocking call, whose buffers must be free however it ends.
  void finish() {
    try {
      wait({});
    } catch (...) {
      stop();
      throw;
    }
  }
  void cancel() const {
    const Unlocked unlocked;
    for (const Work& part : parts) {
      part.cancel();
    }
  }
  void stop() const {
    if (!done()) {
      cancel();
      static_cast<void>(without_gil([&] { return parts.back().wait(); }));
    }
  }

  std::vector<Work> parts;
  std::vector<Array> held;
  /// None, or the tensors that were allocated for it.
  nb::object result = nb::none();
  bool receives = false;

 private:
  const unsigned forks_ = fork_count();
};

/// Python's `_core.Group`.
struct GroupEnd {
  Group group;
  /// A call goes on though its caller drops its work.
  std::vector<std::shared_ptr<GroupWork>> under_way{};
  std::size_t sweep_at = 0;

  void keep(const std::shared_ptr<GroupWork>& work) {
    if (under_way.size() >= sweep_at) {
      sweep();
    }
    under_way.push_back(work);
  }
  /// Freeing a tensor can let other threads in, so that comes last.
  void sweep() {
    const auto ended = std::partition(under_way.begin(), under_way.end(),
                                      [](const auto& work) { return !work->done(); });
    const std::vector freed(std::make_move_iterator(ended),
                            std::make_move_iterator(under_way.end()));
    under_way.erase(ended, under_way.end());
    sweep_at = 2 * under_way.size();
  }
};

Kind kind_named(std::string_view name) {
  constexpr std::array<std::string_view, 11> names{
      "barrier", "broadcast",  "reduce", "all_reduce", "reduce_scatter", "gather", "all_gather",
      "scatter", "all_to_all", "send",   "recv"};
  return static_cast<Kind>(std::find(names.begin(), names.end(), name) - names.begin());
}

/// One tensor for each rank; or one tensor, which is cut evenly.
std::vector<Array> borrow_for_ranks(nb::handle tensors, Use use, int ranks) {
  if (nb::isinstance<nb::list>(tensors) || nb::isinstance<nb::tuple>(tensors)) {
    return borrow_all(tensors, use).arrays;
  }
  Array whole = borrow(tensors, use);
  const auto count = static_cast<std::size_t>(ranks);
  const std::size_t element = std::max<std::size_t>(whole.dtype.bits * whole.dtype.lanes / 8, 1);
  if (whole.nbytes % (count * element) != 0) {
    refuse("a tensor of " + describe(whole) + " cannot be cut evenly among " +
           std::to_string(ranks) + " ranks; give a list of one tensor for each");
  }
  whole.nbytes /= count;
  std::vector<Array> parts(count, whole);
  for (std::size_t rank = 0; rank < count; ++rank) {
    parts[rank].data += rank * whole.nbytes;
  }
  return parts;
}

std::vector<Array> allocate_like(const Array& model, int count) {
  std::vector<Array> arrays;
  for (int index = 0; index < count; ++index) {
    Array& array = arrays.emplace_back(
        Array{.nbytes = model.nbytes, .dtype = model.dtype, .shape = model.shape});
    model.device != Device{} ? allocate(array, model.device, model.stream) : allocate(array);
  }
  return arrays;
}

void start_part(const Group& group, GroupWork& work, const GroupCall& call,
                const CallOptions& options) {
  Work part = without_gil([&] { return group.start(call, options); });
  if (part.refused()) {
    check(part.wait());
  }
  work.parts.push_back(std::move(part));
}

/// Which of the tensors a call writes to for the first time. A tensor that is given twice counts
/// once.
std::vector<bool> find_firsts(const std::vector<Array>& arrays) {
  std::vector<std::size_t> order(arrays.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t one, std::size_t other) {
    return arrays[one].data < arrays[other].data;
  });
  std::vector<bool> firsts(arrays.size(), true);
  const Array* last = nullptr;
  for (const std::size_t index : order) {
    const Array& array = arrays[index];
    if (array.nbytes != 0 && last != nullptr && array.data < last->data + last->nbytes) {
      if (array.data != last->data || array.nbytes != last->nbytes || array.dtype != last->dtype) {
        refuse("the tensors of a reduction may be tied, but these overlap in part: " +
               describe(*last) + " and " + describe(array));
      }
      firsts[index] = false;
    } else if (array.nbytes != 0) {
      last = &array;
    }
  }
  return firsts;
}

/// One call for each tensor. Their tag is a hash of the count, the names and the ties, so that
/// ranks whose containers differ disagree at once.
void start_in_place(const Group& group, GroupWork& work, GroupCall call, nb::handle tensors,
                    const CallOptions& options) {
  const bool is_root = call.rank == group.rank();
  const bool written = call.kind == Kind::all_reduce || is_root == (call.kind == Kind::reduce);
  Batch batch = borrow_tree(tensors, written ? Use::fill : Use::send);
  const std::vector<Array>& arrays = work.held = std::move(batch.arrays);
  const bool is_many = arrays.size() > 1;
  const std::vector<bool> firsts =
      is_many && call.kind != Kind::broadcast ? find_firsts(arrays) : std::vector<bool>();
  Buffer buffer;
  const auto for_each_part = [&](auto use) {
    for (std::size_t index = 0; index < arrays.size(); ++index) {
      if (firsts.empty() || firsts[index]) {
        buffer = buffer_of(arrays[index]);
        call.outputs = {&buffer, 1};
        call.dtype = arrays[index].dtype;
        use();
      }
    }
  };
  if (is_many || batch.keyed) {
    std::uint32_t hash = 0x811c9dc5;  // FNV-1a.
    for (std::size_t index = 0; index < arrays.size(); ++index) {
      for (const char letter : (batch.keyed ? arrays[index].name : "") +
                                   (firsts.empty() || firsts[index] ? ',' : '=')) {
        hash = (hash ^ static_cast<unsigned char>(letter)) * 0x01000193;
      }
    }
    call.tag = static_cast<int>(1 + hash % INT16_MAX);
    for_each_part([&] { check(group.check(call)); });
  }
  for_each_part([&] { start_part(group, work, call, options); });
}

void start_with_sides(const Group& group, GroupWork& work, GroupCall call, nb::handle inputs,
                      nb::handle outputs, const CallOptions& options) {
  const Kind kind = call.kind;
  const auto take = [&](nb::handle given, Use use, bool for_each_rank) {
    return given.is_none() ? std::vector<Array>()
           : for_each_rank ? borrow_for_ranks(given, use, group.size())
                           : std::vector{borrow(given, use)};
  };
  const bool gathers = kind == Kind::all_gather || kind == Kind::gather;
  const bool scatters = kind == Kind::reduce_scatter || kind == Kind::scatter;
  work.held = take(inputs, Use::send, scatters || kind == Kind::all_to_all);
  std::vector<Array> filled = take(outputs, Use::fill, gathers || kind == Kind::all_to_all);
  if (gathers && outputs.is_none() && !work.held.empty() &&
      (kind == Kind::all_gather || call.rank == group.rank())) {
    filled = allocate_like(work.held[0], group.size());
    work.result = nb::cast(filled, nb::rv_policy::copy);
  }
  std::vector<Tensor> tensors;
  for (const Array& array : work.held) {
    tensors.push_back({.data = array.data,
                       .length = array.nbytes,
                       .device = array.device,
                       .stream = array.stream});
  }
  const std::vector<Buffer> buffers = buffers_of(filled);
  std::move(filled.begin(), filled.end(), std::back_inserter(work.held));
  for (const Array& array : work.held) {
    if (array.dtype != work.held[0].dtype) {
      refuse("the tensors of one call must have one dtype, but these are " +
             describe(work.held[0]) + " and " + describe(array));
    }
    call.dtype = array.dtype;
  }
  call.inputs = tensors;
  call.outputs = buffers;
  start_part(group, work, call, options);
}

std::shared_ptr<GroupWork> start_call(GroupEnd& self, std::string_view kind, nb::handle inputs,
                                      nb::handle outputs, int op, int rank, int tag,
                                      Timeout timeout) {
  const GroupCall call{
      .kind = kind_named(kind), .op = static_cast<ReduceOp>(op), .rank = rank, .tag = tag};
  const CallOptions options{deadline_after(timeout)};
  auto work = std::make_shared<GroupWork>();
  work->receives = call.kind == Kind::recv;
  if (call.kind != Kind::barrier && call.kind <= Kind::all_reduce) {
    start_in_place(self.group, *work, call, outputs, options);
  } else {
    start_with_sides(self.group, *work, call, inputs, outputs, options);
  }
  self.keep(work);
  return work;
}

/// For a call that a deadline would break. Ctrl-C stops it.
template <typename Call>
Group wait_for_group(Deadline deadline, Call call) {
  const std::optional<std::stop_token> token = on_main_thread() ? interrupt_token() : std::nullopt;
  run_signal_handlers();
  Result<Group> group = without_gil([&] {
    return call(CallOptions{deadline, token.value_or(std::stop_token())});
  });
  run_signal_handlers();
  return value_of(std::move(group));
}

/// `store` is None, or the functions that set and get.
void join_group(GroupEnd* self, Context& context, int rank, int size, const nb::bytes& rendezvous,
                nb::handle store, const nb::bytes& listen, const nb::bytes& name, Timeout timeout) {
  const double seconds = std::clamp(seconds_of(timeout).value_or(0), -1.0, 1e9);
  GroupOptions options{
      .rank = rank,
      .size = size,
      .rendezvous = text_of(rendezvous),
      .listen = text_of(listen),
      .name = text_of(name),
      .timeout = std::chrono::milliseconds(std::llround(std::ceil(seconds * 1000)))};
  std::optional<nb::python_error> raised;
  const auto use_store = [&](auto use) -> decltype(use()) {
    const nb::gil_scoped_acquire locked;
    try {
      return use();
    } catch (nb::python_error& error) {
      raised.emplace(std::move(error));
      return Status(Code::unreachable, "the store failed");
    }
  };
  if (!store.is_none()) {
    options.store.set = [&](std::string_view key, std::string_view value) {
      return use_store([&] {
        store[0](key, value);
        return Status();
      });
    };
    options.store.get = [&](std::string_view key) {
      return use_store([&]() -> Result<std::optional<std::string>> {
        const nb::object value = store[1](key);
        return value.is_none() ? std::nullopt : std::optional(text_of(nb::bytes(value)));
      });
    };
  }
  try {
    new (self) GroupEnd{wait_for_group(
        {}, [&](const CallOptions& bounds) { return Group::join(context, options, bounds); })};
  } catch (const nb::python_error&) {
    if (raised) {
      throw *std::move(raised);
    }
    throw;
  }
}

}  // namespace

void bind_groups(nb::module_& module) {
  const auto timeout = nb::arg("timeout").none();
  nb::class_<GroupWork>(module, "GroupWork")
      .def("done", &GroupWork::done)
      .def(
          "wait", [](GroupWork& self, Timeout seconds) { self.wait(deadline_after(seconds)); },
          timeout)
      .def("finish", &GroupWork::finish)
      .def("start_wait",
           [](const GroupWork& self) {
             return Operation::start({},
                                     [&](Callback<Status> callback, const CallOptions& options) {
                                       self.parts.back().wait(std::move(callback), options);
                                     });
           })
      .def("cancel", &GroupWork::cancel)
      .def("result", [](const GroupWork& self) {
        return self.receives ? nb::cast(self.parts.back().source()) : self.result;
      });
  nb::class_<GroupEnd>(module, "Group")
      .def("__init__", join_group, nb::arg("context"), nb::arg("rank"), nb::arg("size"),
           nb::arg("rendezvous"), nb::arg("store").none(), nb::arg("listen"), nb::arg("name"),
           timeout)
      .def("rank", [](const GroupEnd& self) { return self.group.rank(); })
      .def("size", [](const GroupEnd& self) { return self.group.size(); })
      .def("original_ranks", [](const GroupEnd& self) { return self.group.original_ranks(); })
      .def("error",
           [](const GroupEnd& self) {
             const Status status = self.group.status();
             return status ? nb::none() : error_type(status.code())(to_str(status.message()));
           })
      .def("paths", [](const GroupEnd& self, int rank) { return to_list(self.group.paths(rank)); })
      .def("start", start_call, nb::arg("kind"), nb::arg("inputs").none(),
           nb::arg("outputs").none(), nb::arg("op"), nb::arg("rank"), nb::arg("tag"), timeout)
      .def("subgroup",
           [](const GroupEnd& self, const std::vector<int>& ranks) {
             return GroupEnd{value_of(self.group.subgroup(ranks))};
           })
      .def(
          "shrink",
          [](const GroupEnd& self, const std::vector<int>& exclude, Timeout seconds) {
            return GroupEnd{wait_for_group(
                deadline_after(seconds),
                [&](const CallOptions& options) { return self.group.shrink(exclude, options); })};
          },
          nb::arg("exclude"), timeout)
      .def(
          "close",
          [](GroupEnd& self, Timeout seconds) {
            const CallOptions options{deadline_after(seconds)};
            const Status status = without_gil([&] { return self.group.close(options); });
            self.sweep();
            check(status);
          },
          timeout)
      .def("abort", [](const GroupEnd& self, const nb::bytes& reason) {
        self.group.abort(text_of(reason));
      });
}

}  // namespace tensorwire::python
