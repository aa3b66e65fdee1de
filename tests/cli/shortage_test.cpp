// The command on a host that is short of threads or memory.

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>

#include "command.h"
#include "support/sanitizers.h"

namespace tensorwire::perf {
namespace {

using testing::HasSubstr;

class Shortage : public testing::Test {
 protected:
  void SetUp() override {
    if (TENSORWIRE_TEST_SANITIZED) {
      GTEST_SKIP() << "a sanitizer needs unlimited address space";
    }
  }

  // One arena, and no GPU's driver, keep the address space that a command uses small and steady.
  const Words lean = {"MALLOC_ARENA_MAX=1", "CUDA_VISIBLE_DEVICES=", "TENSORWIRE_TRANSPORTS=tcp",
                      "TENSORWIRE_CHANNELS=inline,stream"};

  // Each thread's stack is a gibibyte. Unlike a limit on processes, this binds root too.
  static std::string room_for_threads(int count) {
    return fmt::format("ulimit -s {} && ulimit -v {}", 1 << 20, (count << 20) + (1 << 19));
  }
};

TEST_F(Shortage, PerfSaysThatItsPeerThreadCannotStart) {
  const Finished finished =
      Command({"perf", "--channel", "local"}, lean, room_for_threads(0)).wait();
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, HasSubstr("cannot start a thread"));
}

TEST_F(Shortage, CheckSaysThatItsLastThreadCannotStart) {
  const RunningServer server;
  Finished finished;
  for (int threads = 6; threads >= 0 && finished.status == 0; --threads) {
    finished = Command({"check", server.address}, lean, room_for_threads(threads)).wait();
  }
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, HasSubstr("cannot start a thread"));
}

// The limit rises in steps that are smaller than any of the arrays with an entry for each piece.
TEST_F(Shortage, PerfEndsWithAnErrorWhicheverAllocationFails) {
  const RunningServer server;
  const Words gets = {"perf", "--connect", server.address, "--test",    "get",  "--size",
                      "1",    "--tensors", "500000",       "--seconds", "0.001"};
  Finished finished{.status = 1, .out = "", .err = ""};
  int refusals = 0;
  for (int mebibytes = 64; mebibytes <= 224 && finished.status == 1; mebibytes += 16) {
    finished =
        Command(gets, lean, fmt::format("ulimit -s 1024 && ulimit -v {}", mebibytes << 10)).wait();
    if (finished.status != 0) {
      EXPECT_EQ(finished.status, 1) << mebibytes;
      EXPECT_THAT(finished.err, testing::ContainsRegex("memory|cannot allocate")) << mebibytes;
      ++refusals;
    }
  }
  EXPECT_GT(refusals, 0);
}

TEST_F(Shortage, AServerThatIsOutOfMemoryRefusesAndGoesOn) {
  Command server({"serve", "--listen", "127.0.0.1:0"}, lean, "ulimit -s 1024 && ulimit -v 131072");
  const std::string line = server.read_line();
  const std::string address = line.substr(line.rfind(' ') + 1);
  const Finished refused = run(
      {"perf", "--connect", address, "--test", "bandwidth", "--size", "1", "--tensors", "1000000"});
  EXPECT_EQ(refused.status, 1);
  EXPECT_THAT(refused.err, HasSubstr("out of memory"));
  EXPECT_EQ(perf_rows({"--connect", address, "--size", "8"}).size(), 2U);
  EXPECT_EQ(server.stop(SIGTERM).status, 0);
}

}  // namespace
}  // namespace tensorwire::perf
