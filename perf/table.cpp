#include "table.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "output.h"
#include "words.h"

namespace tensorwire::perf {
namespace {

void print_columns(const std::array<std::string_view, 9>& cells, std::size_t test_width) {
  std::string line = fmt::format("{:<{}} {:>11}  {:<9} {:<13} {:>9} {:>9} {:>9} {:>11}  {}",
                                 cells[0], std::max<std::size_t>(test_width, 9), cells[1], cells[2],
                                 cells[3], cells[4], cells[5], cells[6], cells[7], cells[8]);
  line.erase(line.find_last_not_of(' ') + 1);
  print_line(line);
}

}  // namespace

std::string figure(double value) {
  const int places =
      value <= 0 ? 0 : std::clamp(2 - static_cast<int>(std::floor(std::log10(value))), 0, 6);
  return fmt::format("{:.{}f}", value, places);
}

void print_table_heading(bool verified, std::string_view rate, std::size_t test_width) {
  print_columns({"test", "size", "transport", "channel", "p50 us", "p99 us", "GB/s", rate,
                 verified ? "verified" : ""},
                test_width);
}

void print_table_row(std::string_view test, const Measurement& row, std::size_t test_width) {
  print_columns({test, format_size(row.workload.size), row.transport, row.channel,
                 figure(row.p50_us), figure(row.p99_us), figure(row.gb_per_s),
                 figure(row.messages_per_s), row.verified ? "yes" : ""},
                test_width);
}

nlohmann::ordered_json row_as_json(std::string_view test, const Measurement& row) {
  return {{"test", test},
          {"size", row.workload.size},
          {"tensors", row.workload.tensors},
          {"transport", row.transport},
          {"channel", row.channel},
          {"p50_us", row.p50_us},
          {"p99_us", row.p99_us},
          {"gb_per_s", row.gb_per_s},
          {"messages_per_s", row.messages_per_s},
          {"verified", row.verified}};
}

}  // namespace tensorwire::perf
