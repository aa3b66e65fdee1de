#include "support/side.h"

#include <optional>
#include <stdexcept>
#include <utility>

#include "support/peer.h"
#include "support/system.h"

namespace tensorwire::test {
namespace {

// Set on threads that run a test's own code, as opposed to those of the library.
thread_local bool test_thread = false;
thread_local bool submitting = false;
thread_local bool inside_callback = false;

class Raise {
 public:
  explicit Raise(bool& flag) : flag_(flag), before_(std::exchange(flag, true)) {}
  Raise(const Raise&) = delete;
  Raise& operator=(const Raise&) = delete;
  ~Raise() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

ContextOptions options_for(const Route& route, bool near, Log& log) {
  ContextOptions options = route.options();
  options.name = near ? "near-side" : "far-side";
  options.log_sink = log.sink();
  return options;
}

// An exception that left a callback or a thread would not reach the test.
void report_exceptions(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

void play(const Route& route, const Link& link, Peer* peer, const Script& script) {
  Side side(route, link, peer);
  report_exceptions([&] {
    side.pipe() = side.another_pipe();
    side.meet();
    script(side);
    // A side that failed leaves at once, so that the other does not wait out its patience.
    if (!::testing::Test::HasFailure()) {
      side.finish();
    }
  });
}

}  // namespace

Side::Side(const Route& route, const Link& link, Peer* peer)
    : route_(route),
      link_(link),
      peer_(peer),
      context_(options_for(route, peer != nullptr, log_)),
      allocator_(context_, route.gpu) {
  test_thread = true;
  if (peer_ != nullptr) {
    address_ = link_.receive();
    return;
  }
  const Result<Listener> listener = context_.listen(link_.receive());
  require(listener.status(), "listen");
  listener_ = *listener;
  address_ = listener_.address();
  link_.send(address_);
}

Side::~Side() {
  context_.close();
  for (const Operation& operation : operations_) {
    EXPECT_EQ(operation->callbacks, 1) << "callbacks of " << operation->call;
  }
  for (const Payload& payload : destinations_) {
    EXPECT_TRUE(holds(payload, scribble)) << "a buffer changed after its read had ended";
  }
  if (const std::string log = log_.text(); !log.empty() && ::testing::Test::HasFailure()) {
    ADD_FAILURE() << "this side's log:\n" << log;
  }
}

Pipe Side::another_pipe() {
  if (peer_ == nullptr) {
    const Result<Pipe> accepted = listener_.accept(patiently());
    require(accepted.status(), "accept");
    return *accepted;
  }
  Pipe connected = context_.connect(address_);
  require(connected.wait_connected(patiently()), "connect");
  return connected;
}

void Side::kill_peer() { peer_->kill(); }

void Side::freeze_peer() { peer_->freeze(); }

void Side::thaw_peer() { peer_->thaw(); }

Payload Side::source(const Sizes& sizes, Seed seed) {
  return allocator_.make(route_.channel.source, sizes, seed);
}

Payload Side::destination(const Sizes& sizes) {
  return allocator_.make(route_.channel.destination, sizes, scribble);
}

Verdict Side::send(const Sizes& sizes, Seed seed) {
  const Payload payload = source(sizes, seed);
  const Status status = pipe_.write({std::to_string(seed), tensors_of(payload)}, patiently());
  fill(payload, scribble);
  return is_ok(status) << ", writing message " << seed;
}

Verdict Side::receive(const Sizes& sizes, Seed seed) {
  const Result<Descriptor> descriptor = next();
  if (!descriptor) {
    return is_ok(descriptor.status()) << ", waiting for message " << seed;
  }
  const Verdict described = describes(*descriptor, sizes, seed);
  return described ? take(sizes, seed) : described;
}

Verdict Side::take(const Sizes& sizes, Seed seed) {
  const Payload payload = destination(sizes);
  const Status status = pipe_.read(buffers_of(payload), patiently());
  return (status ? holds(payload, seed) : is_ok(status)) << ", reading message " << seed;
}

Result<Descriptor> Side::next() { return pipe_.read_descriptor(patiently()); }

Operation Side::write(const Sizes& sizes, Seed seed, const CallOptions& options) {
  return write_from(source(sizes, seed), seed, options);
}

Operation Side::write_from(const Payload& payload, Seed seed, const CallOptions& options) {
  return start(
      "the write of message " + std::to_string(seed),
      [&](Callback<Status> done) {
        pipe_.write({std::to_string(seed), tensors_of(payload)}, std::move(done), options);
      },
      [payload](const Outcome&) { fill(payload, scribble); });
}

Operation Side::write_message(const Message& message, const CallOptions& options) {
  return start("a write",
               [&](Callback<Status> done) { pipe_.write(message, std::move(done), options); });
}

Operation Side::read_descriptor(const CallOptions& options, Hook then) {
  const std::shared_ptr<Outcome> outcome = track("a read_descriptor");
  const Raise raise(submitting);
  pipe_.read_descriptor(
      [this, outcome, then = std::move(then)](const Result<Descriptor>& result) {
        outcome->descriptor = result ? *result : Descriptor();
        complete(*outcome, result.status(), then);
      },
      options);
  return outcome;
}

Operation Side::read(const Sizes& sizes, Seed seed, const CallOptions& options) {
  return receive_with(sizes, seed, [&](const Payload& payload, Callback<Status> done) {
    pipe_.read(buffers_of(payload), std::move(done), options);
  });
}

Operation Side::read_into(const Sizes& sizes, Seed seed, const CallOptions& options) {
  return receive_with(sizes, seed, [&](const Payload& payload, Callback<Status> done) {
    auto check = [sizes, seed, done = std::move(done)](const Result<Descriptor>& result) mutable {
      if (result) {
        EXPECT_TRUE(describes(*result, sizes, seed));
      }
      done(Status(result.status()));
    };
    pipe_.read_into(buffers_of(payload), std::move(check), options);
  });
}

Operation Side::receive_with(const Sizes& sizes, Seed seed,
                             const std::function<void(const Payload&, Callback<Status>)>& submit) {
  const Payload payload = destination(sizes);
  {
    const std::lock_guard lock(mutex_);
    destinations_.push_back(payload);
  }
  return start(
      "the read of message " + std::to_string(seed),
      [&](Callback<Status> done) { submit(payload, std::move(done)); },
      [payload, seed](const Outcome& outcome) {
        if (outcome.status) {
          EXPECT_TRUE(holds(payload, seed)) << outcome.call << " succeeded with the wrong bytes";
        }
        fill(payload, scribble);
      });
}

Operation Side::discard() {
  return start("a discard", [&](Callback<Status> done) { pipe_.discard(std::move(done)); });
}

Operation Side::close(const CallOptions& options) {
  return start("a close", [&](Callback<Status> done) { pipe_.close(std::move(done), options); });
}

Operation Side::start(std::string call, const std::function<void(Callback<Status>)>& submit,
                      Hook then) {
  const std::shared_ptr<Outcome> outcome = track(std::move(call));
  const Raise raise(submitting);
  submit([this, outcome, then = std::move(then)](const Status& status) {
    complete(*outcome, status, then);
  });
  return outcome;
}

std::shared_ptr<Outcome> Side::track(std::string call) {
  auto outcome = std::make_shared<Outcome>();
  outcome->call = std::move(call);
  const std::lock_guard lock(mutex_);
  operations_.push_back(outcome);
  return outcome;
}

void Side::complete(Outcome& outcome, const Status& status, const Hook& then) {
  EXPECT_FALSE(submitting) << "the callback of " << outcome.call << " ran inside a call";
  // Relaxed, or this check would itself order the callbacks in ThreadSanitizer's eyes.
  EXPECT_FALSE(callback_running_.exchange(true, std::memory_order_relaxed))
      << "the callback of " << outcome.call << " overlaps another";
  check_thread(outcome);
  outcome.status = status;
  outcome.rank = callbacks_fired_++;
  if (then) {
    const Raise raise(inside_callback);
    report_exceptions([&] { then(outcome); });
  }
  callback_running_.store(false, std::memory_order_relaxed);
  ++outcome.callbacks;
}

void Side::check_thread(const Outcome& outcome) {
  EXPECT_EQ(test_thread, route_.mode == Mode::poll)
      << "the callback of " << outcome.call << " ran on the wrong thread";
  if (route_.mode == Mode::thread) {
    const std::thread::id earlier = std::exchange(callback_thread_, std::this_thread::get_id());
    EXPECT_TRUE(callbacks_fired_ == 0 || earlier == callback_thread_)
        << "the callback of " << outcome.call << " ran on a second thread";
  }
}

Status Side::wait(const Operation& operation) {
  wait_until("the callback of " + operation->call, [&] { return operation->done(); });
  return operation->status;
}

Verdict Side::all_succeed(const std::vector<Operation>& operations) {
  for (const Operation& operation : operations) {
    if (Verdict verdict = is_ok(wait(operation)); !verdict) {
      return verdict << ", in " << operation->call;
    }
  }
  return ::testing::AssertionSuccess();
}

void Side::wait_until(const std::string& what, const std::function<bool()>& condition) {
  const Deadline deadline(patience());
  // A closed context cannot be polled, and one in thread mode need not be.
  bool driving = route_.mode == Mode::poll && !inside_callback;
  while (driving && !condition() && Deadline::Clock::now() < deadline.time()) {
    driving = context_.poll(check_interval()).ok();
  }
  if (!(driving ? condition() : eventually(condition))) {
    throw std::runtime_error("gave up waiting for " + what);
  }
}

std::string Side::next_note() {
  std::optional<std::string> note;
  wait_until("the other side", [&] {
    if (!note) {
      note = link_.receive(std::chrono::milliseconds(0));
    }
    return note.has_value();
  });
  return *note;
}

void Side::notify() { link_.send("go on"); }

void Side::await() {
  if (next_note().empty()) {
    throw std::runtime_error("the other side ended early");
  }
}

void Side::meet() {
  notify();
  await();
}

void Side::finish() {
  link_.hang_up();
  EXPECT_EQ(next_note(), "") << "the other side sent a note that this one never awaited";
}

void Side::in_callback(const std::function<void()>& body) {
  const Operation operation = start(
      "a wait_connected", [&](Callback<Status> done) { pipe_.wait_connected(std::move(done)); },
      [body](const Outcome&) { body(); });
  static_cast<void>(wait(operation));
}

void Side::in_threads(std::size_t count, const std::function<void(std::size_t)>& body) {
  std::vector<std::jthread> threads;
  for (std::size_t index = 0; index < count; ++index) {
    threads.emplace_back([&body, index] {
      test_thread = true;
      report_exceptions([&] { body(index); });
    });
  }
}

Verdict describes(const Descriptor& descriptor, const Sizes& sizes, Seed seed) {
  if (descriptor.metadata().text() != std::to_string(seed)) {
    return ::testing::AssertionFailure()
           << "expected message " << seed << ", and got metadata \""
           << escape(descriptor.metadata().text().substr(0, 32)) << '"';
  }
  if (sizes_of(descriptor) != sizes) {
    return ::testing::AssertionFailure() << "message " << seed << " has the lengths "
                                         << ::testing::PrintToString(sizes_of(descriptor));
  }
  return ::testing::AssertionSuccess();
}

Script under_each_schedule(Script script) {
  return [script = std::move(script)](Side& side) {
    const Route& route = side.route();
    if (route.schedules == 1) {
      script(side);
      return;
    }
    for (Seed seed = 1; seed <= route.schedules && !::testing::Test::HasFailure(); ++seed) {
      SCOPED_TRACE("schedule " + std::to_string(seed));
      side.meet();
      route.gpu->reschedule(seed);
      script(side);
    }
  };
}

void converse(const Route& route, const Script& near, const Script& far) {
  converse(route, route, near, far);
}

void converse(const Route& near_route, const Route& far_route, const Script& near,
              const Script& far) {
  if (const std::string obstacle = Peer::replaying() ? "" : near_route.obstacle();
      !obstacle.empty()) {
    GTEST_SKIP() << obstacle;
  }
  // The near side owns the socket's folder, because the far side may be killed.
  std::optional<TemporaryFolder> folder;
  Peer peer(far_route.channel.same_process ? Peer::Place::thread : Peer::Place::process,
            [&](const Link& link) { play(far_route, link, nullptr, far); });
  std::string address(far_route.transport.address);
  if (address == "unix:") {
    address += folder.emplace().path("socket");
  }
  peer.link().send(address);
  play(near_route, peer.link(), &peer, near);
}

void RouteTest::converse(const Script& near, const Script& far) {
  test::converse(GetParam(), near, far);
}

void RouteTest::converse_repeatedly(const Script& near, const Script& far) {
  converse(under_each_schedule(near), under_each_schedule(far));
}

}  // namespace tensorwire::test
