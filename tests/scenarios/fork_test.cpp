// A process that forks, as data loaders do.

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "support/loopback.h"
#include "support/side.h"
#include "support/system.h"

namespace tensorwire::test {
namespace {

class Fork : public RouteTest {};
INSTANTIATE_TEST_SUITE_P(, Fork,
                         ::testing::Values(find_route("shm", "mapped"), find_route("tcp", "lanes")),
                         route_name);

TEST_P(Fork, TheChildHasItsTensorsButNoSocketAndTheParentIsUnharmed) {
  const std::size_t sockets = open_sockets();
  Loopback loopback(route().options(), route().options());
  Allocator allocator(loopback.server_context);
  const Payload source = Allocator(loopback.client_context).make(route().channel.source, {mib}, 1);
  const Payload received = allocator.make(MemoryKind::allocated, {mib}, scribble);
  const Pending written;
  loopback.client.write({"batch", tensors_of(source)}, written.callback());
  const Descriptor descriptor = *loopback.server.read_descriptor(patiently());
  require(loopback.server.read(buffers_of(received), patiently()), "read");
  require(written.wait(), "write");
  ASSERT_GT(open_sockets(), sockets);

  const pid_t child = checked(::fork(), "fork");
  if (child == 0) {
    const int faults =
        (open_sockets() == sockets ? 0 : 1) |
        (holds(received, 1) && descriptor.metadata().text() == "batch" ? 0 : 2) |
        (loopback.server.write({}).code() == Code::invalid_argument ? 0 : 4) |
        (loopback.listener.accept().status().code() == Code::invalid_argument ? 0 : 8);
    // Lives on, as a data loader does, while the parent carries on.
    ::raise(SIGSTOP);
    ::_exit(faults);
  }
  int status = -1;
  EXPECT_EQ(::waitpid(child, &status, WUNTRACED), child);
  EXPECT_TRUE(carries(loopback.client, loopback.server, source[0]));
  const std::string address = loopback.listener.address();
  loopback.listener.close();
  EXPECT_TRUE(eventually([&] { return loopback.server_context.listen(address).ok(); }));
  loopback.client.abort();
  EXPECT_TRUE(fails_with(loopback.server.read_descriptor(patiently()).status(), Code::peer_lost));

  ASSERT_TRUE(WIFSTOPPED(status)) << "the child died, with status " << status;
  ::kill(child, SIGCONT);
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  ASSERT_TRUE(WIFEXITED(status));
  EXPECT_EQ(WEXITSTATUS(status), 0) << "1: it has sockets; 2: it lost data; 4, 8: a handle works";
}

}  // namespace
}  // namespace tensorwire::test
