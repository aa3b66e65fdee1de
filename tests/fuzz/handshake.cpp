// A session from its first byte, at either end, with and without a secret.
//
// An input is a byte of options, the size of the pieces in which the rest arrives, and the rest.

#include "tests/fuzz/caller.h"

namespace tensorwire::detail::testing {
namespace {

enum HandshakeOption : std::uint8_t {
  dials = 1,
  has_secret = 2,
  /// The seeds' proofs are then for another nonce, so no input can hold a good one.
  has_fresh_nonce = 4,
  knows_more_paths = 8,
  peer_never_reads = 16,
  closes_early = 32,
};

std::unique_ptr<Caller> make_greeter(unsigned options) {
  static const SecretKey key("open sesame");
  const PathMask more = mask_of(PathId::shm) | mask_of(PathId::cma);
  return std::make_unique<Caller>(
      Session::Setup{
          .name = "end",
          .connecting = (options & dials) != 0,
          .peer_timeout = std::chrono::seconds(30),
          .key = (options & has_secret) != 0 ? &key : nullptr,
          .nonce = Nonce{static_cast<std::uint8_t>(options & (dials | has_fresh_nonce))}},
      Caller::plain_paths | ((options & knows_more_paths) != 0 ? more : 0));
}

/// To a peer that has proved nothing, it may send its hello, a dialler's proof, and why it failed.
void insist_told_nothing(const Caller& end, bool dialling) {
  ByteReader output(end.sent());
  output.take(12);
  output.take(output.get<std::uint32_t>());
  while (output.left() >= sizeof(FrameHeader)) {
    const auto header = output.get<FrameHeader>();
    insist(header.type == FrameType::fail || (dialling && header.type == FrameType::proof),
           "a stranger is sent no frame");
    output.take(header.length);
  }
  insist(!end.session.connected() && end.session.peer_name().empty() && end.fast_out.bytes.empty(),
         "a stranger is not admitted");
}

void run_handshake(ByteReader input) {
  const unsigned options = input.get<std::uint8_t>();
  const std::size_t piece = 1 + input.get<std::uint8_t>();
  const std::unique_ptr<Caller> end = make_greeter(options);
  const Call& waiter = end->start(OpKind::wait_connected);
  end->write(std::array<std::size_t, 1>{3}, {}, false);
  end->read_descriptor(false);
  if ((options & peer_never_reads) != 0) {
    end->stop_reading();
  }
  if ((options & closes_early) != 0) {
    end->start(OpKind::close);
  }
  while (input.left() != 0 && !end->session.finished()) {
    end->feed(take_some(input, piece));
    end->run_callbacks();
  }
  end->hang_up();
  insist(end->session.finished(), "a hang-up ends the session");
  end->finish();
  insist(waiter.status.ok() == end->session.connected(), "only a whole handshake connects");
  if ((options & has_secret) != 0 && (options & has_fresh_nonce) != 0) {
    insist_told_nothing(*end, (options & dials) != 0);
  }
}

/// What an honest peer sends, for each kind of end.
std::vector<std::string> handshake_seeds() {
  std::vector<std::string> seeds{std::string(2, '\0') +
                                 std::string(bytes_of(LaneOpening{}).text())};
  for (unsigned options = 0; options < 2 * knows_more_paths; ++options) {
    const unsigned stale = options & ~unsigned{has_fresh_nonce};
    const std::array ends{make_greeter(stale), make_greeter(stale ^ dials)};
    for (std::size_t turn = 0; turn < 8; ++turn) {
      Caller& to = *ends[turn % 2];
      to.feed(ends[1 - turn % 2]->sent().text().substr(to.socket_in.bytes.size()));
    }
    insist(ends[0]->session.connected(), "the seeds connect");
    seeds.push_back(std::string{static_cast<char>(options), '\x40'} +
                    std::string(ends[1]->sent().text()));
  }
  return seeds;
}

}  // namespace

const Target handshake_target{"handshake", run_handshake, handshake_seeds};

}  // namespace tensorwire::detail::testing
