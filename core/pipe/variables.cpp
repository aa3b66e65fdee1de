#include "core/pipe/variables.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "platform/text.h"
#include "tensorwire/status.h"

namespace tensorwire::detail {
namespace {

constexpr std::string_view prefix = "tensorwire_";
/// Enough for two letters that have changed places.
constexpr std::size_t max_slips = 2;

/// How far a name is from that of a real variable. Both are in lower case. One with a word missing
/// or added, as TENSORWIRE_TIMEOUT and TENSORWIRE_LOG_LEVEL are, counts as just near enough.
std::size_t distance(std::string_view name, std::string_view real) {
  const std::size_t slips = edit_distance(name, real);
  const bool is_part = name.starts_with(prefix) && name.size() > prefix.size() + max_slips &&
                       real.find(name.substr(prefix.size()), prefix.size()) != std::string::npos;
  return is_part || name.starts_with(real) ? std::min(slips, max_slips) : slips;
}

}  // namespace

std::vector<std::pair<LogLevel, std::string>> remark_on_variables() {
  std::vector<std::pair<LogLevel, std::string>> remarks;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    const std::string_view name = setting.substr(0, setting.find('='));
    const std::string lower = normalise(name);
    if (edit_distance(std::string_view(lower).substr(0, prefix.size()), prefix) > max_slips ||
        std::find(variable::all.begin(), variable::all.end(), name) != variable::all.end()) {
      continue;
    }
    const auto distance_to = [&](const char* real) { return distance(lower, normalise(real)); };
    const char* nearest = std::ranges::min(variable::all, {}, distance_to);
    if (distance_to(nearest) <= max_slips) {
      remarks.emplace_back(
          LogLevel::warning,
          fmt::format("{} is set, but has no effect; did you mean {}?", escape(name), nearest));
    } else if (lower.starts_with(prefix)) {
      remarks.emplace_back(LogLevel::debug,
                           fmt::format("{} is set, but has no effect", escape(name)));
    }
  }
  return remarks;
}

}  // namespace tensorwire::detail
