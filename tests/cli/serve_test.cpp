// `tensorwire serve`, and the clients that talk to it: `perf --connect` and `check`.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <list>
#include <map>

#include "command.h"
#include "failure.h"
#include "protocol.h"
#include "tensorwire/tensorwire.h"

namespace tensorwire::perf {
namespace {

using nlohmann::json;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::chrono::seconds patience{60};

Words short_run(const std::string& address) {
  return {"perf",   "--connect", address,     "--json", "--verify",
          "--size", "8,1M",      "--seconds", "0.01"};
}

void expect_verified(const Finished& finished) {
  ASSERT_EQ(finished.status, 0) << finished.err;
  ASSERT_EQ(finished.rows().size(), 4U);
  for (const json& row : finished.rows()) {
    EXPECT_EQ(row.at("verified"), true);
  }
}

// Prints a row, and then streams for longer than any test waits to interrupt it.
Words long_run(const std::string& address) {
  std::string sizes = "1M";
  for (int i = 0; i < 600; ++i) {
    sizes += ",1M";
  }
  return {"perf",          "--connect", address, "--json", "--test=bandwidth",
          "--seconds=0.1", "--size",    sizes};
}

// A TCP socket on loopback.
class Socket {
 public:
  [[nodiscard]] int fd() const { return file_.fd(); }

  void connect_to(const std::string& address) const {
    const sockaddr_in target = loopback(std::stoi(address.substr(address.rfind(':') + 1)));
    ASSERT_EQ(connect(fd(), reinterpret_cast<const sockaddr*>(&target), sizeof target), 0);
  }

  // Holds a port that refuses connections.
  [[nodiscard]] std::string reserve_address() const {
    sockaddr_in own = loopback(0);
    socklen_t size = sizeof own;
    EXPECT_EQ(bind(fd(), reinterpret_cast<const sockaddr*>(&own), size), 0);
    EXPECT_EQ(getsockname(fd(), reinterpret_cast<sockaddr*>(&own), &size), 0);
    return "127.0.0.1:" + std::to_string(ntohs(own.sin_port));
  }

 private:
  static sockaddr_in loopback(int port) {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_port = htons(static_cast<std::uint16_t>(port));
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return address;
  }

  test::File file_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
};

void request(const Pipe& pipe, std::string_view text) {
  send_text(pipe, text);
  decode_acceptance(require(receive_text(pipe, patience)));
}

TEST(Serve, AnswersPrometheus) {
  Command server({"serve", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"});
  const std::string first = server.read_line();
  const std::string url = server.read_line();
  expect_verified(run(short_run(first.substr(first.rfind(' ') + 1))));
  const auto get = [&](std::string_view request) {
    const auto port = static_cast<std::uint16_t>(std::stoi(url.substr(url.rfind(':') + 1)));
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    const int client = ::socket(AF_INET, SOCK_STREAM, 0);
    EXPECT_EQ(::connect(client, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    EXPECT_GT(::send(client, request.data(), request.size(), MSG_NOSIGNAL), 0);
    std::string response(1 << 16, 0);
    response.resize(
        std::max<ssize_t>(::recv(client, response.data(), response.size(), MSG_WAITALL), 0));
    ::close(client);
    return response;
  };
  EXPECT_THAT(get("GET /metrics HTTP/1.1\r\n\r\n"),
              testing::ContainsRegex(R"(call="read",outcome="ok". [1-9])"));
  EXPECT_THAT(get("GET / HTTP/1.1\r\n\r\n"), HasSubstr("404"));
  EXPECT_EQ(server.stop(SIGINT).status, 0);
  EXPECT_EQ(run({"serve", "--listen", "127.0.0.1:0", "--metrics", "9100"}).status, 2);
}

TEST(Serve, TakesTheClientsChoicesOneClientAfterAnother) {
  RunningServer server;
  for (const auto& [transport, channel, mode] :
       {std::tuple{"tcp", "stream", "poll"}, std::tuple{"shm", "mapped", "thread"}}) {
    Words arguments = short_run(server.address);
    arguments.insert(arguments.end(),
                     {"--transport", transport, "--channel", channel, "--mode", mode, "--pin"});
    const Finished finished = run(arguments);
    expect_verified(finished);
    for (const json& row : finished.rows()) {
      EXPECT_EQ(row.at("transport"), transport);
      EXPECT_EQ(row.at("channel"), channel);
    }
  }
  const Finished stopped = server.command.stop(SIGINT);
  EXPECT_EQ(stopped.status, 0);
  EXPECT_EQ(stopped.err, "");
}

TEST(Serve, ServesManyClientsAtOnce) {
  const RunningServer server;
  Context context;
  const Pipe stalled = context.connect(server.address);
  request(stalled, encode_request({}));
  std::list<Command> clients;
  for (int i = 0; i < 4; ++i) {
    clients.emplace_back(short_run(server.address));
  }
  for (Command& client : clients) {
    expect_verified(client.wait());
  }
}

TEST(Serve, SurvivesAKilledClient) {
  RunningServer server;
  Command client(long_run(server.address));
  client.read_line();
  EXPECT_EQ(client.stop(SIGKILL).status, 128 + SIGKILL);
  expect_verified(run(short_run(server.address)));
  EXPECT_EQ(server.command.stop(SIGTERM).status, 0);
}

TEST(Serve, EndsCleanlyInMidRunAndItsClientFails) {
  RunningServer server;
  Command client(long_run(server.address));
  client.read_line();
  EXPECT_EQ(server.command.stop(SIGTERM).status, 0);
  const Finished finished = client.wait();
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, HasSubstr("bandwidth at 1 MiB"));
}

TEST(Serve, SurvivesAnHttpRequest) {
  const RunningServer server;
  const Socket browser;
  browser.connect_to(server.address);
  const std::string_view text = "GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n";
  ASSERT_EQ(send(browser.fd(), text.data(), text.size(), MSG_NOSIGNAL), std::ssize(text));
  expect_verified(run(short_run(server.address)));
}

TEST(Serve, RefusesBadRequestsWithTheCauseAndGoesOn) {
  const RunningServer server;
  Context context;
  const Pipe pipe = context.connect(server.address);
  const std::string run_with = R"({"protocol":1,"request":"run",)";
  const std::vector<std::pair<std::string, std::string>> requests = {
      {"", "not in the protocol"},
      {"\xff\xfe", "not in the protocol"},
      {std::string(8000, '[') + std::string(8000, ']'), "not in the protocol"},
      {std::string(1 << 20, '{'), "not in the protocol"},
      {R"({"protocol":2})", "version 2"},
      {R"({"protocol":1,"request":"dance"})", "dance"},
      {run_with + R"("test":"speed"})", "latency, bandwidth"},
      {run_with + R"("size":-1})", "'size'"},
      {run_with + R"("size":18446744073709551615})", "'size'"},
      {run_with + R"("tensors":0})", "'tensors'"},
      {run_with + R"("verify":"yes"})", "'verify'"},
      {run_with + R"("size":1099511627776,"tensors":1048576})", "the buffers need"},
  };
  for (const auto& bad : requests) {
    EXPECT_THAT([&] { request(pipe, bad.first); }, ThrowsMessage<Failure>(HasSubstr(bad.second)));
  }
  EXPECT_NO_THROW(request(pipe, encode_request({})));
}

TEST(Serve, BoundsTheMemoryOfOneClientAndOfAll) {
  const RunningServer server("127.0.0.1:0", {}, {"--max-memory=10M", "--max-client-memory=7M"});
  const auto ask = [](const Pipe& pipe, std::size_t mebibytes) {
    request(pipe, encode_request(
                      {.workload = {.test = perf::Test::bandwidth, .size = mebibytes << 20U}}));
  };
  Context context;
  const Pipe first = context.connect(server.address);
  const Pipe second = context.connect(server.address);
  EXPECT_THAT([&] { ask(first, 8); },
              ThrowsMessage<Failure>(testing::ContainsRegex("need 8.* 7.*--max-client-memory")));
  ask(first, 6);
  EXPECT_THAT([&] { ask(second, 6); },
              ThrowsMessage<Failure>(testing::ContainsRegex("need 6.* 4.*left for clients")));

  // The first ends its run and asks for less, which frees the rest.
  require(first.write({}));
  require(receive_text(first, patience));
  decode_tally(require(receive_text(first, patience)));
  ask(first, 1);
  EXPECT_NO_THROW(ask(second, 6));
}

TEST(Serve, TellsAClientPastItsLimitWhy) {
  const RunningServer server("127.0.0.1:0", {}, {"--max-clients=1"});
  Context context;
  const Pipe first = context.connect(server.address);
  request(first, encode_request({}));
  const Finished second = run(short_run(server.address));
  EXPECT_EQ(second.status, 1);
  EXPECT_THAT(second.err, HasSubstr("--max-clients 1"));
}

TEST(Serve, DropsAClientThatSendsOtherSizesThanItAskedFor) {
  const RunningServer server;
  Context context;
  const std::string bytes(9, 'x');
  const Tensor tensor{.data = bytes.data(), .length = bytes.size()};
  for (const perf::Test test : {perf::Test::latency, perf::Test::bandwidth}) {
    const Pipe pipe = context.connect(server.address);
    request(pipe, encode_request({.workload = {.test = test, .size = 8}}));
    require(pipe.write({.tensors = {&tensor, 1}}));
    EXPECT_EQ(receive_text(pipe, patience).status().code(), Code::peer_lost);
  }
  expect_verified(run(short_run(server.address)));
}

TEST(Serve, FindsAWrongByte) {
  const RunningServer server;
  Context context;
  const Pipe pipe = context.connect(server.address);
  const Workload workload{.test = perf::Test::bandwidth, .size = 100, .tensors = 2, .verify = true};
  request(pipe, encode_request({.workload = workload}));
  Payload payload(context, workload);
  require(pipe.write(payload.outgoing()));
  const Message message = payload.outgoing();
  static_cast<std::byte*>(const_cast<void*>(message.tensors[1].data))[42] ^= std::byte{1};
  require(pipe.write(message));
  require(pipe.write({}));
  EXPECT_EQ(require(receive_text(pipe, patience)), "");
  EXPECT_EQ(decode_tally(require(receive_text(pipe, patience))).fault,
            "a wrong byte at offset 42 of tensor 1 in message 1");
}

TEST(Serve, FailsOnAPortInUse) {
  const RunningServer server;
  const Finished second = run({"serve", "--listen", server.address});
  EXPECT_EQ(second.status, 1);
  EXPECT_THAT(second.err, HasSubstr(server.address));
}

TEST(Clients, ExitWith1WhenNothingListens) {
  const Socket socket;
  const std::string address = socket.reserve_address();
  for (const Words& arguments :
       {Words{"perf", "--connect", address, "--wait", "0.1"}, Words{"check", address}}) {
    const Finished finished = run(arguments);
    EXPECT_EQ(finished.status, 1);
    EXPECT_THAT(finished.err, HasSubstr(address));
  }
}

// Serves one latency run as it should, except that it answers with zeros.
void answer_with_zeros(const Pipe& pipe, std::string_view text) {
  const Workload workload = decode_request(text).workload;
  send_text(pipe, encode_acceptance());
  const std::vector<std::byte> zeros(workload.size);
  std::vector<std::byte> ignored(workload.size);
  const std::vector<Tensor> tensors(workload.tensors,
                                    {.data = zeros.data(), .length = zeros.size()});
  const std::vector<Buffer> buffers(workload.tensors,
                                    {.data = ignored.data(), .length = ignored.size()});
  while (!require(pipe.read_descriptor({.deadline = patience})).tensors().empty()) {
    require(pipe.read(buffers));
    require(pipe.write({.tensors = tensors}));
  }
  require(pipe.read({}));
  send_text(pipe, encode_tally({}));
}

TEST(Clients, ExitWith1WhenTheAnswersAreCorrupt) {
  Context context({.transports = "tcp", .channels = "stream"});
  const Listener listener = require(context.listen("127.0.0.1:0"));
  const auto serve_runs = [&listener](int runs) {
    while (runs > 0) {
      const Pipe pipe = require(listener.accept({.deadline = patience}));
      if (const Result<std::string> text = receive_text(pipe, patience)) {
        answer_with_zeros(pipe, *text);
        --runs;
      }
    }
  };
  Command perf(short_run(listener.address()));
  serve_runs(1);
  const Finished measured = perf.wait();
  EXPECT_EQ(measured.status, 1);
  EXPECT_EQ(measured.out, "");
  EXPECT_THAT(measured.err, HasSubstr("a wrong byte"));

  Command check({"check", listener.address()});
  serve_runs(2);
  const Finished checked = check.wait();
  EXPECT_EQ(checked.status, 1);
  EXPECT_THAT(checked.out, testing::ContainsRegex("stream +failed: this end received a wrong"));
}

TEST(Check, FindsThePathsBetweenTwoProcesses) {
  const RunningServer server;
  const auto results = check_results(server.address);
  for (const char* name : {"transport shm", "transport tcp", "channel inline", "channel stream",
                           "channel lanes", "channel mapped"}) {
    EXPECT_EQ(results.at(name), "works") << name;
  }
  EXPECT_EQ(results.at("channel local"), "unavailable");
}

TEST(Check, PathsThatTheServerLacksAreNotFailures) {
  const RunningServer server("127.0.0.1:0", {"TENSORWIRE_TRANSPORTS=tcp"});
  const auto results = check_results(server.address);
  EXPECT_EQ(results.at("transport tcp"), "works");
  for (const char* name :
       {"transport shm", "transport verbs", "channel cma", "channel mapped", "channel verbs"}) {
    EXPECT_EQ(results.at(name), "unavailable") << name;
  }
}

}  // namespace
}  // namespace tensorwire::perf
