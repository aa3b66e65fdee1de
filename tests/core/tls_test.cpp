#include "platform/tls.h"

#include <gtest/gtest.h>

#include <numeric>

namespace tensorwire::detail {
namespace {

struct TlsPair {
  explicit TlsPair(const TlsKey& clients_key = {}) {
    EXPECT_TRUE(open_socket_pair(SOCK_STREAM, client.fd, server.fd));
    client.tls = *TlsSession::make(client.fd, true, clients_key, 3);
    server.tls = *TlsSession::make(server.fd, false, {}, 3);
    for (int round = 0; round < 3; ++round) {
      const bool client_is_done = client.tls->shake() > 0;
      shaken = server.tls->shake() > 0 && client_is_done;
    }
  }

  Connected client;
  Connected server;
  bool shaken = false;
};

TEST(Tls, CarriesBytesThroughAFullSocketAndChangesOfKey) {
  const TlsPair pair;
  ASSERT_TRUE(pair.shaken);
  std::vector<std::uint32_t> source(1 << 20);
  std::iota(source.begin(), source.end(), 0);
  std::vector<std::uint32_t> sink(source.size());
  const auto rest_of = [](std::vector<std::uint32_t>& words, std::size_t done) {
    return iovec{reinterpret_cast<char*>(words.data()) + done, 4 * words.size() - done};
  };
  std::size_t sent = 0;
  std::size_t received = 0;
  for (int turn = 0; turn < 10000 && received < 4 * sink.size(); ++turn) {
    sent += std::max<ssize_t>(pair.client.send(std::array{rest_of(source, sent)}), 0);
    received += std::max<ssize_t>(pair.server.receive(std::array{rest_of(sink, received)}), 0);
  }
  EXPECT_TRUE(sink == source);
  EXPECT_EQ(*pair.client.tls->derive_key("a"), *pair.server.tls->derive_key("a"));
  EXPECT_NE(*pair.client.tls->derive_key("a"), *pair.server.tls->derive_key("b"));
}

TEST(Tls, NeedsOneKeyAtBothEnds) { EXPECT_FALSE(TlsPair({1}).shaken); }

TEST(Tls, TellsThePeersOwnEndFromAnyOther) {
  for (const bool announced : {false, true}) {
    const TlsPair pair;
    if (announced) {
      pair.client.tls->announce_end();
    }
    ::shutdown(pair.client.fd.get(), SHUT_WR);
    char byte = 0;
    const std::array parts{iovec{&byte, 1}};
    EXPECT_EQ(pair.server.receive(parts), 0);
    EXPECT_EQ(pair.server.tls->end_was_announced(), announced);
    EXPECT_EQ(pair.server.send(parts), 1);
  }
}

}  // namespace
}  // namespace tensorwire::detail
