#include "cluster/group/call.h"

#include <algorithm>

#include "cluster/base/errors.h"

namespace tensorwire::cluster {
namespace {

/// How many inputs and outputs a rank gives.
std::pair<std::size_t, std::size_t> arity_of(Kind kind, bool is_root, std::size_t size) noexcept {
  switch (kind) {
    case Kind::barrier:
      return {0, 0};
    case Kind::reduce_scatter:
      return {size, 1};
    case Kind::gather:
      return {1, is_root ? size : 0};
    case Kind::all_gather:
      return {1, size};
    case Kind::scatter:
      return {is_root ? size : 0, 1};
    case Kind::all_to_all:
      return {size, size};
    case Kind::send:
      return {1, 0};
    default:
      return {0, 1};
  }
}

std::string name_buffer(const Call& call, std::size_t index) {
  return index < call.input_count ? fmt::format("input {}", index)
                                  : fmt::format("output {}", index - call.input_count);
}

Status check_buffers(const Call& call) {
  for (std::size_t index = 0; index < call.buffers.size(); ++index) {
    const Buffer& buffer = call.buffers[index];
    const bool on_host = buffer.device == Device{};
    if (buffer.data == nullptr && buffer.length != 0) {
      return mistake("{} has {} bytes, but no memory", name_buffer(call, index), buffer.length);
    }
    if (!on_host && (buffer.device.type != DeviceType::cuda || buffer.device.index < 0)) {
      return failure(Code::invalid_device, "{} is on no device that exists",
                     name_buffer(call, index));
    }
    if (!reduces(call.kind())) {
      continue;
    }
    if (!on_host) {
      return mistake(
          "{} is on {}, and reductions run only on the host: copy it there, or reduce it with NCCL",
          name_buffer(call, index), to_string(buffer.device));
    }
    // Every size that can be reduced is a power of two.
    if (const std::size_t size = call.signature.dtype_bits / 8; (buffer.length & (size - 1)) != 0) {
      return mistake("{} has {} bytes, which is not a whole number of elements of {}",
                     name_buffer(call, index), buffer.length, size);
    }
  }
  return {};
}

/// An output may overlap nothing, except that this rank's own block may stay where it is.
Status check_overlaps(const Call& call, std::size_t rank) {
  const std::span<const Buffer> buffers = call.buffers;
  const std::size_t own_input = call.input_count > 1 ? rank : 0;
  const std::size_t own_output = call.input_count + (call.outputs().size() > 1 ? rank : 0);
  const bool in_place = buffers[own_input].data == buffers[own_output].data;
  const auto start = [&](std::size_t index) {
    return reinterpret_cast<std::uintptr_t>(buffers[index].data);
  };
  const auto end = [&](std::size_t index) { return start(index) + buffers[index].length; };
  std::vector<std::size_t> order;
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    if (buffers[index].length != 0 && !(in_place && index == own_input)) {
      order.push_back(index);
    }
  }
  std::sort(order.begin(), order.end(),
            [&](std::size_t one, std::size_t other) { return start(one) < start(other); });
  // Of those so far, the one that reaches furthest, and the last output.
  std::optional<std::size_t> furthest;
  std::optional<std::size_t> output;
  for (const std::size_t index : order) {
    const bool is_output = index >= call.input_count;
    if (const auto rival = is_output ? furthest : output; rival && end(*rival) > start(index)) {
      return mistake("{} overlaps {}", name_buffer(call, index), name_buffer(call, *rival));
    }
    furthest = furthest && end(*furthest) > end(index) ? furthest : index;
    output = is_output ? index : output;
  }
  return {};
}

/// Fills in the signature's lengths.
Status measure(Call& call, std::size_t rank) {
  const std::span<const Buffer> inputs = call.inputs();
  const std::span<const Buffer> outputs = call.outputs();
  if (inputs.empty() || outputs.empty()) {
    call.signature.bytes = call.buffers.empty() ? 0 : call.buffers[0].length;
    return {};
  }
  const std::size_t given = inputs[inputs.size() > 1 ? rank : 0].length;
  const std::size_t wanted = outputs[outputs.size() > 1 ? rank : 0].length;
  if (given != wanted) {
    return mistake("this rank's own input has {} bytes, but its output has {}", given, wanted);
  }
  if (call.kind() != Kind::all_to_all) {
    bool even = true;
    std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a, by words.
    for (const Buffer& block : inputs.size() > 1 ? inputs : outputs) {
      call.signature.bytes = std::max<std::uint64_t>(call.signature.bytes, block.length);
      hash = (hash ^ block.length) * 0x100000001b3;
      even = even && block.length == given;
    }
    if (!even && has_root(call.kind())) {
      return mistake("every rank's part must have the same length, {} bytes", given);
    }
    call.signature.detail = even ? 0 : hash | 1;
  }
  return check_overlaps(call, rank);
}

Status fill(Call& own, const GroupCall& call, int own_rank, int size) {
  const bool names_rank = has_root(call.kind) || !is_collective(call.kind);
  if (names_rank && (call.rank < (call.kind == Kind::recv ? any_rank : 0) || call.rank >= size)) {
    return mistake("there is no rank {} in a group of {}", call.rank, size);
  }
  if (is_collective(call.kind) && (call.tag < 0 || call.tag > INT16_MAX)) {
    return mistake("a collective's tag must be from 0 to {}, not {}", INT16_MAX, call.tag);
  }
  const auto [inputs, outputs] = arity_of(call.kind, call.rank == own_rank, size);
  if (call.inputs.size() != inputs || call.outputs.size() != outputs) {
    return mistake("rank {} of {} must give {} inputs and {} outputs, not {} and {}", own_rank,
                   size, inputs, outputs, call.inputs.size(), call.outputs.size());
  }
  const DType dtype = call.dtype || inputs == 0 ? call.dtype.value_or(DType{})
                                                : call.inputs[0].dtype.value_or(DType{});
  own.signature = {.kind = call.kind,
                   .op = reduces(call.kind) ? call.op : ReduceOp::sum,
                   .dtype_code = dtype.code,
                   .dtype_bits = dtype.bits,
                   .label = !is_collective(call.kind)
                                ? call.tag
                                : call.tag << 16 | (names_rank ? call.rank : 0)};
  own.peer = call.rank;
  if (reduces(call.kind)) {
    const std::optional<Reduction> reduction = Reduction::find(dtype, call.op);
    if (!reduction) {
      return dtype.bits == 0
                 ? mistake("a reduction needs a dtype")
                 : mistake("{} cannot be reduced by {}", name_of(dtype), name_of(call.op));
    }
    own.reduction = *reduction;
  }
  own.input_count = inputs;
  if (inputs + outputs > 1) {
    own.many_buffers.resize(inputs + outputs);
  }
  own.buffers = {inputs + outputs > 1 ? own.many_buffers.data() : &own.only_buffer,
                 inputs + outputs};
  Buffer* next = own.buffers.data();
  for (const Tensor& input : call.inputs) {
    *next++ = {const_cast<void*>(input.data), input.length, input.device, input.stream};
  }
  for (const Buffer& output : call.outputs) {
    *next++ = output;
  }
  own.on_device = std::any_of(own.buffers.begin(), own.buffers.end(),
                              [](const Buffer& buffer) { return buffer.device != Device{}; });
  const Status status = check_buffers(own);
  return status ? measure(own, own_rank) : status;
}

}  // namespace

Status Call::prepare(const GroupCall& call, int own_rank, int size) {
  if (call.kind > Kind::recv) {
    return mistake("there is no call of kind {}", static_cast<int>(call.kind));
  }
  const Status filled = fill(*this, call, own_rank, size);
  return filled ? filled : failure(filled.code(), "{}: {}", name_of(call.kind), filled.message());
}

Code Call::expiry(Timed& owner) noexcept {
  return cancelled || options.stop.stop_requested() ? Code::cancelled
         : owner.is_due(options.deadline.time())    ? Code::timed_out
                                                    : Code::ok;
}

Status explain(const Call& call, const Status& cause) noexcept try {
  const std::string peer =
      is_collective(call.kind()) ? ""
      : call.peer == any_rank
          ? " from any rank"
          : fmt::format(" {} rank {}", call.kind() == Kind::send ? "to" : "from", call.peer);
  return failure(cause.code(), "{}{} failed: {}", describe(call.signature), peer, cause.message());
} catch (const std::bad_alloc&) {
  return cause;
}

void Call::end(Status outcome) noexcept {
  on_stop.reset();
  status = std::move(outcome);
  ended.store(true, std::memory_order_release);
  caller.finish(status);
  if (!waiters.empty()) {
    waiters.finish(status);
  }
}

}  // namespace tensorwire::cluster
