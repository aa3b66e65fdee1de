// Each release against today's code, in two processes: the `tensorwire` command, and peer.cpp.

#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "examples/program.h"
#include "tensorwire/tensorwire.h"

namespace tensorwire::test {
namespace {

namespace fs = std::filesystem;

struct Build {
  std::string name;
  /// Holds the library.
  fs::path folder;
  fs::path peer;

  [[nodiscard]] std::string command() const { return folder / "perf/tensorwire"; }
};

struct Pairing {
  Build server;
  Build client;
};

std::vector<std::string> folders_in(const char* variable) {
  const char* value = std::getenv(variable);
  std::istringstream list(value == nullptr ? "" : value);
  std::vector<std::string> folders;
  for (std::string folder; std::getline(list, folder, ':');) {
    folders.push_back(folder);
  }
  return folders;
}

// Each release with today's build, either way round.
std::vector<Pairing> pairings() {
  const Build today{"today", BUILD_FOLDER, BUILD_FOLDER "/tests/released/peer"};
  std::vector<Pairing> all;
  for (const fs::path folder : folders_in("TENSORWIRE_TEST_RELEASES")) {
    const Build release{folder.filename(), folder / "build", folder / "peer"};
    all.insert(all.end(), {{release, today}, {today, release}});
  }
  return all;
}

// Releases share a soname, so a search path could have a build tested against itself. Each program
// is the server of some pairing, in the environment that it has as a client.
void expect_own_library(const Program& program, const Build& build) {
  std::ifstream maps("/proc/" + std::to_string(program.pid()) + "/maps");
  std::set<fs::path> folders;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/libtensorwire.so") != std::string::npos) {
      folders.insert(fs::path(line.substr(line.find('/'))).parent_path());
    }
  }
  EXPECT_EQ(folders, std::set{fs::canonical(build.folder)});
}

struct Way {
  std::string transport;
  std::string channel;
  bool secret = false;

  [[nodiscard]] bool on_gpu() const {
    return channel.starts_with("cuda") || channel == "gpudirect";
  }
  [[nodiscard]] bool on_rdma() const { return channel == "verbs" || channel == "gpudirect"; }
  [[nodiscard]] std::string name() const {
    return transport + "_" + channel + (secret ? "_secret" : "");
  }
};

void PrintTo(const Way& way, std::ostream* out) { *out << way.name(); }

// A command line with these of the library's variables, and none of this process's.
CommandLine with_settings(const CommandLine& settings, const CommandLine& words) {
  CommandLine line = {"/usr/bin/env"};
  for (const std::string& variable : own_environment()) {
    // The choice of a host's RDMA ports holds for every test.
    if (variable.starts_with("TENSORWIRE_") && !variable.starts_with("TENSORWIRE_RDMA_")) {
      line.push_back("--unset=" + variable.substr(0, variable.find('=')));
    }
  }
  line.insert(line.end(), settings.begin(), settings.end());
  line.insert(line.end(), words.begin(), words.end());
  return line;
}

// Starts a short run that checks every byte.
Program perf(const CommandLine& settings, const std::string& command, const std::string& address,
             CommandLine words) {
  // An RDMA rail's trial gets half of the wait.
  words.insert(words.begin(), {command, "perf", "--connect", address, "--wait", "60", "--seconds",
                               "0.001", "--verify", "--json"});
  return Program(with_settings(settings, words));
}

class Releases : public testing::Test {
 protected:
  void SetUp() override {
    if (pairings().empty()) {
      GTEST_SKIP() << "TENSORWIRE_TEST_RELEASES names no release. With git history, ./dev sets it "
                      "for the suites released, rdma and cuda";
    }
  }

  // `visit` is given the client's command and the address of a `tensorwire serve`.
  template <typename Visit>
  static void with_each_server(const CommandLine& settings, Visit visit) {
    for (const auto& [server, client] : pairings()) {
      SCOPED_TRACE(server.name + " serves " + client.name);
      Program serving(
          with_settings(settings, {server.command(), "serve", "--listen", "127.0.0.1:0"}));
      const std::string address = serving.address();
      expect_own_library(serving, server);
      visit(client.command(), address);
      kill(serving.pid(), SIGTERM);
      EXPECT_TRUE(serving.exits_with(0));
    }
  }

  // Both peers must succeed, and print the lines.
  static void converse(const CommandLine& settings, const CommandLine& script, Words lines = {}) {
    const auto start = [&](const Build& build, const char* role, const std::string& address) {
      CommandLine words = {build.peer, role, address};
      words.insert(words.end(), script.begin(), script.end());
      return Program(with_settings(settings, words));
    };
    for (const auto& [server, client] : pairings()) {
      SCOPED_TRACE(server.name + " listens to " + client.name);
      Program listening = start(server, "listen", "127.0.0.1:0");
      const std::string address = listening.address();
      expect_own_library(listening, server);
      EXPECT_TRUE(start(client, "connect", address).exits_with(0, lines));
      EXPECT_TRUE(listening.exits_with(0, lines));
    }
  }
};

class Wire : public Releases, public testing::WithParamInterface<Way> {
 protected:
  void SetUp() override {
    Releases::SetUp();
    if (IsSkipped() || !GetParam().on_rdma()) {
      return;
    }
    if (const Path verbs = find_path(Context().paths(), "verbs"); !verbs.active) {
      GTEST_SKIP() << "verbs is not available on this host: " << verbs.reason;
    }
  }

  static CommandLine settings() {
    const Way& way = GetParam();
    CommandLine settings = {"TENSORWIRE_TRANSPORTS=" + way.transport,
                            "TENSORWIRE_CHANNELS=inline," + way.channel,
                            way.secret ? "TENSORWIRE_SECRET=a word" : "TENSORWIRE_SECRET="};
    // Meson puts the stand-in in the search path, whichever driver is wanted.
    if (std::getenv("TENSORWIRE_TEST_REAL_GPU") != nullptr) {
      std::string path = "LD_LIBRARY_PATH=" BUILD_FOLDER;
      for (const std::string& folder : folders_in("LD_LIBRARY_PATH")) {
        path += folder.ends_with("/standin") ? "" : ":" + folder;
      }
      settings.insert(settings.end(), {path, "LD_PRELOAD="});
    }
    return settings;
  }
};

TEST_P(Wire, TheCommandVerifiesEveryByte) {
  const Way& way = GetParam();
  std::vector<CommandLine> runs;
  for (const char* test : {"latency", "bandwidth", "get", "put"}) {
    runs.push_back({"--test", test, "--channel", way.channel});
  }
  // Under emulation each connection takes seconds, and timing a GPU of the client's takes a minute.
  if (way.channel == "verbs") {
    runs.resize(1);
  } else if (way.channel == "gpudirect") {
    runs = {{"--test", "get", "--memory", "region", "--peer-memory", "cuda-region:0"}};
  }
  with_each_server(settings(), [&](const std::string& command, const std::string& address) {
    for (CommandLine words : runs) {
      SCOPED_TRACE(words[1]);
      words.insert(words.end(),
                   {"--transport", way.transport, "--size", "300001", "--tensors", "2"});
      EXPECT_TRUE(perf(settings(), command, address, words)
                      .exits_with(0, {R"("transport":")" + way.transport + '"',
                                      R"("channel":")" + way.channel + '"', R"("verified":true)"}));
    }
  });
}

TEST_P(Wire, PeersWriteDiscardGetPutRevokeAndClose) {
  const Way& way = GetParam();
  const std::string how = " over " + way.transport + " by " + way.channel + "\n";
  converse(settings(), {way.on_gpu() ? "cuda" : "cpu", "describe", "fetch", "expose", "close"},
           {"message" + how, "get" + how, "put" + how});
}

auto with_and_without_a_secret(std::vector<Way> ways) {
  for (std::size_t i = 0, count = ways.size(); i < count; ++i) {
    ways.push_back({ways[i].transport, ways[i].channel, true});
  }
  return testing::ValuesIn(ways);
}

INSTANTIATE_TEST_SUITE_P(Host, Wire,
                         with_and_without_a_secret({{"shm", "stream"},
                                                    {"shm", "cma"},
                                                    {"shm", "mapped"},
                                                    {"tcp", "stream"},
                                                    {"tcp", "lanes"}}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, Wire,
                         with_and_without_a_secret({{"shm", "cuda_ipc"}, {"tcp", "cuda_staged"}}),
                         testing::PrintToStringParamName());
// Emulated RDMA is slow, so one way has a secret and the other has none.
INSTANTIATE_TEST_SUITE_P(Rdma, Wire,
                         testing::Values(Way{"verbs", "verbs"}, Way{"verbs", "gpudirect", true}),
                         testing::PrintToStringParamName());

class GivingUp : public Wire {};

TEST_P(GivingUp, OnAWriteFailsThePipeAndOnAReadDeliversNoWrongByte) {
  for (const char* step : {"stop-write", "stop-read"}) {
    converse(settings(), {GetParam().on_gpu() ? "cuda" : "cpu", step});
  }
}

INSTANTIATE_TEST_SUITE_P(Host, GivingUp,
                         testing::Values(Way{"shm", "stream"}, Way{"shm", "cma"},
                                         Way{"shm", "mapped"}, Way{"tcp", "stream"},
                                         Way{"tcp", "lanes"}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, GivingUp,
                         testing::Values(Way{"shm", "cuda_ipc"}, Way{"tcp", "cuda_staged"}),
                         testing::PrintToStringParamName());

using Host = Releases;

TEST_F(Host, InlineMessagesGoOnPastTheCreditAndAnAbortIsReported) {
  for (const std::string transport : {"shm", "tcp"}) {
    converse({"TENSORWIRE_TRANSPORTS=" + transport}, {"cpu", "flood", "abort"},
             {"flood over " + transport + " by inline\n"});
  }
}

TEST_F(Host, HeartbeatsKeepAnIdlePipeUp) {
  converse({"TENSORWIRE_PEER_TIMEOUT=1"}, {"cpu", "idle", "close"});
}

TEST_F(Host, WithNothingConfiguredTheCommandTakesShmAndItsCheckPasses) {
  with_each_server({}, [](const std::string& command, const std::string& address) {
    Program run = perf({}, command, address, {"--size", "8"});
    EXPECT_TRUE(
        run.exits_with(0, {R"("transport":"shm")", R"("channel":"inline")", R"("verified":true)"}));
    EXPECT_TRUE(Program(with_settings({}, {command, "check", address, "--json"}))
                    .exits_with(0, {R"("shm","result":"works")", R"("tcp","result":"works")",
                                    R"("lanes","result":"works")"}));
  });
}

TEST_F(Host, AWrongSecretOrNoneIsRefused) {
  with_each_server({"TENSORWIRE_SECRET=a word"}, [](const std::string& command,
                                                    const std::string& address) {
    for (const char* setting : {"TENSORWIRE_SECRET=another", "TENSORWIRE_SECRET="}) {
      EXPECT_TRUE(
          Program(with_settings({setting}, {command, "check", address})).exits_with(1, {"secret"}));
    }
  });
}

using Rdma = Releases;

// The other fields of the command's JSON are compared in test_command.py, which sees no NIC.
TEST_F(Rdma, TheCommandPrintsTheReleasedFieldsOfPortsAndRails) {
  if (Context().rdma_ports().empty()) {
    GTEST_SKIP() << "this host has no RDMA device";
  }
  with_each_server({}, [](const std::string& command, const std::string& address) {
    EXPECT_TRUE(
        Program({command, "info", "--json"})
            .exits_with(0, {R"("rdma_ports":[{)", R"("device":)", R"("port":)", R"("link_layer":)",
                            R"("state":)", R"("gbit_per_s":)", R"("numa_node":)", R"("gid_index":)",
                            R"("gid":)", R"("gid_type":)", R"("usable":true)"}));
    Program run =
        perf({}, command, address, {"--transport", "verbs", "--test", "latency", "--size", "8"});
    EXPECT_TRUE(run.exits_with(
        0,
        {R"("verified":true)", R"("rails":[{)", R"("port":)", R"("peer_port":)", R"("method":)",
         R"("up":true)", R"("failures":0)", R"("frame_bytes_sent":)", R"("frame_bytes_received":)",
         R"("bytes_read":)", R"("reads":)", R"("sends":)", R"("signalled_sends":)",
         R"("doorbells":)", R"("completions":)", R"("registrations":)"}));
  });
}

}  // namespace
}  // namespace tensorwire::test
