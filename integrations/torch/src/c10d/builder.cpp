#include "builder.h"

#include <algorithm>

namespace tensorwire_torch {
namespace {

/// From here up, the hand-over to the library's thread costs little beside the transfer.
constexpr std::size_t min_overlapped_bytes = std::size_t{4} << 20;

/// Cuts the one view in `views` as `elements` says, if it says anything.
template <typename View>
void cut_view(std::vector<View>& views, const std::vector<std::int64_t>& elements,
              std::size_t element_size) {
  if (!elements.empty()) {
    auto* next = static_cast<std::byte*>(const_cast<void*>(views[0].data));
    views.clear();
    for (const std::int64_t count : elements) {
      const std::size_t length = static_cast<std::size_t>(count) * element_size;
      views.push_back({std::exchange(next, next + length), length});
    }
  }
}

/// Whether two of the tensors may share memory, of which one is an output.
bool may_alias(const GroupBackend::Tensors& inputs, const GroupBackend::Tensors& outputs) {
  struct Extent {
    const std::byte* start;
    const std::byte* end;
    bool is_output;
  };
  std::vector<Extent> extents;
  for (const GroupBackend::Tensors* side : {&inputs, &outputs}) {
    for (const at::Tensor& tensor : *side) {
      check_dense(tensor);
      // One that is not contiguous is copied anyway.
      if (tensor.is_contiguous() && tensor.numel() != 0) {
        const auto* start = static_cast<const std::byte*>(tensor.const_data_ptr());
        extents.push_back({start, start + tensor.nbytes(), side == &outputs});
      }
    }
  }
  std::sort(extents.begin(), extents.end(),
            [](const Extent& one, const Extent& other) { return one.start < other.start; });
  const std::byte* reach = nullptr;
  const std::byte* outputs_reach = nullptr;
  for (const Extent& extent : extents) {
    if (extent.start < (extent.is_output ? reach : outputs_reach)) {
      return true;
    }
    reach = std::max(reach, extent.end);
    outputs_reach = extent.is_output ? extent.end : outputs_reach;
  }
  return false;
}

}  // namespace

GroupBackend::Builder& GroupBackend::Builder::with_op(const c10d::ReduceOp& op) {
  using enum tensorwire::ReduceOp;
  // In the order of PyTorch's.
  constexpr std::array ops{sum, average, product, min, max, bit_and, bit_or, bit_xor, sum};
  TORCH_CHECK(op.op_ < ops.size(), "there is no reduction numbered ", int{op.op_});
  call_.op = ops[op.op_];
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM) {
    const auto* given = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
    TORCH_CHECK(given != nullptr, "PREMUL_SUM needs a factor");
    factor_ = given->tensor_factor.defined() ? given->tensor_factor.item() : given->double_factor;
  }
  return *this;
}

GroupBackend::Builder& GroupBackend::Builder::with_rank(std::int64_t rank) {
  TORCH_CHECK(rank >= tensorwire::any_rank && rank < backend_.getSize(), "there is no rank ", rank,
              " in a group of ", backend_.getSize());
  call_.rank = static_cast<int>(rank);
  return *this;
}

GroupBackend::Builder& GroupBackend::Builder::add_in_place(Kind kind, const at::Tensor& tensor,
                                                           bool written) {
  at::Tensor given = tensor;
  if (factor_) {
    check_dense(tensor);
    const at::NoGradGuard no_grad;
    given = written ? tensor.mul_(*factor_) : tensor.clone().mul_(*factor_);
  }
  const tensorwire::Buffer buffer = work_->staging().in_place(given, written);
  parts_.push_back({kind, dtype_of(tensor), {}, {buffer}});
  return *this;
}

GroupBackend::Builder& GroupBackend::Builder::add(Kind kind, Side inputs, Side outputs) {
  Part& part = parts_.emplace_back(Part{kind, {}, {}, {}});
  if (inputs.tensors.empty() && outputs.tensors.empty()) {
    return *this;
  }
  const at::Tensor first = (inputs.tensors.empty() ? outputs : inputs).tensors[0];
  for (const Side* side : {&inputs, &outputs}) {
    for (const at::Tensor& tensor : side->tensors) {
      TORCH_CHECK(tensor.scalar_type() == first.scalar_type(),
                  "the tensors of one collective must have one dtype, not ", first.scalar_type(),
                  " and ", tensor.scalar_type());
    }
  }
  for (at::Tensor& input : factor_ ? std::span(inputs.tensors) : std::span<at::Tensor>()) {
    check_dense(input);
    input = input.detach().clone().mul_(*factor_);
  }
  // FSDP gathers in place, which the library allows. Any other overlap costs a copy.
  const auto is_own_piece = [&](const Side& whole, const Side& piece) {
    return !whole.elements.empty() && piece.elements.empty() && piece.tensors.size() == 1 &&
           whole.tensors[0].is_contiguous() && piece.tensors[0].is_contiguous() &&
           piece.tensors[0].const_data_ptr() ==
               static_cast<const std::byte*>(whole.tensors[0].const_data_ptr()) +
                   backend_.getRank() * piece.tensors[0].nbytes();
  };
  const bool copies = may_alias(inputs.tensors, outputs.tensors) &&
                      !is_own_piece(outputs, inputs) && !is_own_piece(inputs, outputs);
  part.dtype = dtype_of(first);
  for (const at::Tensor& input : inputs.tensors) {
    part.inputs.push_back(work_->staging().input(input));
  }
  for (const at::Tensor& output : outputs.tensors) {
    part.outputs.push_back(work_->staging().output(output, copies));
  }
  cut_view(part.inputs, inputs.elements, first.element_size());
  cut_view(part.outputs, outputs.elements, first.element_size());
  return *this;
}

void GroupBackend::Builder::select(const Part& part) noexcept {
  call_.kind = part.kind;
  call_.dtype = part.dtype;
  call_.inputs = part.inputs;
  call_.outputs = part.outputs;
}

/// Ranks cannot see that two collectives of one shape have changed places, but one rank can see the
/// race.
void GroupBackend::Builder::note_order() {
  const GroupWork* parent = GroupWork::completing();
  if (parent == nullptr) {
    backend_.last_direct_call_ = backend_.calls_ + 1;
  } else if (parent->is_of(backend_.group_) &&
             backend_.last_direct_call_ > parent->getSequencenumber()) {
    TORCH_WARN_ONCE(
        "tensorwire: a future's callback has started a collective while another thread was "
        "starting them. Ranks may so pair the wrong tensors. In a DDP hook such as PowerSGD's, "
        "wait for the future before returning it.");
  }
}

GroupBackend::Handle GroupBackend::Builder::launch() {
  backend_.runtime_.refuse_if_inherited();
  for (const Part& part : parts_.size() > 1 ? std::span(parts_) : std::span<Part>()) {
    select(part);
    const tensorwire::Status status = backend_.group_.check(call_);
    TORCH_CHECK(status.ok(), "tensorwire: ", status.message());
  }
  std::size_t bytes = 0;
  tensorwire::Work last;
  for (const Part& part : parts_) {
    select(part);
    last = backend_.group_.start(call_, options_);
    if (last.refused()) {
      TORCH_CHECK(false, "tensorwire: ", last.wait().message());
    }
    work_->add(last);
    for (const tensorwire::Buffer& output : part.outputs) {
      bytes += output.length;
    }
    bytes += part.outputs.empty() && !part.inputs.empty() ? part.inputs[0].length : 0;
  }
  const bool is_collective = !parts_.empty() && call_.kind < Kind::send;
  if (is_collective) {
    note_order();
    const std::lock_guard lock(backend_.mutex_);
    backend_.last_collective_ = std::move(last);
  }
  work_->launch(is_collective ? ++backend_.calls_ : backend_.calls_.load(),
                bytes >= min_overlapped_bytes);
  return work_;
}

}  // namespace tensorwire_torch
