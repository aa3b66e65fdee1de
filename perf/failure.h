#pragma once

#include <new>
#include <stdexcept>
#include <utility>

#include "tensorwire/status.h"

namespace tensorwire::perf {

/// Something did not work: exit status 1. Any text from a peer in it is already escaped.
class Failure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The user asked for something that makes no sense: exit status 2.
class UsageError : public Failure {
 public:
  using Failure::Failure;
};

/// An exception's text for the user. It allocates nothing.
inline const char* explain(const std::exception& error) noexcept {
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "this host is out of memory"
                                                                : error.what();
}

inline void require(const Status& status) {
  if (!status.ok()) [[unlikely]] {
    throw Failure(status.message());
  }
}

template <typename T>
T require(Result<T> result) {
  require(result.status());
  return *std::move(result);
}

/// For a call whose arguments the user typed, so that `invalid_argument` is the user's mistake.
inline void require_usable(const Status& status) {
  if (status.code() == Code::invalid_argument) {
    throw UsageError(status.message());
  }
  require(status);
}

}  // namespace tensorwire::perf
