#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "platform/error.h"

namespace tensorwire::detail {

/// Holds the first reason for which a pipe must end. Any layer may raise one and carry on; the
/// session acts on it once the stack has unwound.
class Fault {
 public:
  explicit operator bool() const noexcept { return !status_.ok(); }
  [[nodiscard]] const Status& status() const noexcept { return status_; }
  /// What a call is told that is made after the end.
  [[nodiscard]] const Status& lasting_status() const noexcept {
    return lasting_.ok() ? status_ : lasting_;
  }
  /// The status without the peer's name, as the peer is told it.
  [[nodiscard]] std::string_view cause() const noexcept {
    return std::string_view(status_.message()).substr(cause_start_);
  }
  [[nodiscard]] bool was_given_up() const noexcept { return !lasting_.ok(); }
  /// Whether the peer ended the pipe. If so, what it had sent whole is still good.
  [[nodiscard]] bool came_from_peer() const noexcept {
    return !was_given_up() && (status_.code() == Code::closed || status_.code() == Code::peer_lost);
  }

  /// Such as "worker3 at 10.0.0.7:7400". Already escaped.
  [[nodiscard]] const std::string& peer() const noexcept { return peer_; }
  void set_peer(std::string peer) { peer_ = std::move(peer); }

  /// An error that names the peer.
  [[nodiscard]] Status describe(Code code, std::string_view cause) const noexcept {
    return error(code, "pipe to {}: {}", peer_, cause);
  }

  [[gnu::noinline]] void raise(Status status) noexcept {
    if (status_.ok()) {
      status_ = std::move(status);
    }
  }
  void raise(Code code, std::string_view cause) noexcept {
    if (status_.ok()) {
      replace(code, cause);
    }
  }
  /// For one call's deadline or stop request. Other calls must not take that for their own, so
  /// those that are pending end with `pending`, and those made afterwards with `later`.
  void give_up(Code pending, Code later, std::string_view cause) noexcept {
    if (status_.ok()) {
      replace(pending, cause);
      lasting_ = describe(later, cause);
    }
  }
  void replace(Code code, std::string_view cause) noexcept {
    status_ = describe(code, cause);
    cause_start_ = status_.message().size() - std::min(cause.size(), status_.message().size());
  }
  /// For a connection that is dropped before the handshake has admitted a peer.
  void clear() noexcept {
    status_ = lasting_ = Status();
    cause_start_ = 0;
  }

  /// Runs a step that must not throw. Gives false, having raised the fault, if memory ran out.
  template <typename Step>
  bool attempt(Step step) noexcept try {
    step();
    return true;
  } catch (const std::bad_alloc&) {
    raise(out_of_memory());
    return false;
  }

  template <typename... Arguments>
  [[gnu::cold]] void breach(fmt::format_string<Arguments...> format,
                            Arguments&&... arguments) noexcept {
    const Status lie =
        format_error(Code::protocol_error, format, fmt::make_format_args(arguments...));
    raise(lie.code(),
          error(lie.code(), "the peer broke the protocol: {}", lie.message()).message());
  }

 private:
  Status status_;
  Status lasting_;
  std::size_t cause_start_ = 0;
  std::string peer_;
};

}  // namespace tensorwire::detail
