#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/loop/reactor.h"
#include "core/pipe/dial_failures.h"
#include "platform/address.h"

namespace tensorwire::detail {

class ContextCore;

/// A real peer greets in a round trip or two. A listener that is short of room may drop a
/// connection that has had this long.
inline constexpr Duration stranger_grace = std::chrono::seconds(1);

/// Finds the connection on which a pipe's peer answers. In each *round* it looks each target up,
/// and tries each of its addresses in turn.
class Dialer {
 public:
  /// `on_done` is called from `start` at the earliest, and again only after `reject`. It may
  /// destroy the dialer. A `persistent` dialer starts another round when every address has failed.
  Dialer(ContextCore& context, std::vector<Address> targets, bool persistent,
         std::function<void(Result<Fd>)> on_done);
  ~Dialer();
  Dialer(const Dialer&) = delete;
  Dialer& operator=(const Dialer&) = delete;

  void start() noexcept;
  /// When the connection that it has just given must have brought a hello, or else give way.
  [[nodiscard]] TimePoint hello_deadline() const noexcept;
  /// That connection was no good, so it goes on. `unreachable` means that it stayed silent.
  void reject(const Status& why) noexcept;
  /// For a deadline: what each address did when it was last tried.
  [[nodiscard]] Status give_up();

 private:
  void begin_round();
  void look_up_next();
  void on_resolved(Result<std::vector<SocketAddress>> addresses);
  void try_next();
  void on_writable();
  void on_timer();
  void note_failure(const Status& status);
  void end_round();
  void finish(Result<Fd> result);
  template <typename Step>
  void guarded(Step step) noexcept;

  /// The one being tried.
  [[nodiscard]] const SocketAddress& address() const noexcept { return addresses_[next_ - 1]; }
  [[nodiscard]] bool is_alone() const noexcept {
    return targets_.size() == 1 && addresses_.size() == 1;
  }

  ContextCore& context_;
  std::vector<Address> targets_;
  const bool persistent_;
  std::function<void(Result<Fd>)> on_done_;
  /// How a lookup finds its way back. Null inside once the dialer has gone.
  std::shared_ptr<Dialer*> self_;

  /// Of the target being tried.
  std::vector<SocketAddress> addresses_;
  std::size_t next_target_ = 0;
  std::size_t next_ = 0;
  DialFailures failures_;
  Duration pause_;
  Duration hello_patience_;
  /// In this round, an address accepted and then said nothing.
  bool met_silence_ = false;
  /// The connection has been given, and not rejected.
  bool greeting_ = false;
  bool dialled_twice_ = false;
  TimePoint dialled_at_{};
  Fd socket_;
  std::optional<Watcher> watcher_;
  Timer timer_;
};

}  // namespace tensorwire::detail
