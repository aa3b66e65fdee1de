// Addresses, options and variables as people type them.

#include <cstdlib>
#include <string>

#include "support/loopback.h"
#include "support/peer.h"

namespace tensorwire::test {
namespace {

std::string port_of(const Listener& listener) {
  return listener.address().substr(listener.address().rfind(':') + 1);
}

TEST(Input, AnAddressWorksAsItsCleanFormDoes) {
  for (const char* typed : {" 127.0.0.1:0 ", "127.0.0.1:0\r\n", "tcp://127.0.0.1:0",
                            "TCP://127.0.0.1:0/", "127.0.0.1 : 0"}) {
    SCOPED_TRACE(typed);
    Loopback ends({}, {}, typed);
    const std::string clean = "127.0.0.1:" + port_of(ends.listener);
    EXPECT_EQ(ends.listener.address(), clean);
    for (const std::string& address :
         {"\t" + clean + "\n", "tcp://" + clean, clean + ", " + clean, clean + ","}) {
      const Pipe pipe = ends.client_context.connect(address);
      ASSERT_TRUE(is_ok(pipe.wait_connected(patiently())));
      EXPECT_TRUE(carries(pipe, *ends.listener.accept(patiently())));
    }
  }
  const TemporaryFolder folder;
  const std::string path = "unix:" + folder.path("a, b");
  EXPECT_EQ(Loopback({}, {}, " " + path + "\n").listener.address(), path);
}

TEST(Input, AnAddressThatCannotWorkIsBlamedOnItsRealFault) {
  Context context;
  for (const auto& [typed, cause] : {std::pair("127.0.0.1:1 127.0.0.1:2", "joined by commas"),
                                     {"127.0.0.1:1;127.0.0.1:2", "joined by commas"},
                                     {"http://127.0.0.1:1", "tcp://"},
                                     {"/run/job.sock", "needs unix:"},
                                     {":7400", "*:PORT"},
                                     {" , ", "it is empty"}}) {
    EXPECT_TRUE(fails_with(context.connect(typed).wait_connected(patiently()),
                           Code::invalid_argument, {typed, cause}));
  }
  EXPECT_TRUE(fails_with(context.listen("127.0.0.1:0,127.0.0.2:0").status(), Code::invalid_argument,
                         {"takes one address"}));
}

TEST(Input, AListOfPathsMayHaveALinesEndOrASpareComma) {
  const Loopback ends({.transports = "TCP,\r\n", .channels = " inline , stream,"}, {});
  EXPECT_TRUE(find_path(ends.client.paths(), "tcp").active);
  EXPECT_FALSE(find_path(ends.client.paths(), "lanes").active);
  expect_unusable(Context({.transports = "shm tcp"}), {"\"shm tcp\"", "joined by commas"});
  expect_unusable(Context({.transports = ","}), {"`transports`"});
}

std::string warnings_with(const char* variable) {
  ::setenv(variable, "hunter2", 1);
  Log log;
  Context({.log_level = LogLevel::warning, .log_sink = log.sink()}).close();
  ::unsetenv(variable);
  return log.text();
}

TEST(Input, AMisspeltVariableIsNamedWithTheRightOneButNotItsValue) {
  isolated([] {},
           [] {
             for (const auto& [typed, meant] :
                  {std::pair("TENSORWIRE_TRANSPORT", "TENSORWIRE_TRANSPORTS?"),
                   {"TENSORWIRE_SECERT", "TENSORWIRE_SECRET?"},
                   {"TENSORWRIE_SECRET", "TENSORWIRE_SECRET?"},
                   {"tensorwire_lanes", "TENSORWIRE_LANES?"},
                   {"TENSORWIRE_TIMEOUT", "TENSORWIRE_PEER_TIMEOUT?"},
                   {"TENSORWIRE_LOG_LEVEL", "TENSORWIRE_LOG?"}}) {
               const std::string text = warnings_with(typed);
               EXPECT_TRUE(contains(text, {typed, meant}));
               EXPECT_FALSE(contains(text, {"hunter2"}));
             }
             // Kubernetes sets such a one for a service of that name.
             EXPECT_EQ(warnings_with("TENSORWIRE_SERVICE_HOST"), "");
           });
}

Status connect_with_secrets(const char* clients, const char* servers) {
  Context server({.log_level = LogLevel::off, .secret = servers});
  Context client({.log_level = LogLevel::off, .secret = clients});
  const Listener listener = *server.listen("127.0.0.1:0");
  return client.connect(listener.address()).wait_connected(patiently());
}

TEST(Input, ASecretMayEndItsLineAtOneEndAlone) {
  for (const char* clients : {"sesame", "sesame\n", "sesame\r\n"}) {
    for (const char* servers : {"sesame", "sesame\n", "sesame\r\n"}) {
      EXPECT_TRUE(is_ok(connect_with_secrets(clients, servers)));
    }
  }
  EXPECT_TRUE(is_ok(connect_with_secrets("\n", "\n")));
  for (const char* other : {"sesame ", " sesame", "sesam\n", "\n"}) {
    EXPECT_TRUE(fails_with(connect_with_secrets(other, "sesame\n"), Code::unauthenticated,
                           {"stray space"}));
  }
}

}  // namespace
}  // namespace tensorwire::test
