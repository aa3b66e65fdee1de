#include "platform/text.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tensorwire::detail {

std::string_view trim(std::string_view text) noexcept {
  text.remove_prefix(std::min(text.find_first_not_of(white_space), text.size()));
  return text.substr(0, text.find_last_not_of(white_space) + 1);
}

std::string normalise(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (white_space.find(c) == std::string_view::npos) {
      result += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    }
  }
  return result;
}

std::vector<std::string_view> split_list(std::string_view text) {
  std::vector<std::string_view> entries;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(',', start), text.size());
    if (const std::string_view entry = trim(text.substr(start, end - start)); !entry.empty()) {
      entries.push_back(entry);
    }
    start = end + 1;
  }
  return entries;
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  // From what has been seen of `from`, to each prefix of `to`.
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t index = 1; index < row.size(); ++index) {
      const std::size_t replaced = diagonal + (letter == to[index - 1] ? 0 : 1);
      diagonal =
          std::exchange(row[index], std::min({replaced, row[index] + 1, row[index - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace tensorwire::detail
