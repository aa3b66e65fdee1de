#pragma once

// The rows that `tensorwire perf` prints.

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "client.h"

namespace tensorwire::perf {

/// With at least three digits.
std::string figure(double value);

/// `test_width` is the length of the longest test's name. `rate` heads the last column of figures.
void print_table_heading(bool verified, std::string_view rate, std::size_t test_width = 0);
void print_table_row(std::string_view test, const Measurement& row, std::size_t test_width = 0);
/// The fields that every test has.
nlohmann::ordered_json row_as_json(std::string_view test, const Measurement& row);

}  // namespace tensorwire::perf
