#pragma once

#include <pthread.h>

#include <csignal>
#include <exception>
#include <thread>
#include <utility>

#include "tensorwire/status.h"

namespace tensorwire::detail {

/// While it lasts, this thread and those that it starts take none of the program's asynchronous
/// signals.
class SignalsBlocked {
 public:
  SignalsBlocked() noexcept;
  ~SignalsBlocked();
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;

 private:
  sigset_t before_{};
};

/// Starts a named thread with those signals blocked. It is not joinable if the system refused.
template <typename Body>
std::thread start_thread(const char* name, Body body) noexcept {
  const SignalsBlocked blocked;
  try {
    return std::thread([name, run = std::move(body)]() mutable {
      ::pthread_setname_np(::pthread_self(), name);
      run();
    });
  } catch (const std::exception&) {
    return {};
  }
}

/// The same, detached. Gives whether it started.
template <typename Body>
bool start_detached(const char* name, Body body) noexcept {
  std::thread thread = start_thread(name, std::move(body));
  if (!thread.joinable()) {
    return false;
  }
  thread.detach();
  return true;
}

/// The error for a thread that did not start. `purpose` is such as "to send heartbeats".
Status no_thread(std::string_view purpose) noexcept;

}  // namespace tensorwire::detail
