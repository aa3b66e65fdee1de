#include "numbers.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "failure.h"
#include "words.h"

namespace tensorwire::perf {
namespace {

constexpr std::size_t group_digits = 3;

struct Quantity {
  double number = 0;
  /// In lower case, and with no spaces.
  std::string unit;
};

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

bool is_digits(std::string_view text) {
  return !text.empty() && std::all_of(text.begin(), text.end(), is_digit);
}

std::vector<std::string_view> split_at_commas(std::string_view text) {
  std::vector<std::string_view> items;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t comma = std::min(text.find(',', start), text.size());
    items.push_back(text.substr(start, comma - start));
    start = comma + 1;
  }
  return items;
}

UsageError refusal(std::string_view option, std::string_view text, std::string_view why) {
  return UsageError(fmt::format("{}: '{}' {}", option, escape(text), why));
}

// Nothing, unless it starts with a finite number that is not negative.
std::optional<Quantity> read_quantity(std::string_view option, std::string_view typed) {
  std::string_view text = trim(typed);
  if (text.find(',') != std::string_view::npos && !has_grouped_digits(text)) {
    throw refusal(option, typed,
                  "has a comma that is ambiguous; give one number, with a point for a fraction "
                  "and _ between thousands");
  }
  if (text.starts_with('+')) {
    text.remove_prefix(1);
  }
  std::string plain;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool groups = (text[i] == '_' || text[i] == ',') && i != 0 && i + 1 != text.size() &&
                        is_digit(text[i - 1]) && is_digit(text[i + 1]);
    if (!groups) {
      plain += text[i];
    }
  }
  // The number is read before spaces are dropped, so that "8 64" is an error and not 864.
  const char* const end = plain.data() + plain.size();
  double number = 0;
  const auto [unit, error] = std::from_chars(plain.data(), end, number);
  if (error != std::errc() || !std::isfinite(number) || std::signbit(number)) {
    return std::nullopt;
  }
  return Quantity{number, normalise({unit, end})};
}

std::optional<double> bytes_per(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") {
    return 1;
  }
  const std::size_t prefix = std::string_view("kmgt").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (prefix == std::string_view::npos ||
      !(rest.empty() || rest == "i" || rest == "ib" || rest == "b")) {
    return std::nullopt;
  }
  return std::pow(rest == "b" ? 1000.0 : 1024.0, static_cast<double>(prefix + 1));
}

std::optional<double> seconds_per(std::string_view unit) {
  constexpr std::array<std::pair<std::string_view, double>, 11> units = {{
      {"", 1},
      {"us", 1e-6},
      {"ms", 1e-3},
      {"s", 1},
      {"sec", 1},
      {"second", 1},
      {"m", 60},
      {"min", 60},
      {"minute", 60},
      {"h", 3600},
      {"hour", 3600},
  }};
  if (unit.size() > 3 && unit.ends_with('s')) {
    unit.remove_suffix(1);
  }
  const auto* const found = std::find_if(units.begin(), units.end(),
                                         [unit](const auto& one) { return one.first == unit; });
  return found == units.end() ? std::nullopt : std::optional(found->second);
}

// Such as the "024" of "1,024": no list has it, unless all of its sizes are padded with zeros.
bool is_inner_group(std::string_view item) {
  return item.starts_with('0') && item.find_first_not_of("0123456789") >= group_digits &&
         item.size() >= group_digits;
}

}  // namespace

bool has_grouped_digits(std::string_view text) {
  const std::vector<std::string_view> groups = split_at_commas(trim(text));
  return groups.size() > 1 && std::all_of(groups.begin(), groups.end(), is_digits) &&
         groups.front().size() <= group_digits && !groups.front().starts_with('0') &&
         std::all_of(groups.begin() + 1, groups.end(),
                     [](std::string_view group) { return group.size() == group_digits; });
}

std::size_t parse_count(std::string_view option, std::string_view text, std::size_t least,
                        std::size_t most) {
  const std::optional<Quantity> count = read_quantity(option, text);
  // To many, "1.000" is a thousand.
  const bool has_point = text.find('.') != std::string_view::npos &&
                         text.find_first_of("eE") == std::string_view::npos;
  if (!count || !count->unit.empty() || has_point || count->number != std::floor(count->number) ||
      count->number < static_cast<double>(least) || count->number > static_cast<double>(most)) {
    throw refusal(option, text,
                  fmt::format("is not a whole number from {} to {}, with no unit", least, most));
  }
  return static_cast<std::size_t>(count->number);
}

double parse_seconds(std::string_view option, std::string_view text, double least, double most) {
  if (text.find(',') != std::string_view::npos) {
    throw refusal(option, text, "has a comma that is ambiguous; write 1.5 or 1500");
  }
  const std::optional<Quantity> time = read_quantity(option, text);
  const std::optional<double> scale = time ? seconds_per(time->unit) : std::nullopt;
  if (!scale) {
    throw refusal(option, text,
                  "is not a time; give seconds, or a number with a unit (ms, s, min, h)");
  }
  const double seconds = time->number * *scale;
  if (seconds < least || seconds > most) {
    throw refusal(option, text, fmt::format("is not from {} to {} seconds", least, most));
  }
  return seconds;
}

std::size_t parse_size(std::string_view option, std::string_view text) {
  const std::optional<Quantity> size = read_quantity(option, text);
  const std::optional<double> scale = size ? bytes_per(size->unit) : std::nullopt;
  if (!scale) {
    throw refusal(
        option, text,
        "is not a size; give a number with an optional unit "
        "(B, K, M, G, KiB, MiB, GiB, KB, MB, GB), such as 4K, and commas between those of a list");
  }
  const double bytes = size->number * *scale;
  if (bytes > static_cast<double>(max_size)) {
    throw refusal(option, text,
                  fmt::format("is more than the largest size, {}", format_size(max_size)));
  }
  // Forgives the rounding of a decimal fraction, as in "1.1KB".
  constexpr double tolerance = 1e-3;
  if (std::abs(bytes - std::round(bytes)) > tolerance) {
    throw refusal(option, text, "is not a whole number of bytes");
  }
  return static_cast<std::size_t>(std::round(bytes));
}

std::vector<std::size_t> parse_sizes(std::string_view text) {
  constexpr std::string_view option = "--size";
  const std::vector<std::string_view> items = split_at_commas(trim(text));
  if (!is_inner_group(items.front()) && std::any_of(items.begin(), items.end(), is_inner_group)) {
    if (!has_grouped_digits(text)) {
      throw refusal(option, text,
                    "is ambiguous, since commas separate sizes; write a thousand as 1000 or 1_000");
    }
    return {parse_size(option, text)};
  }
  std::vector<std::size_t> sizes;
  for (const std::string_view item : items) {
    if (items.size() > 1 && trim(item).empty()) {
      throw refusal(option, text, "has a comma with no size before or after it");
    }
    sizes.push_back(parse_size(option, item));
  }
  return sizes;
}

}  // namespace tensorwire::perf
