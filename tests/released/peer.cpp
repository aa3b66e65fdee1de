// One end of a conversation that checks every byte and outcome. It is built against each release
// and against today's library, so it uses only the API of the oldest release.
//
//   peer listen|connect ADDRESS cpu|cuda STEP...
//
// Both ends are given the same steps, and go through them on two pipes, leading on one and
// following on the other. The library's variables choose the paths, and it prints which ones
// carried the bytes.

#include <algorithm>
#include <array>
#include <cstdint>
#include <iostream>
#include <map>
#include <numeric>
#include <stop_token>
#include <string_view>
#include <vector>

#include "expect.h"

namespace released {
namespace {

using namespace tensorwire;

// Past the inline limit, and no multiple of a page or of the number of lanes.
constexpr std::size_t large_words = 80'003;
constexpr std::size_t large_bytes = large_words * sizeof(std::uint32_t);

// No word repeats, within a pattern or between two of them.
std::vector<std::uint32_t> pattern(std::uint32_t seed, std::size_t count = large_words) {
  std::vector<std::uint32_t> words(count);
  std::iota(words.begin(), words.end(), seed << 20U);
  return words;
}

// A region that holds a pattern. It is filled and read through a pipe within this process, so that
// one on a GPU takes no CUDA call.
class Block {
 public:
  Block(Context& context, Device device)
      : region_(VALUE_OF(context.allocate(large_bytes, {.device = device}))) {
    const Listener listener = VALUE_OF(own_context_.listen("127.0.0.1:0"));
    in_ = own_context_.connect(listener.address());
    out_ = VALUE_OF(listener.accept(patiently()));
  }

  [[nodiscard]] const Region& region() const { return region_; }
  [[nodiscard]] Tensor tensor() const {
    return {.data = region_.data(), .length = large_bytes, .device = region_.device()};
  }
  [[nodiscard]] Buffer buffer() const {
    return {.data = region_.data(), .length = large_bytes, .device = region_.device()};
  }

  void fill(std::uint32_t seed) const {
    const std::vector<std::uint32_t> words = pattern(seed);
    copy({.data = words.data(), .length = large_bytes}, buffer());
  }

  [[nodiscard]] bool holds(std::uint32_t seed) const {
    std::vector<std::uint32_t> words(large_words);
    copy(tensor(), {.data = words.data(), .length = large_bytes});
    return words == pattern(seed);
  }

 private:
  void copy(const Tensor& from, const Buffer& to) const {
    Outcome written;
    in_.write({.tensors = {&from, 1}}, written.callback(), patiently());
    EXPECT_OK(out_.read_descriptor(patiently()).status());
    EXPECT_OK(out_.read({&to, 1}, patiently()));
    EXPECT_OK(written.wait());
  }

  Region region_;
  Context own_context_{{.transports = "shm", .channels = "auto"}};
  Pipe in_;
  Pipe out_;
};

class Conversation {
 public:
  Conversation(Pipe pipe, const Block& block, bool leads)
      : pipe_(std::move(pipe)), block_(block), leads_(leads) {
    EXPECT_OK(pipe_.wait_connected(patiently()));
  }

  void take_step(std::string_view name) {
    using Part = void (Conversation::*)();
    using C = Conversation;
    static const std::map<std::string_view, std::pair<Part, Part>> steps = {
        {"describe", {&C::write_every_field, &C::read_every_field}},
        {"flood", {&C::write_past_the_credit, &C::read_past_the_credit}},
        {"fetch", {&C::write_large, &C::read_large}},
        {"expose", {&C::expose_and_revoke, &C::get_and_put}},
        {"idle", {&C::stay_silent, &C::outwait_the_peer_timeout}},
        {"close", {&C::close_behind_a_write, &C::read_to_the_end}},
        {"stop-write", {&C::stop_a_write, &C::lose_the_message}},
        {"stop-read", {&C::stop_a_read, &C::write_to_one_who_stops}},
        {"abort", {&C::abort, &C::lose_the_peer}}};
    const auto [lead, follow] = steps.at(name);
    (this->*(leads_ ? lead : follow))();
  }

 private:
  static constexpr std::array<std::int64_t, 2> shape = {2, 3};
  static constexpr std::size_t flood_words = std::size_t{16} << 10;
  // Of 64 KiB each, these are twice the credit that a writer starts with.
  static constexpr std::uint32_t flood_messages = 128;

  // Each field also comes without the others, so that no two of their bits could change places.
  static std::vector<Tensor> described_tensors(const void* data) {
    return {{data, 24, "bias", dtypes::uint32, shape, {}, nullptr, Device{}},
            {.data = data, .length = 24, .name = "bias"},
            {.data = data, .length = 24, .dtype = dtypes::uint32},
            {.data = data, .length = 24, .dtype = dtypes::uint32, .shape = shape},
            {.data = data, .length = 24, .target = Device{}},
            {.data = data, .length = 24}};
  }

  void write_every_field() {
    const std::vector<std::uint32_t> words = pattern(1, 6);
    const std::vector<Tensor> tensors = described_tensors(words.data());
    EXPECT_OK(pipe_.write({.metadata = "step 7", .tensors = tensors}, patiently()));
    const Tensor astray{.data = words.data(), .length = 24, .target = Device{DeviceType::cuda, 99}};
    EXPECT_CODE(invalid_device, pipe_.write({.tensors = {&astray, 1}}, patiently()));
  }

  void read_every_field() {
    const std::vector<Tensor> sent = described_tensors(nullptr);
    const Descriptor descriptor = VALUE_OF(pipe_.read_descriptor(patiently()));
    EXPECT(descriptor.metadata().text() == "step 7" && descriptor.tensors().size() == sent.size());
    std::vector<std::vector<std::uint32_t>> arrived(sent.size(), std::vector<std::uint32_t>(6));
    std::vector<Buffer> buffers;
    for (std::size_t i = 0; i < sent.size(); ++i) {
      const TensorInfo& info = descriptor.tensors()[i];
      EXPECT(info.length == 24 && info.name == sent[i].name && info.dtype == sent[i].dtype);
      EXPECT(std::ranges::equal(info.shape.value_or(Shape{}), sent[i].shape.value_or(Shape{})));
      EXPECT(info.source == Device{} && info.target == sent[i].target);
      buffers.push_back({.data = arrived[i].data(), .length = 24});
    }
    EXPECT_OK(pipe_.read(buffers, patiently()));
    EXPECT(arrived == std::vector(sent.size(), pattern(1, 6)));
  }

  void write_past_the_credit() {
    for (std::uint32_t number = 0; number < flood_messages; ++number) {
      const std::vector<std::uint32_t> words = pattern(number, flood_words);
      const Tensor tensor{.data = words.data(), .length = words.size() * sizeof words[0]};
      EXPECT_OK(pipe_.write({.tensors = {&tensor, 1}}, patiently()));
    }
  }

  void read_past_the_credit() {
    const Stats before = pipe_.stats();
    std::vector<std::uint32_t> words(flood_words);
    const Buffer buffer{.data = words.data(), .length = words.size() * sizeof words[0]};
    for (std::uint32_t number = 0; number < flood_messages; ++number) {
      EXPECT_OK(pipe_.read_descriptor(patiently()).status());
      EXPECT_OK(pipe_.read({&buffer, 1}, patiently()));
      EXPECT(words == pattern(number, flood_words));
    }
    report("flood", before);
  }

  void write_large() {
    block_.fill(2);
    Tensor tensor = block_.tensor();
    tensor.target = tensor.device;
    EXPECT_CODE(discarded, pipe_.write({.tensors = {&tensor, 1}}, patiently()));
    EXPECT_OK(pipe_.write({.tensors = {&tensor, 1}}, patiently()));
  }

  void read_large() {
    const Descriptor unwanted = VALUE_OF(pipe_.read_descriptor(patiently()));
    const TensorInfo& info = unwanted.tensors().front();
    EXPECT(info.source == block_.region().device() && info.target == info.source);
    EXPECT_OK(pipe_.discard());
    const Stats before = pipe_.stats();
    read_block(2);
    report("message", before);
  }

  void expose_and_revoke() {
    block_.fill(3);
    const ExposureToken token = VALUE_OF(pipe_.expose(block_.region(), {.writable = true}));
    tell(token.bytes());
    EXPECT(hear() == "has put" && block_.holds(4));
    EXPECT_OK(pipe_.revoke(token, patiently()));
    tell("has revoked");
    EXPECT(hear() == "was refused" && block_.holds(4));
  }

  void get_and_put() {
    const ExposureToken token = VALUE_OF(ExposureToken::parse(hear()));
    EXPECT(token.length() == large_bytes);
    // In two pieces, the later first, so that the offsets cross too.
    constexpr std::size_t cut = 4100;
    std::byte* const data = block_.region().data();
    const Device device = block_.region().device();
    const std::array<GetPiece, 2> gets = {
        {{cut, data + cut, large_bytes - cut, device}, {0, data, cut, device}}};
    const std::array<PutPiece, 2> puts = {
        {{cut, data + cut, large_bytes - cut, device}, {0, data, cut, device}}};

    Stats before = pipe_.stats();
    EXPECT_OK(pipe_.get(token, gets, patiently()));
    EXPECT(block_.holds(3));
    report("get", before);

    block_.fill(4);
    before = pipe_.stats();
    EXPECT_OK(pipe_.put(token, puts, patiently()));
    report("put", before);
    tell("has put");

    EXPECT(hear() == "has revoked");
    block_.fill(5);
    EXPECT_CODE(revoked, pipe_.put(token, puts, patiently()));
    EXPECT_CODE(revoked, pipe_.get(token, gets, patiently()));
    tell("was refused");
  }

  void stay_silent() { EXPECT(hear() == "still here"); }

  // Under TENSORWIRE_PEER_TIMEOUT=1, only heartbeats keep the pipe up until this deadline.
  void outwait_the_peer_timeout() {
    EXPECT_CODE(timed_out,
                pipe_.read_descriptor({.deadline = std::chrono::milliseconds(1500)}).status());
    tell("still here");
  }

  void close_behind_a_write() {
    block_.fill(6);
    const Tensor tensor = block_.tensor();
    Outcome written;
    pipe_.write({.tensors = {&tensor, 1}}, written.callback(), patiently());
    EXPECT_OK(pipe_.close(patiently()));
    EXPECT_OK(written.wait());
  }

  void read_to_the_end() {
    read_block(6);
    EXPECT_CODE(closed, pipe_.read_descriptor(patiently()).status());
    EXPECT_OK(pipe_.close(patiently()));
  }

  void abort() {
    EXPECT(hear() == "waiting");
    pipe_.abort();
  }

  void lose_the_peer() {
    tell("waiting");
    EXPECT_CODE(peer_lost, pipe_.read_descriptor(patiently()).status());
  }

  // A release cannot withdraw a write, nor hear that one was.
  void stop_a_write() {
    block_.fill(7);
    const Tensor tensor = block_.tensor();
    std::stop_source stop;
    Outcome written;
    pipe_.write({.tensors = {&tensor, 1}}, written.callback(), {.stop = stop.get_token()});
    EXPECT(hear() == "has the descriptor");
    stop.request_stop();
    EXPECT_CODE(cancelled, written.wait());
    EXPECT(!pipe_.write({.metadata = "too late"}, patiently()));
  }

  void lose_the_message() {
    const Buffer buffer = block_.buffer();
    EXPECT_OK(pipe_.read_descriptor(patiently()).status());
    tell("has the descriptor");
    EXPECT_CODE(peer_lost, pipe_.read_descriptor(patiently()).status());
    EXPECT_CODE(peer_lost, pipe_.read({&buffer, 1}, patiently()));
  }

  // The stop request races with the read. Either the pipe is lost, or the next message is whole.
  void stop_a_read() {
    const Buffer buffer = block_.buffer();
    std::stop_source stop;
    Outcome read;
    EXPECT_OK(pipe_.read_descriptor(patiently()).status());
    pipe_.read({&buffer, 1}, read.callback(), {.stop = stop.get_token()});
    // This gives the loop a turn, so that the read has begun.
    EXPECT_OK(pipe_.wait_connected(patiently()));
    stop.request_stop();
    const Code code = read.wait().code();
    EXPECT(code == Code::cancelled || (code == Code::ok && block_.holds(8)));
    static_cast<void>(pipe_.discard());
    if (const Status next = pipe_.read_descriptor(patiently()).status()) {
      EXPECT_OK(pipe_.read({&buffer, 1}, patiently()));
      EXPECT(block_.holds(9));
    } else {
      EXPECT(next.code() == Code::peer_lost || next.code() == Code::cancelled);
    }
  }

  void write_to_one_who_stops() {
    const Tensor tensor = block_.tensor();
    for (const std::uint32_t seed : {8, 9}) {
      block_.fill(seed);
      const Code code = pipe_.write({.tensors = {&tensor, 1}}, patiently()).code();
      EXPECT(code == Code::ok || code == Code::discarded || code == Code::peer_lost);
    }
    static_cast<void>(pipe_.close(patiently()));
  }

  void read_block(std::uint32_t seed) {
    const Buffer buffer = block_.buffer();
    EXPECT_OK(pipe_.read_descriptor(patiently()).status());
    EXPECT_OK(pipe_.read({&buffer, 1}, patiently()));
    EXPECT(block_.holds(seed));
  }

  void tell(Bytes news) { EXPECT_OK(pipe_.write({.metadata = news}, patiently())); }

  std::string hear() {
    const Descriptor descriptor = VALUE_OF(pipe_.read_descriptor(patiently()));
    EXPECT_OK(pipe_.read({}, patiently()));
    return std::string(descriptor.metadata().text());
  }

  // Prints a line such as "get over tcp by lanes": the channel that has carried the most since
  // then.
  void report(std::string_view what, const Stats& before) const {
    const Stats now = pipe_.stats();
    EXPECT(now.fallbacks == 0);
    std::map<std::uint64_t, std::string> channels;
    for (std::size_t i = 0; i < now.channels.size(); ++i) {
      const ChannelStats& was = before.channels.at(i);
      const ChannelStats& is = now.channels[i];
      channels[is.bytes_sent + is.bytes_received - was.bytes_sent - was.bytes_received] = is.name;
    }
    EXPECT(channels.rbegin()->first > large_bytes / 2);
    for (const Path& path : pipe_.paths()) {
      if (path.kind == PathKind::transport && path.active) {
        std::cout << what << " over " << path.name << " by " << channels.rbegin()->second << '\n';
      }
    }
  }

  Pipe pipe_;
  const Block& block_;
  bool leads_;
};

void converse(const std::vector<std::string>& words) {
  const bool listens = words.at(1) == "listen";
  Context context;
  const Block block(context, words.at(3) == "cuda" ? Device{DeviceType::cuda, 0} : Device{});
  Listener listener;
  if (listens) {
    listener = VALUE_OF(context.listen(words[2]));
    std::cout << "listening on " << listener.address() << std::endl;
  }
  for (const bool leads : {listens, !listens}) {
    Conversation conversation(
        listens ? VALUE_OF(listener.accept(patiently())) : context.connect(words[2]), block, leads);
    for (std::size_t i = 4; i < words.size(); ++i) {
      conversation.take_step(words[i]);
    }
  }
}

}  // namespace
}  // namespace released

int main(int argc, char** argv) {
  try {
    released::converse({argv, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "peer: " << error.what() << '\n';
    return 1;
  }
}
