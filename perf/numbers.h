#pragma once

// Reads the numbers that users type. Each call throws a `UsageError` that names `option`.
//
// Spaces round a number and the case of its unit do not matter. Digits may be grouped by `_`, and
// an exponent may follow them, as in "1_000" and "1e6".

#include <cstddef>
#include <string_view>
#include <vector>

namespace tensorwire::perf {

/// Reads a whole number such as "64" or "10,000".
std::size_t parse_count(std::string_view option, std::string_view text, std::size_t least,
                        std::size_t most);

/// Reads a time such as "0.5", "500ms" or "2 min", and gives it in seconds.
double parse_seconds(std::string_view option, std::string_view text, double least, double most);

/// Reads a size such as "8", "1,048,576", "4K" or "1.5 MiB". K and KiB count in 1024s, KB in 1000s,
/// and likewise M, G and T.
std::size_t parse_size(std::string_view option, std::string_view text);

/// Reads the list that `--size` takes, such as "0, 8, 4K". An error names the bad item. Commas
/// group digits only where no list is written so: "1,000" is one size, and "64,512" is two.
std::vector<std::size_t> parse_sizes(std::string_view text);

/// Whether commas divide it into groups of three digits, as in "65,536".
bool has_grouped_digits(std::string_view text);

}  // namespace tensorwire::perf
