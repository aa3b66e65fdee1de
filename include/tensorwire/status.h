#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "tensorwire/export.h"

namespace tensorwire {

/// Why an operation ended. The numbers are stable, and later releases may add more.
enum class Code : std::uint8_t {
  ok = 0,
  closed = 1,                 ///< One end closed the pipe, listener or context in good order.
  peer_lost = 2,              ///< The peer died or aborted, or the connection was broken off.
  unreachable = 3,            ///< No connection could be made, or no permitted path works.
  timed_out = 4,              ///< The deadline passed.
  cancelled = 5,              ///< A stop request, `abort()` or the context's end stopped it.
  discarded = 6,              ///< The receiver chose not to read the message.
  invalid_argument = 7,       ///< The caller's mistake. Nothing moved.
  invalid_device = 8,         ///< A device that this process, or the peer, does not have.
  device_error = 9,           ///< A device failed during the transfer.
  protocol_error = 10,        ///< The peer broke the protocol, or does not speak it.
  incompatible_version = 11,  ///< The peers have no protocol version in common.
  unauthenticated = 12,       ///< A peer did not prove who it is.
  resource_exhausted = 13,    ///< A stated limit, or a resource of this host, ran out.
  address_in_use = 14,        ///< Something else listens on that address.
  callback_failed = 15,       ///< One of the pipe's callbacks threw.
  revoked = 16,               ///< The owner has revoked the token of a `get` or a `put`.
};

/// The enumerator's name, such as "peer_lost".
TENSORWIRE_API std::string_view to_string(Code code) noexcept;

/// Success, or a code and a sentence that names the cause. Cheap to copy.
class [[nodiscard]] Status {
 public:
  Status() noexcept = default;
  TENSORWIRE_API Status(Code code, std::string_view message) noexcept;

  [[nodiscard]] bool ok() const noexcept { return code_ == Code::ok; }
  explicit operator bool() const noexcept { return ok(); }
  [[nodiscard]] Code code() const noexcept { return code_; }

  /// Empty on success. Any text from a peer in it is already escaped.
  [[nodiscard]] TENSORWIRE_API const std::string& message() const noexcept;

 private:
  std::shared_ptr<const std::string> message_;
  Code code_ = Code::ok;
};

/// A value, or the error that took its place.
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Status error) noexcept
      : status_(error.ok() ? Status(Code::invalid_argument,
                                    "a Result was made with neither value nor error")
                           : std::move(error)) {}

  [[nodiscard]] bool ok() const noexcept { return value_.has_value(); }
  explicit operator bool() const noexcept { return ok(); }
  [[nodiscard]] const Status& status() const noexcept { return status_; }

  /// These need `ok()`. Without a value they throw `std::bad_optional_access`.
  T& operator*() & { return value_.value(); }
  const T& operator*() const& { return value_.value(); }
  T operator*() && { return std::move(value_).value(); }
  T* operator->() { return &value_.value(); }
  const T* operator->() const { return &value_.value(); }

 private:
  Status status_;
  std::optional<T> value_;
};

/// Makes text from a peer safe for a terminal or a log. Printable UTF-8 stays, a backslash is
/// doubled, and every other byte becomes `\xNN`.
TENSORWIRE_API std::string escape(std::string_view text);

}  // namespace tensorwire
