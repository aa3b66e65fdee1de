// What a pipe needs of GPUs whichever channel it uses: the peer's list of them, the waits on the
// caller's streams, and the way from host memory onto a device.

#include "channels/cuda/gpu_paths.h"
#include "channels/cuda/host_to_device_copy.h"
#include "core/wire/layout.h"
#include "platform/background_worker.h"

namespace tensorwire::detail {
namespace {

/// A stream with little to do has done it by then. One that is busy is asked every millisecond.
constexpr Duration spin_time = std::chrono::microseconds(200);
/// Their UUIDs fit in one control frame.
constexpr std::size_t max_gpus = 128;

enum ListStep : std::uint64_t { ask = 1, tell };

class Devices final : public PathInstance, public DeviceLink {
 public:
  explicit Devices(PathHost& host) : PathInstance(host), poll_timer_(host), to_device_(host) {}

  void start() override { host().accept(); }
  bool still_fills(const Batch& batch) override { return to_device_.fills(batch); }
  void stop() noexcept override { host().wake(); }

  void on_control(std::uint64_t argument, Bytes body) override {
    if (argument == ask && !std::exchange(was_asked_, true)) {
      owes_list_ = true;
      // Starting the driver can take seconds.
      if (gpu::stage == gpu::Stage::untouched) {
        background::run([] { gpu::survey(); });
      }
      host().wake();
    } else if (argument == tell && has_asked_ && !peer_gpus_) {
      ByteReader reader(body);
      peer_gpus_ =
          reader.take(reader.get<std::uint8_t>() * sizeof(gpu::Uuid)).size() / sizeof(gpu::Uuid);
      peer_obstacle_ = reason_text(reader.rest());
    } else {
      host().fault().breach("it spoke of its GPUs out of turn");
    }
  }

  Turn work() override {
    if (owes_list_ && !host().fault()) {
      tell_list();
    }
    return to_device_.work() || std::exchange(spinning_, false) ? Turn::busy : Turn::idle;
  }

 private:
  void tell_list() {
    if (gpu::stage == gpu::Stage::untouched) {
      return poll_timer_.set();
    }
    const gpu::Survey& survey = gpu::survey();
    const std::size_t count = std::min(survey.gpus.size(), max_gpus);
    ByteBuffer body;
    body.put(static_cast<std::uint8_t>(count));
    for (const gpu::Facts& facts : std::span(survey.gpus).first(count)) {
      body.put(facts.uuid);
    }
    body.append(reason_bytes(survey.obstacle));
    host().send(tell, body.view());
    owes_list_ = false;
  }

  bool is_ready(Batch& batch) override {
    if (!batch.targets.empty() && !peer_gpus_) {
      if (!std::exchange(has_asked_, true)) {
        host().send(ask, {});
        host().wake();
      }
      return false;
    }
    for (const auto& [index, target] : batch.targets) {
      if (static_cast<std::size_t>(target.index) >= *peer_gpus_) {
        batch.status = host().fault().describe(
            Code::invalid_device,
            fmt::format("{} {} targets {}, but the peer {}",
                        batch.pieces.empty() ? "mapping" : "tensor", index, to_string(target),
                        describe_gpus(*peer_gpus_, peer_obstacle_)));
        return true;
      }
    }
    return have_streams_caught_up(batch);
  }

  /// The library's streams never wait for the caller's: one that is blocked would hold up all
  /// pipes.
  bool have_streams_caught_up(Batch& batch) {
    for (; !batch.gates.empty(); batch.gates.pop_back()) {
      const Result<bool> reached = batch.gates.back().reached();
      if (!reached) {
        batch.status = as_device_error(reached.status());
        return true;
      }
      if (!*reached) {
        look_again(batch);
        return false;
      }
    }
    return true;
  }

  void look_again(Batch& batch) {
    const TimePoint now = Clock::now();
    if (std::exchange(batch.wait, DeviceWait::begun) == DeviceWait::due) {
      spin_until_ = now + spin_time;
    }
    if (now < spin_until_) {
      spinning_ = true;
      host().wake();
    }
    poll_timer_.set();
  }

  void land(std::span<Transfer> targets) noexcept override { to_device_.land(targets); }

  PollTimer poll_timer_;
  HostToDeviceCopy to_device_;
  TimePoint spin_until_{};
  bool spinning_ = false;
  bool was_asked_ = false;
  bool owes_list_ = false;
  bool has_asked_ = false;
  std::optional<std::size_t> peer_gpus_;
  std::string peer_obstacle_;
};

}  // namespace

Status find_gpu_obstacle(const ContextOptions& /*options*/) {
  const std::string obstacle = gpu::find_driver_obstacle();
  return obstacle.empty() ? Status() : Status(Code::unreachable, obstacle);
}

std::unique_ptr<PathInstance> make_device_link(PathHost& host) { return make_path<Devices>(host); }

}  // namespace tensorwire::detail
