#include "collective_buffers.h"

#include <fmt/format.h>

#include <cstring>
#include <numeric>

#include "failure.h"

namespace tensorwire::perf {
namespace {

using CallKind = GroupCall::Kind;

/// What a rank gives as one element of one of its inputs. Sums of these are exact.
unsigned element_for(std::size_t rank, std::size_t input, std::size_t index, std::size_t round) {
  return (rank * 131 + input * 17 + index + index / 251 + round * 7) % 251;
}

}  // namespace

CollectiveBuffers::CollectiveBuffers(Context& context, const Group& group, CallKind kind,
                                     std::size_t size, Memory memory)
    : kind_(kind),
      rank_(group.rank()),
      ranks_(group.size()),
      element_bytes_(size % sizeof(float) == 0 ? sizeof(float) : 1),
      elements_(size / element_bytes_) {
  using Lengths = std::vector<std::size_t>;
  const auto share = [&](int part) { return (edge(part + 1) - edge(part)) * element_bytes_; };
  const Lengths each(ranks_, size);
  const Lengths at_root = rank_ == 0 ? each : Lengths();
  Lengths shares;
  for (int part = 0; part < ranks_; ++part) {
    shares.push_back(share(part));
  }
  using Sides = std::pair<Lengths, Lengths>;
  const auto [inputs, outputs] = kind == CallKind::barrier          ? Sides()
                                 : kind == CallKind::reduce_scatter ? Sides(shares, {share(rank_)})
                                 : kind == CallKind::gather         ? Sides({size}, at_root)
                                 : kind == CallKind::all_gather     ? Sides({size}, each)
                                 : kind == CallKind::scatter        ? Sides(at_root, {size})
                                 : kind == CallKind::all_to_all
                                     ? Sides(shares, Lengths(ranks_, share(rank_)))
                                     : Sides({}, {size});
  constexpr std::size_t page = 4096;
  const std::size_t total =
      std::reduce(inputs.begin(), inputs.end(), page) + std::reduce(outputs.begin(), outputs.end());
  std::byte* next = nullptr;
  if (memory.region) {
    region_ = require(context.allocate(total, {memory.device}));
    next = region_.data();
  } else {
    heap_.resize(total, std::byte{filler});
    next = heap_.data() + -reinterpret_cast<std::uintptr_t>(heap_.data()) % page;
  }
  for (const std::size_t length : inputs) {
    inputs_.push_back(
        {.data = std::exchange(next, next + length), .length = length, .device = memory.device});
  }
  for (const std::size_t length : outputs) {
    outputs_.push_back({std::exchange(next, next + length), length, memory.device});
  }
}

std::size_t CollectiveBuffers::edge(int part) const {
  return elements_ * static_cast<std::size_t>(part) / static_cast<std::size_t>(ranks_);
}

GroupCall CollectiveBuffers::call() const {
  return {.kind = kind_,
          .inputs = inputs_,
          .outputs = outputs_,
          .dtype = element_bytes_ == 1 ? dtypes::uint8 : dtypes::float32};
}

void CollectiveBuffers::fill(std::size_t round) const {
  const auto fill_one = [&](const void* data, std::size_t length, std::size_t input) {
    auto* bytes = static_cast<std::uint8_t*>(const_cast<void*>(data));
    for (std::size_t index = 0; index < length / element_bytes_; ++index) {
      const unsigned value = element_for(rank_, input, index, round);
      const auto as_float = static_cast<float>(value);
      element_bytes_ == 1
          ? void(bytes[index] = static_cast<std::uint8_t>(value))
          : void(std::memcpy(bytes + index * sizeof(float), &as_float, sizeof(float)));
    }
  };
  for (std::size_t input = 0; input < inputs_.size(); ++input) {
    fill_one(inputs_[input].data, inputs_[input].length, input);
  }
  if (inputs_.empty() && !outputs_.empty()) {
    fill_one(outputs_[0].data, outputs_[0].length, 0);
  }
}

unsigned CollectiveBuffers::expected(std::size_t output, std::size_t index,
                                     std::size_t round) const {
  unsigned sum = 0;
  switch (kind_) {
    case CallKind::broadcast:
      return element_for(0, 0, index, round);
    case CallKind::scatter:
      return element_for(0, rank_, index, round);
    case CallKind::gather:
    case CallKind::all_gather:
      return element_for(output, 0, index, round);
    case CallKind::all_to_all:
      return element_for(output, rank_, index, round);
    default:
      for (int rank = 0; rank < ranks_; ++rank) {
        const bool counts = kind_ != CallKind::reduce || rank_ == 0 || rank == rank_;
        const std::size_t input = kind_ == CallKind::reduce_scatter ? rank_ : 0;
        sum += counts ? element_for(rank, input, index, round) : 0;
      }
      return element_bytes_ == 1 ? sum % 256 : sum;
  }
}

void CollectiveBuffers::check(std::size_t round) const {
  for (std::size_t output = 0; output < outputs_.size(); ++output) {
    const auto* bytes = static_cast<const std::uint8_t*>(outputs_[output].data);
    for (std::size_t index = 0; index < outputs_[output].length / element_bytes_; ++index) {
      float found = bytes[index];
      if (element_bytes_ != 1) {
        std::memcpy(&found, bytes + index * sizeof found, sizeof found);
      }
      if (const unsigned wanted = expected(output, index, round);
          found != static_cast<float>(wanted)) {
        throw Failure(fmt::format("at rank {}, element {} of output {} is {}, not {}", rank_, index,
                                  output, found, wanted));
      }
    }
  }
}

}  // namespace tensorwire::perf
