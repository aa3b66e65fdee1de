#pragma once

#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "failure.h"

namespace tensorwire::perf {

/// Throws a `Failure` that says so, if the thread cannot be started.
template <typename Work>
std::jthread start_thread(Work work) {
  try {
    return std::jthread(std::move(work));
  } catch (const std::system_error& error) {
    throw Failure("cannot start a thread: " + error.code().message() +
                  "; raise the limit on threads or on memory");
  }
}

}  // namespace tensorwire::perf
