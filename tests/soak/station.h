#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>

#include "soak/payload.h"

namespace soak {

using tensorwire::Code;
using tensorwire::Descriptor;
using tensorwire::Pipe;
using tensorwire::Result;
using tensorwire::Status;

inline constexpr auto tick = 20ms;
// These keep the whole mesh to a fraction of a core.
inline constexpr auto longest_gap = 500ms;
inline constexpr std::size_t longest_burst = 4;
inline constexpr std::size_t most_writes = 8;
inline constexpr std::size_t writes_per_give_up = 8;
// About what a large message takes, so that deadlines strike at every stage of one.
inline constexpr std::size_t longest_deadline_microseconds = 2000;
// How long the buffers of a failed read, and revoked memory, are watched for a late write.
inline constexpr auto quarantine_time = 500ms;

inline std::string loopback(std::uint16_t port) { return "127.0.0.1:" + std::to_string(port); }

inline std::string describe(const Status& status) {
  return std::string(to_string(status.code())) + " (" + status.message() + ")";
}

/// Memory that is exposed to the peer.
struct Loan {
  std::shared_ptr<Payload> memory;
  tensorwire::ExposureToken token;
};

/// One end of a pipe.
struct Connection {
  Pipe pipe;
  /// 0 for the end that dialled.
  std::size_t end = 0;
  /// An accepted pipe learns these two from its first message.
  std::optional<std::size_t> link{};
  Time dialled{};
  bool ended = false;
  Time next_burst{};
  std::size_t calls_pending = 0;
  std::size_t writes_pending = 0;
  std::uint64_t next_to_write = 0;
  std::uint64_t next_to_describe = 0;
  std::uint64_t given_up_in_a_row = 0;
  /// One past the last message whose write, and whose read, succeeded.
  std::uint64_t written = 0;
  std::uint64_t read = 0;
  /// By seed, until they are revoked.
  std::map<std::uint64_t, Loan> loans{};
};

/// One context of a worker, with its links. The thread in `run` starts the traffic and callbacks
/// answer it, both under one lock.
class Station {
 public:
  Station(Board& board, std::size_t worker, std::size_t profile, std::uint64_t seed)
      : board_(board),
        worker_(worker),
        profile_(profile),
        polled_((worker + profile) % 3 == 0),
        random_(seed),
        context_({.name = "worker" + std::to_string(worker),
                  .mode = polled_ ? tensorwire::Mode::poll : tensorwire::Mode::thread,
                  .transports = profiles[profile].transports,
                  .channels = profiles[profile].channels,
                  // Every fault would log a line.
                  .log_level = std::getenv("TENSORWIRE_LOG") != nullptr
                                   ? std::nullopt
                                   : std::optional(tensorwire::LogLevel::off),
                  .secret = board.secret.data(),
                  .peer_timeout = peer_timeout}) {}

  [[nodiscard]] bool empty() const { return empty_; }

  void run() {
    WorkerEntry& entry = board_.workers[worker_];
    const auto listener = context_.listen(loopback(entry.ports[profile_]));
    if (!listener) {
      fail("listen gave " + describe(listener.status()));
    }
    listener_ = *listener;
    locked([&] { accept(); });
    while (!entry.leave) {
      entry.ticked[profile_] = Clock::now();
      locked([&] { step(); });
      const Time next = Clock::now() + tick;
      while (polled_ && Clock::now() < next) {
        if (const auto polled = context_.poll(next); !polled) {
          fail("poll gave " + describe(polled.status()));
        }
      }
      std::this_thread::sleep_until(next);
    }
    locked([&] { leaving_ = true; });
    context_.close();
    locked([&] {
      if (!calls_.empty()) {
        fail(std::string("the context closed without the callback of ") +
             calls_.begin()->second.name);
      }
    });
  }

 private:
  struct Call {
    const char* name;
    Connection* connection;
    Time made;
  };

  struct Quarantined {
    std::shared_ptr<Payload> payload;
    Time until;
    const char* since;
  };

  // In loans.cpp.
  void lend(Connection& connection, Header& header);
  void borrow(Connection& connection, const Header& header);
  void get(Connection& connection, const Header& header);
  void put(Connection& connection, const Header& header);
  bool proceed_with_loan(Connection& connection, const Header& header, const char* call,
                         const Status& status);
  void check_returned(Connection& connection, std::uint64_t seed);
  void revoke(Connection& connection, std::uint64_t seed);

  [[noreturn]] void fail(const std::string& what, const Connection* connection = nullptr) const {
    board_.failed = true;
    const std::string place = connection != nullptr && connection->link
                                  ? describe_link(*connection->link)
                                  : profiles[profile_].name;
    std::fprintf(stderr, "worker %zu, in %s mode, on %s: %s\n", worker_,
                 polled_ ? "poll" : "thread", place.c_str(), what.c_str());
    ::_exit(EXIT_FAILURE);
  }

  template <typename Body>
  void locked(const Body& body) {
    const std::lock_guard lock(mutex_);
    try {
      body();
    } catch (const std::exception& error) {
      fail(error.what());
    }
  }

  /// Every callback comes from here, so that one that fires twice, or never, is noticed.
  template <typename Argument = Status, typename Handler>
  tensorwire::Callback<Argument> track(const char* name, Connection* connection, Handler handler) {
    const std::uint64_t id = next_call_++;
    calls_[id] = {name, connection, Clock::now()};
    if (connection != nullptr) {
      ++connection->calls_pending;
    }
    return [this, id, name, connection, handler](const Argument& argument) {
      locked([&] {
        if (calls_.erase(id) == 0) {
          fail(std::string("a second callback for ") + name);
        }
        ++board_.callbacks;
        if (connection != nullptr) {
          --connection->calls_pending;
        }
        handler(argument);
      });
    };
  }

  void step() {
    const Time now = Clock::now();
    for (const auto& [id, call] : calls_) {
      // Both ends of a pipe keep sending, so only an accept may wait for long.
      if (call.connection != nullptr && now - call.made > patience) {
        fail(std::string("no callback for ") + call.name, call.connection);
      }
    }
    for (; !quarantine_.empty() && quarantine_.front().until < now; quarantine_.pop_front()) {
      if (const std::string where = quarantine_.front().payload->difference(scribble);
          !where.empty()) {
        fail(where + " changed after " + quarantine_.front().since);
      }
    }
    connections_.remove_if([&](Connection& connection) {
      while (connection.ended && !connection.loans.empty()) {
        revoke(connection, connection.loans.begin()->first);
      }
      const bool over = connection.ended && connection.calls_pending == 0;
      if (over) {
        count_traffic(connection.pipe);
      }
      return over;
    });
    for (Connection& connection : connections_) {
      if (connection.link && !connection.ended) {
        act(connection, now);
      }
    }
    dial_missing();
    empty_ = connections_.empty() && quarantine_.empty();
  }

  void dial_missing() {
    for (std::size_t link = 0; link < links.size(); ++link) {
      // Taken first, so that a rest which starts just after the check still excuses this pipe.
      const Time now = Clock::now();
      if (links[link].workers[0] != worker_ || links[link].profile != profile_ || board_.resting ||
          std::any_of(connections_.begin(), connections_.end(),
                      [&](const Connection& other) { return other.link == link; })) {
        continue;
      }
      const Pipe pipe = context_.connect(loopback(board_.link_entries[link].dial_port),
                                         {.deadline = patience / 2});
      await_message(connections_.emplace_back(Connection{pipe, 0, link, now}));
    }
  }

  void accept() {
    listener_.accept(track<Result<Pipe>>("an accept", nullptr, [this](const Result<Pipe>& pipe) {
      if (leaving_) {
        return;
      }
      if (!pipe) {
        fail("accept gave " + describe(pipe.status()));
      }
      ++board_.pipes;
      await_message(connections_.emplace_back(Connection{*pipe, 1}));
      accept();
    }));
  }

  /// Starts whatever is due on a live pipe.
  void act(Connection& connection, Time now) {
    const LinkEntry& entry = board_.link_entries[*connection.link];
    if (connection.end == 0 && connection.dialled < entry.abort_before.load()) {
      mark_ended(connection);
      connection.pipe.abort();
    } else if (connection.end == 0 && connection.dialled < entry.close_before.load()) {
      mark_ended(connection);
      connection.pipe.close(track(
          "a close", &connection,
          [this, &connection](const Status& status) { proceed(connection, "a close", status); }));
    } else if (now >= connection.next_burst) {
      connection.next_burst = now + random_.up_to(longest_gap);
      for (std::size_t left = 1 + random_.below(longest_burst);
           left > 0 && connection.writes_pending < most_writes; --left) {
        write(connection);
      }
    }
  }

  void write(Connection& connection, std::uint64_t returned = 0) {
    Header header{*connection.link, connection.dialled, connection.next_to_write++, random_.next()};
    header.returned = returned;
    lend(connection, header);
    // A loan needs both of its messages.
    const bool given_up =
        header.lent == 0 && returned == 0 && random_.below(writes_per_give_up) == 0;
    header.given_up = given_up ? 1 : 0;
    header.given_up_before = connection.given_up_in_a_row;
    connection.given_up_in_a_row = given_up ? connection.given_up_in_a_row + 1 : 0;
    const Plan plan(header.seed);
    const auto payload = std::make_shared<Payload>(context_, plan, random_);
    payload->fill(header.seed);
    ++connection.writes_pending;
    const auto done = [this, &connection, payload, sequence = header.sequence, given_up,
                       discarded = plan.discarded || plan.read_given_up](const Status& status) {
      // The buffers are ours again, so the peer must never be given this.
      payload->fill(scribble);
      --connection.writes_pending;
      if (discarded && status.code() == Code::discarded) {
        return;
      }
      if (given_up && (status || has_expired(status))) {
        return;
      }
      if (proceed(connection, "a write", status)) {
        check_order(connection, connection.written, sequence);
      } else {
        ++board_.transfers_interrupted;
      }
    };
    submit(given_up, [&](const tensorwire::CallOptions& options) {
      connection.pipe.write({{&header, sizeof header}, payload->views<tensorwire::Tensor>()},
                            track("a write", &connection, done), options);
    });
  }

  /// Makes a call, which if it is given up gets a short deadline, or a stop request right after.
  template <typename Submit>
  void submit(bool given_up, const Submit& call) {
    if (!given_up) {
      call({});
    } else if (random_.below(2) == 0) {
      call({.deadline = std::chrono::microseconds(random_.below(longest_deadline_microseconds))});
    } else {
      std::stop_source stop;
      call({.stop = stop.get_token()});
      stop.request_stop();
    }
  }

  /// Whether a call that was given up ended for that reason. Its neighbours show whether the pipe
  /// has gone on.
  bool has_expired(const Status& status) {
    const bool expired = status.code() == Code::timed_out || status.code() == Code::cancelled;
    board_.calls_given_up += expired ? 1 : 0;
    return expired;
  }

  void await_message(Connection& connection) {
    connection.pipe.read_descriptor(track<Result<Descriptor>>(
        "a read_descriptor", &connection, [this, &connection](const Result<Descriptor>& result) {
          if (proceed(connection, "a read_descriptor", result.status()) && !leaving_) {
            answer(connection, *result);
            await_message(connection);
          }
        }));
  }

  Header check_header(Connection& connection, const Descriptor& descriptor) {
    Header header{};
    if (descriptor.metadata().size() != sizeof header) {
      fail("metadata of the wrong length", &connection);
    }
    std::memcpy(&header, descriptor.metadata().data(), sizeof header);
    if (!connection.link && header.link < links.size() &&
        links[header.link].workers[1] == worker_) {
      connection.link = header.link;
      connection.dialled = header.dialled;
    }
    if (connection.link != header.link || connection.dialled != header.dialled) {
      fail("a message of another pipe", &connection);
    }
    if (header.sequence < connection.next_to_describe ||
        header.sequence - header.given_up_before > connection.next_to_describe) {
      fail("message " + std::to_string(header.sequence) + " came in place of " +
               std::to_string(connection.next_to_describe),
           &connection);
    }
    connection.next_to_describe = header.sequence + 1;
    return header;
  }

  void answer(Connection& connection, const Descriptor& descriptor) {
    const Header header = check_header(connection, descriptor);
    const Plan plan(header.seed);
    if (!std::equal(plan.sizes.begin(), plan.sizes.end(), descriptor.tensors().begin(),
                    descriptor.tensors().end(),
                    [](std::size_t size, const auto& tensor) { return size == tensor.length; })) {
      fail("tensors of the wrong lengths", &connection);
    }
    if (!connection.ended) {
      board_.link_entries[header.link].open[connection.end] = connection.dialled;
    }
    check_returned(connection, header.returned);
    borrow(connection, header);
    if (plan.discarded) {
      connection.pipe.discard(
          track("a discard", &connection, [this, &connection, header](const Status& status) {
            revoke(connection, header.returned);
            proceed(connection, "a discard", status);
          }));
      return;
    }
    const auto payload = std::make_shared<Payload>(context_, plan, random_);
    payload->fill(scribble);
    const auto done = [this, &connection, payload, header, plan](const Status& status) {
      // Not sooner, so that a put which follows this message may be under way.
      revoke(connection, header.returned);
      const bool withdrawn = header.given_up != 0 && status.code() == Code::cancelled;
      if (withdrawn || (plan.read_given_up && has_expired(status))) {
        if (status.message().ends_with(" before it began")) {
          static_cast<void>(connection.pipe.discard());
        }
        quarantine(payload, "its read had been given up");
        return;
      }
      if (!proceed(connection, "a read", status)) {
        ++board_.transfers_interrupted;
        quarantine(payload, "its read had failed");
        return;
      }
      if (const std::string where = payload->difference(header.seed); !where.empty()) {
        fail(where + " of message " + std::to_string(header.sequence) + " is wrong", &connection);
      }
      if (!plan.read_given_up) {
        check_order(connection, connection.read, header.sequence);
      }
      ++board_.messages_checked;
      board_.bytes_checked += plan.bytes();
      board_.link_entries[header.link].heard[connection.end] = Clock::now();
    };
    submit(plan.read_given_up, [&](const tensorwire::CallOptions& options) {
      connection.pipe.read(payload->views<tensorwire::Buffer>(), track("a read", &connection, done),
                           options);
    });
  }

  void quarantine(const std::shared_ptr<Payload>& payload, const char* since) {
    payload->fill(scribble);
    quarantine_.push_back({payload, Clock::now() + quarantine_time, since});
  }

  /// Not for a call that was given up, which succeeds out of turn if its work is done.
  void check_order(const Connection& connection, std::uint64_t& count, std::uint64_t sequence) {
    if (sequence < count) {
      fail("message " + std::to_string(sequence) + " succeeded after a later one", &connection);
    }
    count = sequence + 1;
  }

  /// Whether the call succeeded. If not, a fault on this very link must explain it.
  bool proceed(Connection& connection, const char* call, const Status& status) {
    if (status) {
      return true;
    }
    constexpr std::array endings{Code::peer_lost, Code::closed,      Code::cancelled,
                                 Code::discarded, Code::unreachable, Code::timed_out};
    if (std::find(endings.begin(), endings.end(), status.code()) == endings.end()) {
      fail(std::string(call) + " gave " + describe(status), &connection);
    }
    // A pipe that has not yet named its link is judged by the end that dialled it.
    if (connection.link &&
        board_.link_entries[*connection.link].calm_since.load() < connection.dialled) {
      fail(std::string(call) + " gave " + describe(status) + " with no fault on that link",
           &connection);
    }
    // Not aborted: the library must end the pipe's other calls by itself.
    mark_ended(connection);
    return false;
  }

  void mark_ended(Connection& connection) {
    connection.ended = true;
    if (connection.link) {
      Time mine = connection.dialled;
      board_.link_entries[*connection.link].open[connection.end].compare_exchange_strong(mine, {});
    }
  }

  void count_traffic(const Pipe& pipe) {
    ProfileEntry& entry = board_.traffic[profile_];
    const tensorwire::Stats stats = pipe.stats();
    const std::vector<tensorwire::Path> paths = pipe.paths();
    entry.messages += stats.messages_received;
    for (std::size_t index = 0; index < channel_names.size(); ++index) {
      for (const tensorwire::ChannelStats& channel : stats.channels) {
        entry.bytes[index] += channel.name == channel_names[index] ? channel.bytes_received : 0;
      }
      for (const tensorwire::Path& path : paths) {
        if (path.active && path.name == channel_names[index] && stats.messages_received > 0) {
          entry.available[index] = true;
        }
      }
    }
  }

  Board& board_;
  const std::size_t worker_;
  const std::size_t profile_;
  const bool polled_;
  std::atomic<bool> empty_ = false;

  std::mutex mutex_;
  Random random_;
  bool leaving_ = false;
  std::uint64_t next_call_ = 0;
  std::map<std::uint64_t, Call> calls_;
  std::list<Connection> connections_;
  std::list<Quarantined> quarantine_;

  tensorwire::Context context_;
  tensorwire::Listener listener_;
};

}  // namespace soak
