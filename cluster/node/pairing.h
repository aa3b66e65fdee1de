#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "cluster/base/timed.h"
#include "cluster/node/greeting.h"

namespace tensorwire::cluster {

/// One attempt to make the pipe between this node and a peer, by dialling. If the peer dials at the
/// same time, the pipe is the one that the end with `precedence` dialled.
class Pairing : public std::enable_shared_from_this<Pairing> {
 public:
  struct Terms {
    std::string address;
    Greeting greeting;
    /// What the peer's welcome must have.
    Key proof{};
    bool precedence = false;
    /// How long the peer may go on answering "later".
    TimePoint give_up_at = never;
  };
  using Done = std::function<void(Result<Pipe>)>;

  /// `done` is called once, later, unless the pairing is destroyed first.
  static std::shared_ptr<Pairing> dial(const Executor& executor, Terms terms, Done done);

  Pairing(Executor executor, Terms terms, Done done)
      : executor_(std::move(executor)), terms_(std::move(terms)), done_(std::move(done)) {}
  Pairing(const Pairing&) = delete;
  Pairing& operator=(const Pairing&) = delete;
  ~Pairing() { pipe_.abort(); }

  /// Whether to welcome the peer's own dial, and give this one up.
  [[nodiscard]] bool yields() const noexcept { return !terms_.precedence || !pipe_; }
  /// Whether the peer has answered, but only with "later".
  [[nodiscard]] bool was_put_off() const noexcept { return put_off_; }

 private:
  void connect();
  void on_answer(const Result<Descriptor>& message);
  void finish(Result<Pipe> outcome);

  const Executor executor_;
  const Terms terms_;
  Done done_;
  /// Empty between tries.
  Pipe pipe_;
  std::chrono::milliseconds pause_{2};
  bool put_off_ = false;
};

}  // namespace tensorwire::cluster
