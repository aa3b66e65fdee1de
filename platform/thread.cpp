#include "platform/thread.h"

#include "platform/error.h"

namespace tensorwire::detail {

SignalsBlocked::SignalsBlocked() noexcept {
  sigset_t blocked;
  sigfillset(&blocked);
  // Faults must reach the program's crash handlers, and ticks its profiler.
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS, SIGPROF}) {
    sigdelset(&blocked, signal);
  }
  pthread_sigmask(SIG_BLOCK, &blocked, &before_);
}

SignalsBlocked::~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

Status no_thread(std::string_view purpose) noexcept {
  return error(Code::resource_exhausted,
               "this process cannot start a thread {}; raise `ulimit -u`, or its limit on memory",
               purpose);
}

}  // namespace tensorwire::detail
