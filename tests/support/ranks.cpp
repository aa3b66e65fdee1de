#include "support/ranks.h"

#include <barrier>
#include <cstring>
#include <thread>

namespace tensorwire::test {

KeyValueStore MemoryStore::functions() {
  return {.set =
              [this](std::string_view key, std::string_view value) {
                const std::lock_guard lock(mutex_);
                values_[std::string(key)] = value;
                return Status();
              },
          .get = [this](std::string_view key) -> Result<std::optional<std::string>> {
            const std::lock_guard lock(mutex_);
            const auto found = values_.find(key);
            return found != values_.end() ? std::optional(found->second) : std::nullopt;
          }};
}

void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  for (int number = 0; number < count; ++number) {
    threads.emplace_back([&body, number] {
      SCOPED_TRACE("thread " + std::to_string(number));
      try {
        body(number);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }
}

void on_ranks(int size, const std::function<void(Rank&)>& body,
              const std::function<ContextOptions(int rank)>& options) {
  MemoryStore store;
  std::barrier all(size);
  on_threads(size, [&](int number) {
    Context context(options ? options(number) : ContextOptions{});
    const Result<Group> group = Group::join(context, {.rank = number,
                                                      .size = size,
                                                      .store = store.functions(),
                                                      .name = "r" + std::to_string(number),
                                                      .timeout = patience()});
    try {
      require(group.status(), "joining");
      Rank rank{context, *group, number, [&all] { all.arrive_and_wait(); }};
      body(rank);
    } catch (...) {
      all.arrive_and_drop();
      throw;
    }
    // In poll mode, the others may need this rank's loop until they too have finished.
    if (options && options(number).mode == Mode::poll) {
      static_cast<void>(group->barrier());
    }
    all.arrive_and_wait();
  });
}

Exercise::Exercise(const Group& group, GroupCall::Kind kind, std::size_t bytes, Seed seed,
                   const MakeMemory& make)
    : group_(group), kind_(kind), seed_(seed) {
  using enum GroupCall::Kind;
  const int rank = group.rank();
  const bool is_root = rank == group.size() - 1;
  const auto uneven = [&](int one, int other = 0) {
    return (one + 2 * other) % 4 == 3 ? 0 : bytes + bytes / 3 * ((one + other) % 3);
  };
  for (int other = 0; other < group.size(); ++other) {
    if (kind == reduce_scatter || kind == all_to_all || (kind == scatter && is_root)) {
      inputs_.push_back(
          make(kind == scatter ? bytes : uneven(other, kind == all_to_all ? rank : 0)));
    }
    if (kind == all_gather || kind == all_to_all || (kind == gather && is_root)) {
      outputs_.push_back(make(kind == gather       ? bytes
                              : kind == all_gather ? uneven(other)
                                                   : uneven(rank, other)));
    }
  }
  if (kind == gather || kind == all_gather) {
    inputs_.push_back(make(kind == gather ? bytes : uneven(rank)));
  } else if (kind != barrier && kind != all_to_all) {
    outputs_.push_back(make(kind == reduce_scatter ? uneven(rank) : bytes));
  }
  for (std::size_t index = 0; index < inputs_.size(); ++index) {
    inputs_[index].fill(seed_of(rank, static_cast<int>(index)));
  }
  for (const Memory& output : outputs_) {
    output.fill(kind <= all_reduce ? seed_of(rank, 0) : scribble);
  }
  tensors_ = tensors_of(inputs_);
  buffers_ = buffers_of(outputs_);
}

Seed Exercise::seed_of(int rank, int block) const {
  return seed_ + static_cast<Seed>(rank * group_.size() + block);
}

GroupCall Exercise::call() const {
  return {.kind = kind_,
          .inputs = tensors_,
          .outputs = buffers_,
          .dtype = dtypes::uint8,
          .op = ReduceOp::bit_xor,
          .rank = group_.size() - 1};
}

Verdict Exercise::is_right() const {
  using enum GroupCall::Kind;
  const int rank = group_.rank();
  const int root = group_.size() - 1;
  for (std::size_t index = 0; index < inputs_.size(); ++index) {
    if (Verdict kept = inputs_[index].holds(seed_of(rank, static_cast<int>(index))); !kept) {
      return kept << " in input " << index;
    }
  }
  if (kind_ == all_reduce || kind_ == reduce_scatter || (kind_ == reduce && rank == root)) {
    const Buffer found = buffers_[0];
    std::vector<unsigned char> wanted(found.length);
    const Memory part = Memory::on_heap(found.length);
    for (int other = 0; other <= root; ++other) {
      part.fill(seed_of(other, kind_ == reduce_scatter ? rank : 0));
      const auto* bytes = static_cast<const unsigned char*>(part.buffer().data);
      unsigned char* const sum = wanted.data();
      for (std::size_t index = 0; index < found.length; ++index) {
        sum[index] ^= bytes[index];
      }
    }
    return wanted.empty() || std::memcmp(wanted.data(), found.data, found.length) == 0
               ? ::testing::AssertionSuccess()
               : ::testing::AssertionFailure() << "the reduction is wrong";
  }
  for (int index = 0; index < std::ssize(outputs_); ++index) {
    const Seed seed = kind_ == broadcast ? seed_of(root, 0)
                      : kind_ == reduce  ? seed_of(rank, 0)
                      : kind_ == scatter ? seed_of(root, rank)
                                         : seed_of(index, kind_ == all_to_all ? rank : 0);
    if (Verdict right = outputs_[index].holds(seed); !right) {
      return right << " in output " << index;
    }
  }
  return ::testing::AssertionSuccess();
}

Verdict Exercise::run() const {
  Verdict verdict = is_ok(group_.run(call()));
  return (verdict ? is_right() : verdict) << " (kind " << static_cast<int>(kind_) << ")";
}

}  // namespace tensorwire::test
