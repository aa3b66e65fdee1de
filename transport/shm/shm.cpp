#include "transport/shm/shm.h"

#include <sys/mman.h>
#include <unistd.h>

#include "transport/shared/local_peer.h"
#include "transport/shm/ring.h"
#include "transport/shm/tuner.h"

namespace tensorwire::detail {
namespace {

struct Preface {
  /// The dialling end writes to the first.
  std::array<RingControl, 2> controls;
  /// Shows the other end that it has mapped the right memory.
  Token proof;
};

constexpr std::size_t preface_bytes = 4096;
constexpr std::size_t memory_bytes = preface_bytes + 2 * ring_bytes;
static_assert(sizeof(Preface) <= preface_bytes);

struct WritingWay {
  CopyStyle style;
  bool long_laps;
};
/// Between cores that share a cache, one of the first three wins. Between others, taking each line
/// back from the reader costs more than writing it to memory, and the last is several times as
/// fast.
constexpr std::array<WritingWay, 4> writing_ways{{{CopyStyle::vector, false},
                                                  {CopyStyle::vector, true},
                                                  {CopyStyle::library, false},
                                                  {CopyStyle::streaming, false}}};
constexpr std::array reading_styles{CopyStyle::vector, CopyStyle::library};
/// Reading the clock costs under 3% of a copy this long.
constexpr std::size_t min_timed_bytes = std::size_t{16} << 10;
/// After this long without a packet, the pages past a short lap are given back.
constexpr Duration rest_time = std::chrono::milliseconds(500);

constexpr std::size_t most_page_bytes = std::size_t{64} << 10;

class Shm final : public TransportPath, private Transport {
 public:
  explicit Shm(PathHost& host) : TransportPath(host), local_peer_(LocalPeer::of(host)) {
    set_arrives_unaided();
  }
  ~Shm() override { local_peer_.set_handler(PathId::shm, nullptr); }

  void start() override {
    if (host().connecting()) {
      // The other end can take a descriptor only once it has started too.
      return;
    }
    local_peer_.set_handler(PathId::shm, [this](std::uint64_t, Fd fd) { passed_ = std::move(fd); });
    host().send(0, {});
  }

  void on_control(std::uint64_t /*argument*/, Bytes body) override {
    if (std::exchange(tried_, true)) {
      host().fault().breach("it set up shared memory twice");
    } else if (host().connecting()) {
      create();
    } else {
      join(ByteReader(body).get<Token>());
    }
  }

  using PathInstance::arm;
  Transport& transport() noexcept override { return *this; }

 private:
  void create() {
    const Result<Token> proof = make_token();
    Result<SharedMemory> memory =
        create_shared_memory("tensorwire-rings", memory_bytes, PeerAccess::read_write);
    if (!proof || !memory) {
      return host().refuse((proof ? memory.status() : proof.status()).message());
    }
    attach(std::move(memory->mapping));
    preface().proof = *proof;
    if (const int number = local_peer_.pass(PathId::shm, 0, memory->fd)) {
      return host().refuse("cannot pass a descriptor: " + describe_errno(number));
    }
    host().send(0, bytes_of(*proof));
    host().accept();
  }

  void join(const Token& proof) {
    local_peer_.collect();
    local_peer_.set_handler(PathId::shm, nullptr);
    const Fd fd = std::move(passed_);
    if (!fd) {
      return host().refuse("cannot receive a descriptor: " + describe_errno(EMFILE));
    }
    Result<Mapping> mapping = map_shared_memory(fd, PeerAccess::read_write);
    if (mapping.status().code() == Code::protocol_error) {
      return host().fault().breach("{}", mapping.status().message());
    }
    if (!mapping) {
      return host().refuse(mapping.status().message());
    }
    if (mapping->size() != memory_bytes) {
      return host().fault().breach("its rings take {} bytes, not {}", mapping->size(),
                                   memory_bytes);
    }
    attach(std::move(*mapping));
    if (preface().proof != proof) {
      return host().refuse("the memory that the peer passed is not shared with it");
    }
    host().accept();
  }

  [[nodiscard]] Preface& preface() const noexcept {
    return *reinterpret_cast<Preface*>(mapping_.data());
  }

  void attach(Mapping mapping) {
    mapping_ = std::move(mapping);
    const auto ring = [&](std::size_t index) {
      return RingView{&preface().controls[index],
                      mapping_.data() + preface_bytes + index * ring_bytes};
    };
    own_ring_ = ring(host().connecting() ? 0 : 1).data;
    writer_.attach(ring(host().connecting() ? 0 : 1));
    reader_.attach(ring(host().connecting() ? 1 : 0));
  }

  std::byte* claim(std::size_t size) override { return writer_.claim(size); }

  std::size_t write(std::span<const iovec> parts) override {
    std::size_t wanted = 0;
    for (std::size_t index = 0; index < parts.size() && wanted < min_timed_bytes; ++index) {
      wanted += parts[index].iov_len;
    }
    const std::size_t count = wanted < min_timed_bytes ? writer_.write(parts) : write_much(parts);
    if (writer_.corrupt()) [[unlikely]] {
      fail(Status(Code::protocol_error, "it claims to have read what was never written"));
    }
    return count;
  }

  std::size_t write_much(std::span<const iovec> parts) {
    const WritingWay way = writing_ways[writing_.way()];
    if (way.long_laps && !std::exchange(ring_is_long_, true)) {
      watch_for_rest();
    }
    writer_.set_long_laps(way.long_laps);
    writer_.set_style(way.style);
    const TimePoint start = Clock::now();
    const std::size_t count = writer_.write(parts);
    writer_.set_style(CopyStyle::vector);
    if (count != 0) {
      last_write_ = Clock::now();
      writing_.record(count, last_write_ - start);
    }
    return count;
  }

  void watch_for_rest() {
    if (!rest_timer_) {
      rest_timer_.emplace(host().io().loop().reactor(), [this] { shorten_if_resting(); });
    }
    rest_timer_->set(Clock::now() + rest_time);
  }

  void shorten_if_resting() {
    if (Clock::now() - last_write_ >= rest_time && writer_.retreat()) {
      std::byte* start = own_ring_ + short_lap_bytes;
      start += -reinterpret_cast<std::uintptr_t>(start) % static_cast<std::size_t>(::getpagesize());
      ::madvise(start, ring_bytes - short_lap_bytes - 2 * most_page_bytes, MADV_REMOVE);
      ring_is_long_ = false;
    } else {
      watch_for_rest();
    }
    flush();
  }

  void flush() override {
    writer_.publish();
    if (writer_.take_reader_to_wake()) {
      local_peer_.ring();
    }
  }

  void refill() override {
    if (reader_.release_is_due()) [[unlikely]] {
      return release_and_refill();
    }
    const Bytes packet = reader_.next();
    set_buffered(packet.data(), packet.size());
    if (packet.empty() && (reader_.corrupt() || reader_.release_is_due())) [[unlikely]] {
      release_and_refill();  // It may have turned back.
    }
  }

  [[gnu::noinline]] void release_and_refill() {
    if (reader_.release()) {
      local_peer_.ring();
    }
    reader_.corrupt() ? fail(Status(Code::protocol_error, "a packet overruns its ring")) : refill();
  }

  std::size_t read_more(std::byte* to, std::size_t size) override {
    if (size < min_timed_bytes || peek().empty()) {
      return read_in_style(CopyStyle::vector, to, size);
    }
    const TimePoint start = Clock::now();
    const std::size_t count = read_in_style(reading_styles[reading_.way()], to, size);
    reading_.record(count, Clock::now() - start);
    return count;
  }

  std::size_t read_past_cache(std::byte* to, std::size_t size) override {
    const std::size_t count = read_in_style(CopyStyle::streaming, to, size);
    finish_streaming();
    return count;
  }

  std::size_t read_in_style(CopyStyle style, std::byte* to, std::size_t size) {
    std::size_t done = 0;
    for (Bytes next; done < size && !(next = peek()).empty();) {
      const std::size_t count = std::min(next.size(), size - done);
      copy_in_style(style, to + done, next.data(), count);
      skip(count);
      done += count;
    }
    return done;
  }

  bool arm(bool writing) override {
    flush();
    if (reader_.arm() && (!writing || writer_.arm())) {
      return true;
    }
    disarm();
    return false;
  }

  void disarm() override {
    reader_.disarm();
    writer_.disarm();
  }

  [[nodiscard]] bool delivered() override {
    flush();
    return true;
  }

  LocalPeer& local_peer_;
  bool tried_ = false;
  Fd passed_;
  Mapping mapping_;
  RingWriter writer_;
  RingReader reader_;
  std::byte* own_ring_ = nullptr;
  Tuner<writing_ways.size()> writing_;
  Tuner<reading_styles.size()> reading_;
  TimePoint last_write_{};
  bool ring_is_long_ = false;
  std::optional<Timer> rest_timer_;
};

}  // namespace

std::unique_ptr<PathInstance> make_shm_transport(PathHost& host) { return make_path<Shm>(host); }

}  // namespace tensorwire::detail
