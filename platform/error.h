#pragma once

#include <fmt/core.h>

#include <new>
#include <string>
#include <string_view>

#include "tensorwire/status.h"

namespace tensorwire::detail {

[[gnu::cold]] Status format_error(Code code, fmt::string_view format,
                                  fmt::format_args arguments) noexcept;

/// With no memory for the sentence, it gives the code alone.
template <typename... Arguments>
[[gnu::cold]] Status error(Code code, fmt::format_string<Arguments...> format,
                           Arguments&&... arguments) noexcept {
  return format_error(code, format, fmt::make_format_args(arguments...));
}

/// The system's text for an `errno` value, with the remedy where one is known.
std::string describe_errno(int number);

/// Whether an `errno` value says that this host has run out of memory or file descriptors.
bool is_shortage(int number) noexcept;

/// "WHAT: TEXT". The code is `resource_exhausted` or `address_in_use` where `number` says so, and
/// `otherwise` if not.
Status os_error(Code otherwise, std::string_view what, int number);

/// Needs no memory to report that there is none.
const Status& out_of_memory() noexcept;

/// Gives `call()`, which is a `Status` or a `Result`, or else the error for having no memory.
template <typename Call>
auto unless_out_of_memory(Call call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }
}

}  // namespace tensorwire::detail
