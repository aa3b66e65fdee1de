#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "core/session/trace_point.h"
#include "platform/fd.h"

namespace tensorwire::detail {

/// Appends a context's operations to a file, in the JSON of Chrome's trace events. A thread of its
/// own formats and writes them. If that falls behind, points are dropped, and the trace says so.
class Tracer {
 public:
  /// One end of a pipe.
  struct Track {
    std::uint64_t serial = 0;
    /// The same at both ends, so that a write can be joined to its read. 0 if they have none.
    std::uint64_t pipe = 0;
    bool connecting = false;
    std::string peer{};
  };

  static Result<std::unique_ptr<Tracer>> open(const std::string& path, std::string_view context);
  Tracer(Fd file, std::string_view context);
  ~Tracer();
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;

  // From any thread.

  [[nodiscard]] std::uint64_t next_serial() noexcept { return ++serials_; }
  void record(const std::shared_ptr<const Track>& track, const TracePoint& point) noexcept;
  /// Waits a moment for all that has been recorded to be written.
  void flush() noexcept;

 private:
  struct Entry {
    std::shared_ptr<const Track> track;
    TracePoint point;
    std::chrono::system_clock::time_point time;
  };

  void run() noexcept;
  void write_taken(std::uint64_t dropped) noexcept;
  void format(const Entry& entry);
  void format_message(const Entry& entry, std::string_view place);
  void append() noexcept;

  const Fd file_;
  const std::string name_;
  /// It stands for the context, where a process's id would be the same on two hosts.
  const std::uint32_t process_;
  std::atomic<std::uint64_t> serials_ = 0;

  std::mutex mutex_;
  std::condition_variable wanted_;
  std::vector<Entry> recorded_;
  std::uint64_t dropped_ = 0;
  std::condition_variable flushed_;
  std::uint64_t flushes_asked_ = 0;
  std::uint64_t flushes_done_ = 0;
  bool stopping_ = false;

  // The rest is the thread's.
  std::vector<Entry> taken_;
  /// The states of the operations under way, by their tracks' serials and their numbers.
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::string_view> states_;
  std::string text_;
  std::thread thread_;
};

}  // namespace tensorwire::detail
