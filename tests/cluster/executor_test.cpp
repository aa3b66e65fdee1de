#include <future>
#include <thread>

#include "support/loopback.h"

namespace tensorwire::test {
namespace {

TEST(Executors, ABlockingRunEndsWithWhatAnAdoptedPipesCallbackGives) {
  for (const Mode mode : {Mode::thread, Mode::poll}) {
    Context server;
    Context client({.mode = mode});
    const Listener listener = *server.listen("127.0.0.1:0");
    const Executor executor = *client.executor();
    const Pipe pipe = executor.connect(listener.address());
    ASSERT_TRUE(is_ok(executor.adopt(pipe)));
    ASSERT_TRUE(is_ok(pipe.wait_connected(patiently())));
    const Pipe accepted = *listener.accept(patiently());
    EXPECT_TRUE(fails_with(executor.adopt(accepted), Code::invalid_argument, {"own context"}));
    // The context's thread may have the loop at first, but gives way to a caller that keeps coming.
    EXPECT_TRUE(eventually([&] {
      require(accepted.write({.metadata = "why"}), "writing");
      std::thread::id ran_on;
      const Status status = executor.run([&](Completion done) {
        pipe.read_into({}, [&, done = std::move(done)](const Result<Descriptor>& message) mutable {
          ran_on = std::this_thread::get_id();
          done.finish({Code::discarded, message->metadata().text()});
        });
      });
      EXPECT_TRUE(fails_with(status, Code::discarded, {"why"}));
      return ran_on == std::this_thread::get_id();
    }));
  }
}

TEST(Executors, TasksStartInOrderAndTheCallbackIsAnOrdinaryOne) {
  Context context;
  const Executor executor = *context.executor();
  std::vector<int> order;
  std::promise<std::thread::id> last;
  for (int index = 0; index < 200; ++index) {
    executor.run(
        [&, index](Completion done) {
          order.push_back(index);
          done.finish({});
        },
        index < 199 ? Callback<Status>()
                    : [&](const Status&) { last.set_value(std::this_thread::get_id()); });
  }
  EXPECT_NE(last.get_future().get(), std::this_thread::get_id());
  EXPECT_EQ(order.size(), 200U);
  EXPECT_TRUE(std::is_sorted(order.begin(), order.end()));
}

TEST(Executors, ATaskThatThrowsOrBlocksFailsOnlyItsCall) {
  Log log;
  Context context({.log_sink = log.sink()});
  const Executor executor = *context.executor();
  EXPECT_TRUE(fails_with(executor.run([](Completion) { throw std::runtime_error("oops"); }),
                         Code::callback_failed));
  EXPECT_TRUE(fails_with(executor.run([&](Completion done) { done.finish(executor.run(nullptr)); }),
                         Code::invalid_argument, {"blocking"}));
  EXPECT_TRUE(fails_with(Executor().run(nullptr), Code::invalid_argument, {"empty"}));
  context.close();
  EXPECT_TRUE(contains(log.text(), {"oops"}));
  EXPECT_TRUE(is_ok(executor.run([](Completion done) { done.finish({}); })));
}

TEST(Executors, APostRunsAtItsDeadlineOrSaysWhyItIsEarly) {
  Context context;
  const Executor executor = *context.executor();
  std::array<std::promise<Status>, 3> ended;
  const auto post = [&](int index, const CallOptions& options) {
    executor.post([&, index](Status status) { ended.at(index).set_value(std::move(status)); },
                  options);
  };
  std::stop_source stop;
  const CallOptions soon = briefly();
  post(0, soon);
  post(1, {std::chrono::hours(1), stop.get_token()});
  post(2, {std::chrono::hours(1)});
  EXPECT_TRUE(is_ok(ended[0].get_future().get()));
  EXPECT_GE(Deadline::Clock::now(), soon.deadline.time());
  stop.request_stop();
  EXPECT_TRUE(fails_with(ended[1].get_future().get(), Code::cancelled));
  context.close();
  EXPECT_TRUE(fails_with(ended[2].get_future().get(), Code::closed));
}

}  // namespace
}  // namespace tensorwire::test
