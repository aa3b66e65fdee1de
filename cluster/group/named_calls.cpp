// The functions of `Group` that only name a `GroupCall`.

#include "tensorwire/group.h"

namespace tensorwire {

void Group::barrier(Callback<Status> callback, const CallOptions& options) const {
  run({.kind = GroupCall::Kind::barrier}, std::move(callback), options);
}

Status Group::barrier(const CallOptions& options) const {
  return run({.kind = GroupCall::Kind::barrier}, options);
}

void Group::broadcast(Buffer data, int root, Callback<Status> callback,
                      const CallOptions& options) const {
  run({.kind = GroupCall::Kind::broadcast, .outputs = {&data, 1}, .rank = root},
      std::move(callback), options);
}

Status Group::broadcast(Buffer data, int root, const CallOptions& options) const {
  return run({.kind = GroupCall::Kind::broadcast, .outputs = {&data, 1}, .rank = root}, options);
}

void Group::reduce(Buffer data, DType dtype, ReduceOp op, int root, Callback<Status> callback,
                   const CallOptions& options) const {
  run({.kind = GroupCall::Kind::reduce,
       .outputs = {&data, 1},
       .dtype = dtype,
       .op = op,
       .rank = root},
      std::move(callback), options);
}

Status Group::reduce(Buffer data, DType dtype, ReduceOp op, int root,
                     const CallOptions& options) const {
  return run({.kind = GroupCall::Kind::reduce,
              .outputs = {&data, 1},
              .dtype = dtype,
              .op = op,
              .rank = root},
             options);
}

void Group::all_reduce(Buffer data, DType dtype, ReduceOp op, Callback<Status> callback,
                       const CallOptions& options) const {
  run({.kind = GroupCall::Kind::all_reduce, .outputs = {&data, 1}, .dtype = dtype, .op = op},
      std::move(callback), options);
}

Status Group::all_reduce(Buffer data, DType dtype, ReduceOp op, const CallOptions& options) const {
  return run({.kind = GroupCall::Kind::all_reduce, .outputs = {&data, 1}, .dtype = dtype, .op = op},
             options);
}

void Group::reduce_scatter(std::span<const Tensor> inputs, Buffer output, DType dtype, ReduceOp op,
                           Callback<Status> callback, const CallOptions& options) const {
  run({.kind = GroupCall::Kind::reduce_scatter,
       .inputs = inputs,
       .outputs = {&output, 1},
       .dtype = dtype,
       .op = op},
      std::move(callback), options);
}

Status Group::reduce_scatter(std::span<const Tensor> inputs, Buffer output, DType dtype,
                             ReduceOp op, const CallOptions& options) const {
  return run({.kind = GroupCall::Kind::reduce_scatter,
              .inputs = inputs,
              .outputs = {&output, 1},
              .dtype = dtype,
              .op = op},
             options);
}

void Group::gather(const Tensor& input, std::span<const Buffer> outputs, int root,
                   Callback<Status> callback, const CallOptions& options) const {
  run({.kind = GroupCall::Kind::gather, .inputs = {&input, 1}, .outputs = outputs, .rank = root},
      std::move(callback), options);
}

Status Group::gather(const Tensor& input, std::span<const Buffer> outputs, int root,
                     const CallOptions& options) const {
  return run(
      {.kind = GroupCall::Kind::gather, .inputs = {&input, 1}, .outputs = outputs, .rank = root},
      options);
}

void Group::all_gather(const Tensor& input, std::span<const Buffer> outputs,
                       Callback<Status> callback, const CallOptions& options) const {
  run({.kind = GroupCall::Kind::all_gather, .inputs = {&input, 1}, .outputs = outputs},
      std::move(callback), options);
}

Status Group::all_gather(const Tensor& input, std::span<const Buffer> outputs,
                         const CallOptions& options) const {
  return run({.kind = GroupCall::Kind::all_gather, .inputs = {&input, 1}, .outputs = outputs},
             options);
}

void Group::scatter(std::span<const Tensor> inputs, Buffer output, int root,
                    Callback<Status> callback, const CallOptions& options) const {
  run({.kind = GroupCall::Kind::scatter, .inputs = inputs, .outputs = {&output, 1}, .rank = root},
      std::move(callback), options);
}

Status Group::scatter(std::span<const Tensor> inputs, Buffer output, int root,
                      const CallOptions& options) const {
  return run(
      {.kind = GroupCall::Kind::scatter, .inputs = inputs, .outputs = {&output, 1}, .rank = root},
      options);
}

void Group::all_to_all(std::span<const Tensor> inputs, std::span<const Buffer> outputs,
                       Callback<Status> callback, const CallOptions& options) const {
  run({.kind = GroupCall::Kind::all_to_all, .inputs = inputs, .outputs = outputs},
      std::move(callback), options);
}

Status Group::all_to_all(std::span<const Tensor> inputs, std::span<const Buffer> outputs,
                         const CallOptions& options) const {
  return run({.kind = GroupCall::Kind::all_to_all, .inputs = inputs, .outputs = outputs}, options);
}

void Group::send(const Tensor& input, int to, int tag, Callback<Status> callback,
                 const CallOptions& options) const {
  run({.kind = GroupCall::Kind::send, .inputs = {&input, 1}, .rank = to, .tag = tag},
      std::move(callback), options);
}

Status Group::send(const Tensor& input, int to, int tag, const CallOptions& options) const {
  return run({.kind = GroupCall::Kind::send, .inputs = {&input, 1}, .rank = to, .tag = tag},
             options);
}

}  // namespace tensorwire
