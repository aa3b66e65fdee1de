#include "core/pipe/tracer.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <set>

#include "core/path/transfer.h"
#include "platform/thread.h"
#include "platform/token.h"

namespace tensorwire::detail {
namespace {

/// In each of the two buffers, which so take 10 MiB.
constexpr std::size_t most_points = std::size_t{1} << 16;
constexpr std::size_t most_text_bytes = std::size_t{1} << 20;
/// A process that hangs or is killed has written all but this much.
constexpr std::chrono::seconds longest_unwritten(1);
constexpr std::chrono::seconds longest_flush(2);

/// For text that `escape` has made printable.
std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const char letter : text) {
    json += letter == '"' || letter == '\\' ? std::string{'\\', letter} : std::string(1, letter);
  }
  return json + '"';
}

std::uint32_t random_process() {
  const Result<Token> token = make_token();
  return static_cast<std::uint32_t>((token ? (*token)[0] : ::getpid()) % INT32_MAX) + 1;
}

}  // namespace

Result<std::unique_ptr<Tracer>> Tracer::open(const std::string& path, std::string_view context) {
  // Without O_NONBLOCK, a FIFO that nobody reads would hang this.
  Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666));
  if (!file) {
    const int number = errno;
    return os_error(Code::invalid_argument,
                    fmt::format("TENSORWIRE_TRACE: cannot write to \"{}\"", escape(path)), number);
  }
  if (struct stat about{}; ::fstat(file.get(), &about) != 0 || !S_ISREG(about.st_mode)) {
    return error(Code::invalid_argument, "TENSORWIRE_TRACE: \"{}\" is not a regular file",
                 escape(path));
  }
  auto tracer = std::make_unique<Tracer>(std::move(file), context);
  tracer->thread_ = start_thread("tensorwire-trac", [own = tracer.get()] { own->run(); });
  return tracer->thread_.joinable() ? Result(std::move(tracer)) : no_thread("to write the trace");
}

Tracer::Tracer(Fd file, std::string_view context)
    : file_(std::move(file)), name_(escape(context)), process_(random_process()) {
  recorded_.reserve(most_points);
  taken_.reserve(most_points);
  text_ = fmt::format(R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":{}}}}},)"
                      "\n",
                      process_, json_string(name_));
}

Tracer::~Tracer() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wanted_.notify_one();
  if (thread_.joinable()) {
    thread_.join();
  }
}

void Tracer::record(const std::shared_ptr<const Track>& track, const TracePoint& point) noexcept {
  const auto now = std::chrono::system_clock::now();
  const std::lock_guard lock(mutex_);
  if (recorded_.size() == most_points) {
    ++dropped_;
    return;
  }
  recorded_.push_back({track, point, now});
  if (recorded_.size() == most_points / 4) {
    wanted_.notify_one();
  }
}

void Tracer::run() noexcept {
  std::unique_lock lock(mutex_);
  for (bool last = false; !last;) {
    wanted_.wait_for(lock, longest_unwritten, [&] {
      return stopping_ || flushes_asked_ != flushes_done_ || recorded_.size() >= most_points / 4;
    });
    last = stopping_;
    taken_.swap(recorded_);
    const std::uint64_t dropped = std::exchange(dropped_, 0);
    const std::uint64_t asked = flushes_asked_;
    lock.unlock();
    write_taken(dropped);
    lock.lock();
    flushes_done_ = asked;
    flushed_.notify_all();
  }
}

void Tracer::flush() noexcept {
  std::unique_lock lock(mutex_);
  const std::uint64_t own = ++flushes_asked_;
  wanted_.notify_one();
  flushed_.wait_for(lock, longest_flush, [&] { return flushes_done_ >= own; });
}

void Tracer::write_taken(std::uint64_t dropped) noexcept {
  try {
    std::set<const Track*> named;
    for (const Entry& entry : taken_) {
      if (named.insert(entry.track.get()).second) {
        text_ += fmt::format(
            R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":{}}}}},)"
            "\n",
            process_, entry.track->serial, json_string("pipe to " + entry.track->peer));
      }
      format(entry);
      if (text_.size() >= most_text_bytes) {
        append();
      }
    }
    if (dropped != 0) {
      // Their ends may be among those.
      states_.clear();
      const auto time = std::chrono::floor<std::chrono::microseconds>(taken_.back().time);
      text_ += fmt::format(
          R"({{"ph":"i","s":"p","name":"{} points were dropped","pid":{},"tid":0,"ts":{}}},)"
          "\n",
          dropped, process_, time.time_since_epoch().count());
    }
  } catch (const std::bad_alloc&) {
    states_.clear();
  }
  taken_.clear();
  append();
}

/// An operation is a slice, with one inside it for each state.
void Tracer::format(const Entry& entry) {
  const TracePoint& point = entry.point;
  const std::int64_t time = std::chrono::nanoseconds(entry.time.time_since_epoch()).count();
  const std::string place = fmt::format(R"("pid":{},"tid":{},"ts":{}.{:03})", process_,
                                        entry.track->serial, time / 1000, time % 1000);
  const auto add = [&](char phase, std::string_view name, std::string_view arguments = {}) {
    text_ += fmt::format(
        R"({{"ph":"{}","cat":"call","name":"{}","id2":{{"local":"{}.{}"}},{},"args":{{{}}}}},)"
        "\n",
        phase, name, entry.track->serial, point.number, place, arguments);
  };
  const bool ends = point.state == TracePoint::ended;
  if (point.number != 0) {
    const auto [known, is_new] = states_.try_emplace({entry.track->serial, point.number});
    if (is_new) {
      add('b', name_of(point.kind),
          fmt::format(R"("bytes":{},"peer":{})", point.bytes, json_string(entry.track->peer)));
    } else {
      add('e', known->second);
    }
    if (ends) {
      add('e', name_of(point.kind), fmt::format(R"("outcome":"{}")", to_string(point.code)));
      states_.erase(known);
    } else {
      known->second = point.state;
      add('b', known->second);
    }
  }
  const bool leaves =
      point.kind == OpKind::write && (point.number == 0 || point.state == "sending");
  const bool lands = (point.kind == OpKind::read || point.kind == OpKind::read_into) && ends;
  if ((leaves || lands) && point.message != Batch::no_message) {
    format_message(entry, place);
  }
}

/// A mark on the pipe's track, at one end of an arrow.
void Tracer::format_message(const Entry& entry, std::string_view place) {
  const TracePoint& point = entry.point;
  const bool leaves = point.kind == OpKind::write;
  const std::uint64_t flow =
      entry.track->pipe + 2 * point.message + (leaves == entry.track->connecting ? 1 : 0);
  text_ += fmt::format(
      R"({{"ph":"X","cat":"message","name":"{}",{},"dur":0.001,{}"args":{{"message":{},"bytes":{}}}}},)"
      "\n",
      leaves ? "sent" : "received", place,
      entry.track->pipe != 0
          ? fmt::format(R"("bind_id":"{:#x}","flow_{}":true,)", flow, leaves ? "out" : "in")
          : "",
      point.message, point.bytes);
}

/// Processes may share the file. The format allows an array that is never closed.
void Tracer::append() noexcept {
  if (text_.empty()) {
    return;
  }
  // A process that is frozen while it has the lock must not hold up the others.
  bool is_locked = ::flock(file_.get(), LOCK_EX | LOCK_NB) == 0;
  for (int tries = 0; !is_locked && tries < 100; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    is_locked = ::flock(file_.get(), LOCK_EX | LOCK_NB) == 0;
  }
  const off_t size = ::lseek(file_.get(), 0, SEEK_END);
  if ((size == 0 && ::write(file_.get(), "[\n", 2) != 2) ||
      ::write(file_.get(), text_.data(), text_.size()) != std::ssize(text_)) {
    // On a full disk, the file keeps its last whole event.
    [[maybe_unused]] const int undone = is_locked ? ::ftruncate(file_.get(), size) : 0;
  }
  ::flock(file_.get(), LOCK_UN);
  text_.clear();
}

}  // namespace tensorwire::detail
