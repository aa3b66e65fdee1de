#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "support/system.h"

namespace tensorwire::test {

/// Carries notes between the two sides of a test, without the library.
class Link {
 public:
  explicit Link(File socket = File()) : socket_(std::move(socket)) {}

  /// The note must not be empty.
  void send(std::string_view note) const;
  /// The next note; an empty one if the other side has hung up, and none after the time-out.
  [[nodiscard]] std::optional<std::string> receive(std::chrono::milliseconds timeout) const;
  /// The next note. Throws if none comes.
  [[nodiscard]] std::string receive() const;
  void hang_up() const;

 private:
  File socket_;
};

/// Runs part of a test in another process, or on another thread.
///
/// The process is a fresh run of this program, filtered to the current test. It repeats the test
/// up to this constructor, runs the body, and exits. So a test makes one `Peer` (whose body may
/// make another) or several with one body, and what it does before that must be harmless to repeat.
///
/// The destructor waits for the body. A failed assertion, a crash or any output in the process
/// fails the test with that text, and a skip there skips it. The process dies with its parent.
class Peer {
 public:
  enum class Place { process, thread };
  using Body = std::function<void(const Link&)>;

  Peer(Place place, const Body& body);
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer();

  [[nodiscard]] const Link& link() const { return link_; }
  /// Ends the process with SIGKILL.
  void kill();
  /// Stops the process with SIGSTOP, and waits until it has. `thaw` or the destructor resumes it.
  void freeze();
  void thaw();
  /// Lets the destructor wait this many times the usual patience.
  void extend_patience(int factor) { patience_factor_ = factor; }

  /// Whether this process is only repeating the test on its way to a peer's body.
  static bool replaying();
  /// Gives a check that a peer's process makes after its body.
  static void check_at_exit(void (*check)());

 private:
  void spawn(const File& far_end);
  int reap();
  void report(int wait_status) const;

  Link link_;
  std::thread thread_;
  File output_;
  pid_t pid_ = -1;
  bool killed_ = false;
  bool frozen_ = false;
  int patience_factor_ = 1;
};

/// Runs `body` in a process of its own, after `prepare` has changed that process in ways that
/// cannot be undone. The body's peer inherits the changes. `prepare` may skip the test.
void isolated(const std::function<void()>& prepare, const std::function<void()>& body);

/// For `prepare`: lets the process open as many file descriptors as it may, or skips the test if
/// that is fewer than `count`.
void allow_descriptors(std::size_t count);

/// Runs `body` with an environment variable set, and so in a process of its own.
void with_variable(const char* name, const char* value, const std::function<void()>& body);

}  // namespace tensorwire::test
