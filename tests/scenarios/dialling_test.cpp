// Finding the peer among several addresses, and when either end is slow.

#include <thread>

#include "scenarios/raw_peer.h"
#include "scenarios/served.h"

namespace tensorwire::test {
namespace {

class AddressList : public ::testing::Test {
 protected:
  static ContextOptions with_secret(const char* secret) {
    return {.log_level = LogLevel::off, .secret = secret};
  }

  Pipe connect(std::initializer_list<std::string> addresses, const CallOptions& options = {}) {
    std::string list;
    for (const std::string& address : addresses) {
      list += (list.empty() ? "" : ",") + address;
    }
    return client.connect(list, options);
  }
  void answer_as_a_web_server() {
    other_server.emplace(other.accept()).send("HTTP/1.1 400 Bad Request\r\n\r\n");
  }
  Verdict reaches_the_peer(const Pipe& pipe) {
    const Status status = pipe.wait_connected(patiently());
    return status ? carries(pipe, *listener.accept(patiently())) : is_ok(status);
  }

  Context client{with_secret("ours")};
  Context server{with_secret("ours")};
  Context stranger{with_secret("theirs")};
  const Listener listener = *server.listen("127.0.0.1:0");
  const Listener strangers_listener = *stranger.listen("127.0.0.1:0");
  const raw::Port other;
  std::optional<raw::Connection> other_server;
};

TEST_F(AddressList, GoesPastOneThatIsSilent) {
  EXPECT_TRUE(reaches_the_peer(connect({other.address(), listener.address()})));
}

TEST_F(AddressList, GoesPastOneThatHangsUp) {
  const Pipe pipe = connect({other.address(), listener.address()});
  static_cast<void>(other.accept());
  EXPECT_TRUE(reaches_the_peer(pipe));
}

TEST_F(AddressList, GoesPastAnotherKindOfServerAndAnotherJob) {
  const Pipe pipe = connect({other.address(), strangers_listener.address(), listener.address()});
  answer_as_a_web_server();
  EXPECT_TRUE(reaches_the_peer(pipe));
}

TEST_F(AddressList, GoesPastAnotherVersion) {
  const Pipe pipe = connect({other.address(), listener.address()});
  other_server.emplace(other.accept()).send(raw::hello(0, "", {7, 9}));
  EXPECT_TRUE(reaches_the_peer(pipe));
}

TEST_F(AddressList, WaitsForThePeerToStartAndLeavesAnotherServerAlone) {
  const std::string address = listener.address();
  listener.close();
  const Pipe pipe = connect({other.address(), address}, patiently());
  answer_as_a_web_server();
  EXPECT_TRUE(fails_with(pipe.wait_connected(briefly()), Code::timed_out));
  const Listener late = *server.listen(address);
  EXPECT_TRUE(carries(pipe, *late.accept(patiently())));
}

TEST_F(AddressList, ComesBackToAPeerThatWasOnlyBusy) {
  Context busy({.mode = Mode::poll, .secret = "ours"});
  const Listener slow = *busy.listen("127.0.0.1:0");
  const Pipe pipe = connect({slow.address(), other.address()});
  answer_as_a_web_server();  // So the first has been given up once.
  EXPECT_TRUE(is_ok(slow.accept(patiently()).status()));
  EXPECT_TRUE(is_ok(pipe.wait_connected(patiently())));
}

TEST_F(AddressList, ATotalFailureGivesEachAddressWithItsCause) {
  const std::string refusing = listener.address();
  listener.close();
  const Pipe pipe = connect({other.address(), refusing, strangers_listener.address()});
  answer_as_a_web_server();
  EXPECT_TRUE(fails_with(
      pipe.wait_connected(patiently()), Code::unauthenticated,
      {other.address() + ": the peer does not speak Tensorwire", refusing + ": Connection refused",
       strangers_listener.address() + ": the secret is wrong"}));
}

TEST_F(AddressList, SoDoesItsDeadline) {
  const std::string refusing = listener.address();
  listener.close();
  const Pipe pipe = connect({refusing, other.address()}, {.deadline = patience() / 40});
  EXPECT_TRUE(fails_with(pipe.wait_connected(), Code::timed_out,
                         {refusing + ": Connection refused",
                          other.address() + ": the peer did not finish the handshake"}));
}

TEST_F(AddressList, ItsDeadlineHoldsWhileOneIsSilentAndAnotherHadTheWrongSecret) {
  const std::string refusing = listener.address();
  listener.close();
  const Pipe pipe = connect({strangers_listener.address(), other.address(), refusing},
                            {.deadline = patience() / 20});
  EXPECT_TRUE(fails_with(pipe.wait_connected(patiently()), Code::unauthenticated,
                         {other.address() + ": the peer did not finish the handshake"}));
}

TEST_F(AddressList, EachConnectionHasANonceOfItsOwn) {
  const Pipe pipe = connect({other.address()}, patiently());
  const std::string first = other.accept().receive_hello();
  EXPECT_NE(other.accept().receive_hello(), first);
}

TEST(SlowClient, ConnectsEveryPipeThoughTheListenerGaveUpOnSome) {
  constexpr std::size_t count = 300;
  Log log;
  Context server(logging_to(log, {.transports = "tcp"}));
  const Listener listener = *server.listen("127.0.0.1:0");
  Context client({.mode = Mode::poll});
  std::vector<Pipe> pipes;
  while (pipes.size() < count) {
    pipes.push_back(client.connect(listener.address()));
  }
  ASSERT_TRUE(eventually([&] { return contains(log.text(), {"newer connections needed"}); }));
  for (const Pipe& pipe : pipes) {
    ASSERT_TRUE(is_ok(pipe.wait_connected(patiently())));
  }
}

TEST(SlowClient, IsToldWhenTheListenerGivesUpAgain) {
  const raw::Port port;
  Context client;
  const Pipe pipe = client.connect(port.address());
  for (int attempt = 0; attempt < 2; ++attempt) {
    const raw::Connection kept_waiting = port.accept();
    kept_waiting.receive_hello();
    // The stimulus: a listener that holds a stranger for its second of grace.
    std::this_thread::sleep_for(std::chrono::seconds(1));
  }
  EXPECT_TRUE(fails_with(pipe.wait_connected(patiently()), Code::peer_lost, {"gives up waiting"}));
}

}  // namespace
}  // namespace tensorwire::test
