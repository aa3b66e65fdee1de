#pragma once

#include "core/session/counters.h"
#include "core/session/operation.h"
#include "core/wire/output.h"

namespace tensorwire::detail {

/// Keeps the bytes of transfers in a pipe's counters, as they move. Only the end that fetches sees
/// that on every channel, so it tells the other.
class Progress {
 public:
  explicit Progress(Counters& counters) noexcept : counters_(counters) {}

  /// Makes the counters show this many of the transfer's bytes.
  void count(const Operation& operation, Transfer& transfer, std::size_t bytes) noexcept {
    const std::uint64_t change = bytes - std::exchange(transfer.counted, bytes);
    const std::size_t channel = index_of(transfer.channel);
    flow_of(operation).bytes[channel].add(change);
    if (!operation.is_message() && operation.kind != OpKind::write && change != 0) {
      (operation.kind == OpKind::get ? gets_ : stores_)[channel] += change;
      has_news_ = true;
    }
  }
  /// Counts what has moved so far, and gives whether that has changed.
  bool sample(Operation& operation) noexcept {
    bool changed = false;
    for (Transfer& transfer : operation.transfers) {
      changed = changed || transfer.moved != transfer.counted;
      count(operation, transfer, transfer.moved);
    }
    return changed;
  }
  /// It has its outcome: all its bytes count, or none.
  void settle(Operation& operation) noexcept {
    for (Transfer& transfer : operation.transfers) {
      count(operation, transfer, operation.status ? transfer.length : 0);
    }
    if (operation.status) {
      Flow& flow = flow_of(operation);
      flow.bytes[index_of(PathId::inlined)].add(operation.inline_bytes);
      flow.messages.add(operation.kind <= OpKind::read_into ? 1 : 0);
    }
  }

  /// Tells the peer how much of its exposures this end has fetched or stored since the last time.
  void report(Output& output) {
    for (std::size_t channel = 0; has_news_ && channel < max_paths; ++channel) {
      for (const ProgressOf what : {progress_of_gets, progress_of_stores}) {
        if (std::uint64_t& change = (what == progress_of_gets ? gets_ : stores_)[channel]) {
          output.control({FrameType::progress, static_cast<PathId>(channel), what, 0,
                          std::exchange(change, 0)});
        }
      }
    }
    has_news_ = false;
  }
  /// Takes such a report, for a channel that is known to exist.
  void on_report(const FrameHeader& header) noexcept {
    Flow& flow = header.flags == progress_of_gets ? counters_.sent : counters_.received;
    flow.bytes[index_of(header.path)].add(header.argument);
  }

 private:
  /// A landing is a put with no call.
  Flow& flow_of(const Operation& operation) noexcept {
    return operation.kind == OpKind::write ||
                   (operation.kind == OpKind::put && operation.call != nullptr)
               ? counters_.sent
               : counters_.received;
  }

  Counters& counters_;
  bool has_news_ = false;
  /// By channel. They wrap, since a failure takes its bytes off again.
  std::array<std::uint64_t, max_paths> gets_{};
  std::array<std::uint64_t, max_paths> stores_{};
};

}  // namespace tensorwire::detail
