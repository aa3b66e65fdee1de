// Which ports a pipe takes and how it connects them, by itself and by the options.

#include <arpa/inet.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <netpacket/packet.h>
#include <sys/socket.h>

#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "rdma/fixture.h"
#include "rdma/guest.h"
#include "support/loopback.h"
#include "support/peer.h"

namespace tensorwire::test {
namespace {

class Choice : public RdmaTest {};
class GuestPorts : public GuestTest {};

ContextOptions over(const char* transports, RdmaOptions rdma = {}) {
  return {.transports = transports, .log_level = LogLevel::off, .rdma = std::move(rdma)};
}

void expect_rdma_both_ways(const Loopback& loopback) {
  for (const auto& [from, to] :
       {std::pair(loopback.client, loopback.server), std::pair(loopback.server, loopback.client)}) {
    EXPECT_EQ(transport_of(from), "verbs") << find_path(from.paths(), "verbs").reason;
    EXPECT_TRUE(carries(from, to, Memory::on_heap(mib)));
    EXPECT_EQ(bytes_read(to), mib);
  }
}

void expect_tcp_and_a_reason(const Loopback& loopback) {
  EXPECT_TRUE(carries(loopback.client, loopback.server, Memory::on_heap(mib)));
  for (const Pipe& pipe : {loopback.client, loopback.server}) {
    EXPECT_EQ(transport_of(pipe), "tcp");
    EXPECT_NE(find_path(pipe.paths(), "verbs").reason, "");
    EXPECT_TRUE(pipe.stats().rails.empty());
  }
}

using Names = std::set<std::string>;

// Such as "rxe0:1 rxe1:1 rdmacm", for each rail that is up.
Names rails_of(const Pipe& pipe) {
  Names rails;
  for (const RailStats& rail : pipe.stats().rails) {
    if (rail.up) {
      rails.insert(rail.port + ' ' + rail.peer_port + ' ' + rail.method);
    }
  }
  return rails;
}

void expect_rails(const Pipe& pipe, const Names& rails) {
  EXPECT_TRUE(eventually([&] { return rails_up(pipe) >= rails.size(); }));
  EXPECT_EQ(rails_of(pipe), rails);
}

TEST_F(Choice, OnOneHostSharedMemoryWinsAndNothingIsPinned) {
  const auto check = [](Side& side) {
    const Operation write = side.write({mib}, 1);
    EXPECT_TRUE(side.receive({mib}, 1));
    EXPECT_TRUE(is_ok(side.wait(write)));
    EXPECT_EQ(transport_of(side.pipe()), "shm");
    EXPECT_TRUE(side.pipe().stats().rails.empty());
    EXPECT_EQ(pinned_bytes(), 0U);
    EXPECT_TRUE(find_path(side.context().paths(), "verbs").active);
  };
  converse(route_over("auto"), check, check);
}

TEST_F(Choice, WithoutSharedMemoryVerbsWins) {
  expect_rdma_both_ways(Loopback(over("auto"), over("tcp,verbs")));
}

TEST_F(Choice, NamingTcpAtEitherEndRulesOutTheVerbsChannelToo) {
  expect_tcp_and_a_reason(Loopback(over("tcp"), over("auto")));
  expect_tcp_and_a_reason(Loopback(over("auto"), over("tcp")));
}

TEST_F(Choice, SmallTensorsGoInFramesAndLargeOnesAreRead) {
  Loopback loopback(over("verbs"), over("verbs"));
  const auto read_of = [&](const Memory& source) {
    const std::uint64_t before = bytes_read(loopback.server);
    EXPECT_TRUE(carries(loopback.client, loopback.server, source));
    return bytes_read(loopback.server) - before;
  };
  const Memory region(*loopback.client_context.allocate(mib));
  EXPECT_EQ(read_of(Memory::on_heap(256 * kib)), 0U);
  EXPECT_EQ(read_of(Memory::on_heap(256 * kib + 1)), 256 * kib + 1);
  EXPECT_EQ(read_of(region.slice(0, 16 * kib)), 0U);
  EXPECT_EQ(read_of(region.slice(0, 16 * kib + 1)), 16 * kib + 1);
}

TEST_F(Choice, AnUnknownDeviceOrPortIsAnErrorThatListsTheRightOnes) {
  const std::string device = first_port().device;
  expect_unusable(Context(over("auto", {.devices = device + ",pigeon0"})), {"pigeon0", device});
  for (const std::string& wrong : {device + ":99", device + ":one", device + ':'}) {
    expect_unusable(Context(over("auto", {.devices = wrong})), {wrong});
  }
}

TEST_F(GuestPorts, AreListedWithTheirRoutableGids) {
  Names listed;
  for (const RdmaPort& port : Context().rdma_ports()) {
    listed.insert(name_of(port) + ' ' + port.gid);
    EXPECT_EQ(port.link_layer + ' ' + port.state + ' ' + port.gid_type, "Ethernet active RoCE v2");
    EXPECT_EQ(port.gid_index, 1);
    EXPECT_GT(port.gbit_per_s, 0);
    EXPECT_EQ(port.reason, "");
  }
  EXPECT_EQ(listed, Names({"rxe0:1 ::ffff:10.77.0.1", "rxe1:1 ::ffff:10.77.0.2",
                           "rxe2:1 ::ffff:10.77.1.1", "rxe3:1 ::ffff:10.77.1.2"}));
}

TEST_F(GuestPorts, WithNoSettingEachConnectsThroughRdmacm) {
  const Loopback loopback(over("verbs"), over("verbs"));
  expect_rails(loopback.client, {"rxe0:1 rxe0:1 rdmacm", "rxe1:1 rxe1:1 rdmacm",
                                 "rxe2:1 rxe2:1 rdmacm", "rxe3:1 rxe3:1 rdmacm"});
  expect_rdma_both_ways(loopback);
}

TEST_F(GuestPorts, OnlyTheNamedOnesAreUsedAndTheyPairBySubnet) {
  const Loopback loopback(over("verbs", {" RXE0 , rxe2:1"}), over("verbs", {"rxe3,rxe1"}));
  expect_rails(loopback.client, {"rxe0:1 rxe1:1 rdmacm", "rxe2:1 rxe3:1 rdmacm"});
  expect_rails(loopback.server, {"rxe1:1 rxe0:1 rdmacm", "rxe3:1 rxe2:1 rdmacm"});
  expect_rdma_both_ways(loopback);
  for (const RdmaPort& port : loopback.client_context.rdma_ports()) {
    EXPECT_EQ(port.reason.empty(), port.device == "rxe0" || port.device == "rxe2");
  }
}

TEST_F(GuestPorts, TheEnvironmentNamesThemUnlessTheOptionDoes) {
  with_variable("TENSORWIRE_RDMA_DEVICES", "rxe2", [] {
    const Loopback loopback(over("verbs"), over("verbs", {"rxe3"}));
    expect_rails(loopback.client, {"rxe2:1 rxe3:1 rdmacm"});
  });
}

TEST_F(GuestPorts, AGidIndexAtEitherEndConnectsByExchangedGid) {
  for (const bool at_client : {true, false}) {
    RdmaOptions client{"rxe0"};
    RdmaOptions server{"rxe1"};
    (at_client ? client : server).gid_index = 1;
    const Loopback loopback(over("verbs", client), over("verbs", server));
    expect_rails(loopback.client, {"rxe0:1 rxe1:1 gid"});
    expect_rails(loopback.server, {"rxe1:1 rxe0:1 gid"});
    expect_rdma_both_ways(loopback);
  }
}

TEST_F(GuestPorts, TheEnvironmentGivesTheGidIndex) {
  with_variable("TENSORWIRE_RDMA_GID_INDEX", " 0", [] {
    const RdmaPort port = Context().rdma_ports().at(0);
    EXPECT_EQ(port.gid_index, 0);
    EXPECT_TRUE(port.gid.starts_with("fe80:")) << port.gid;
  });
}

TEST_F(GuestPorts, AGidIndexWithNoGidIsNamedAndTcpTakesOver) {
  const Loopback loopback(over("verbs,tcp", {.gid_index = 77}), over("verbs,tcp"));
  expect_tcp_and_a_reason(loopback);
  EXPECT_TRUE(contains(loopback.client_context.rdma_ports().at(0).reason, {"77"}));
}

// The traffic classes of the RoCE packets that arrive at one of the guest's links during `send`.
std::set<int> classes_arriving(const char* link, const std::function<void()>& send) {
  constexpr std::uint16_t roce_port = 4791;
  const File tap(checked(::socket(AF_PACKET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket"));
  sockaddr_ll address{};
  address.sll_family = AF_PACKET;
  address.sll_protocol = htons(ETHERTYPE_IP);
  address.sll_ifindex = static_cast<int>(::if_nametoindex(link));
  checked(::bind(tap.fd(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind");
  send();
  std::set<int> classes;
  struct {
    iphdr ip;
    udphdr udp;
  } headers{};
  while (::recv(tap.fd(), &headers, sizeof headers, MSG_DONTWAIT) > 0) {
    if (headers.ip.protocol == IPPROTO_UDP && headers.udp.dest == htons(roce_port)) {
      classes.insert(headers.ip.tos);
    }
  }
  return classes;
}

TEST_F(GuestPorts, PacketsCarryTheTrafficClassWithEitherWayOfConnecting) {
  constexpr int traffic_class = 104;
  for (const std::optional<int> gid_index : {std::optional<int>(), std::optional(1)}) {
    const Loopback loopback(over("verbs", {"rxe0", gid_index, traffic_class}),
                            over("verbs", {"rxe1", gid_index, traffic_class}));
    const auto exchange = [&] {
      EXPECT_TRUE(carries(loopback.client, loopback.server));
      EXPECT_TRUE(carries(loopback.server, loopback.client));
    };
    // The connection manager's own packets have all arrived after this.
    exchange();
    for (const char* link : {"veth0", "veth1"}) {
      EXPECT_EQ(classes_arriving(link, exchange), std::set{traffic_class})
          << link << ' ' << loopback.client.stats().rails.at(0).method;
    }
  }
}

TEST_F(GuestPorts, IfTheFirstIsDownAnotherIsTaken) {
  const LinkDown down(0);
  const Loopback loopback(over("verbs", {"rxe0,rxe2"}), over("verbs", {"rxe1,rxe3"}));
  expect_rails(loopback.client, {"rxe2:1 rxe3:1 rdmacm"});
  expect_rdma_both_ways(loopback);
  for (const RdmaPort& port : loopback.client_context.rdma_ports()) {
    if (port.device == "rxe0") {
      EXPECT_EQ(port.state, "down");
      EXPECT_TRUE(contains(port.reason, {"down"}));
    }
  }
}

TEST_F(GuestPorts, IfTheFirstLosesEveryPacketAnotherIsFoundByTrial) {
  const Impairment loss(0, {"loss", "100%"});
  const Loopback loopback(over("verbs", {"rxe0,rxe2"}), over("verbs", {"rxe1,rxe3"}));
  expect_rails(loopback.client, {"rxe2:1 rxe3:1 rdmacm"});
  expect_rdma_both_ways(loopback);
}

TEST_F(GuestPorts, IfNoneHasARouteToThePeerTcpTakesOver) {
  expect_tcp_and_a_reason(Loopback(over("verbs,tcp", {"rxe0"}), over("verbs,tcp", {"rxe3"})));
}

}  // namespace
}  // namespace tensorwire::test
