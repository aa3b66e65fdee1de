// The `tensorwire` command over RDMA, as a user runs it: on one host, and against another.

#include "command.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>

#include "numbers.h"
#include "paths.h"
#include "tensorwire/tensorwire.h"
#include "words.h"

namespace tensorwire::perf {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;

// On any memory, a tensor this large is left to the verbs channel.
constexpr std::size_t read_by_verbs = std::size_t{1} << 20;

std::uint64_t total(const json& row, const char* counter) {
  std::uint64_t sum = 0;
  for (const json& rail : row.at("rails")) {
    sum += rail.at(counter).get<std::uint64_t>();
  }
  return sum;
}

// Runs both tests at each size. The rails' counters must bear out what the rows claim.
void expect_verified_over_verbs(Words arguments, const std::string& list) {
  const std::vector<std::size_t> sizes = parse_sizes(list);
  arguments.insert(arguments.end(), {"--verify", "--size", list});
  const std::vector<json> rows = perf_rows(arguments);
  ASSERT_EQ(rows.size(), 2 * sizes.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const json& row = rows[i];
    const std::size_t size = sizes[i % sizes.size()];
    SCOPED_TRACE(row.dump());
    EXPECT_EQ(row.at("size"), size);
    EXPECT_EQ(row.at("verified"), true);
    EXPECT_EQ(row.at("transport"), "verbs");
    EXPECT_GT(total(row, "frame_bytes_sent"), 0U);
    EXPECT_GT(total(row, "frame_bytes_received"), 0U);
    EXPECT_EQ(total(row, "failures"), 0U);
    if (size >= read_by_verbs) {
      EXPECT_EQ(row.at("channel"), "verbs");
      // In the bandwidth test, only the far end reads.
      EXPECT_GE(total(row, "bytes_read"), row.at("test") == "latency" ? size : 0);
    }
  }
}

class OneHost : public testing::Test {
 protected:
  void SetUp() override {
    for (const Path& path : all_paths()) {
      if (path.name == "verbs" && !path.active) {
        GTEST_SKIP() << "verbs is not available on this host: " << path.reason;
      }
    }
  }
};

constexpr const char* up_to_32_mib = "0,1,8,4097,64K,262145,1M,32M";

TEST_F(OneHost, PerfVerifiesHeapMemoryFrom0BytesTo32MiB) {
  expect_verified_over_verbs({"--transport", "verbs"}, up_to_32_mib);
}

TEST_F(OneHost, PerfVerifiesRegionsFrom0BytesTo32MiB) {
  expect_verified_over_verbs({"--transport", "verbs", "--memory", "region"}, up_to_32_mib);
}

TEST_F(OneHost, PerfVerifiesInPollMode) {
  expect_verified_over_verbs({"--transport", "verbs", "--mode", "poll"}, "8,1M");
}

TEST_F(OneHost, PerfTakesTheVerbsChannelBesideTcpWhenItIsNamed) {
  const json row = perf_rows({"--transport", "tcp", "--channel", "verbs", "--verify", "--test",
                              "latency", "--size", "4097"})
                       .at(0);
  EXPECT_EQ(row.at("transport"), "tcp");
  EXPECT_EQ(row.at("channel"), "verbs");
  EXPECT_GE(total(row, "bytes_read"), 4097U);
  EXPECT_EQ(total(row, "frame_bytes_sent"), 0U);
}

TEST_F(OneHost, PerfNamesTheRailsAboveItsTable) {
  const Finished finished = run(
      {"perf", "--transport", "verbs", "--test", "latency", "--size", "8", "--seconds", "0.01"});
  EXPECT_EQ(finished.status, 0) << finished.err;
  EXPECT_EQ(finished.err, "");
  EXPECT_THAT(finished.out, testing::ContainsRegex("\nrails: [^ ]+:[0-9]+ to [^ ]+:[0-9]+ "));
}

TEST_F(OneHost, CheckTriesVerbsThoughAPipeWouldTakeShm) {
  const RunningServer server;
  const auto results = check_results(server.address);
  for (const char* name : {"transport shm", "transport verbs", "channel verbs"}) {
    EXPECT_EQ(results.at(name), "works") << name;
  }
}

TEST_F(OneHost, CheckFindsVerbsUnavailableWhereTheServerRulesItOut) {
  const RunningServer server("127.0.0.1:0", {"TENSORWIRE_TRANSPORTS=tcp"});
  const auto results = check_results(server.address);
  EXPECT_EQ(results.at("transport verbs"), "unavailable");
  EXPECT_EQ(results.at("channel verbs"), "unavailable");
}

TEST_F(OneHost, InfoListsEveryPortWithItsStateRateAndGid) {
  const std::vector<RdmaPort> ports = Context().rdma_ports();
  const json listed = run({"info", "--json"}).rows().at(0).at("rdma_ports");
  const std::string text = run({"info"}).out;
  ASSERT_FALSE(ports.empty());
  ASSERT_EQ(listed.size(), ports.size());
  for (std::size_t i = 0; i < ports.size(); ++i) {
    const RdmaPort& port = ports[i];
    EXPECT_EQ(listed[i].at("device"), port.device);
    EXPECT_EQ(listed[i].at("state"), port.state);
    EXPECT_EQ(listed[i].at("gbit_per_s"), port.gbit_per_s);
    EXPECT_EQ(listed[i].at("gid_index"), port.gid_index);
    EXPECT_EQ(listed[i].at("gid"), port.gid);
    EXPECT_THAT(text, AllOf(HasSubstr(port.device + ":" + std::to_string(port.port)),
                            HasSubstr(port.state), HasSubstr(port.gid)));
  }
}

TEST_F(OneHost, InfoGivesTheRemedyForAMemlockLimit) {
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_MEMLOCK, &usual), 0);
  const rlimit low{.rlim_cur = rlim_t{64} * 1024, .rlim_max = usual.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &low), 0);
  Command info({"info", "--json"});
  ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &usual), 0);

  const json fact = info.wait().rows().at(0).at("host").at("memlock_limit");
  EXPECT_EQ(fact.at("value"), "64.0 KiB");
  EXPECT_THAT(fact.at("remedy").get<std::string>(), HasSubstr("ulimit -l"));
}

class TwoHosts : public OneHost {
 protected:
  void SetUp() override {
    if (server() == nullptr) {
      GTEST_SKIP() << "set TENSORWIRE_TEST_SERVER to where `tensorwire serve` listens on another "
                      "host with an RDMA device";
    }
    OneHost::SetUp();
  }

  static const char* server() { return std::getenv("TENSORWIRE_TEST_SERVER"); }
};

TEST_F(TwoHosts, PerfEndsUpOnVerbsWithNothingConfigured) {
  expect_verified_over_verbs({"--connect", server()}, "0,8,4097,3000001");
}

TEST_F(TwoHosts, PerfVerifiesRegions) {
  expect_verified_over_verbs({"--connect", server(), "--memory", "region"}, "3000001");
}

TEST_F(TwoHosts, CheckFindsVerbsAndTcpAndNoSameHostPath) {
  const auto results = check_results(server());
  for (const char* name : {"transport verbs", "transport tcp", "channel verbs"}) {
    EXPECT_EQ(results.at(name), "works") << name;
  }
  for (const char* name : {"transport shm", "channel cma", "channel mapped"}) {
    EXPECT_EQ(results.at(name), "unavailable") << name;
  }
}

}  // namespace
}  // namespace tensorwire::perf
