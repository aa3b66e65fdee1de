#pragma once

#include <string>
#include <string_view>
#include <vector>

// Text as people type it into options and variables.

namespace tensorwire::detail {

inline constexpr std::string_view white_space = " \t\r\n";

std::string_view trim(std::string_view text) noexcept;

/// In lower case, and without white space.
std::string normalise(std::string_view text);

/// The entries between commas, trimmed. Empty ones are left out.
std::vector<std::string_view> split_list(std::string_view text);

/// How many letters must be added, dropped or replaced to turn one into the other.
std::size_t edit_distance(std::string_view from, std::string_view to);

}  // namespace tensorwire::detail
