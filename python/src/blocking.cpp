#include "blocking.h"

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <mutex>
#include <system_error>
#include <thread>

namespace tensorwire::python {
namespace {

[[noreturn]] void stay_forever() noexcept {
  for (;;) {
    ::pause();
  }
}

/// Turns SIGINT into a stop request, which a signal handler may not make itself. Never destroyed.
class Interrupts {
 public:
  Interrupts() {
    ::sem_init(&posted_, 0, 0);
    sigset_t all;
    sigset_t before;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, &before);
    try {
      std::thread([this] { relay(); }).detach();
    } catch (...) {
      ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
      throw;
    }
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void post() noexcept {
    ++signals_;
    ::sem_post(&posted_);
  }

  /// Earlier signals do not stop it.
  std::stop_token token() {
    if (signals_ != signals_before_source_) [[unlikely]] {
      const std::lock_guard lock(mutex_);
      source_ = std::stop_source();
      signals_before_source_ = signals_;
    }
    return source_.get_token();
  }

 private:
  void relay() noexcept {
    ::pthread_setname_np(::pthread_self(), "tensorwire-int");
    for (;;) {
      ::sem_wait(&posted_);
      const std::lock_guard lock(mutex_);
      if (signals_ != signals_before_source_) {
        source_.request_stop();
      }
    }
  }

  sem_t posted_{};
  std::atomic<unsigned> signals_ = 0;
  std::mutex mutex_;
  unsigned signals_before_source_ = 0;
  std::stop_source source_;
};

using SignalHandler = void (*)(int);

std::atomic<unsigned long> main_thread = 0;
std::atomic<unsigned> forks = 0;
std::atomic<Interrupts*> interrupts = nullptr;
/// Set once. Standing in front of any other handler could make a cycle, if that one calls ours.
std::atomic<SignalHandler> interpreter_handler = nullptr;

void on_interrupt(int number) {
  const int saved = errno;
  interpreter_handler.load()(number);
  if (Interrupts* relay = interrupts) {
    relay->post();
  }
  errno = saved;
}

bool stand_in_front_of(struct sigaction action) {
  if ((action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN ||
      (interpreter_handler != nullptr && interpreter_handler != action.sa_handler)) {
    return false;
  }
  const nb::module_ signals = nb::module_::import_("_signal");
  if (!signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler"))) {
    return false;
  }
  interpreter_handler = action.sa_handler;
  action.sa_handler = on_interrupt;
  return ::sigaction(SIGINT, &action, nullptr) == 0;
}

}  // namespace

std::optional<double> seconds_of(Timeout timeout, const char* argument) {
  if (timeout.is_none()) {
    return std::nullopt;
  }
  double seconds = 0;
  if (!nb::try_cast(timeout, seconds)) [[unlikely]] {
    if (!nb::hasattr(timeout, "total_seconds")) {
      wrong_type(argument, "a number of seconds, a timedelta or None", timeout);
    }
    seconds = nb::cast<double>(timeout.attr("total_seconds")());
  }
  if (std::isnan(seconds)) {
    refuse(std::string("the ") + argument + " is not a number");
  }
  return seconds;
}

Deadline deadline_after(Timeout timeout) {
  const std::optional<double> seconds = seconds_of(timeout);
  return seconds ? Deadline(std::chrono::duration<double>(*seconds)) : Deadline();
}

Unlocked::~Unlocked() {
  // A finalising interpreter ends a thread that asks for the GIL, by unwinding its stack. That must
  // not reach the callers, whose destructors need the GIL.
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    stay_forever();
  }
}

void watch_main_thread() {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  ::pthread_atfork(nullptr, nullptr, [] {
    main_thread = ::pthread_self();
    interrupts = nullptr;
    ++forks;
  });
}

unsigned fork_count() noexcept { return forks.load(std::memory_order_relaxed); }

bool on_main_thread() noexcept { return ::pthread_self() == main_thread; }

bool handles_other_signals() noexcept {
  for (const int number : {SIGTERM, SIGALRM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) {
    struct sigaction action {};
    ::sigaction(number, nullptr, &action);
    if (action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) {
      return true;
    }
  }
  return false;
}

std::optional<std::stop_token> interrupt_token() {
  // `signal.signal` replaces our handler without notice, so each call has to look.
  struct sigaction action {};
  ::sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
    return std::stop_token();
  }
  if (action.sa_handler != on_interrupt && !stand_in_front_of(action)) {
    return std::nullopt;
  }
  if (interrupts == nullptr) [[unlikely]] {
    try {
      interrupts = new Interrupts;
    } catch (const std::system_error&) {
      return std::nullopt;
    }
  }
  return interrupts.load()->token();
}

}  // namespace tensorwire::python
