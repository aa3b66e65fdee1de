#include "core/pipe/metrics.h"

#include <algorithm>

#include "core/pipe/pipe_core.h"
#include "platform/memory_gauges.h"

namespace tensorwire::detail {
namespace {

void begin_family(std::string& text, std::string_view name, std::string_view type,
                  std::string_view help) {
  text += fmt::format("# HELP tensorwire_{0} {1}\n# TYPE tensorwire_{0} {2}\n", name, help, type);
}

template <typename Number>
void add_sample(std::string& text, std::string_view series, Number value) {
  text += fmt::format("tensorwire_{} {}\n", series, value);
}

/// The name of one of this host's ports. No label holds a peer's text.
std::string port_label(std::string name) {
  std::replace_if(
      name.begin(), name.end(), [](char c) { return c < ' ' || c == '"' || c == '\\'; }, '_');
  return name;
}

std::string bytes_series(std::string_view channel, std::string_view direction) {
  return fmt::format(R"(bytes_total{{channel="{}",direction="{}"}})", channel, direction);
}

}  // namespace

void Metrics::add(PipeCore& pipe) {
  const std::lock_guard lock(mutex_);
  pipes_.insert(&pipe);
}

void Metrics::remove(PipeCore& pipe) noexcept try {
  const std::lock_guard lock(mutex_);
  pipes_.erase(&pipe);
  add_counters(pipe.stats(), ended_);
} catch (const std::bad_alloc&) {
  return;  // Its counts are lost.
}

void Metrics::count(OpKind kind, Code code, Duration time) noexcept {
  const auto* found =
      std::find(kinds.begin(), kinds.end(), kind == OpKind::read_into ? OpKind::read : kind);
  if (found == kinds.end()) {
    return;
  }
  Calls& calls = calls_[found - kinds.begin()];
  calls.by_code[std::min(static_cast<std::size_t>(code), calls.by_code.size() - 1)].add(1);
  if (code == Code::ok) {
    const double seconds = std::chrono::duration<double>(time).count();
    calls.by_time[std::lower_bound(bounds.begin(), bounds.end(), seconds) - bounds.begin()].add(1);
    calls.nanoseconds.add(static_cast<std::uint64_t>(std::chrono::nanoseconds(time).count()));
  }
}

void Metrics::add_counters(const Stats& stats, Sums& to) {
  to["write"] += stats.messages_sent;
  to["read"] += stats.messages_received;
  to["fallbacks_total"] += stats.fallbacks;
  for (const ChannelStats& channel : stats.channels) {
    if ((channel.bytes_sent | channel.bytes_received) != 0) {
      to[bytes_series(channel.name, "sent")] += channel.bytes_sent;
      to[bytes_series(channel.name, "received")] += channel.bytes_received;
    }
  }
  for (const RailStats& rail : stats.rails) {
    const std::string port = port_label(rail.port);
    const auto series = [&](std::string_view traffic) {
      return fmt::format(R"(rail_bytes_total{{port="{}",traffic="{}"}})", port, traffic);
    };
    to[series("frames_sent")] += rail.frame_bytes_sent;
    to[series("frames_received")] += rail.frame_bytes_received;
    to[series("tensors_fetched")] += rail.bytes_read;
    to[fmt::format(R"(rail_failures_total{{port="{}"}})", port)] += rail.failures;
  }
}

std::uint64_t Metrics::never_falling(const std::string& series, std::uint64_t value) {
  std::uint64_t& highest = highest_[series];
  return highest = std::max(highest, value);
}

void Metrics::render_calls(const Sums& sums, std::string& text) {
  std::string times;
  begin_family(text, "calls_total", "counter", "Calls that have ended.");
  begin_family(times, "call_seconds", "histogram", "Times of the calls that succeeded.");
  for (std::size_t index = 0; index < kinds.size(); ++index) {
    const Calls& calls = calls_[index];
    const std::string kind(name_of(kinds[index]));
    // A message that no timed call accounts for ended at once.
    const std::uint64_t timed = calls.by_code[0].get();
    const auto messages = sums.find(kind);
    std::uint64_t count =
        never_falling(kind, messages != sums.end() ? std::max(messages->second, timed) - timed : 0);
    for (std::size_t bucket = 0; bucket <= bounds.size(); ++bucket) {
      const std::string bound = bucket < bounds.size() ? fmt::format("{}", bounds[bucket]) : "+Inf";
      add_sample(times, fmt::format(R"(call_seconds_bucket{{call="{}",le="{}"}})", kind, bound),
                 count += calls.by_time[bucket].get());
    }
    add_sample(times, fmt::format(R"(call_seconds_sum{{call="{}"}})", kind),
               static_cast<double>(calls.nanoseconds.get()) / 1e9);
    add_sample(times, fmt::format(R"(call_seconds_count{{call="{}"}})", kind), count);
    for (std::size_t code = 0; code < calls.by_code.size(); ++code) {
      add_sample(text,
                 fmt::format(R"(calls_total{{call="{}",outcome="{}"}})", kind,
                             to_string(static_cast<Code>(code))),
                 code == 0 ? count : calls.by_code[code].get());
    }
  }
  text += times;
}

std::string Metrics::render(std::span<const Path> paths, std::size_t regions,
                            std::size_t region_bytes) {
  const std::lock_guard lock(mutex_);
  Sums sums = ended_;
  sums.emplace("fallbacks_total", 0);
  for (const Path& path : paths) {
    if (path.kind == PathKind::channel) {
      sums.emplace(bytes_series(path.name, "sent"), 0);
      sums.emplace(bytes_series(path.name, "received"), 0);
    }
  }
  for (PipeCore* pipe : pipes_) {
    const Stats stats = pipe->stats();
    add_counters(stats, sums);
    sums["queued_messages"] += stats.queued_messages;
    sums["queued_bytes"] += stats.queued_bytes;
    sums["pipes"] += pipe->view().get(&PipeView::Facts::status).ok() ? 1 : 0;
  }

  std::string text;
  const auto add_family = [&](const std::string& name, std::string_view help) {
    begin_family(text, name, "counter", help);
    for (auto next = sums.lower_bound(name); next != sums.end() && next->first.starts_with(name);
         ++next) {
      add_sample(text, next->first, never_falling(next->first, next->second));
    }
  };
  const auto add_gauge = [&](std::string_view name, std::string_view help, std::uint64_t value) {
    begin_family(text, name, "gauge", help);
    add_sample(text, name, value);
  };
  add_family("bytes_total", "Bytes of tensors, by the channel that carried them.");
  add_family("rail_bytes_total", "Bytes over RDMA, by this host's port.");
  add_family("rail_failures_total", "Failures of RDMA connections.");
  add_family("fallbacks_total", "Moves off a path that had failed.");
  render_calls(sums, text);
  add_gauge("pipes", "Pipes that have not ended.", sums["pipes"]);
  add_gauge("queued_messages", "Writes that have not ended.", sums["queued_messages"]);
  add_gauge("queued_bytes", "Bytes of those writes.", sums["queued_bytes"]);
  add_gauge("regions", "Regions, allocated or registered.", regions);
  add_gauge("region_bytes", "Bytes of those regions.", region_bytes);

  const MemoryGauges& memory = memory_gauges;
  begin_family(text, "process_registrations_total", "counter",
               "Registrations of memory with a NIC.");
  add_sample(text, "process_registrations_total", memory.registrations.load());
  begin_family(text, "process_pinned_bytes", "gauge",
               "Memory that is pinned for a NIC or for a GPU.");
  add_sample(text, R"(process_pinned_bytes{by="rdma"})", memory.registered_bytes.load());
  add_sample(text, R"(process_pinned_bytes{by="cuda"})", memory.cuda_pinned_bytes.load());
  begin_family(text, "process_pooled_bytes", "gauge", "Idle memory that is kept to receive into.");
  add_sample(text, R"(process_pooled_bytes{device="cpu"})", memory.host_pool_bytes.load());
  add_sample(text, R"(process_pooled_bytes{device="cuda"})", memory.device_pool_bytes.load());
  return text;
}

}  // namespace tensorwire::detail
