// Makes every C++ call of this release, and names every field. It must keep building and passing as
// it is. It needs two GPUs, which the stand-in driver gives, and no TENSORWIRE_ variable.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <iostream>
#include <optional>
#include <stop_token>
#include <vector>

#include "../expect.h"

namespace released {
namespace {

using namespace tensorwire;
using namespace std::chrono_literals;

constexpr Device cpu{.type = DeviceType::cpu, .index = 0};
constexpr Device gpu{.type = DeviceType::cuda, .index = 0};

struct Ends {
  explicit Ends(ContextOptions options = {}) : near_context(std::move(options)) {
    const Listener listener = VALUE_OF(far_context.listen("127.0.0.1:0"));
    near = near_context.connect(listener.address());
    EXPECT_OK(near.wait_connected());
    far = VALUE_OF(listener.accept());
  }

  Context near_context;
  Context far_context;
  Pipe near;
  Pipe far;
};

template <typename Named>
Named find(const std::vector<Named>& all, std::string_view name) {
  const auto found = std::ranges::find(all, name, &Named::name);
  EXPECT(found != all.end());
  return *found;
}

void codes_keep_their_numbers_and_names() {
  const std::vector<std::pair<Code, std::string_view>> codes = {
      {Code::ok, "ok"},
      {Code::closed, "closed"},
      {Code::peer_lost, "peer_lost"},
      {Code::unreachable, "unreachable"},
      {Code::timed_out, "timed_out"},
      {Code::cancelled, "cancelled"},
      {Code::discarded, "discarded"},
      {Code::invalid_argument, "invalid_argument"},
      {Code::invalid_device, "invalid_device"},
      {Code::device_error, "device_error"},
      {Code::protocol_error, "protocol_error"},
      {Code::incompatible_version, "incompatible_version"},
      {Code::unauthenticated, "unauthenticated"},
      {Code::resource_exhausted, "resource_exhausted"},
      {Code::address_in_use, "address_in_use"},
      {Code::callback_failed, "callback_failed"},
      {Code::revoked, "revoked"}};
  for (std::size_t number = 0; number < codes.size(); ++number) {
    const auto [code, name] = codes[number];
    EXPECT(static_cast<std::size_t>(code) == number && to_string(code) == name);
  }
}

void statuses_and_results() {
  const Status fine;
  EXPECT(fine.ok() && fine && fine.code() == Code::ok && fine.message().empty());
  const Status error(Code::closed, "why");
  EXPECT(!error.ok() && !error && error.code() == Code::closed && error.message() == "why");

  Result<std::string> text(std::string("text"));
  const Result<std::string>& fixed = text;
  EXPECT(text.ok() && text && text.status().ok());
  EXPECT(*text == *fixed && text->size() == 4 && fixed->size() == 4);
  EXPECT(*Result<int>(7) == 7);
  const Result<int> failed(error);
  EXPECT(!failed.ok() && failed.status().code() == Code::closed);

  EXPECT(escape("a\\\x1b") == R"(a\\\x1b)");
  EXPECT(std::ranges::count(version(), '.') == 2);
}

void devices_and_dtypes() {
  EXPECT(Device{} == cpu && cpu != gpu && to_string(cpu) == "cpu" && to_string(gpu) == "cuda:0");
  EXPECT(static_cast<int>(cpu.type) == 1 && static_cast<int>(gpu.type) == 2);
  const auto are = [](std::uint8_t code, std::uint8_t bits, std::initializer_list<DType> doubling) {
    for (const DType type : doubling) {
      EXPECT(type == DType{.code = code, .bits = bits, .lanes = 1});
      bits = static_cast<std::uint8_t>(2 * bits);
    }
  };
  are(0, 8, {dtypes::int8, dtypes::int16, dtypes::int32, dtypes::int64});
  are(1, 8, {dtypes::uint8, dtypes::uint16, dtypes::uint32, dtypes::uint64});
  are(2, 16, {dtypes::float16, dtypes::float32, dtypes::float64});
  are(4, 16, {dtypes::bfloat16});
  are(5, 64, {dtypes::complex64, dtypes::complex128});
  are(6, 8, {dtypes::boolean});
  are(10, 8, {dtypes::float8_e4m3fn});
  are(12, 8, {dtypes::float8_e5m2});
}

// A limit may rise. The three that are tuning may also fall.
static_assert(limits::max_tensors >= 1U << 20U && limits::max_pieces >= 1U << 20U);
static_assert(limits::max_metadata_bytes >= 16U << 20U);
static_assert(limits::max_descriptor_bytes >= 64U << 20U);
static_assert(limits::max_name_bytes >= 4096 && limits::max_dimensions >= 64);
static_assert(limits::max_exposures >= 16384);
static_assert(limits::max_inline_tensor_bytes <= limits::max_inline_message_bytes);
static_assert(limits::eager_allowance_bytes > 0);

void bytes_deadlines_and_callbacks() {
  const std::string text = "text";
  const Bytes bytes = text;
  EXPECT(bytes.size() == 4 && !bytes.empty() && bytes.text() == Bytes("text").text());
  EXPECT(bytes.begin() == bytes.data() && bytes.end() == bytes.data() + 4);
  EXPECT(Bytes().empty() && Bytes(text.data(), 2).text() == "te");

  const Deadline::Clock::time_point now = Deadline::Clock::now();
  EXPECT(Deadline().never() && !Deadline(1s).never());
  EXPECT(Deadline(now).time() == now && Deadline(1s).time() >= now + 1s);

  static_assert(Callback<int>::inline_size >= 56);
  int given = 0;
  Callback<int> first = [&given, owned = std::make_unique<int>(1)](int n) { given = n + *owned; };
  Callback<int> second(std::move(first));
  first = std::move(second);
  first(6);
  EXPECT(given == 7 && first && !Callback<int>() && !Callback<int>(nullptr));
}

void contexts_take_every_option() {
  std::atomic<int> lines = 0;
  const LogSink sink = [&lines](LogLevel level, std::string_view line) {
    lines += level == LogLevel::info && !line.empty() ? 1 : 0;
  };
  static_assert(LogLevel::debug < LogLevel::info && LogLevel::info < LogLevel::warning &&
                LogLevel::warning < LogLevel::error && LogLevel::error < LogLevel::off);
  Context made(
      ContextOptions{.name = "near",
                     .mode = Mode::thread,
                     .transports = "tcp",
                     .channels = "inline,lanes",
                     .log_level = LogLevel::debug,
                     .log_sink = sink,
                     .rdma = RdmaOptions{.devices = "auto", .gid_index = 1, .traffic_class = 104},
                     .secret = "a word",
                     .peer_timeout = 40s,
                     .lanes = 2});
  Context moved(std::move(made));
  Context context;
  context = std::move(moved);
  EXPECT_OK(context.status());
  const Path tcp = find(context.paths(), "tcp");
  const Path cma = find(context.paths(), "cma");
  EXPECT(tcp.kind == PathKind::transport && tcp.active);
  EXPECT(cma.kind == PathKind::channel && !cma.active && !cma.reason.empty());

  Context far({.secret = "a word"});
  const Listener listener = VALUE_OF(far.listen("127.0.0.1:0"));
  const Pipe pipe = context.connect(listener.address(), CallOptions{.deadline = 60s, .stop = {}});
  EXPECT(VALUE_OF(listener.accept(patiently())).peer_name() == "near");
  EXPECT_CODE(unauthenticated, Context().connect(listener.address()).wait_connected());
  context.close();
  EXPECT(lines > 0);

  EXPECT_CODE(invalid_argument, Context({.transports = "pigeon"}).status());
}

void hosts_list_their_devices() {
  const Context context;
  const std::vector<Gpu> gpus = VALUE_OF(context.gpus());
  const Gpu& first = gpus.at(0);
  EXPECT(first.device == gpu && !first.name.empty() && first.uuid != gpus.at(1).uuid);
  EXPECT(first.memory_bytes > 0 && first.gpudirect == gpus[1].gpudirect);
  for (const RdmaPort& port : context.rdma_ports()) {
    EXPECT(!port.device.empty() && port.port > 0);
  }
}

// Only a NIC fills these in, so this checks their order and types.
void rdma_fields() {
  const RdmaPort port{.device = "mlx5_0",
                      .port = 1,
                      .link_layer = "Ethernet",
                      .state = "active",
                      .gbit_per_s = 2.5,
                      .numa_node = -1,
                      .gid_index = -1,
                      .gid = "::1",
                      .gid_type = "RoCE v2",
                      .reason = ""};
  constexpr std::uint64_t most = UINT64_MAX;
  const RailStats rail{.port = "mlx5_0:1",
                       .peer_port = "mlx5_1:1",
                       .method = "gid",
                       .up = true,
                       .failures = most,
                       .frame_bytes_sent = most,
                       .frame_bytes_received = most,
                       .bytes_read = most,
                       .reads = most,
                       .sends = most,
                       .signalled_sends = most,
                       .doorbells = most,
                       .completions = most,
                       .registrations = most};
  EXPECT(rail.port.starts_with(port.device));
}

void the_caller_polls() {
  Ends ends({.mode = Mode::poll});
  bool written = false;
  ends.near.write({}, [&written](const Status& status) { written = status.ok(); });
  EXPECT(!written && VALUE_OF(ends.near_context.poll(60s)) == 1 && written);
  EXPECT(VALUE_OF(ends.near_context.poll()) == 0);
  EXPECT_CODE(invalid_argument, ends.far_context.poll().status());
}

void listeners() {
  Context context({.name = "both"});
  const Listener listener = VALUE_OF(context.listen("127.0.0.1:0"));
  EXPECT(listener && !Listener() && listener.addresses() == std::vector{listener.address()});
  EXPECT_CODE(address_in_use, context.listen(listener.address()).status());

  Outcome<Result<Pipe>> accepted;
  Outcome connected;
  listener.accept(accepted.callback(), patiently());
  const Pipe pipe = context.connect(listener.address());
  pipe.wait_connected(connected.callback(), patiently());
  EXPECT_OK(connected.wait());
  EXPECT_OK(pipe.wait_connected(patiently()));
  EXPECT(pipe && !Pipe() && VALUE_OF(accepted.wait()));
  EXPECT(pipe.peer_name() == "both" && pipe.peer_address() == listener.address());

  listener.close();
  EXPECT_CODE(closed, listener.accept().status());
}

void messages() {
  const Ends ends;
  const std::array<float, 6> values = {1, 2, 3, 4, 5, 6};
  const std::array<std::int64_t, 2> extents = {2, 3};
  const Tensor tensor{.data = values.data(),
                      .length = sizeof values,
                      .name = "bias",
                      .dtype = dtypes::float32,
                      .shape = Shape(extents),
                      .device = cpu,
                      .stream = nullptr,
                      .target = cpu};
  const Message message{.metadata = "step 7", .tensors = {&tensor, 1}};
  Outcome written;
  ends.near.write(message, written.callback(), patiently());
  EXPECT_OK(ends.near.write(message, patiently()));
  EXPECT_OK(written.wait());

  Descriptor descriptor;
  descriptor = VALUE_OF(ends.far.read_descriptor(patiently()));
  const std::array<Descriptor, 1> copy = {descriptor};
  const TensorInfo& info = copy[0].tensors().front();
  EXPECT(descriptor.metadata().text() == "step 7" && descriptor.tensors().size() == 1);
  EXPECT(info.length == sizeof values && info.name == "bias" && info.dtype == dtypes::float32);
  EXPECT(std::ranges::equal(*info.shape, extents) && info.source == cpu && info.target == cpu);
  std::array<float, 6> arrived{};
  const Buffer buffer{
      .data = arrived.data(), .length = sizeof arrived, .device = cpu, .stream = nullptr};
  EXPECT_CODE(invalid_argument, ends.far.read({}));
  EXPECT_OK(ends.far.read({&buffer, 1}, patiently()));
  EXPECT(std::exchange(arrived, {}) == values);

  Outcome<Result<Descriptor>> described;
  Outcome filled;
  ends.far.read_descriptor(described.callback(), patiently());
  EXPECT(VALUE_OF(described.wait()).metadata().text() == "step 7");
  ends.far.read({&buffer, 1}, filled.callback(), patiently());
  EXPECT_OK(filled.wait());
  EXPECT(arrived == values);

  const Stats sent = ends.near.stats();
  const Stats received = ends.far.stats();
  EXPECT(sent.messages_sent == 2 && received.messages_received == 2 && sent.rails.empty());
  EXPECT(sent.queued_messages + sent.queued_bytes + sent.fallbacks + sent.errors == 0);
  const ChannelStats channel = find(sent.channels, "inline");
  EXPECT(channel.bytes_sent == 2 * sizeof values && channel.bytes_received == 0);
  EXPECT(find(ends.near.paths(), "shm").active);
}

void discarding_deadlines_and_stops() {
  const Ends ends;
  std::stop_source source;
  Outcome<Result<Descriptor>> stopped;
  ends.far.read_descriptor(stopped.callback(), {.stop = source.get_token()});
  source.request_stop();
  EXPECT_CODE(cancelled, stopped.wait().status());
  EXPECT_CODE(timed_out, ends.far.read_descriptor({.deadline = 1ms}).status());

  for (const char* text : {"first", "second", "third"}) {
    ends.near.write({.metadata = text}, nullptr);
  }
  EXPECT_OK(ends.far.read_descriptor().status());
  EXPECT_OK(ends.far.discard());
  EXPECT_OK(ends.far.read_descriptor().status());
  Outcome dropped;
  ends.far.discard(dropped.callback());
  EXPECT_OK(dropped.wait());
  EXPECT(VALUE_OF(ends.far.read_descriptor()).metadata().text() == "third");
}

void device_maps() {
  Ends ends;
  const Device other{DeviceType::cuda, 1};
  const DeviceMapping astray{.source = gpu, .target = {DeviceType::cuda, 99}};
  EXPECT_CODE(invalid_device, ends.near.set_device_map({&astray, 1}, patiently()));
  const DeviceMapping mapping{.source = gpu, .target = other};
  Outcome mapped;
  ends.near.set_device_map({&mapping, 1}, mapped.callback(), patiently());
  EXPECT_OK(mapped.wait());

  const Region region = VALUE_OF(ends.near_context.allocate(64, RegionOptions{.device = gpu}));
  const Tensor tensor{.data = region.data(), .length = region.size(), .device = region.device()};
  Outcome written;
  ends.near.write({.tensors = {&tensor, 1}}, written.callback());
  const Descriptor descriptor = VALUE_OF(ends.far.read_descriptor());
  EXPECT(descriptor.tensors()[0].source == gpu && descriptor.tensors()[0].target == other);
  std::vector<char> bytes(64, 'x');
  const Buffer buffer{.data = bytes.data(), .length = bytes.size()};
  EXPECT_OK(ends.far.read({&buffer, 1}));
  EXPECT_OK(written.wait());
  EXPECT(bytes == std::vector<char>(64));
}

void host_memory() {
  const std::shared_ptr<std::byte> block = VALUE_OF(allocate_host_memory(100));
  EXPECT(block != nullptr && reinterpret_cast<std::uintptr_t>(block.get()) % 64 == 0);
  EXPECT(set_host_pool_limit(set_host_pool_limit(12345)) == 12345);
}

void exposures() {
  Ends ends;
  std::string owned = "..abcd..";
  const Region region =
      VALUE_OF(ends.far_context.register_memory(owned.data(), owned.size(), {.device = cpu}));
  EXPECT(region && !Region() && region.size() == 8 && region.device() == cpu);
  const ExposureToken made =
      VALUE_OF(ends.far.expose(region, ExposeOptions{.offset = 2, .length = 4, .writable = true}));
  const ExposureToken token = VALUE_OF(ExposureToken::parse(made.bytes()));
  EXPECT(token == made && token != ExposureToken() && token.length() == 4);
  EXPECT(token.bytes().size() == ExposureToken::encoded_size && ExposureToken::encoded_size == 32);
  EXPECT_OK(ends.far.write({.metadata = made.bytes()}));
  EXPECT_OK(ends.near.read_descriptor().status());

  std::string got = "??";
  const GetPiece from{
      .offset = 1, .data = got.data(), .length = 2, .device = cpu, .stream = nullptr};
  PutPiece to{.offset = 2, .data = "XY", .length = 2, .device = cpu, .stream = nullptr};
  EXPECT_OK(ends.near.get(token, {&from, 1}, patiently()));
  EXPECT_OK(ends.near.put(token, {&to, 1}, patiently()));
  EXPECT(got == "bc" && owned == "..abXY..");
  Outcome put;
  Outcome fetched;
  to.offset = 0;
  ends.near.put(token, {&to, 1}, put.callback(), patiently());
  EXPECT_OK(put.wait());
  ends.near.get(token, {&from, 1}, fetched.callback(), patiently());
  EXPECT_OK(fetched.wait());
  EXPECT(got == "YX");

  Outcome taken_back;
  ends.far.revoke(made, taken_back.callback(), patiently());
  EXPECT_OK(taken_back.wait());
  EXPECT_OK(ends.far.revoke(made, patiently()));
  EXPECT_CODE(revoked, ends.near.get(token, {&from, 1}));
}

void endings() {
  const Ends closing;
  EXPECT_OK(closing.near.write({.metadata = "last"}));
  Outcome closed;
  closing.near.close(closed.callback(), patiently());
  EXPECT(VALUE_OF(closing.far.read_descriptor()).metadata().text() == "last");
  EXPECT_OK(closing.far.read({}));
  EXPECT_CODE(closed, closing.far.read_descriptor().status());
  EXPECT_OK(closing.far.close(patiently()));
  EXPECT_OK(closed.wait());

  const Ends aborting;
  aborting.near.abort();
  EXPECT_CODE(peer_lost, aborting.far.read_descriptor().status());
}

}  // namespace
}  // namespace released

int main() {
  using namespace released;
  try {
    for (const auto check :
         {codes_keep_their_numbers_and_names, statuses_and_results, devices_and_dtypes,
          bytes_deadlines_and_callbacks, contexts_take_every_option, hosts_list_their_devices,
          rdma_fields, the_caller_polls, listeners, messages, discarding_deadlines_and_stops,
          device_maps, host_memory, exposures, endings}) {
      check();
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
