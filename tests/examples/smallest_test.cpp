#include <gtest/gtest.h>

#include <array>
#include <csignal>
#include <memory>

#include "program.h"
#include "support/sanitizers.h"
#include "tensorwire/tensorwire.h"

namespace tensorwire::test {
namespace {

TEST(SmallestExample, TheServerPrintsWhatTheClientSent) {
  Program server({example("server"), "127.0.0.1:0"});
  EXPECT_TRUE(Program({example("client"), server.address()}).exits_with(0));
  EXPECT_TRUE(server.exits_with(0, {"step 7: 1 2 3 4\n"}));
}

TEST(SmallestExample, TheClientNamesAMalformedAddress) {
  EXPECT_TRUE(Program({example("client"), "127.0.0.1:port"}).exits_with(1, {"127.0.0.1:port"}));
}

TEST(SmallestExample, TheServerNamesAnAddressInUse) {
  Program first({example("server"), "127.0.0.1:0"});
  const std::string address = first.address();
  EXPECT_TRUE(Program({example("server"), address}).exits_with(1, {address}));
}

TEST(SmallestExample, TheServerSaysWhenItHasNoMemoryForATensor) {
  if (TENSORWIRE_TEST_SANITIZED) {
    GTEST_SKIP() << "a sanitizer needs unlimited address space";
  }
  Program server(
      {"/bin/sh", "-c", R"(ulimit -v 524288 && exec "$0" 127.0.0.1:0)", example("server")});
  constexpr std::size_t length = std::size_t{1} << 30;
  // Never touched, so it takes no memory here.
  const auto bytes = std::make_unique_for_overwrite<char[]>(length);
  const Tensor tensor{.data = bytes.get(), .length = length};
  Context context;
  const Pipe pipe = context.connect(server.address());
  pipe.write({.tensors = {&tensor, 1}}, nullptr);
  EXPECT_TRUE(server.exits_with(1, {"no memory for the tensor"}));
}

TEST(SmallestExample, TheServerRefusesATensorThatIsNotWholeFloats) {
  Program server({example("server"), "127.0.0.1:0"});
  const std::array<char, 7> bytes{};
  const Tensor tensor{.data = bytes.data(), .length = bytes.size()};
  Context context;
  const Pipe pipe = context.connect(server.address());
  pipe.write({.tensors = {&tensor, 1}}, nullptr);
  EXPECT_TRUE(server.exits_with(1, {"7", "4"}));
}

TEST(LibuvExample, ServesSeveralClientsAndEndsOnAnInterrupt) {
  Program server({example("libuv_server"), "127.0.0.1:0"});
  const std::string address = server.address();
  Context context({.name = "asker"});
  const Pipe pipe = context.connect(address);
  EXPECT_TRUE(Program({example("client"), address}).exits_with(0));
  // Too large to leave before the server has answered it.
  const std::string bytes(mib, 'x');
  const Tensor tensor{.data = bytes.data(), .length = bytes.size()};
  EXPECT_TRUE(fails_with(pipe.write({"large", {&tensor, 1}}, patiently()), Code::discarded));
  ::kill(server.pid(), SIGINT);
  EXPECT_TRUE(
      server.exits_with(0, {"client sent \"step 7\" with 1 tensors", "asker sent \"large\""}));
}

}  // namespace
}  // namespace tensorwire::test
