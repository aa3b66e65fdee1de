#pragma once

// Puts a command line, as people type it, in the form that the parser takes.

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace tensorwire::perf {

/// What follows an option.
enum class Operand : std::uint8_t {
  /// Nothing: it is a flag, or no option at all.
  none,
  /// A number or a name, whose words the shell may have split: `--size 1 MiB`.
  text,
  /// An address, which is split only at the commas of a list.
  address,
};

/// Gives each option's name in lower case and with `-` for `_`, and then its value as one word.
/// Throws a `UsageError` if an option lacks its value.
std::vector<std::string> tidy_arguments(
    std::span<const std::string> words,
    const std::function<Operand(const std::string&)>& operand_of);

}  // namespace tensorwire::perf
