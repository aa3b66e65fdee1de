#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "support/checks.h"
#include "support/memory.h"
#include "support/scale.h"
#include "tensorwire/tensorwire.h"

namespace tensorwire::test {

/// A store for ranks that are threads.
class MemoryStore {
 public:
  KeyValueStore functions();

 private:
  std::mutex mutex_;
  std::map<std::string, std::string, std::less<>> values_;
};

/// Runs `body(0)` to `body(count - 1)` at once, each on a thread. An exception fails the test.
void on_threads(int count, const std::function<void(int)>& body);

/// One thread of this process, which has joined a group under the name "rN".
struct Rank {
  Context& context;
  const Group& group;
  int number;
  /// Waits for all the other threads to call it. It does not use the group.
  std::function<void()> meet;
};

/// Runs `body` on each rank, and keeps them all alive until each has finished. A rank whose
/// transports are "tcp" counts as a host of its own.
void on_ranks(int size, const std::function<void(Rank&)>& body,
              const std::function<ContextOptions(int rank)>& options = {});

inline constexpr std::array every_collective{
    GroupCall::Kind::barrier,    GroupCall::Kind::broadcast,      GroupCall::Kind::reduce,
    GroupCall::Kind::all_reduce, GroupCall::Kind::reduce_scatter, GroupCall::Kind::gather,
    GroupCall::Kind::all_gather, GroupCall::Kind::scatter,        GroupCall::Kind::all_to_all};

/// One rank's side of a collective on patterned bytes, whose root is the last rank. A reduction is
/// of bytes, by exclusive or. Where lengths may differ by rank they do, and some are zero.
class Exercise {
 public:
  using MakeMemory = std::function<Memory(std::size_t)>;

  Exercise(const Group& group, GroupCall::Kind kind, std::size_t bytes, Seed seed = 0,
           const MakeMemory& make = Memory::on_heap);

  [[nodiscard]] GroupCall call() const;
  /// The outputs are right, and the inputs unchanged.
  [[nodiscard]] Verdict is_right() const;
  /// Runs it, and checks that.
  [[nodiscard]] Verdict run() const;

 private:
  [[nodiscard]] Seed seed_of(int rank, int block) const;

  const Group& group_;
  const GroupCall::Kind kind_;
  const Seed seed_;
  Payload inputs_;
  Payload outputs_;
  std::vector<Tensor> tensors_;
  std::vector<Buffer> buffers_;
};

}  // namespace tensorwire::test
