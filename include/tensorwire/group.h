#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorwire/context.h"

namespace tensorwire {

namespace cluster {
struct Call;
class GroupHandle;
}  // namespace cluster

/// Where ranks find each other. Keys and values are short, printable text. Two groups that meet at
/// the same time need a store each, or a prefix.
struct KeyValueStore {
  std::function<Status(std::string_view key, std::string_view value)> set{};
  /// Gives nothing, at once, for a key that has not been set.
  std::function<Result<std::optional<std::string>>(std::string_view key)> get{};
};

/// Give either `rendezvous` or `store`.
struct GroupOptions {
  int rank = 0;
  int size = 1;
  /// Rank 0's address, on which it listens. Beyond loopback, the context must have a secret.
  std::string rendezvous{};
  KeyValueStore store{};
  /// Where this rank listens. By default on loopback, or on every address if any rank is elsewhere.
  std::string listen{};
  /// What errors call this rank, beside its number. By default, the context's name.
  std::string name{};
  /// For joining, and for each call that has no deadline of its own. Zero means never.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

/// An integer's `average` is rounded towards zero. `min` and `max` keep a NaN.
enum class ReduceOp : std::uint8_t { sum, product, min, max, average, bit_and, bit_or, bit_xor };

/// For `Group::recv`.
inline constexpr int any_rank = -1;

/// Any one of `Group`'s calls, as data. The function of the same name says what it takes. A buffer
/// that is both read and written is the one output. The arrays are copied during the call.
struct GroupCall {
  enum class Kind : std::uint8_t {
    barrier,
    broadcast,
    reduce,
    all_reduce,
    reduce_scatter,
    gather,
    all_gather,
    scatter,
    all_to_all,
    send,
    recv,
  };

  Kind kind = Kind::barrier;
  std::span<const Tensor> inputs{};
  std::span<const Buffer> outputs{};
  /// A reduction needs it. Elsewhere, ranks that give one must give the same.
  std::optional<DType> dtype{};
  ReduceOp op = ReduceOp::sum;
  /// The root; or the other rank of a `send` or a `recv`.
  int rank = 0;
  /// For a collective, any number from 0 to 32,767, on which the ranks must agree.
  int tag = 0;
};

/// A call that `Group::start` has started. Its buffers are in use until it is done.
class TENSORWIRE_API Work {
 public:
  Work() noexcept = default;
  explicit operator bool() const noexcept { return call_ != nullptr; }

  [[nodiscard]] bool done() const noexcept;
  /// Whether it was done at once for a bad argument. It then does not count as called.
  [[nodiscard]] bool refused() const noexcept;
  /// Gives the call's status. The deadline or stop request ends only this wait.
  void wait(Callback<Status> callback, const CallOptions& options = {}) const;
  Status wait(const CallOptions& options = {}) const;
  /// As a stop request of the call would. It does not wait.
  void cancel() const;
  /// The sender, once a `recv` has succeeded.
  [[nodiscard]] int source() const noexcept;

 private:
  friend class Group;
  explicit Work(std::shared_ptr<cluster::Call> call) noexcept : call_(std::move(call)) {}

  std::shared_ptr<cluster::Call> call_;
};

/// Ranks 0 to size - 1, and the collectives among them. docs/collectives.md has the rules.
///
/// Every rank must call the same collectives in the same order. Several may be under way, and they
/// end in that order. One that fails, times out or is stopped fails the group at every rank, and
/// `shrink` then makes a new one. Buffers may be on a GPU, except in a reduction.
///
/// Threads, callbacks, copies and empty handles behave as `Pipe`'s.
class TENSORWIRE_API Group {
 public:
  Group() noexcept = default;
  explicit operator bool() const noexcept { return handle_ != nullptr; }

  /// Blocks until every rank has joined.
  static Result<Group> join(Context& context, const GroupOptions& group,
                            const CallOptions& options = {});

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  /// Each rank's number in the group that `join` made.
  [[nodiscard]] std::vector<int> original_ranks() const;
  /// Success until the group has failed or been closed, and then why.
  Status status() const;
  /// Those of the pipe to a rank. Empty until that has been needed; rank 0 has one to every rank.
  [[nodiscard]] std::vector<Path> paths(int rank) const;
  [[nodiscard]] Stats stats(int rank) const;

  /// Ends once every rank has called it.
  void barrier(Callback<Status> callback, const CallOptions& options = {}) const;
  Status barrier(const CallOptions& options = {}) const;

  /// Copies the root's `data` to every other rank's.
  void broadcast(Buffer data, int root, Callback<Status> callback,
                 const CallOptions& options = {}) const;
  Status broadcast(Buffer data, int root, const CallOptions& options = {}) const;

  /// Reduces every rank's `data` into the root's. The others' stays as it is.
  void reduce(Buffer data, DType dtype, ReduceOp op, int root, Callback<Status> callback,
              const CallOptions& options = {}) const;
  Status reduce(Buffer data, DType dtype, ReduceOp op, int root,
                const CallOptions& options = {}) const;

  /// Reduces in place. Every rank gets the same bits.
  void all_reduce(Buffer data, DType dtype, ReduceOp op, Callback<Status> callback,
                  const CallOptions& options = {}) const;
  Status all_reduce(Buffer data, DType dtype, ReduceOp op, const CallOptions& options = {}) const;

  /// Rank r's `output` is the reduction of every rank's `inputs[r]`. Their lengths may differ by r.
  void reduce_scatter(std::span<const Tensor> inputs, Buffer output, DType dtype, ReduceOp op,
                      Callback<Status> callback, const CallOptions& options = {}) const;
  Status reduce_scatter(std::span<const Tensor> inputs, Buffer output, DType dtype, ReduceOp op,
                        const CallOptions& options = {}) const;

  /// The root's `outputs[r]` gets rank r's `input`. All have one length. Other ranks give none.
  void gather(const Tensor& input, std::span<const Buffer> outputs, int root,
              Callback<Status> callback, const CallOptions& options = {}) const;
  Status gather(const Tensor& input, std::span<const Buffer> outputs, int root,
                const CallOptions& options = {}) const;

  /// Every rank's `outputs[r]` gets rank r's `input`. Their lengths may differ by r.
  void all_gather(const Tensor& input, std::span<const Buffer> outputs, Callback<Status> callback,
                  const CallOptions& options = {}) const;
  Status all_gather(const Tensor& input, std::span<const Buffer> outputs,
                    const CallOptions& options = {}) const;

  /// Rank r's `output` gets the root's `inputs[r]`. All have one length. Other ranks give none.
  void scatter(std::span<const Tensor> inputs, Buffer output, int root, Callback<Status> callback,
               const CallOptions& options = {}) const;
  Status scatter(std::span<const Tensor> inputs, Buffer output, int root,
                 const CallOptions& options = {}) const;

  /// Rank r's `outputs[s]` gets rank s's `inputs[r]`. Each pair of ranks has its own lengths.
  void all_to_all(std::span<const Tensor> inputs, std::span<const Buffer> outputs,
                  Callback<Status> callback, const CallOptions& options = {}) const;
  Status all_to_all(std::span<const Tensor> inputs, std::span<const Buffer> outputs,
                    const CallOptions& options = {}) const;

  /// Messages with one sender, receiver and tag arrive in order. A large one waits for its `recv`.
  /// A deadline or stop request of these two ends only that call.
  void send(const Tensor& input, int to, int tag, Callback<Status> callback,
            const CallOptions& options = {}) const;
  Status send(const Tensor& input, int to, int tag, const CallOptions& options = {}) const;

  /// Gives the sender. `from` may be `any_rank`. The message must have the buffer's length.
  void recv(Buffer output, int from, int tag, Callback<Result<int>> callback,
            const CallOptions& options = {}) const;
  Result<int> recv(Buffer output, int from, int tag, const CallOptions& options = {}) const;

  /// Whether a call's arguments would be accepted. It starts nothing.
  Status check(const GroupCall& call) const;
  /// Any of those, by its description.
  void run(const GroupCall& call, Callback<Status> callback, const CallOptions& options = {}) const;
  Status run(const GroupCall& call, const CallOptions& options = {}) const;
  /// The same, to wait for later. That wait drives the loop itself, so it is quicker than a
  /// callback.
  [[nodiscard]] Work start(const GroupCall& call, const CallOptions& options = {}) const;

  /// A new group of these ranks, numbered in the order given. Only they call it, and it does not
  /// wait for them. It fails and closes apart from this group.
  Result<Group> subgroup(std::span<const int> ranks) const;

  /// Ends this group's calls, and gives a new group of the ranks that call it, in the same order.
  /// It waits for every rank that is alive and not excluded by any caller. All get the same group.
  void shrink(std::span<const int> exclude, Callback<Result<Group>> callback,
              const CallOptions& options = {}) const;
  Result<Group> shrink(std::span<const int> exclude = {}, const CallOptions& options = {}) const;

  /// Cancels this rank's calls, delivers what they have sent, and leaves. Other ranks then fail
  /// only where they need this one. Without a deadline, it waits at most 5 s for them.
  void close(Callback<Status> callback, const CallOptions& options = {}) const;
  Status close(const CallOptions& options = {}) const;

  /// Fails the group at every rank, with this reason. It does not wait.
  void abort(std::string_view reason = {}) const;

 private:
  explicit Group(std::shared_ptr<cluster::GroupHandle> handle) noexcept
      : handle_(std::move(handle)) {}

  std::shared_ptr<cluster::GroupHandle> handle_;
};

}  // namespace tensorwire
