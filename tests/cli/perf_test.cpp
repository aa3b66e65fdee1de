// `tensorwire perf` with its own peer, `tensorwire info`, and bad usage.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <fstream>
#include <tuple>

#include "affinity.h"
#include "command.h"
#include "host.h"
#include "numbers.h"
#include "paths.h"
#include "tensorwire/tensorwire.h"

namespace tensorwire::perf {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

TEST(Perf, JsonRowsHoldTheDocumentedFieldsAndAgreeWithThemselves) {
  const std::vector<json> rows = perf_rows({"--size", "4K", "--tensors", "3"});
  ASSERT_EQ(rows.size(), 2U);
  EXPECT_EQ(rows[0].at("test"), "latency");
  EXPECT_EQ(rows[1].at("test"), "bandwidth");
  for (const json& row : rows) {
    EXPECT_EQ(row.size(), 10U);
    EXPECT_EQ(row.at("size"), 4096);
    EXPECT_EQ(row.at("tensors"), 3);
    EXPECT_EQ(row.at("transport"), "shm");
    EXPECT_EQ(row.at("channel"), "inline");
    EXPECT_GT(row.at("p50_us"), 0);
    EXPECT_GE(row.at("p99_us"), row.at("p50_us"));
    EXPECT_GT(row.at("messages_per_s"), 0);
    EXPECT_DOUBLE_EQ(row.at("gb_per_s"), row.at("messages_per_s").get<double>() * 3 * 4096 / 1e9);
    EXPECT_EQ(row.at("verified"), false);
  }
}

TEST(Perf, TableSweepsFrom8BytesTo64MiBByDefault) {
  const Finished finished = run({"perf", "--test", "bandwidth", "--seconds", "0.001"});
  EXPECT_EQ(finished.status, 0);
  EXPECT_EQ(finished.err, "");
  EXPECT_THAT(finished.out, AllOf(HasSubstr("GB/s"), ContainsRegex("bandwidth +8 B +shm +inline"),
                                  ContainsRegex("bandwidth +64 MiB +shm")));
}

using Setting = std::tuple<std::string, std::string, std::string>;

class Verify : public testing::TestWithParam<Setting> {};

TEST_P(Verify, EveryByteArrives) {
  const auto& [transport, mode, list] = GetParam();
  const std::vector<std::size_t> sizes = parse_sizes(list);
  const std::vector<json> rows =
      perf_rows({"--verify", "--transport", transport, "--mode", mode, "--size", list});
  ASSERT_EQ(rows.size(), 2 * sizes.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    EXPECT_EQ(rows[i].at("size"), sizes[i % sizes.size()]);
    EXPECT_EQ(rows[i].at("transport"), transport);
    EXPECT_EQ(rows[i].at("verified"), true);
  }
}

auto every_transport_and_mode(const char* sizes) {
  return testing::Combine(testing::Values("shm", "tcp"), testing::Values("thread", "poll"),
                          testing::Values(sizes));
}

std::string setting_name(const testing::TestParamInfo<Setting>& info) {
  return std::get<0>(info.param) + "_" + std::get<1>(info.param);
}

INSTANTIATE_TEST_SUITE_P(Quick, Verify, every_transport_and_mode("0,1,8,4097,256K,3000001"),
                         setting_name);
INSTANTIATE_TEST_SUITE_P(Slow, Verify,
                         every_transport_and_mode("0,1,7,64,4K,64K,262145,1M,16M,64M,256M"),
                         setting_name);

class NamedChannel : public testing::TestWithParam<std::string> {};

TEST_P(NamedChannel, CarriesEveryByte) {
  const Finished finished = run({"perf", "--json", "--seconds", "0.01", "--verify", "--channel",
                                 GetParam(), "--size", "8,200K", "--tensors", "2"});
  if (GetParam() == "cma" && finished.status == 1 &&
      finished.err.find("process_vm_readv") != std::string::npos) {
    GTEST_SKIP() << "this host denies cma: " << finished.err;
  }
  ASSERT_EQ(finished.status, 0) << finished.err;
  ASSERT_EQ(finished.rows().size(), 4U);
  for (const json& row : finished.rows()) {
    EXPECT_EQ(row.at("channel"), GetParam());
    EXPECT_EQ(row.at("verified"), true);
  }
}

INSTANTIATE_TEST_SUITE_P(Perf, NamedChannel,
                         testing::Values("inline", "stream", "lanes", "local", "cma", "mapped"),
                         [](const auto& channel) { return channel.param; });

TEST(Perf, ReportsEveryChannelThatAMessageUsed) {
  const std::vector<json> rows =
      perf_rows({"--transport", "tcp", "--test", "latency", "--size", "0,8K", "--tensors", "1000"});
  ASSERT_EQ(rows.size(), 2U);
  EXPECT_EQ(rows[0].at("channel"), "none");
  EXPECT_EQ(rows[1].at("channel"), "stream+inline");
}

TEST(Perf, TcpRulesOutSameHostChannelsUnlessOneIsNamed) {
  Words arguments = {"--transport", "tcp", "--memory", "region", "--size", "4M"};
  EXPECT_EQ(perf_rows(arguments).at(0).at("channel"), "stream");
  arguments.insert(arguments.end(), {"--channel", "mapped"});
  const json row = perf_rows(arguments).at(0);
  EXPECT_EQ(row.at("transport"), "tcp");
  EXPECT_EQ(row.at("channel"), "mapped");
}

TEST(Perf, FlagsOverrideTheEnvironmentAndIgnoreCaseAndSpaces) {
  const Words settings = {"TENSORWIRE_TRANSPORTS=tcp"};
  EXPECT_EQ(perf_rows({"--size", "8"}, settings).at(0).at("transport"), "tcp");
  EXPECT_EQ(perf_rows({"--size", "8", "--transport", " Shm "}, settings).at(0).at("transport"),
            "shm");
}

TEST(Perf, ColdBuffersAreVerifiedToo) {
  const std::vector<json> rows =
      perf_rows({"--cold", "--verify", "--test", "bandwidth", "--size", "1M"});
  EXPECT_EQ(rows.at(0).at("verified"), true);
}

TEST(Perf, ASizeThatTheNamedChannelCannotCarryFails) {
  const Finished finished = run({"perf", "--channel", "inline", "--size", "1M"});
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, HasSubstr("latency at 1 MiB"));
}

TEST(Perf, VerbsWithoutADeviceFailsWithTheReason) {
  const Context context({.transports = "auto", .channels = "auto"});
  if (!context.rdma_ports().empty()) {
    GTEST_SKIP() << "this needs a host without RDMA";
  }
  std::size_t tried = 0;
  for (const Path& path : context.paths()) {
    if (path.name == "verbs") {
      const Finished finished = run({"perf", "--" + std::string(name_of(path.kind)), "verbs"});
      EXPECT_EQ(finished.status, 1);
      EXPECT_EQ(finished.out, "");
      EXPECT_NE(path.reason, "");
      EXPECT_THAT(finished.err, HasSubstr(path.reason));
      ++tried;
    }
  }
  EXPECT_EQ(tried, 2U);
}

TEST(Perf, AGpuThatIsNotThereFailsWithTheReasonThatInfoGives) {
  const Words no_gpu = {"CUDA_VISIBLE_DEVICES=-1"};
  const json info = run({"info", "--json"}, no_gpu).rows().at(0);
  const std::string reason = info.at("no_gpu_reason");
  EXPECT_EQ(info.at("gpus"), json::array());
  EXPECT_THAT(reason, HasSubstr("CUDA"));

  const Finished finished = run({"perf", "--memory", "cuda:7"}, no_gpu);
  EXPECT_EQ(finished.status, 1);
  EXPECT_EQ(finished.out, "");
  EXPECT_THAT(finished.err, HasSubstr("cuda:7 is unavailable: " + reason));
}

TEST(Perf, ASizePastMemoryFailsBeforeAnythingIsAllocated) {
  const Finished finished = run({"perf", "--size", "1T", "--tensors", "1000"});
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, HasSubstr("of memory"));
}

// Prints its heading once it has connected, and then measures until it is stopped.
const Words endless = {"perf", "--test", "latency", "--size", "8", "--seconds", "600", "--pin"};

TEST(Perf, PeerDiesWithItsParent) {
  Command command(endless);
  command.read_line();
  // The peer shares its parent's standard error, so this returns only when both are gone.
  EXPECT_EQ(command.stop(SIGKILL).status, 128 + SIGKILL);
}

std::string cpus_of(const std::string& pid) {
  std::ifstream status("/proc/" + pid + "/status");
  std::string word;
  while (status >> word && word != "Cpus_allowed_list:") {
  }
  status >> word;
  return word;
}

TEST(Perf, PinGivesEachProcessItsOwnCore) {
  if (allowed_cpus().size() < 2) {
    GTEST_SKIP() << "this needs two cores";
  }
  Command command(endless);
  command.read_line();
  const std::string parent = std::to_string(command.pid());
  const auto children = read_setting("/proc/" + parent + "/task/" + parent + "/children");
  if (!children) {
    GTEST_SKIP() << "this kernel does not list a process's children";
  }
  const std::string peer = std::to_string(std::stoi(*children));
  EXPECT_THAT(cpus_of(parent), testing::MatchesRegex("[0-9]+"));
  EXPECT_THAT(cpus_of(peer), testing::MatchesRegex("[0-9]+"));
  EXPECT_NE(cpus_of(parent), cpus_of(peer));
}

TEST(Usage, MistakesExitWith2AndNameTheCause) {
  const std::vector<std::pair<Words, std::string>> mistakes = {
      {{}, "perf, serve, check or info"},
      {{"measure"}, "perf, serve, check or info"},
      {{"perf", "--fast"}, "--fast"},
      {{"perf", "--test", "speed"}, "latency, bandwidth"},
      {{"perf", "--transport", "udp"}, "shm"},
      {{"perf", "--channel", "pigeon"}, "mapped"},
      {{"perf", "--memory", "disk"}, "heap, region"},
      {{"perf", "--mode", "fast"}, "thread, poll"},
      {{"perf", "--size", "8,4Q"}, "'4Q'"},
      {{"perf", "--size", "8,1,000"}, "--size: '8,1,000' is ambiguous"},
      {{"perf", "--size", "1,024K"}, "--size: '1,024K' is ambiguous"},
      {{"perf", "--size", "8,"}, "--size: '8,' has a comma with no size"},
      {{"perf", "--size", "8", "64"}, "--size: '8 64' is not a size"},
      {{"perf", "--size=", "--json"}, "--size needs a value"},
      {{"perf", "--connect", "--json"}, "--connect needs a value"},
      {{"perf", "--seconds", "1,5"}, "--seconds: '1,5' has a comma that is ambiguous"},
      {{"perf", "--seconds", "2 weeks"}, "--seconds: '2 weeks' is not a time"},
      {{"perf", "--transport", "shm,", "tcp"}, "--transport: takes one value"},
      {{"perf", "--tensors", "0"}, "--tensors"},
      {{"perf", "--tensors", "-1"}, "--tensors"},
      {{"perf", "--seconds", "nan"}, "--seconds"},
      {{"perf", "--memory", "cuda"}, "cuda:N"},
      {{"perf", "--memory", "cuda:-1"}, "cuda:N"},
      {{"perf", "--peer-memory", "cuda:1x"}, "--peer-memory"},
      {{"perf", "--channel", "cuda_ipc", "--memory", "heap"}, "--memory cuda:N"},
      {{"perf", "--channel", "mapped", "--memory", "heap"}, "--memory region"},
      {{"perf", "--channel", "local", "--connect", "127.0.0.1:0"}, "one process"},
      {{"perf", "--connect", "127.0.0.1:port"}, "127.0.0.1:port"},
      {{"perf", "--connect", "127.0.0.1:0", "--wait", "0"}, "--wait"},
      {{"serve"}, "--listen"},
      {{"serve", "--listen", "127.0.0.1:0", "--max-memory", "1G,2G"}, "--max-memory"},
      {{"serve", "--listen", "127.0.0.1:0", "--max-clients", "0"}, "--max-clients"},
      {{"serve", "--listen", "127.0.0.1:99999"}, "127.0.0.1:99999"},
      {{"check"}, "ADDRESS"},
  };
  for (const auto& [arguments, cause] : mistakes) {
    SCOPED_TRACE(testing::PrintToString(arguments));
    const Finished finished = run(arguments);
    EXPECT_EQ(finished.status, 2);
    EXPECT_EQ(finished.out, "");
    EXPECT_THAT(finished.err, HasSubstr(cause));
  }
}

TEST(Usage, ArgumentsWorkAsPeopleTypeThem) {
  const Finished finished = run({"Perf", "--JSON", "--size", "1_000,", "4", "kib", "--seconds=1ms",
                                 "--tensors", "=", "1,000", "--peer_memory=", "Heap"});
  EXPECT_EQ(finished.err, "");
  const std::vector<json> rows = finished.rows();
  ASSERT_EQ(rows.size(), 4U);
  EXPECT_EQ(rows[0].at("size"), 1000);
  EXPECT_EQ(rows[1].at("size"), 4096);
  EXPECT_EQ(rows[1].at("tensors"), 1000);
}

TEST(Usage, AListOfSizesThatLooksLikeOneNumberIsPointedOut) {
  EXPECT_EQ(perf_rows({"--size", "1,000"}).at(0).at("size"), 1000);
  const Finished finished = run({"perf", "--json", "--size", "65,536", "--seconds", "0.001"});
  EXPECT_EQ(finished.rows().at(1).at("size"), 536);
  EXPECT_THAT(finished.err, HasSubstr("--size: '65,536' is taken as 2 sizes"));
}

TEST(Usage, AListOfAddressesMayBeSplitAfterItsCommas) {
  const RunningServer server;
  const Words list = {server.address + ",", server.address};
  EXPECT_EQ(perf_rows({"--size", "8", "--connect", list[0], list[1]}).size(), 2U);
  EXPECT_EQ(run({"check", list[0], list[1]}, {"TENSORWIRE_CHANNELS=stream"}).status, 0);
}

TEST(Usage, ABadEnvironmentVariableIsNamed) {
  const Finished finished = run({"perf"}, {"TENSORWIRE_CHANNELS=pigeon"});
  EXPECT_EQ(finished.status, 2);
  EXPECT_THAT(finished.err, HasSubstr("pigeon"));
}

TEST(Usage, HelpGivesExamplesAndVersionGivesTheLibrarys) {
  for (const std::string subcommand : {"perf", "serve", "check", "info"}) {
    const Finished help = run({subcommand, "--help"});
    EXPECT_EQ(help.status, 0);
    EXPECT_THAT(help.out, HasSubstr("\n  tensorwire " + subcommand + " "));
  }
  EXPECT_EQ(run({"--version"}).out, "tensorwire " + std::string(version()) + "\n");
}

TEST(Info, ShowsPathsWithReasonsLimitsAndHostFacts) {
  const Words settings = {"TENSORWIRE_TRANSPORTS=tcp"};
  const json info = run({"info", "--json"}, settings).rows().at(0);
  EXPECT_EQ(info.at("version"), std::string(version()));
  EXPECT_EQ(info.at("limits").at("max_tensors"), limits::max_tensors);
  EXPECT_EQ(info.at("host").at("cores").at("value"), std::to_string(allowed_cpus().size()));
  EXPECT_EQ(info.at("rdma_ports").size(), Context().rdma_ports().size());
  for (const json& path : info.at("paths")) {
    EXPECT_EQ(path.at("available"), path.at("reason") == "") << path;
  }
  EXPECT_THAT(run({"info"}, settings).out,
              AllOf(ContainsRegex("tcp +available"), ContainsRegex("shm +unavailable: ."),
                    HasSubstr("ptrace_scope"), HasSubstr("descriptor_limit"),
                    HasSubstr("RDMA ports"), HasSubstr("memlock_limit")));
}

TEST(Info, SaysWhetherASecretIsSetAndNeverWhatItIs) {
  EXPECT_THAT(run({"info"}).out, ContainsRegex("secret +not set - .*TENSORWIRE_SECRET"));
  const Finished finished = run({"info", "--json"}, {"TENSORWIRE_SECRET=swordfish"});
  EXPECT_EQ(finished.rows().at(0).at("host").at("secret").at("value"), "set");
  EXPECT_THAT(finished.out + finished.err, testing::Not(HasSubstr("swordfish")));
}

}  // namespace
}  // namespace tensorwire::perf
