#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>

#include "core/path/path.h"
#include "core/path/rail_counters.h"
#include "tensorwire/diagnostics.h"

namespace tensorwire::detail {

/// One pipe's counters. The loop's holder writes them, and any thread reads them.
class PipeStats {
 public:
  /// From any thread: a write has been put in the mail.
  void note_mailed(const Request& write) noexcept {
    mailed_messages_.fetch_add(1, std::memory_order_relaxed);
    mailed_bytes_.fetch_add(write.bytes, std::memory_order_relaxed);
  }
  void note_started(const Request& write, bool mailed) noexcept {
    if (!mailed) {
      queued_messages_.add(1);
      queued_bytes_.add(write.bytes);
    }
  }
  void note_ended(const Request& request) noexcept {
    const bool writing = request.kind == OpKind::write;
    if (writing) {
      queued_messages_.add(-std::uint64_t{1});
      queued_bytes_.add(-request.bytes);
    }
    if (const Code code = request.status.code(); code != Code::ok) [[unlikely]] {
      errors_.add(code != Code::closed && code != Code::discarded ? 1 : 0);
    } else if (writing || request.kind == OpKind::read) {
      Direction& direction = writing ? sent_ : received_;
      direction.messages.add(1);
      direction.add_bytes(request);
    } else if (request.kind == OpKind::get || request.kind == OpKind::put) {
      (request.kind == OpKind::put ? sent_ : received_).add_bytes(request);
    }
  }
  void note_landed(const Request& landing) noexcept {
    if (landing.status) {
      received_.add_bytes(landing);
    }
  }
  void note_sent_inline(std::uint64_t bytes) noexcept { sent_.add_inline(bytes); }
  void note_received_inline(std::uint64_t bytes) noexcept { received_.add_inline(bytes); }
  void add_rail(std::shared_ptr<const RailCounters> rail) {
    const std::lock_guard lock(rails_mutex_);
    rails_.push_back(std::move(rail));
  }
  void note_fallback() noexcept { fallbacks_.add(1); }

  [[nodiscard]] Stats read(std::span<const PathChoice> paths) const {
    // What was mailed is read last, since the loop may take it off the queue at any moment.
    Stats stats{
        .messages_sent = sent_.messages.get(),
        .messages_received = received_.messages.get(),
        .queued_messages = queued_messages_.get(),
        .queued_bytes = queued_bytes_.get(),
        .fallbacks = fallbacks_.get(),
        .errors = errors_.get(),
    };
    stats.queued_messages += mailed_messages_.load(std::memory_order_relaxed);
    stats.queued_bytes += mailed_bytes_.load(std::memory_order_relaxed);
    for (const PathChoice& path : paths) {
      if (const std::size_t index = index_of(path.type->id); path.type->role == PathRole::channel) {
        stats.channels.push_back(
            {std::string(path.type->name), sent_.bytes[index].get(), received_.bytes[index].get()});
      }
    }
    const std::lock_guard lock(rails_mutex_);
    for (const auto& rail : rails_) {
      stats.rails.push_back(rail->read());
    }
    return stats;
  }

 private:
  struct Direction {
    void add_inline(std::uint64_t count) noexcept {
      messages.add(1);
      bytes[index_of(PathId::inlined)].add(count);
    }

    void add_bytes(const Request& request) noexcept {
      bytes[index_of(PathId::inlined)].add(request.inline_bytes);
      for (const Transfer& transfer : request.transfers) {
        bytes[index_of(transfer.channel)].add(transfer.length);
      }
    }

    Counter messages;
    std::array<Counter, max_paths> bytes;
  };

  /// These lack what `mailed_messages_` and `mailed_bytes_` have counted.
  Counter queued_messages_;
  Counter queued_bytes_;
  Counter fallbacks_;
  Counter errors_;
  Direction sent_;
  Direction received_;
  std::atomic<std::uint64_t> mailed_messages_ = 0;
  std::atomic<std::uint64_t> mailed_bytes_ = 0;
  mutable std::mutex rails_mutex_;
  std::vector<std::shared_ptr<const RailCounters>> rails_;
};

}  // namespace tensorwire::detail
