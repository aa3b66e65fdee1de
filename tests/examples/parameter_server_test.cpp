#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <list>
#include <thread>

#include "client.h"
#include "model.h"
#include "program.h"
#include "server.h"

namespace parameter_server {
namespace {

using namespace tensorwire::test;
using Rows = std::vector<std::int64_t>;

// The loss starts at about 0.4.
constexpr float trained_loss = 0.02F;
// Adding a batch's gradient up in shares changes only the rounding.
constexpr float rounding = 1e-4F;

std::string program() { return example("parameter_server/parameter_server"); }

CommandLine worker(const std::string& address, const std::string& steps) {
  return {program(), "worker", address, "--steps", steps};
}

Block filled(const std::string& key, std::int64_t height, std::int64_t width, float value,
             std::optional<Rows> rows = {}) {
  return {.key = key,
          .rows = std::move(rows),
          .shape = {height, width},
          .values = std::vector<float>(static_cast<std::size_t>(height * width), value)};
}

bool all_are(const std::vector<float>& values, float value) {
  return values == std::vector<float>(values.size(), value);
}

// Plain gradient descent on whole batches, with none of the server's code.
Blocks train_in_one_process(std::uint64_t steps) {
  const float learning_rate = ServerOptions().learning_rate;
  Blocks parameters = model::initial_parameters();
  for (std::uint64_t step = 0; step < steps; ++step) {
    const Blocks gradients =
        model::gradients(parameters, model::share_of_batch({.step = step, .workers = 1}));
    for (std::size_t k = 0; k < gradients.size(); ++k) {
      const Block& gradient = gradients[k];
      for (std::size_t i = 0; i < gradient.height(); ++i) {
        float* row = parameters[k].row(gradient.rows ? std::size_t((*gradient.rows)[i]) : i);
        for (std::size_t j = 0; j < gradient.width(); ++j) {
          row[j] -= learning_rate * gradient.row(i)[j];
        }
      }
    }
  }
  return parameters;
}

void expect_same_as_one_process(Client& client, std::uint64_t steps) {
  const Blocks actual = client.pull(model::all_keys());
  const Blocks expected = train_in_one_process(steps);
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t k = 0; k < actual.size(); ++k) {
    ASSERT_EQ(actual[k].shape, expected[k].shape);
    for (std::size_t i = 0; i < actual[k].values.size(); ++i) {
      ASSERT_NEAR(actual[k].values[i], expected[k].values[i], rounding)
          << actual[k].key << "[" << i << "] after " << steps << " steps";
    }
  }
}

Verdict is_refused(const std::function<void()>& request, Code code, Words words) {
  try {
    request();
  } catch (const Error& error) {
    return fails_with({error.code(), error.what()}, code, words);
  }
  return ::testing::AssertionFailure() << "the request succeeded";
}

class ParameterServer : public ::testing::Test {
 protected:
  Client connect(const std::string& address) {
    return Client(context_.connect(address), patience());
  }

  Client start(const ServerOptions& options) {
    server_.emplace("127.0.0.1:0", options);
    return connect(server_->address());
  }

  // Runs the program as a server and as four workers, and gives a client of that server.
  Client train_with_four_workers(CommandLine server, Words each_prints) {
    const std::string address = programs_.emplace_back(std::move(server)).address();
    std::list<Program> workers;
    for (int i = 0; i < 4; ++i) {
      workers.emplace_back(worker(address, "1000"));
    }
    for (Program& each : workers) {
      EXPECT_TRUE(each.exits_with(0, each_prints));
    }
    return connect(address);
  }

  // Makes the test a worker, until a step has this many. The client's deadline bounds it.
  static Turn train_until(Client& client, Turn turn, std::uint32_t workers) {
    while (turn.workers != workers) {
      const auto examples = model::share_of_batch(turn);
      turn = client.push(model::gradients(client.pull(model::keys_for(examples)), examples));
    }
    return turn;
  }

  void expect_training_to_survive(int signal, const ServerOptions& options) {
    const std::string endless = "1000000000";
    Client client = start(options);
    client.init(model::initial_parameters());
    const Program first(worker(server_->address(), endless));
    Turn turn = client.join();
    EXPECT_EQ(turn.step, 0);
    EXPECT_EQ(turn.workers, 2);
    const auto examples = model::share_of_batch(turn);
    turn = client.push(model::gradients(client.pull(model::all_keys()), examples));

    const Program late(worker(server_->address(), endless));
    turn = train_until(client, turn, 3);
    EXPECT_GT(turn.step, 0);
    checked(::kill(first.pid(), signal), "kill");
    turn = train_until(client, turn, 2);
    checked(::kill(late.pid(), signal), "kill");
    turn = train_until(client, turn, 1);
    expect_same_as_one_process(client, turn.step);
  }

  std::list<Program> programs_;
  std::optional<Server> server_;
  tensorwire::Context context_;
};

TEST_F(ParameterServer, SynchronousTrainingWithFourWorkersMatchesOneProcess) {
  Client client = train_with_four_workers({program(), "server", "127.0.0.1:0", "--workers", "4"},
                                          {"took 1000 turns"});
  expect_same_as_one_process(client, 1000);
  EXPECT_LT(model::test_loss(client.pull(model::all_keys())), trained_loss);
}

TEST_F(ParameterServer, AsynchronousTrainingConverges) {
  Client client = train_with_four_workers(
      {program(), "server", "127.0.0.1:0", "--workers", "4", "--async"}, {"turns"});
  EXPECT_GT(model::test_loss(model::initial_parameters()), 10 * trained_loss);
  EXPECT_LT(model::test_loss(client.pull(model::all_keys())), trained_loss);
}

TEST_F(ParameterServer, ALateJoinerAndKilledWorkersDoNotChangeTheResult) {
  // With no time-out, only noticing the death lets the step go on.
  expect_training_to_survive(
      SIGKILL, {.quorum = 2, .context = {.peer_timeout = std::chrono::milliseconds(0)}});
}

TEST_F(ParameterServer, AStepWaitsForAFrozenWorkerOnlyUntilThePeerTimeOut) {
  // The default time-out is longer than the client's patience.
  expect_training_to_survive(SIGSTOP, {.quorum = 2, .context = {.peer_timeout = patience() / 20}});
}

TEST_F(ParameterServer, AStepThatLosesAShareIsRunAgain) {
  Client stays = start({.learning_rate = 1});
  stays.init({filled("w", 1, 1, 0)});
  Turn turn = stays.join();
  {
    Client leaves = connect(server_->address());
    const std::jthread joining([&] { EXPECT_EQ(leaves.join().workers, 2); });
    while (turn.workers == 1) {
      turn = stays.push({});
    }
  }
  const Turn again = stays.push({filled("w", 1, 1, 5)});
  EXPECT_EQ(again.step, turn.step);
  EXPECT_EQ(again.workers, 1);
  EXPECT_EQ(stays.push({filled("w", 1, 1, 7)}).step, turn.step + 1);
  EXPECT_EQ(stays.pull({{.key = "w"}})[0].values[0], -7);
}

TEST_F(ParameterServer, AStaleGradientCountsForLess) {
  Client slow = start({.mode = Mode::asynchronous, .learning_rate = 1});
  Client quick = connect(server_->address());
  slow.init({filled("w", 1, 1, 0)});
  EXPECT_EQ(slow.join().step, 0);
  EXPECT_EQ(quick.join().step, 1);
  for (int i = 0; i < 3; ++i) {
    quick.push({filled("w", 1, 1, -1)});
  }
  slow.push({filled("w", 1, 1, -1)});
  EXPECT_EQ(slow.pull({{.key = "w"}})[0].values[0], 3.25F);
}

TEST_F(ParameterServer, PullingAKeyThatNobodyHasInitialisedIsAnError) {
  Client client = start({.mode = Mode::asynchronous});
  EXPECT_TRUE(is_refused([&] { client.pull({{.key = "w"}}); }, Code::invalid_argument,
                         {"'w'", "not initialised"}));

  connect(server_->address()).init({filled("w", 2, 2, 3)});
  client.init({filled("w", 2, 2, 4)});
  EXPECT_EQ(client.pull({{.key = "w"}})[0].values, std::vector<float>(4, 3));
}

TEST_F(ParameterServer, ASparseGradientChangesOnlyItsRows) {
  Client client = start({.mode = Mode::asynchronous, .learning_rate = 1});
  client.init({filled("w", 3, 2, 0)});
  client.join();
  client.push({filled("w", 3, 2, -1, Rows{2, 0, 2}), filled("w", 0, 2, -1, Rows{})});

  const Blocks pulled = client.pull({{.key = "w"}, {.key = "w", .rows = Rows{2, 1}}});
  EXPECT_EQ(pulled[0].values, (std::vector<float>{1, 1, 0, 0, 2, 2}));
  EXPECT_EQ(pulled[1].values, (std::vector<float>{2, 2, 0, 0}));
}

TEST_F(ParameterServer, ABadRequestGetsAnErrorAndChangesNothing) {
  Client client = start(
      {.learning_rate = 1,
       .limits = {.message_bytes = mib, .message_tensors = 8, .stored_bytes = mib, .keys = 3}});
  client.init({filled("w", 4, 256, 1)});
  const Block good = filled("w", 4, 256, 1);
  const Block fresh = filled("new", 1, 1, 0);
  constexpr Code invalid = Code::invalid_argument;
  constexpr Code too_much = Code::resource_exhausted;
  EXPECT_TRUE(is_refused([&] { client.push({good}); }, invalid, {"must join"}));
  client.join();
  EXPECT_TRUE(is_refused([&] { client.join(); }, invalid, {"already joined"}));

  const auto push = [&](const Block& bad, Code code, Words words) {
    return is_refused([&] { client.push({good, bad}); }, code, words);
  };
  EXPECT_TRUE(push(filled("x\x1b", 4, 256, 1), invalid, {"'x\\x1b'", "not initialised"}));
  EXPECT_TRUE(push(filled("w", 256, 4, 1), invalid, {"256x4", "4x256"}));
  EXPECT_TRUE(push(filled("w", 1, 256, 1, Rows{0, 1}), invalid, {"1x256", "2x256"}));
  EXPECT_TRUE(push(filled("w", 1, 256, 1, Rows{4}), invalid, {"no row 4"}));
  EXPECT_TRUE(push(filled("w", 1, 256, 1, Rows{-1}), invalid, {"no row -1"}));
  EXPECT_TRUE(push(filled("w", 4, 256, std::nanf("")), invalid, {"not finite"}));
  EXPECT_TRUE(push(filled("w", 1024, 256, 1), too_much, {"bytes in a request", "1048576"}));

  const auto init = [&](const Block& bad, Code code, Words words) {
    return is_refused([&] { client.init({fresh, bad}); }, code, words);
  };
  EXPECT_TRUE(init(filled("w", 4, 255, 1), invalid, {"4x255", "4x256"}));
  EXPECT_TRUE(init(filled("v", 0, 1, 1), invalid, {"not empty"}));
  EXPECT_TRUE(init(filled("v", 1, 1, 1, Rows{0}), invalid, {"must be dense"}));
  EXPECT_TRUE(init(fresh, invalid, {"given twice"}));
  EXPECT_TRUE(init(filled("v", 1023, 256, 1), too_much, {"bytes of parameters"}));
  EXPECT_TRUE(is_refused(
      [&] {
        client.init({fresh, filled("a", 1, 1, 0), filled("b", 1, 1, 0)});
      },
      too_much, {"4 keys"}));

  const auto pull = [&](const Blocks& wanted, Code code, Words words) {
    return is_refused([&] { client.pull(wanted); }, code, words);
  };
  EXPECT_TRUE(pull({{.key = "new"}}, invalid, {"not initialised"}));
  EXPECT_TRUE(pull({{.key = "w", .rows = Rows{4}}}, invalid, {"no row 4"}));
  EXPECT_TRUE(pull({{.key = "w", .rows = Rows(1025)}}, too_much, {"bytes in a reply"}));
  EXPECT_TRUE(pull(Blocks(9, {.key = "w"}), too_much, {"9 tensors"}));

  EXPECT_EQ(client.push({good}).step, 1);
  EXPECT_TRUE(all_are(client.pull({{.key = "w"}})[0].values, 0));
}

TEST_F(ParameterServer, AnotherProgramsMessageGetsAnError) {
  start({});
  const tensorwire::Pipe pipe = context_.connect(server_->address());
  const auto reply_to = [&](const char* verb, const std::vector<tensorwire::Tensor>& tensors) {
    require(pipe.write({.metadata = verb, .tensors = tensors}, patiently()), "write");
    const auto reply = pipe.read_descriptor(patiently());
    require(reply.status(), "read_descriptor");
    require(pipe.read({}, patiently()), "read");
    return std::string(reply->metadata().text());
  };
  const std::int64_t data = 0;
  const auto of_type = [&](std::optional<tensorwire::DType> dtype) {
    return tensorwire::Tensor{.data = &data, .length = sizeof data, .dtype = dtype};
  };
  const auto rows = of_type(tensorwire::dtypes::int64);
  EXPECT_TRUE(contains(reply_to("step 7", {}), {"must be init, pull, join or push"}));
  EXPECT_TRUE(contains(reply_to("init", {of_type({})}), {"not a float32 matrix"}));
  EXPECT_TRUE(contains(reply_to("init", {of_type(tensorwire::dtypes::float32)}), {"matrix"}));
  EXPECT_TRUE(contains(reply_to("pull", {rows, rows}), {"not a float32 matrix"}));
  EXPECT_TRUE(contains(reply_to("pull", {rows}), {"no matrix after them"}));
}

// The parameter is too large to be inline, so the server's memory is in use until it has been read.
class ParameterServerOver : public ParameterServer,
                            public ::testing::WithParamInterface<std::string> {
 protected:
  static constexpr std::int64_t height = 512;
  static constexpr std::int64_t width = 1024;
  static_assert(height * width * sizeof(float) > tensorwire::limits::max_inline_tensor_bytes);

  void SetUp() override {
    start({.mode = Mode::asynchronous, .learning_rate = 1, .context = {.transports = GetParam()}})
        .init({filled("w", height, width, 0)});
  }

  // Each push adds the same to every value: 1, if no other worker is pushing.
  void raise_all(int times) {
    Client client = connect(server_->address());
    client.join();
    const Blocks gradient{filled("w", height, width, -1)};
    for (int i = 0; i < times; ++i) {
      client.push(gradient);
    }
  }
};

TEST_P(ParameterServerOver, APullUnderWayKeepsItsVersionAndHoldsUpNoPush) {
  const tensorwire::Pipe pipe = context_.connect(server_->address());
  const Block wanted{.key = "w"};
  std::vector<tensorwire::Tensor> tensors;
  add_tensors(wanted, tensors);
  require(pipe.write({.metadata = "pull", .tensors = tensors}, patiently()), "write");
  const auto reply = pipe.read_descriptor(patiently());
  require(reply.status(), "read_descriptor");

  raise_all(2);

  Blocks pulled;
  require(pipe.read(make_room(*reply, pulled), patiently()), "read");
  ASSERT_EQ(pulled.at(0).values.size(), height * width);
  EXPECT_TRUE(all_are(pulled[0].values, 0));
  EXPECT_TRUE(all_are(connect(server_->address()).pull({wanted})[0].values, 2));
}

TEST_P(ParameterServerOver, EveryPullIsOneWholeVersionWhileWorkersPush) {
  constexpr int workers = 3;
  constexpr int pushes = 10;
  std::atomic<int> working = workers;
  std::array<std::jthread, workers> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      EXPECT_NO_THROW(raise_all(pushes));
      --working;
    });
  }
  Client client = connect(server_->address());
  float version = 0;
  for (bool last = false; !last;) {
    last = working == 0;
    const std::vector<float> values = client.pull({{.key = "w"}})[0].values;
    ASSERT_GE(values.at(0), version);
    version = values[0];
    ASSERT_TRUE(all_are(values, version));
  }
  EXPECT_GT(version, 1);
}

INSTANTIATE_TEST_SUITE_P(, ParameterServerOver, ::testing::Values("auto", "tcp"),
                         [](const auto& info) { return info.param; });

TEST_F(ParameterServer, TheDemoPrintsTheLoss) {
  EXPECT_TRUE(Program({program(), "demo", "--workers", "2", "--steps", "150"})
                  .exits_with(0, {"step 0: loss 0.", "step 100: loss 0.", "step 150: loss 0."}));
}

TEST_F(ParameterServer, AWorkerWhoseServerEndsSaysSo) {
  Client client = start({.quorum = 2});
  Program other(worker(server_->address(), "10"));
  client.join();
  server_.reset();
  EXPECT_TRUE(other.exits_with(1, {"parameter_server: "}));
}

TEST_F(ParameterServer, ABadCommandLineGetsTheUsage) {
  for (CommandLine words : std::vector<CommandLine>{{},
                                                    {"server"},
                                                    {"demo", "--workers", "0"},
                                                    {"demo", "--steps", "1x"},
                                                    {"worker", "127.0.0.1:0", "--async"}}) {
    words.insert(words.begin(), program());
    EXPECT_TRUE(Program(words).exits_with(2, {"usage: parameter_server"}));
  }
}

TEST_F(ParameterServer, ABadArgumentIsNamedWithItsCause) {
  EXPECT_TRUE(Program({program(), "demo", "--steps", "1,000"})
                  .exits_with(2, {"'--steps' takes a number", "digits alone, not '1,000'"}));
  EXPECT_TRUE(Program({program(), "worker", "--steps", "1"})
                  .exits_with(2, {"'worker' must be followed by an ADDRESS"}));
  EXPECT_TRUE(Program({program(), "Demo"}).exits_with(2, {"'Demo' is not demo"}));
  EXPECT_TRUE(Program({program(), "demo", "--workers=1", "--steps=2"}).exits_with(0, {"step 2:"}));
}

}  // namespace
}  // namespace parameter_server
