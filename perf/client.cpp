#include "client.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "bandwidth.h"
#include "failure.h"
#include "latency.h"
#include "one_sided.h"
#include "paths.h"
#include "protocol.h"
#include "rails.h"

namespace tensorwire::perf {
namespace {

using namespace std::chrono_literals;

// A tenth of the run, up to this, is enough to fault in rings and pools and to wake the cores.
constexpr Clock::duration max_warm_up = 200ms;

// The far end touches its buffers before it answers; 20 MiB a second allows for an emulated host.
Deadline reply_deadline(const Workload& workload) {
  const Layout layout(workload);
  const auto mebibytes = static_cast<double>((layout.host_bytes + layout.gpu_bytes) >> 20U);
  const bool gpu = workload.far_memory.value_or(workload.memory).on_gpu();
  return 10s + (gpu ? gpu_start_up : 0s) + std::chrono::duration<double>(mebibytes / 20);
}

Timing run_test(const Endpoint& endpoint, Payload& payload, Clock::duration duration) {
  if (payload.workload().one_sided()) {
    return measure_one_sided(endpoint, payload, duration);
  }
  return payload.workload().test == Test::latency
             ? measure_latency(endpoint.pipe, payload, duration)
             : measure_bandwidth(endpoint, payload, duration);
}

}  // namespace

std::string channels_used(const Stats& before, const Stats& after) {
  std::multimap<std::uint64_t, std::string_view, std::greater<>> by_bytes;
  for (std::size_t i = 0; i < after.channels.size(); ++i) {
    const ChannelStats& was = before.channels.at(i);
    const ChannelStats& now = after.channels[i];
    const std::uint64_t bytes =
        (now.bytes_sent - was.bytes_sent) + (now.bytes_received - was.bytes_received);
    if (bytes != 0) {
      by_bytes.emplace(bytes, now.name);
    }
  }
  std::string names;
  for (const auto& [bytes, name] : by_bytes) {
    names.append(names.empty() ? "" : "+").append(name);
  }
  return names.empty() ? "none" : names;
}

Client::Client(Endpoint endpoint, std::optional<int> cpu)
    : endpoint_(std::move(endpoint)), cpu_(cpu) {}

Measurement Client::measure(const Workload& workload, Clock::duration duration) {
  run(workload, std::min(duration / 10, max_warm_up));
  const Pipe& pipe = endpoint_.pipe;
  const Stats before = pipe.stats();
  const Run timed = run(workload, duration);
  const Stats after = pipe.stats();

  const double rate = static_cast<double>(timed.messages) / timed.timing.elapsed.count();
  return {.workload = workload,
          .transport =
              fmt::format("{}", fmt::join(active_names(pipe.paths(), PathKind::transport), "+")),
          .channel = channels_used(before, after),
          .p50_us = timed.timing.samples.percentile_us(0.50),
          .p99_us = timed.timing.samples.percentile_us(0.99),
          .gb_per_s = rate * static_cast<double>(workload.message_bytes()) / 1e9,
          .messages_per_s = rate,
          .verified = workload.verify,
          .rails = rails_since(before.rails, after.rails)};
}

Client::Run Client::run(const Workload& workload, Clock::duration duration) {
  const Pipe& pipe = endpoint_.pipe;
  if (payload_ && payload_->workload() != workload) {
    payload_.reset();
  }
  send_text(pipe, encode_request(
                      {.workload = workload, .first_number = next_number_, .client_cpu = cpu_}));
  decode_acceptance(require(receive_text(pipe, reply_deadline(workload))));
  // Allocated after the far end's buffers, so that on one host the memory left is known.
  Payload& payload = payload_ ? *payload_ : payload_.emplace(*endpoint_.context, workload);

  payload.begin(next_number_);
  Timing timing = run_test(endpoint_, payload, duration);
  const Tally near = payload.tally();
  const Tally far = decode_tally(require(receive_text(pipe, reply_deadline(workload))));
  next_number_ += near.messages;

  if (!far.fault.empty()) {
    // A driver's failure at this end shows as a wrong byte at the other.
    throw Failure("the far end received " + far.fault +
                  (near.fault.empty() ? "" : ", and this end " + near.fault));
  }
  if (!near.fault.empty()) {
    throw Failure("this end received " + near.fault);
  }
  // The far end learns of gets and puts only when it has to fill or check them.
  if (far.messages != near.messages && (workload.verify || !workload.one_sided())) {
    throw Failure(fmt::format("this end counted {} messages, and the far end {}", near.messages,
                              far.messages));
  }
  const std::uint64_t checked = near.checked_bytes + far.checked_bytes;
  const std::uint64_t moved = near.messages * workload.message_bytes();
  if (workload.verify && checked != moved) {
    throw Failure(fmt::format("only {} of {} bytes were checked", checked, moved));
  }
  return {.timing = std::move(timing), .messages = near.messages};
}

}  // namespace tensorwire::perf
