// Turns each of PyTorch's collectives into the library's.

#include <numeric>

#include "builder.h"

namespace tensorwire_torch {
namespace {

using c10d::OpType;
using CallKind = tensorwire::GroupCall::Kind;
using Counts = std::vector<std::int64_t>;

template <typename T>
const T& only(const std::vector<T>& given, const char* call) {
  TORCH_CHECK(given.size() == 1, call, " takes one tensor from each rank, not ", given.size());
  return given[0];
}

/// For a tensor that holds one `piece` for each rank.
Counts even_counts(const at::Tensor& whole, const at::Tensor& piece, int ranks) {
  TORCH_CHECK(whole.numel() == piece.numel() * ranks, "a tensor of ", whole.numel(),
              " elements is not one of ", piece.numel(), " for each of ", ranks, " ranks");
  return Counts(ranks, piece.numel());
}

/// `rows` cuts the first dimension, or is empty to cut it evenly.
Counts split_counts(const at::Tensor& whole, Counts rows, int ranks) {
  TORCH_CHECK(whole.dim() != 0, "all_to_all_single cannot split a scalar");
  if (rows.empty()) {
    TORCH_CHECK(whole.size(0) % ranks == 0,
                "Tensor's dim 0 does not divide equally across group "
                "size: ",
                whole.size(0), " rows among ", ranks, " ranks");
    rows.assign(ranks, whole.size(0) / ranks);
  }
  const auto fits = [&](std::int64_t count) { return count >= 0 && count <= whole.size(0); };
  TORCH_CHECK(std::ssize(rows) == ranks && std::all_of(rows.begin(), rows.end(), fits) &&
                  std::reduce(rows.begin(), rows.end()) == whole.size(0),
              "the split sizes ", c10::IntArrayRef(rows), " do not cut ", whole.size(0),
              " rows among ", ranks, " ranks");
  for (std::int64_t& count : rows) {
    count *= whole.size(0) != 0 ? whole.numel() / whole.size(0) : 0;
  }
  return rows;
}

void check_pairs(const GroupBackend::Tensors& outputs, const GroupBackend::Tensors& inputs) {
  TORCH_CHECK(outputs.size() == inputs.size(), "there are ", inputs.size(), " inputs, but ",
              outputs.size(), " outputs");
}

}  // namespace

GroupBackend::Handle GroupBackend::broadcast(Tensors& tensors,
                                             const c10d::BroadcastOptions& options) {
  return Builder(*this, OpType::BROADCAST, "tensorwire:broadcast", tensors, tensors,
                 options.timeout)
      .with_rank(options.rootRank)
      .add_in_place(CallKind::broadcast, only(tensors, "broadcast"), rank_ != options.rootRank)
      .launch();
}

GroupBackend::Handle GroupBackend::allreduce(Tensors& tensors,
                                             const c10d::AllreduceOptions& options) {
  if (only(tensors, "all_reduce").is_sparse()) {
    return allreduce_sparse(tensors, options);
  }
  return Builder(*this, OpType::ALLREDUCE, "tensorwire:all_reduce", tensors, tensors,
                 options.timeout)
      .with_op(options.reduceOp)
      .add_in_place(CallKind::all_reduce, tensors[0], true)
      .launch();
}

/// The ranks first tell each other their counts, for which this call waits. Then each gathers all
/// the entries, and adds them up in the same order.
GroupBackend::Handle GroupBackend::allreduce_sparse(Tensors& tensors,
                                                    const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only(tensors, "all_reduce");
  TORCH_CHECK(tensor.is_sparse() && tensor.is_cpu(), "allreduce_sparse takes a sparse CPU tensor");
  const bool averages = options.reduceOp == c10d::ReduceOp::AVG;
  TORCH_CHECK(averages || options.reduceOp == c10d::ReduceOp::SUM,
              "a sparse tensor can be reduced only by SUM or AVG");
  const at::NoGradGuard no_grad;
  const at::Tensor own = tensor.coalesce();
  constexpr std::int64_t most_dimensions = 16;
  TORCH_CHECK(own.dim() <= most_dimensions, "a sparse tensor has at most 16 dimensions here");
  Counts header{own._nnz(), own.sparse_dim(), own.dim()};
  header.insert(header.end(), own.sizes().begin(), own.sizes().end());
  header.resize(3 + most_dimensions);
  const auto width = std::ssize(header);
  const at::Tensor headers = at::empty({size_, width}, at::kLong);
  Builder(*this, OpType::ALLGATHER, nullptr, {}, {}, options.timeout)
      .add(CallKind::all_gather, at::tensor(header, at::kLong), {headers, Counts(size_, width)})
      .launch()
      ->wait();

  Counts shape(own.sizes().begin() + own.sparse_dim(), own.sizes().end());
  const std::int64_t row = c10::multiply_integers(shape);
  Counts index_counts;
  Counts value_counts;
  std::int64_t total = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const std::int64_t* theirs = headers.const_data_ptr<std::int64_t>() + rank * width;
    TORCH_CHECK_WITH(
        DistBackendError,
        std::equal(header.begin() + 1, header.end(), theirs + 1) && theirs[0] >= 0 &&
            theirs[0] <= c10::multiply_integers(own.sizes().slice(0, own.sparse_dim())),
        "tensorwire: ranks disagree on a sparse all_reduce: rank ", rank_, " has the shape ",
        own.sizes(), " with ", own.sparse_dim(), " sparse dimensions, but rank ", rank, " has ",
        c10::IntArrayRef(theirs + 3, std::clamp<std::int64_t>(theirs[2], 0, most_dimensions)),
        " with ", theirs[1]);
    index_counts.push_back(theirs[0] * own.sparse_dim());
    value_counts.push_back(theirs[0] * row);
    total += theirs[0];
  }
  shape.insert(shape.begin(), total);
  const at::Tensor indices = at::empty({total, own.sparse_dim()}, at::kLong);
  const at::Tensor values = at::empty(shape, own._values().options());
  Builder builder(*this, OpType::ALLREDUCE, "tensorwire:all_reduce", tensors, tensors,
                  options.timeout);
  builder.add(CallKind::all_gather, own._indices().t(), {indices, index_counts})
      .add(CallKind::all_gather, own._values(), {values, value_counts});
  builder.work().set_epilogue([tensor, indices, values, divisor = averages ? size_ : 1] {
    // The indices are other processes' words.
    at::_validate_sparse_coo_tensor_args(indices.t(), values, tensor.sizes());
    const at::Tensor sum =
        at::_sparse_coo_tensor_unsafe(indices.t(), values, tensor.sizes(), tensor.options())
            .coalesce();
    tensor.copy_(divisor != 1 ? sum.div_(divisor) : sum);
  });
  return builder.launch();
}

GroupBackend::Handle GroupBackend::allreduce_coalesced(
    Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  Builder builder(*this, OpType::ALLREDUCE_COALESCED, "tensorwire:all_reduce", tensors, tensors,
                  options.timeout);
  builder.with_op(options.reduceOp);
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.scalar_type() == tensors[0].scalar_type(),
                "the tensors of all_reduce_coalesced must have one dtype");
    builder.add_in_place(CallKind::all_reduce, tensor, true);
  }
  return builder.launch();
}

GroupBackend::Handle GroupBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return Builder(*this, OpType::REDUCE, "tensorwire:reduce", tensors, tensors, options.timeout)
      .with_op(options.reduceOp)
      .with_rank(options.rootRank)
      .add_in_place(CallKind::reduce, only(tensors, "reduce"), rank_ == options.rootRank)
      .launch();
}

GroupBackend::Handle GroupBackend::allgather(TensorLists& outputs, Tensors& inputs,
                                             const c10d::AllgatherOptions& options) {
  return Builder(*this, OpType::ALLGATHER, "tensorwire:all_gather", inputs,
                 only(outputs, "all_gather"), options.timeout)
      .add(CallKind::all_gather, only(inputs, "all_gather"), outputs[0])
      .launch();
}

GroupBackend::Handle GroupBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                                   const c10d::AllgatherOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

GroupBackend::Handle GroupBackend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                                       const c10d::AllgatherOptions& options) {
  TORCH_CHECK(std::ssize(outputs) == size_,
              "all_gather_coalesced needs a list of outputs for "
              "each of ",
              size_, " ranks, not ", outputs.size());
  Tensors results;
  for (const Tensors& of_rank : outputs) {
    check_pairs(of_rank, inputs);
    results.insert(results.end(), of_rank.begin(), of_rank.end());
  }
  Builder builder(*this, OpType::ALLGATHER_COALESCED, "tensorwire:all_gather", inputs,
                  std::move(results), options.timeout);
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    Tensors column;
    for (const Tensors& of_rank : outputs) {
      column.push_back(of_rank[index]);
    }
    builder.add(CallKind::all_gather, inputs[index], std::move(column));
  }
  return builder.launch();
}

GroupBackend::Handle GroupBackend::allgather_into_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  check_pairs(outputs, inputs);
  Builder builder(*this, OpType::_ALLGATHER_BASE, "tensorwire:all_gather", inputs, outputs,
                  options.timeout);
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    builder.add(CallKind::all_gather, inputs[index],
                {outputs[index], even_counts(outputs[index], inputs[index], size_)});
  }
  return builder.launch();
}

GroupBackend::Handle GroupBackend::gather(TensorLists& outputs, Tensors& inputs,
                                          const c10d::GatherOptions& options) {
  const Tensors gathered = rank_ == options.rootRank ? only(outputs, "gather") : Tensors();
  return Builder(*this, OpType::GATHER, "tensorwire:gather", inputs, gathered, options.timeout)
      .with_rank(options.rootRank)
      .add(CallKind::gather, only(inputs, "gather"), gathered)
      .launch();
}

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
GroupBackend::Handle GroupBackend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                                      const c10d::GatherOptions& options) {
  const Builder::Side gathered = rank_ == options.rootRank
                                     ? Builder::Side(output, even_counts(output, input, size_))
                                     : Builder::Side();
  return Builder(*this, OpType::GATHER, "tensorwire:gather", {input}, gathered.tensors,
                 options.timeout)
      .with_rank(options.rootRank)
      .add(CallKind::gather, input, gathered)
      .launch();
}
#endif

GroupBackend::Handle GroupBackend::scatter(Tensors& outputs, TensorLists& inputs,
                                           const c10d::ScatterOptions& options) {
  const Tensors given = rank_ == options.rootRank ? only(inputs, "scatter") : Tensors();
  return Builder(*this, OpType::SCATTER, "tensorwire:scatter", given, outputs, options.timeout)
      .with_rank(options.rootRank)
      .add(CallKind::scatter, given, only(outputs, "scatter"))
      .launch();
}

GroupBackend::Handle GroupBackend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                                  const c10d::ReduceScatterOptions& options) {
  return Builder(*this, OpType::REDUCE_SCATTER, "tensorwire:reduce_scatter",
                 only(inputs, "reduce_scatter"), outputs, options.timeout)
      .with_op(options.reduceOp)
      .add(CallKind::reduce_scatter, inputs[0], only(outputs, "reduce_scatter"))
      .launch();
}

GroupBackend::Handle GroupBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                                        const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

GroupBackend::Handle GroupBackend::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  check_pairs(outputs, inputs);
  Builder builder(*this, OpType::_REDUCE_SCATTER_BASE, "tensorwire:reduce_scatter", inputs, outputs,
                  options.timeout);
  builder.with_op(options.reduceOp);
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    builder.add(CallKind::reduce_scatter,
                {inputs[index], even_counts(inputs[index], outputs[index], size_)}, outputs[index]);
  }
  return builder.launch();
}

GroupBackend::Handle GroupBackend::alltoall(Tensors& outputs, Tensors& inputs,
                                            const c10d::AllToAllOptions& options) {
  return Builder(*this, OpType::ALLTOALL, "tensorwire:all_to_all", inputs, outputs, options.timeout)
      .add(CallKind::all_to_all, inputs, outputs)
      .launch();
}

GroupBackend::Handle GroupBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                                 Counts& output_splits, Counts& input_splits,
                                                 const c10d::AllToAllOptions& options) {
  return Builder(*this, OpType::ALLTOALL_BASE, "tensorwire:all_to_all", {input}, {output},
                 options.timeout)
      .add(CallKind::all_to_all, {input, split_counts(input, input_splits, size_)},
           {output, split_counts(output, output_splits, size_)})
      .launch();
}

GroupBackend::Handle GroupBackend::barrier(const c10d::BarrierOptions& options) {
  return Builder(*this, OpType::BARRIER, "tensorwire:barrier", {}, {}, options.timeout)
      .add(CallKind::barrier, {}, {})
      .launch();
}

// Negative tags are for `monitoredBarrier`.

GroupBackend::Handle GroupBackend::send(Tensors& tensors, int to, int tag) {
  TORCH_CHECK(tag >= 0, "Tag must be nonnegative");
  return Builder(*this, OpType::SEND, "tensorwire:send", tensors, tensors, c10d::kUnsetTimeout)
      .with_rank(to)
      .with_tag(tag)
      .add(CallKind::send, only(tensors, "send"), {})
      .launch();
}

GroupBackend::Handle GroupBackend::recv(Tensors& tensors, int from, int tag) {
  TORCH_CHECK(from >= 0, "there is no rank ", from);
  return receive(tensors, from, tag);
}

GroupBackend::Handle GroupBackend::recvAnysource(Tensors& tensors, int tag) {
  return receive(tensors, tensorwire::any_rank, tag);
}

GroupBackend::Handle GroupBackend::receive(Tensors& tensors, int from, int tag) {
  TORCH_CHECK(tag >= 0, "Tag must be nonnegative");
  const bool from_any = from == tensorwire::any_rank;
  return Builder(*this, from_any ? OpType::RECVANYSOURCE : OpType::RECV,
                 from_any ? "tensorwire:recvAnySource" : "tensorwire:recv", tensors, tensors,
                 c10d::kUnsetTimeout)
      .with_rank(from)
      .with_tag(tag)
      .add(CallKind::recv, {}, only(tensors, "recv"))
      .launch();
}

}  // namespace tensorwire_torch
