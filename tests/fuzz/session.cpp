// A session past its handshake: a peer's frames, among the caller's calls and the loop's turns.
//
// An input is a byte of options, and then steps. Each is a byte that picks a row of `steps`, and
// whatever operands that row takes. A new type of frame needs only a seed, since `frame` makes any.
// A new call needs a method of `Caller`, and a row.

#include "tests/fuzz/caller.h"

namespace tensorwire::detail::testing {
namespace {

enum SessionOption : std::uint8_t {
  has_fast_transport = 1,
  has_copying_channel = 2,
  /// Then small tensors too are offered and pulled.
  lacks_inline = 4,
  has_small_window = 8,
  has_features = 16,
  traces = 32,
};

/// Keeps a run short, however many large steps it has.
constexpr std::size_t max_run_bytes = std::size_t{8} << 20;

struct SessionRun {
  SessionRun(ByteReader operands, unsigned options)
      : input(operands),
        end({.window = (options & has_small_window) != 0 ? 1024 : limits::eager_allowance_bytes,
             .features = feature::all,
             .tracing = (options & traces) != 0},
            mask_of(PathId::tcp) | mask_of(PathId::stream) |
                ((options & lacks_inline) != 0 ? 0 : mask_of(PathId::inlined)) |
                ((options & has_fast_transport) != 0 ? mask_of(PathId::shm) : 0) |
                ((options & has_copying_channel) != 0 ? mask_of(PathId::cma) : 0)) {
    end.feed_hello(1, 1,
                   std::string((options & has_small_window) != 0 ? small_window : "") +
                       std::string((options & has_features) != 0 ? all_features : ""));
    end.feed_verdicts();
    insist(end.session.phase() == Phase::open, "the handshake succeeds");
  }

  std::uint8_t byte() { return input.get<std::uint8_t>(); }
  bool flag() { return byte() % 2 != 0; }
  Bytes text() { return take_some(input, byte()); }
  std::size_t size() {
    const std::size_t taken = take_size(input);
    spent += taken;
    return taken;
  }
  /// Mostly small, as the numbers of messages and handles are.
  std::uint64_t number() {
    const std::uint8_t first = byte();
    return first == 0xff ? input.get<std::uint64_t>() : first;
  }

  void send(Bytes bytes) { Caller::deliver(*wire, bytes); }
  void send(FrameHeader header, Bytes body, std::size_t filler) {
    header.length = static_cast<std::uint32_t>(body.size() + filler);
    send(bytes_of(header));
    send(body);
    send(std::string(filler, 'x'));
  }

  /// Any frame, whose length is right.
  void frame() {
    const FrameHeader header{FrameType{byte()}, PathId{byte()}, byte(), 0, number()};
    const Bytes body = text();
    send(header, body, size());
  }

  /// A message, whose header agrees with its head.
  void message() {
    FrameHeader header{.type = FrameType::message, .flags = static_cast<std::uint16_t>(byte() % 8)};
    const std::size_t tensors = byte();
    const Bytes head = text();
    header.argument = message_argument(head.size(), tensors);
    send(header, head, size());
  }

  void write() {
    const unsigned how = byte();
    std::vector<std::size_t> lengths(how % 4 == 3 ? 1 + how / 16 : how % 4);
    std::generate(lengths.begin(), lengths.end(), [&] { return size(); });
    const std::optional target = Device{DeviceType::cuda, 1};
    end.write(lengths, (how & 8) != 0 ? target : std::nullopt, (how & 4) != 0);
  }

  void read_into() {
    const std::size_t length = size();
    end.read_into(length, flag());
  }

  void expose() {
    const std::size_t length = std::max<std::size_t>(size(), 1);
    end.expose(length, flag());
  }

  void reach(OpKind kind) {
    const std::uint64_t serial = byte() % 4;
    const TokenFields token = Caller::token_of(serial, take_size(input));
    std::vector<Caller::Range> ranges(byte() % 4);
    std::generate(ranges.begin(), ranges.end(), [&] { return Caller::Range{byte(), size()}; });
    end.reach(kind, token, ranges);
  }

  /// From now on, the peer takes only this much more of what is written.
  void hold_back() {
    FakeWire& out = wire == &end.fast_in ? end.fast_out : end.socket_out;
    out.capacity = out.bytes.size() + size();
  }

  /// A second field for the credit, which overrides the first.
  static constexpr std::string_view small_window{"\2\0\x08\0\0\4\0\0\0\0\0\0", 12};
  static constexpr std::string_view all_features{"\6\0\4\0\xff\0\0\0", 8};

  ByteReader input;
  Caller end;
  /// Where the peer writes.
  FakeWire* wire = &end.socket_in;
  std::size_t spent = 0;
};

struct Step {
  /// Names it in a seed.
  char letter;
  void (*take)(SessionRun& run);
};

constexpr auto steps = std::to_array<Step>({
    // The peer.
    {'B', [](SessionRun& run) { run.send(run.text()); }},
    {'F', [](SessionRun& run) { run.frame(); }},
    {'M', [](SessionRun& run) { run.message(); }},
    {'T', [](SessionRun& run) { run.wire = run.flag() ? &run.end.fast_in : &run.end.socket_in; }},
    {'H', [](SessionRun& run) { run.hold_back(); }},
    {'X', [](SessionRun& run) { run.end.fast.break_down(); }},
    {'E', [](SessionRun& run) { run.end.socket_in.end_arrived = true; }},
    // The caller.
    {'w', [](SessionRun& run) { run.write(); }},
    {'d', [](SessionRun& run) { run.end.read_descriptor(run.flag()); }},
    {'r', [](SessionRun& run) { run.end.read(run.flag()); }},
    {'n', [](SessionRun& run) { run.read_into(); }},
    {'i', [](SessionRun& run) { run.end.discard(); }},
    {'e', [](SessionRun& run) { run.expose(); }},
    {'v', [](SessionRun& run) { run.end.revoke(run.byte() % 8); }},
    {'g', [](SessionRun& run) { run.reach(OpKind::get); }},
    {'p', [](SessionRun& run) { run.reach(OpKind::put); }},
    {'x', [](SessionRun& run) { run.end.cancel(run.byte() % 8); }},
    {'c', [](SessionRun& run) { run.end.start(OpKind::close); }},
    {'a', [](SessionRun& run) { run.end.session.abort(Code::cancelled, "it was aborted"); }},
    // The loop.
    {',', [](SessionRun& run) { run.end.turn(); }},
    {'t', [](SessionRun& run) { run.end.session.tick(); }},
    {';', [](SessionRun& run) { run.end.session.flush(); }},
    {'.', [](SessionRun& run) { run.end.settle(); }},
});

void run_session(ByteReader input) {
  const unsigned options = input.get<std::uint8_t>();
  SessionRun run(input, options);
  while (run.input.left() != 0 && run.spent < max_run_bytes) {
    steps[run.byte() % steps.size()].take(run);
    run.end.run_callbacks();
  }
  run.end.settle();
  run.end.finish();
}

/// Words are a step's letter, a byte in decimal, `qN` for N in eight bytes, and `[` and `]` around
/// bytes that their count precedes.
std::string assemble(std::string_view script) {
  std::string bytes;
  std::size_t count_at = 0;
  for (std::size_t at = 0; at < script.size();
       at = std::min(script.find(' ', at), script.size()) + 1) {
    const char* word = script.data() + at;
    const auto* step = std::find_if(steps.begin(), steps.end(),
                                    [&](const Step& one) { return one.letter == *word; });
    if (step != steps.end()) {
      bytes += static_cast<char>(step - steps.begin());
    } else if (*word == 'q') {
      bytes += bytes_of(std::strtoull(word + 1, nullptr, 10)).text();
    } else if (*word == ']') {
      bytes[count_at] = static_cast<char>(bytes.size() - count_at - 1);
    } else {
      count_at = *word == '[' ? bytes.size() : count_at;
      bytes += static_cast<char>(std::strtoul(word, nullptr, 10));
    }
  }
  return bytes;
}

std::vector<std::string> session_seeds() {
  const std::string plain = "M 0 1 [ 1 0 0 0 104 q3 0 ] 3 ";
  const std::string copied = "M 3 1 [ 0 0 0 0 q9 0 11 1 0 ] 0 ";
  // The first token of either end, for 64 bytes.
  const std::string token = "q1 q1 q2 q64 ";
  const std::string put_head = "1 [ 40 0 0 0 " + token + "q8 q9 0 ";
  const std::string put = "M 6 " + put_head + "] 9 ";
  const std::string by_stream = "F 16 0 1 0 [ " + token + "9 8 q0 ] 0 . ";
  const std::string by_copy = "F 16 0 1 0 [ " + token + "11 1 ";
  const std::string revoked = "F 17 0 0 1 0 0 ";
  const std::string released = "F 18 0 0 1 0 0 ";
  const std::string synced = "F 20 0 0 0 0 0 ";
  std::vector<std::string> seeds{
      // Messages in: plain, with every field, pulled, discarded, and rerouted.
      "8 " + plain + "d 1 r 1 " + plain + ". d 0 r 0 F 13 0 0 0 0 0 F 11 0 0 0 0 0 .",
      "0 M 2 1 [ 0 0 0 0 q4 31 1 0 119 2 16 1 0 2 q1 q2 2 2 0 0 0 2 1 0 0 0 ] 4 d 0 . r 0 .",
      "0 M 3 2 [ 0 0 0 0 q3 0 q9 0 8 9 8 q0 ] 3 d 0 r 0 . F 2 9 0 0 0 4 F 2 9 0 0 0 5 .",
      "2 " + copied + copied + "d 0 i c .",
      "2 " + copied + "d 0 r 0 . F 8 0 0 0 [ 0 0 0 0 9 8 q0 ] 0 F 2 9 0 0 0 9 .",
      "2 M 3 1 [ 0 0 0 0 q9 0 11 1 5 ] 0 d 0 r 0 . F 12 0 5 0 [ 110 111 ] 0 .",
      // Messages out: pulled, rerouted, held by credit, and cancelled.
      "4 w 1 9 . F 5 9 0 0 [ q0 q9 ] 0 . F 3 0 0 0 0 0 . c .",
      "6 w 2 9 9 . F 7 0 0 0 [ 1 0 0 0 110 ] 0 . F 6 11 0 0 0 0 F 3 0 6 0 0 0 .",
      "8 w 5 160 w 1 160 w 1 160 w 9 1 . F 4 0 0 255 q900 0 0 . x 0",
      "0 H 20 w 1 100 w 2 250 3 , x 0 H 255 ; E .",
      // Puts in: landed, stale, read-only, and revoked while pulled, copied or half arrived.
      "0 e 64 1 " + put + ". v 1 " + put + released + "F 19 0 0 0 0 0 . " + put + ". v 1",
      "0 e 64 0 " + put + ". c . v 1 v 2",
      "0 e 64 1 M 7 " + put_head + "9 8 q0 ] 0 . F 2 9 0 0 0 4 . v 1 F 2 9 0 0 0 5 " + released,
      "2 e 64 1 M 7 " + put_head + "11 1 0 ] 0 . v 1 F 8 0 0 0 [ 0 0 0 0 9 8 q0 ] 0 F 2 9 0 0 0 9",
      "0 e 64 1 B [ 1 0 6 0 62 0 0 0 53 0 0 0 1 0 0 0 40 0 0 0 " + token +
          "q8 q9 0 1 2 3 4 ] . v 1 B [ 5 6 7 8 9 ] .",
      // Gets in, revoked while their bytes leave.
      "0 e 64 0 . H 20 F 5 9 0 0 [ q0 q64 ] 0 . v 1 F 5 9 0 0 [ q1 q2 ] 0 H 255 . " + released,
      // Gets out: pulled, revoked, copied and confirmed, rerouted, and with an unknown token.
      "0 " + by_stream + "g 1 64 2 0 9 20 9 . F 2 9 0 0 0 9 " + revoked + "F 2 9 1 0 0 0 .",
      "2 " + by_copy + "5 ] 0 . g 1 64 1 0 9 . " + synced + ". g 1 64 1 0 9 . " + revoked,
      "2 " + by_copy + "0 9 8 q0 ] 0 . g 1 64 1 0 9 . F 2 9 0 0 0 9 . g 2 64 0 . " + synced,
      // Puts out: with a write behind, pulled, refused, and cancelled.
      "0 " + by_stream + "p 1 64 2 0 9 20 9 w 1 9 . F 3 0 0 0 0 0 . p 1 64 1 0 9 . x 0",
      "4 " + by_stream + "p 1 64 1 0 9 . F 5 9 0 0 [ q0 q9 ] 0 . " + revoked + "F 3 0 16 0 0 0 c .",
      // Reads that know their buffers: posted, at once, and misfitting.
      "48 n 3 0 " + plain + ". " + plain + "n 4 1 n 3 1 .",
      // Withdrawn by the peer: unasked, given, and under way; and given up here.
      "18 " + copied + ". F 21 0 0 0 0 0 " + copied + "d 0 . F 21 0 0 1 0 0 . r 0 .",
      "48 M 3 1 [ 0 0 0 0 q9 0 9 8 q0 ] 0 n 9 0 . F 2 9 0 0 0 4 . t F 21 0 0 0 0 0 F 2 9 1 0 0 0 .",
      "16 M 3 1 [ 0 0 0 0 q9 0 9 8 q0 ] 0 n 9 0 . F 2 9 0 0 0 4 . x 0 F 2 9 0 0 0 5 .",
      // Withdrawn here: unfetched, reported on, and with no word from the peer.
      "20 w 1 9 . F 22 0 0 0 [ q4 ] 0 . t x 0 F 5 9 0 0 [ q0 q9 ] 0 . F 3 0 6 0 0 0 . c .",
      "22 w 1 9 . x 0 x 0 F 7 0 0 0 [ 0 0 0 0 ] 0 F 22 9 1 5 0 0 F 3 0 0 0 0 0 .",
      // Onto a fast transport, and back to the socket.
      "1 F 9 2 0 0 0 0 w 1 9 T 1 " + plain + ". X . T 0 F 10 2 0 20 0 0 " + plain + ". d 0 r 0",
  };
  std::transform(seeds.begin(), seeds.end(), seeds.begin(), assemble);
  return seeds;
}

}  // namespace

const Target session_target{"session", run_session, session_seeds};

}  // namespace tensorwire::detail::testing
