#pragma once

#include <sys/types.h>

#include <memory>
#include <vector>

#include "array.h"
#include "blocking.h"
#include "mailbox.h"
#include "tensorwire/pipe.h"

namespace tensorwire::python {

/// One call in the library's callback form, and the memory that it uses. Its callback never needs
/// the GIL, so a thread that holds the GIL may wait for it.
class Operation {
 public:
  /// `call(callback, options)` submits it. `Argument` is what the callback takes.
  template <typename Argument = Status, typename Call>
  static std::shared_ptr<Operation> start(Deadline deadline, Call call,
                                          std::vector<Array> held = {}) {
    auto operation = std::make_shared<Operation>();
    operation->held_ = std::move(held);
    call(operation->callback<Argument>(), CallOptions{deadline, operation->stop_.get_token()});
    operation->note_submitted();
    return operation;
  }

  /// The two steps of that, for a call that is submitted in another way.
  template <typename Argument = Status>
  [[nodiscard]] Callback<Argument> callback() const {
    return [outcome = outcome_](Argument argument) { finish(*outcome, std::move(argument)); };
  }
  void note_submitted() noexcept { process_ = ::getpid(); }

  Operation();
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  /// Stops the call and waits for it, so that its memory is never freed in flight.
  ~Operation();

  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }
  /// Has `id()` posted at the end. False, with nothing posted, if it has ended already.
  bool watch(std::shared_ptr<Mailbox> mailbox);
  /// Whether it ended in time. Runs signal handlers, and raises what they do.
  bool wait(Deadline deadline);
  /// Ends it now, unless it has ended.
  void stop();
  /// Asks for that, and does not wait.
  void request_stop();

  /// Whether it was submitted by this process, and has yet to end.
  [[nodiscard]] bool is_under_way() {
    return process_ == ::getpid() && !ends_by(Clock::time_point());
  }

  /// These need it to have ended.
  [[nodiscard]] const Status& status() const noexcept;
  [[nodiscard]] Descriptor descriptor() const;
  [[nodiscard]] Pipe take_pipe();

 private:
  struct Outcome;
  static void finish(Outcome& outcome, Status status);
  static void finish(Outcome& outcome, Result<Descriptor> descriptor);
  static void finish(Outcome& outcome, Result<Pipe> pipe);
  bool ends_by(Deadline deadline);

  const std::uint64_t id_;
  const std::shared_ptr<Outcome> outcome_;
  std::stop_source stop_;
  std::vector<Array> held_;
  /// Where it was submitted. In a forked child it never ends.
  pid_t process_ = 0;
};

enum class Pace {
  brief,      ///< Too short to be worth a thread's wake-up. Only Ctrl-C is heard meanwhile.
  may_stall,  ///< So are other signals, if the program handles any.
};

/// Brief if the arrays are small enough to travel with a descriptor.
Pace pace_of(const std::vector<Array>& arrays) noexcept;

/// Blocks in a call that a deadline would break, and so cannot be cut into slices. `call` takes
/// either `(options)` or `(callback, options)`. If a signal handler raises, the call is stopped,
/// unless it is left running in `interrupted`.
template <typename Call>
Status transfer(Deadline deadline, Pace pace, Call call,
                std::shared_ptr<Operation>* interrupted = nullptr) {
  CallOptions options{deadline};
  if (on_main_thread()) {
    std::optional<std::stop_token> token =
        pace == Pace::brief || !handles_other_signals() ? interrupt_token() : std::nullopt;
    run_signal_handlers();
    if (!token) {
      // Slower by a thread's wake-up, but the handler runs meanwhile, and stops it only by raising.
      const auto operation = Operation::start(deadline, call);
      if (interrupted != nullptr) {
        *interrupted = operation;
      }
      operation->wait({});
      return operation->status();
    }
    options.stop = std::move(*token);
  }
  Status status = without_gil([&] { return call(options); });
  if (!status) [[unlikely]] {
    run_signal_handlers();
  }
  return status;
}

void bind_operations(nb::module_& module);

}  // namespace tensorwire::python
