#pragma once

#include <c10/util/Exception.h>
#include <unistd.h>

#include "completers.h"
#include "tensorwire/context.h"

namespace tensorwire_torch {

/// What a process's groups share. It is never destroyed, since its threads may use Python.
class Runtime {
 public:
  /// Throws if the environment has a bad option.
  Runtime() { TORCH_CHECK_VALUE(context_.status().ok(), context_.status().message()); }

  tensorwire::Context& context() noexcept { return context_; }
  [[nodiscard]] bool inherited() const noexcept { return process_ != ::getpid(); }

  void refuse_if_inherited() const {
    TORCH_CHECK(!inherited(), "a forked child cannot use the process group that it inherited");
  }
  Completers& completers() noexcept { return completers_; }

  /// For the interpreter's exit. Every call ends, and every future's callbacks run.
  void close() {
    if (!inherited()) {
      context_.close();
      completers_.wait_until_idle();
    }
  }

 private:
  const pid_t process_ = ::getpid();
  tensorwire::Context context_;
  Completers completers_;
};

}  // namespace tensorwire_torch
