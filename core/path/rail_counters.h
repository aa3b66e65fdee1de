#pragma once

#include <atomic>
#include <string>

#include "core/base/counter.h"
#include "tensorwire/rdma.h"

namespace tensorwire::detail {

/// Behind one `RailStats`, across every connection of its two ports.
struct RailCounters {
  [[nodiscard]] RailStats read() const {
    return {port,
            peer_port,
            method.load(),
            up.load(),
            failures.get(),
            frame_bytes_sent.get(),
            frame_bytes_received.get(),
            bytes_read.get(),
            reads.get(),
            sends.get(),
            signalled_sends.get(),
            doorbells.get(),
            completions.get(),
            registrations.get()};
  }

  // These two are set before it is shared.
  std::string port;
  std::string peer_port;
  std::atomic<const char*> method = "";
  std::atomic<bool> up = false;
  Counter failures;
  Counter frame_bytes_sent;
  Counter frame_bytes_received;
  Counter bytes_read;
  Counter reads;
  Counter sends;
  Counter signalled_sends;
  Counter doorbells;
  Counter completions;
  Counter registrations;
};

}  // namespace tensorwire::detail
