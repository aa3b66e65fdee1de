#pragma once

#include <array>
#include <numeric>
#include <span>

#include "core/base/counter.h"
#include "core/path/path.h"
#include "tensorwire/diagnostics.h"

namespace tensorwire::detail {

/// What has gone one way on a pipe.
struct Flow {
  void add_message(std::uint64_t inline_bytes) noexcept {
    messages.add(1);
    bytes[index_of(PathId::inlined)].add(inline_bytes);
  }
  /// Changes whenever a counter does.
  [[nodiscard]] std::uint64_t sum() const noexcept {
    return std::accumulate(
        bytes.begin(), bytes.end(), messages.get(),
        [](std::uint64_t total, const Counter& one) { return total + one.get(); });
  }

  Counter messages;
  /// By channel.
  std::array<Counter, max_paths> bytes;
};

/// Behind a pipe's `Stats`. The loop's holder writes them, and any thread reads them.
struct Counters {
  [[nodiscard]] Stats read(std::span<const PathChoice> paths) const {
    Stats stats{.messages_sent = sent.messages.get(),
                .messages_received = received.messages.get(),
                .queued_messages = queued_messages.get(),
                .queued_bytes = queued_bytes.get(),
                .errors = errors.get()};
    // What was mailed is read last, since the loop may take it off the queue at any moment.
    stats.queued_messages += mailed_messages.load(std::memory_order_relaxed);
    stats.queued_bytes += mailed_bytes.load(std::memory_order_relaxed);
    for (const PathChoice& path : paths) {
      if (const std::size_t index = index_of(path.type->id); path.type->role == PathRole::channel) {
        stats.channels.push_back(
            {std::string(path.type->name), sent.bytes[index].get(), received.bytes[index].get()});
      }
    }
    return stats;
  }

  Flow sent;
  Flow received;
  Counter errors;
  /// A write is added to these two by the loop's holder, or else to the next two by the thread that
  /// mails it. It is always taken off these.
  Counter queued_messages;
  Counter queued_bytes;
  std::atomic<std::uint64_t> mailed_messages = 0;
  std::atomic<std::uint64_t> mailed_bytes = 0;
};

}  // namespace tensorwire::detail
