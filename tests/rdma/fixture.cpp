#include "rdma/fixture.h"

#include <algorithm>
#include <fstream>
#include <stdexcept>
#include <utility>

#include "rdma/guest.h"
#include "support/peer.h"

namespace tensorwire::test {

void RdmaTest::SetUp() {
  // In the guest, a library that finds no port has failed.
  if (Peer::replaying() || in_guest()) {
    return;
  }
  if (const std::string obstacle = route_over("verbs").obstacle(); !obstacle.empty()) {
    GTEST_SKIP() << obstacle;
  }
}

void GuestTest::SetUp() {
  if (!Peer::replaying() && !in_guest()) {
    GTEST_SKIP() << "this needs the Soft-RoCE guest's devices; a real NIC is never touched";
  }
}

RdmaPort first_port() {
  for (const RdmaPort& port : Context().rdma_ports()) {
    if (port.reason.empty()) {
      return port;
    }
  }
  throw std::runtime_error("rdma_ports() lists no usable port");
}

std::string name_of(const RdmaPort& port) { return port.device + ':' + std::to_string(port.port); }

Route route_over(std::string_view transports, MemoryKind memory, Mode mode) {
  return {{.label = transports}, {.name = "auto", .source = memory, .destination = memory}, mode};
}

Route on_devices(Route route, std::string devices) {
  route.rdma.devices = std::move(devices);
  return route;
}

Route on_one_port(const Route& route) { return on_devices(route, name_of(first_port())); }

void converse_across(std::size_t rails, const Route& route, const Script& near, const Script& far) {
  const auto once_up = [rails](const Script& script) {
    return [rails, &script](Side& side) {
      side.wait_until("every rail", [&] { return rails_up(side.pipe()) == rails; });
      side.meet();
      script(side);
    };
  };
  converse(on_devices(route, rails == 1 ? "rxe0" : "rxe0,rxe2"),
           on_devices(route, rails == 1 ? "rxe1" : "rxe1,rxe3"), once_up(near), once_up(far));
}

std::string transport_of(const Pipe& pipe) {
  for (const Path& path : pipe.paths()) {
    if (path.kind == PathKind::transport && path.active) {
      return path.name;
    }
  }
  return {};
}

std::size_t rails_up(const Pipe& pipe) {
  const Stats stats = pipe.stats();
  return static_cast<std::size_t>(std::count_if(stats.rails.begin(), stats.rails.end(),
                                                [](const RailStats& rail) { return rail.up; }));
}

RailStats find_rail(const Pipe& pipe, std::string_view port) {
  for (const RailStats& rail : pipe.stats().rails) {
    if (rail.port == port) {
      return rail;
    }
  }
  throw std::runtime_error("stats() lists no rail from " + std::string(port));
}

std::uint64_t bytes_read(const Pipe& pipe) {
  return over_rails(pipe.stats(), &RailStats::bytes_read);
}

Operation read_partly(Side& side, const Sizes& sizes, Seed seed, const CallOptions& options) {
  require(side.next().status(), "read_descriptor");
  const std::uint64_t before = bytes_read(side.pipe());
  Operation read = side.read(sizes, seed, options);
  side.wait_until("the first bytes",
                  [&] { return read->done() || bytes_read(side.pipe()) > before; });
  return read;
}

std::size_t pinned_bytes() {
  std::ifstream status("/proc/self/status");
  std::size_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmPin:" && status >> kibibytes) {
      return kibibytes * kib;
    }
  }
  throw std::runtime_error("/proc/self/status has no VmPin");
}

}  // namespace tensorwire::test
