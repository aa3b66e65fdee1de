#include "tensor_codec.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/ops/_make_per_channel_quantized_tensor.h>
#include <ATen/ops/_make_per_tensor_quantized_tensor.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "sendable.h"

namespace tensorwire_torch {
namespace {

enum Form : std::int64_t { undefined, strided, coordinates, compressed, per_tensor, per_channel };
enum Flag : std::int64_t { needs_grad = 1, conjugate = 2, negative = 4, coalesced = 8 };

/// Below this, a whole storage travels faster than a view of it can be copied.
constexpr std::size_t least_trimmed_bytes = 8192;

/// Whether to send a copy in place of the tensor's storage.
bool needs_copy(const at::Tensor& tensor) {
  if (tensor._is_zerotensor()) {
    return true;
  }
  const std::size_t held = tensor.storage().nbytes();
  // Holding a storage that does not own its memory would not keep that alive.
  const bool borrowed = held != 0 && tensor.storage().data_ptr().get_context() == nullptr;
  return borrowed || (held >= least_trimmed_bytes && tensor.nbytes() <= held / 2);
}

class Writer {
 public:
  explicit Writer(TensorParts& parts) : parts_(parts) {}

  /// Lets even the smallest views share the tensor's storage, if that is to travel anyway.
  void foresee(const at::Tensor& tensor) {
    if (tensor.layout() == at::kStrided && !tensor.is_quantized() && !needs_copy(tensor)) {
      index_of(tensor.storage());
    }
  }

  void tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      put(undefined, 0);
      return;
    }
    const std::int64_t flags = tensor.requires_grad() ? std::int64_t{needs_grad} : 0;
    if (tensor.is_sparse()) {
      put(coordinates, flags | (tensor.is_coalesced() ? std::int64_t{coalesced} : 0));
      list(tensor.sizes());
      view(tensor._indices());
      view(tensor._values());
    } else if (tensor.layout() != at::kStrided) {
      put(compressed, flags, tensor.layout());
      list(tensor.sizes());
      const auto [major, minor] = at::sparse_csr::getCompressedPlainIndices(tensor);
      view(major);
      view(minor);
      view(tensor.values());
    } else if (tensor.is_quantized()) {
      quantized(tensor);
    } else {
      put(strided, flags);
      view(tensor);
    }
  }

 private:
  void quantized(const at::Tensor& tensor) {
    const at::ScalarType type = tensor.scalar_type();
    TORCH_CHECK(type == at::kQInt8 || type == at::kQUInt8 || type == at::kQInt32,
                "cannot send a tensor of ", type, " by RPC: its elements are not whole bytes");
    check_memory(tensor);
    if (tensor.qscheme() == at::kPerTensorAffine) {
      put(per_tensor, 0, std::bit_cast<std::int64_t>(tensor.q_scale()), tensor.q_zero_point());
    } else {
      put(per_channel, 0, tensor.q_per_channel_axis());
      view(tensor.q_per_channel_scales());
      view(tensor.q_per_channel_zero_points());
    }
    keep_source(tensor);
    view(tensor.int_repr());
  }

  void view(const at::Tensor& given) {
    check_memory(given);
    at::Tensor copy;
    if (needs_copy(given) && !indices_.contains(given.storage().unsafeGetStorageImpl())) {
      keep_source(given);
      copy = given.clone();
    }
    const at::Tensor& tensor = copy.defined() ? copy : given;
    put(index_of(tensor.storage()), tensor.scalar_type(),
        (tensor.is_conj() ? std::int64_t{conjugate} : 0) |
            (tensor.is_neg() ? std::int64_t{negative} : 0),
        tensor.storage_offset());
    list(tensor.sizes());
    list(tensor.strides());
  }

  std::size_t index_of(const c10::Storage& storage) {
    const auto [entry, fresh] =
        indices_.try_emplace(storage.unsafeGetStorageImpl(), parts_.storages.size());
    if (fresh) {
      parts_.storages.push_back(storage);
    }
    return entry->second;
  }

  void keep_source(const at::Tensor& tensor) {
    if (tensor.is_cuda()) {
      parts_.sources.push_back(tensor.storage());
    }
  }

  void list(at::IntArrayRef values) {
    put(values.size());
    parts_.words.insert(parts_.words.end(), values.begin(), values.end());
  }

  template <typename... Values>
  void put(Values... values) {
    (parts_.words.push_back(static_cast<std::int64_t>(values)), ...);
  }

  TensorParts& parts_;
  std::unordered_map<const c10::StorageImpl*, std::size_t> indices_;
};

class Reader {
 public:
  explicit Reader(const TensorParts& parts) : rest_(parts.words), storages_(parts.storages) {}

  [[nodiscard]] bool done() const { return rest_.empty(); }

  at::Tensor tensor() {
    const std::int64_t form = below(per_channel + 1);
    const std::int64_t flags = word();
    at::Tensor made = build(form, flags);
    if ((flags & needs_grad) != 0) {
      made.set_requires_grad(true);
    }
    return made;
  }

 private:
  at::Tensor build(std::int64_t form, std::int64_t flags) {
    switch (form) {
      case strided:
        return view();
      case coordinates: {
        const at::IntArrayRef sizes = list();
        const at::Tensor indices = view();
        const at::Tensor values = view();
        return at::_sparse_coo_tensor_unsafe(
            indices, values, sizes, values.options().layout(at::kSparse), (flags & coalesced) != 0);
      }
      case compressed: {
        const auto layout = enumerator(at::Layout::NumOptions);
        const at::IntArrayRef sizes = list();
        const at::Tensor major = view();
        const at::Tensor minor = view();
        const at::Tensor values = view();
        return at::_sparse_compressed_tensor_unsafe(major, minor, values, sizes,
                                                    values.options().layout(layout));
      }
      case per_tensor: {
        const auto scale = std::bit_cast<double>(word());
        const std::int64_t zero_point = word();
        return at::_make_per_tensor_quantized_tensor(view(), scale, zero_point);
      }
      case per_channel: {
        const std::int64_t axis = word();
        const at::Tensor scales = view();
        const at::Tensor zero_points = view();
        return at::_make_per_channel_quantized_tensor(view(), scales, zero_points, axis);
      }
      default:
        return {};
    }
  }

  at::Tensor view() {
    c10::Storage storage = storages_[below(std::ssize(storages_))];
    const auto type = enumerator(at::ScalarType::Undefined);
    const std::int64_t flags = word();
    const std::int64_t offset = word();
    const at::IntArrayRef sizes = list();
    const at::IntArrayRef strides = list();
    TORCH_CHECK(!c10::isQIntType(type) && offset >= 0 && sizes.size() == strides.size() &&
                    at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(type),
                                                     offset) <= storage.nbytes(),
                "a tensor in an RPC message does not fit its storage");
    const c10::DispatchKey key = c10::computeDispatchKey(type, at::kStrided, storage.device());
    at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key,
                                                               c10::scalarTypeToTypeMeta(type));
    made.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    made._set_conj((flags & conjugate) != 0);
    made._set_neg((flags & negative) != 0);
    return made;
  }

  at::IntArrayRef list() {
    const auto count = static_cast<std::size_t>(below(std::ssize(rest_)));
    const at::IntArrayRef values(rest_.data(), count);
    rest_ = rest_.subspan(count);
    TORCH_CHECK(std::all_of(values.begin(), values.end(), [](auto value) { return value >= 0; }),
                "a tensor in an RPC message has a negative size or stride");
    return values;
  }

  template <typename Enum>
  Enum enumerator(Enum end) {
    return static_cast<Enum>(below(static_cast<std::int64_t>(end)));
  }

  std::int64_t below(std::int64_t end) {
    const std::int64_t value = word();
    TORCH_CHECK(value >= 0 && value < end, "the tensors of an RPC message are malformed, or of a ",
                "kind that this PyTorch lacks: ", value, " is not below ", end);
    return value;
  }

  std::int64_t word() {
    TORCH_CHECK(!rest_.empty(), "the tensors of an RPC message are cut short");
    const std::int64_t value = rest_.front();
    rest_ = rest_.subspan(1);
    return value;
  }

  std::span<const std::int64_t> rest_;
  std::span<const c10::Storage> storages_;
};

}  // namespace

TensorParts take_apart(std::span<const at::Tensor> tensors) {
  /// Those of a dense tensor of four dimensions.
  constexpr std::size_t usual_words = 16;
  // The thread's modes, such as FakeTensorMode, must have no say in the copies made here.
  const c10::InferenceMode no_inference(false);
  const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set,
                                                  c10::default_excluded_set | c10::python_ks);
  const c10::NoGradGuard no_grad;
  TensorParts parts;
  parts.words.reserve(usual_words * tensors.size());
  Writer writer(parts);
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) {
      check_kind(tensor);
      writer.foresee(tensor);
    }
  }
  for (const at::Tensor& tensor : tensors) {
    writer.tensor(tensor);
  }
  return parts;
}

std::vector<at::Tensor> put_together(const TensorParts& parts) {
  std::vector<at::Tensor> tensors;
  for (Reader reader(parts); !reader.done();) {
    tensors.push_back(reader.tensor());
  }
  return tensors;
}

}  // namespace tensorwire_torch
