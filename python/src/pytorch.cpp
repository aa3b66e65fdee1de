#include "pytorch.h"

namespace tensorwire::python {
namespace {

/// Throws for the storage of a wrapper, which has no address.
bool holds(nb::handle storage, std::uintptr_t start, std::uintptr_t end) {
  const auto first = nb::cast<std::uintptr_t>(storage.attr("data_ptr")());
  return first != 0 && first <= start && start <= end &&
         end - first <= nb::cast<std::size_t>(storage.attr("nbytes")());
}

/// DLPack's `DLPackExchangeAPI`, of major version 1.
struct ExchangeTable {
  std::uint32_t version[2];
  const void* earlier;
  const void* unused[3];
  int (*view)(void* object, nb::dlpack::dltensor* out);
};

/// What was found in the `torch` that is loaded. The handles are never let go.
struct Exchange {
  nb::handle torch{};
  nb::handle tensor{};
  nb::handle parameter{};
  nb::handle is_conj{};
  nb::handle is_neg{};
  const ExchangeTable* table = nullptr;
};

Exchange find_exchange(nb::handle torch) {
  constexpr const char* name = "dlpack_exchange_api";
  const auto member = [](nb::handle owner, const char* attribute) {
    return nb::getattr(owner, attribute, nb::none()).release();
  };
  const nb::handle tensor = member(torch, "Tensor");
  const nb::handle capsule = member(tensor, "__dlpack_c_exchange_api__");
  const auto* table =
      PyCapsule_IsValid(capsule.ptr(), name) != 0
          ? static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), name))
          : nullptr;
  return {torch.inc_ref(),
          tensor,
          member(member(torch, "nn"), "Parameter"),
          member(tensor, "is_conj"),
          member(tensor, "is_neg"),
          table != nullptr && table->version[0] == 1 && table->view != nullptr ? table : nullptr};
}

}  // namespace

bool view_by_exchange(nb::handle object, nb::dlpack::dltensor& view) {
  static Exchange exchange;
  if (!object.type().is(exchange.tensor)) {
    if (const nb::handle torch = find_torch(); torch.is_valid() && !torch.is(exchange.torch)) {
      exchange = find_exchange(torch);
    }
    if (!object.type().is(exchange.tensor) && !object.type().is(exchange.parameter)) {
      return false;
    }
  }
  if (exchange.table == nullptr || exchange.is_conj(object).is(Py_True) ||
      exchange.is_neg(object).is(Py_True)) {
    return false;
  }
  if (exchange.table->view(object.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  return true;
}

TorchStorage::TorchStorage(nb::handle tensor, std::uintptr_t start, std::uintptr_t end)
    : start_(start), end_(end) {
  if (start == end) {
    return;
  }
  try {
    storage_ = tensor.attr("untyped_storage")();
    if (!nb::hasattr(storage_, "data_ptr")) {
      end_ = start_;  // A subclass's own kind of storage can only be held.
    }
    if (start_ == end_ || holds(storage_, start, end)) [[likely]] {
      return;
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) {
      throw;
    }
  }
  const std::string remedy = remedy_for(tensor);
  refuse(std::string("this ") + type_name_of(tensor) + " does not own the memory of its elements" +
         (remedy.empty() ? ": its storage was freed, as FSDP does to a resharded parameter, or it "
                           "never had one; use the full tensor while it is gathered"
                         : remedy));
}

bool TorchStorage::is_intact() const noexcept {
  try {
    return start_ == end_ || holds(storage_, start_, end_);
  } catch (const std::exception&) {
    return false;
  }
}

nb::object current_torch_stream(int device) {
  const nb::handle torch = find_torch();
  const nb::object cuda = torch.is_valid() ? nb::getattr(torch, "cuda", nb::none()) : nb::none();
  return !cuda.is_none() && cuda.attr("is_initialized")().is(Py_True)
             ? cuda.attr("current_stream")(device)
             : nb::none();
}

std::string remedy_for(nb::handle object) {
  if (!torch_of(object).is_valid()) {
    return {};
  }
  if (nb::hasattr(object, "to_local")) {
    return "; call to_local() on it for this rank's shard, or full_tensor() for all of it";
  }
  if (nb::hasattr(object, "trigger_wait")) {
    return "; call wait() on it";
  }
  return nb::hasattr(object, "__tensor_flatten__") ? "; pass the plain tensors that it wraps" : "";
}

}  // namespace tensorwire::python
