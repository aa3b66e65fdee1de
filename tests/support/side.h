#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "support/checks.h"
#include "support/memory.h"
#include "support/route.h"
#include "support/scale.h"
#include "tensorwire/tensorwire.h"

namespace tensorwire::test {

class Link;
class Peer;

/// What became of one asynchronous call. Read the other fields only once it is `done()`.
struct Outcome {
  [[nodiscard]] bool done() const { return callbacks > 0; }

  std::string call;
  std::atomic<int> callbacks = 0;
  Status status;
  /// Its place among all the callbacks of its side.
  std::size_t rank = 0;
  /// Of a `read_descriptor`.
  Descriptor descriptor;
};
using Operation = std::shared_ptr<const Outcome>;

/// One end of a test: a context, and a connected pipe to the other end.
///
/// A message is known by a seed, which is its metadata and the pattern of its tensors.
///
/// Every asynchronous call made through a side is held to the contract, whatever the test is
/// about. Its callback must fire exactly once, on the right thread, and neither inside the call
/// nor beside another. Each callback at once overwrites the operation's buffers, which must then
/// stay untouched to the end of the test.
///
/// A wait drives the loop in poll mode, and throws when patience runs out.
class Side {
 public:
  using Hook = std::function<void(const Outcome&)>;

  /// The near side has the peer and connects. The far side has none and listens.
  Side(const Route& route, const Link& link, Peer* peer);
  Side(const Side&) = delete;
  Side& operator=(const Side&) = delete;
  ~Side();

  [[nodiscard]] const Route& route() const { return route_; }
  Context& context() { return context_; }
  /// The pipe that the calls below use. A test may replace it.
  Pipe& pipe() { return pipe_; }
  Allocator& allocator() { return allocator_; }
  [[nodiscard]] const Log& log() const { return log_; }
  /// Where the far side listens.
  [[nodiscard]] const std::string& address() const { return address_; }
  /// Connects or accepts another pipe. Both sides call it.
  Pipe another_pipe();
  /// Kills the far side's process.
  void kill_peer();
  /// Stops and resumes it.
  void freeze_peer();
  void thaw_peer();

  /// Memory of the route's kinds: filled with the seed's pattern, and with scribble.
  Payload source(const Sizes& sizes, Seed seed);
  Payload destination(const Sizes& sizes);
  /// Holds the memory until the context has closed.
  void keep(const Memory& memory) { kept_.push_back(memory); }

  /// Blocking calls. `receive` checks the descriptor, then does as `take`: reads, and checks bytes.
  Verdict send(const Sizes& sizes, Seed seed);
  Verdict receive(const Sizes& sizes, Seed seed);
  Verdict take(const Sizes& sizes, Seed seed);
  /// The blocking `read_descriptor`.
  Result<Descriptor> next();

  /// Asynchronous calls. A read that succeeds with the wrong bytes fails the test.
  Operation write(const Sizes& sizes, Seed seed, const CallOptions& options = {});
  Operation write_from(const Payload& payload, Seed seed, const CallOptions& options = {});
  Operation write_message(const Message& message, const CallOptions& options = {});
  Operation read_descriptor(const CallOptions& options = {}, Hook then = {});
  Operation read(const Sizes& sizes, Seed seed, const CallOptions& options = {});
  Operation read_into(const Sizes& sizes, Seed seed, const CallOptions& options = {});
  Operation discard();
  Operation close(const CallOptions& options = {});
  /// Any other call: `submit` passes the callback to the library, and `then` runs inside it.
  Operation start(std::string call, const std::function<void(Callback<Status>)>& submit,
                  Hook then = {});

  Status wait(const Operation& operation);
  Verdict all_succeed(const std::vector<Operation>& operations);
  void wait_until(const std::string& what, const std::function<bool()>& condition);

  /// `await` returns once the other side has called `notify`, and `meet` once both have called it.
  /// They do not use the pipe. Inside a callback, waiting stalls the whole context.
  void notify();
  void await();
  void meet();

  /// Runs `body` inside a callback of this side's context, and waits for it.
  void in_callback(const std::function<void()>& body);
  /// Runs `body(0)` to `body(count - 1)` at once, each on a thread, and waits for them.
  void in_threads(std::size_t count, const std::function<void(std::size_t)>& body);

  /// Keeps the context running until the other side has finished too.
  void finish();

 private:
  std::shared_ptr<Outcome> track(std::string call);
  void complete(Outcome& outcome, const Status& status, const Hook& then);
  Operation receive_with(const Sizes& sizes, Seed seed,
                         const std::function<void(const Payload&, Callback<Status>)>& submit);
  void check_thread(const Outcome& outcome);
  std::string next_note();

  const Route route_;
  const Link& link_;
  Peer* const peer_;
  std::string address_;
  Log log_;

  std::mutex mutex_;
  std::vector<Operation> operations_;
  std::vector<Payload> destinations_;
  Payload kept_;
  std::atomic<bool> callback_running_ = false;
  // Only callbacks touch these, and with no lock, so that ThreadSanitizer checks their ordering.
  std::size_t callbacks_fired_ = 0;
  std::thread::id callback_thread_;

  Context context_;
  Allocator allocator_;
  Listener listener_;
  Pipe pipe_;
};

/// The descriptor is that of this seed's message, with these tensor lengths.
Verdict describes(const Descriptor& descriptor, const Sizes& sizes, Seed seed);

using Script = std::function<void(Side&)>;

/// Repeats a script on one pipe, under each of the route's stream schedules.
Script under_each_schedule(Script script);

/// Connects two sides over a route, and runs `near` here and `far` in a `Peer`, whose rules apply.
void converse(const Route& route, const Script& near, const Script& far);
/// The same, where the far side has other options. It gives the address, and the kind of peer.
void converse(const Route& near_route, const Route& far_route, const Script& near,
              const Script& far);

/// The base of suites that run over several routes.
class RouteTest : public ::testing::TestWithParam<Route> {
 protected:
  static void converse(const Script& near, const Script& far);
  /// For scripts that leave the pipe as they found it.
  static void converse_repeatedly(const Script& near, const Script& far);
  static const Route& route() { return GetParam(); }
};

}  // namespace tensorwire::test
