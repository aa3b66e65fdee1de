#pragma once

#include <cstddef>
#include <vector>

#include "tensorwire/group.h"
#include "workload.h"

namespace tensorwire::perf {

/// One rank's memory for a collective whose root, if it has one, is rank 0.
class CollectiveBuffers {
 public:
  /// `size` is that of one rank's tensor. A reduce-scatter and an all-to-all cut it among the
  /// ranks.
  CollectiveBuffers(Context& context, const Group& group, GroupCall::Kind kind, std::size_t size,
                    Memory memory);

  /// It sums float32, or bytes if the size is no multiple of four.
  [[nodiscard]] GroupCall call() const;

  /// These two are for host memory. `check` throws a `Failure` at a wrong element.
  void fill(std::size_t round) const;
  void check(std::size_t round) const;

 private:
  /// Where rank `part`'s share of a tensor starts, in elements.
  [[nodiscard]] std::size_t edge(int part) const;
  [[nodiscard]] unsigned expected(std::size_t output, std::size_t index, std::size_t round) const;

  const GroupCall::Kind kind_;
  const int rank_;
  const int ranks_;
  const std::size_t element_bytes_;
  const std::size_t elements_;
  Region region_;
  std::vector<std::byte> heap_;
  std::vector<Tensor> inputs_;
  std::vector<Buffer> outputs_;
};

}  // namespace tensorwire::perf
