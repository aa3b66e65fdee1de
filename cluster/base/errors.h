#pragma once

#include <fmt/format.h>

#include <string>
#include <utility>

#include "tensorwire/status.h"

namespace tensorwire::cluster {

template <typename... Arguments>
[[gnu::cold, gnu::noinline]] Status failure(Code code, fmt::format_string<Arguments...> text,
                                            Arguments&&... arguments) {
  return {code, fmt::format(text, std::forward<Arguments>(arguments)...)};
}

template <typename... Arguments>
Status mistake(fmt::format_string<Arguments...> text, Arguments&&... arguments) {
  return failure(Code::invalid_argument, text, std::forward<Arguments>(arguments)...);
}

inline Status empty(std::string_view type) {
  return mistake("this {} is empty: it was default-constructed, or moved from", type);
}

inline Status no_memory() noexcept { return {Code::resource_exhausted, "out of memory"}; }

/// For a status that says nothing that its caller could act on.
inline void ignore(const Status& /*status*/) noexcept {}

}  // namespace tensorwire::cluster
