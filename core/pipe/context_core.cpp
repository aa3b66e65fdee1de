#include "core/pipe/context_core.h"

#include <bit>

namespace tensorwire::detail {
namespace {

/// Long enough for a live peer to take what was written, and short enough to pass for prompt.
constexpr Duration linger = std::chrono::milliseconds(100);

Status closed_status() { return {Code::closed, "the context has been closed"}; }

}  // namespace

std::shared_ptr<ContextCore> ContextCore::create(ContextOptions& options) {
  std::shared_ptr<ContextCore> core(new ContextCore(make_settings(options)),
                                    [](const ContextCore* ended) {
                                      if (!ended->inherited()) {
                                        delete ended;
                                      }
                                    });
  // Its sentence is made now, while there is memory.
  out_of_memory();
  // The heartbeat comes second, since the loop keeps its descriptors off the standard streams.
  Status started = core->driver_.start(core->settings_.mode == Mode::thread, core);
  started = started ? unless_out_of_memory([&] { return core->heartbeat_.open(); }) : started;
  if (const Settings& settings = core->settings_;
      started && settings.status && !settings.trace_file.empty()) {
    Result<std::unique_ptr<Tracer>> tracer = Tracer::open(settings.trace_file, settings.name);
    started = tracer.status();
    core->tracer_ = tracer ? *std::move(tracer) : nullptr;
  }
  if (core->settings_.status.ok()) {
    core->settings_.status = std::move(started);
  }
  if (!core->settings_.remarks.empty()) {
    core->driver_.submit(core->remarks_task_);
  }
  return core;
}

ContextCore::ContextCore(Settings settings)
    : settings_(std::move(settings)), resources_([this] {
        if (forget_task_.request()) {
          loop_.defer(forget_task_);
        }
      }) {}

void ContextCore::log_remarks() noexcept {
  for (const auto& [level, line] : settings_.remarks) {
    log(level, line);
  }
}

Status ContextCore::status() const {
  if (inherited()) {
    return {Code::invalid_argument, "this Context was inherited by fork; make another"};
  }
  return settings_.status.ok() && closed_.load() ? closed_status() : settings_.status;
}

std::string ContextCore::render_metrics(std::span<const Path> paths) {
  std::unique_lock lock(extents_mutex_);
  const std::size_t regions = extents_.size();
  std::size_t bytes = 0;
  for (const auto& [start, end] : extents_) {
    bytes += end - start;
  }
  lock.unlock();
  return metrics_.render(paths, regions, bytes);
}

Status ContextCore::enrol(Endpoint& endpoint) noexcept {
  try {
    if (!settings_.status.ok() || closing_) {
      return settings_.status.ok() ? closed_status() : settings_.status;
    }
    endpoint.make_timer();
    visited_.reserve(std::bit_ceil(live_.size() + 1));
    live_.insert(&endpoint);
    return {};
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }
}

void ContextCore::note_finished(Endpoint& endpoint) noexcept {
  if (live_.erase(&endpoint) != 0 && closing_ && live_.empty() &&
      !std::exchange(finish_queued_, true)) {
    loop_.call(finish_task_);
  }
}

/// A poll-mode loop has nobody else to drain it, even when this is another loop's callback.
bool ContextCore::may_block() const noexcept {
  const Loop* inside = Loop::in_callback();
  return inside == nullptr || (inside != &loop_ && settings_.mode == Mode::poll);
}

void ContextCore::close() noexcept {
  if (inherited()) {
    return;
  }
  closed_.store(true);
  if (may_block()) {
    CloseCall call(*this);
    driver_.submit(call);
    driver_.wait(call.waiter, driver_.enter(true));
    if (tracer_ != nullptr) {
      tracer_->flush();
    }
  } else if (close_task_.request()) {
    driver_.submit(close_task_);
  }
}

void ContextCore::release() noexcept {
  if (!inherited()) {
    close();
    driver_.retire(Loop::in_callback() == nullptr);
  }
}

void ContextCore::begin_close() noexcept {
  driver_.set_draining(true);
  if (!std::exchange(closing_, true)) {
    const TimePoint deadline = Clock::now() + linger;
    for_each_endpoint([&](Endpoint* endpoint) { endpoint->shut_down(deadline); });
  }
  if (live_.empty() && !std::exchange(finish_queued_, true)) {
    loop_.call(finish_task_);
  }
}

/// Runs as the last of the callbacks, after any that they caused.
void ContextCore::finish_close() noexcept {
  if (loop_.has_callbacks()) {
    loop_.call(finish_task_);
    return;
  }
  finish_queued_ = false;
  driver_.set_draining(false);
  driver_.end_polls();
  while (CloseCall* call = close_calls_.pop()) {
    driver_.finish(call->waiter);
  }
}

void ContextCore::log(LogLevel level, std::string_view line) noexcept {
  if (!logs(level)) {
    return;
  }
  try {
    std::unique_ptr<Task> task = make_task([this, level, text = std::string(line)] {
      try {
        settings_.log_sink(level, text);
      } catch (...) {
        return;  // There is nowhere left to report it.
      }
    });
    loop_.call(*task.release());
  } catch (const std::bad_alloc&) {
    return;
  }
}

void ContextCore::warn_of_open_port(std::string_view address) noexcept {
  try {
    if (!std::exchange(warned_of_open_port_, true)) {
      log(LogLevel::warning,
          fmt::format("listener on {}: it has no secret, so whoever can reach that port can "
                      "connect; set TENSORWIRE_SECRET at both ends",
                      escape(address)));
    }
  } catch (const std::bad_alloc&) {
    return;
  }
}

Result<std::unique_ptr<Task>> ContextCore::add_region(
    const std::shared_ptr<const RegionMemory>& memory) {
  const auto start = reinterpret_cast<std::uintptr_t>(memory->data);
  std::unique_ptr<Task> removal = make_task([this, memory] { resources_.regions.remove(*memory); });
  std::unique_ptr<Task> addition = make_task([this, memory] {
    try {
      resources_.regions.add(memory);
    } catch (const std::bad_alloc&) {
      return;  // Its tensors go as any others do.
    }
  });
  {
    const std::lock_guard lock(extents_mutex_);
    auto before = extents_.lower_bound(start + memory->size);
    if (before != extents_.begin() && (--before)->second > start) {
      return error(Code::invalid_argument,
                   "the {} bytes at {:#x} overlap the region of {} bytes at {:#x}", memory->size,
                   start, before->second - before->first, before->first);
    }
    extents_.emplace(start, start + memory->size);
  }
  driver_.submit(std::move(addition));
  return removal;
}

void ContextCore::remove_region(const void* start, std::unique_ptr<Task> removal) noexcept {
  // In this order, so that the loop forgets it before it learns of a successor at its address.
  driver_.submit(std::move(removal));
  const std::lock_guard lock(extents_mutex_);
  extents_.erase(reinterpret_cast<std::uintptr_t>(start));
}

void ContextCore::forget_regions() noexcept {
  while (const std::unique_ptr<RegionEntry> ended = resources_.regions.take_ended()) {
    for_each_endpoint([&](Endpoint* endpoint) { endpoint->forget(*ended->memory); });
  }
}

}  // namespace tensorwire::detail
