#include "arguments.h"

#include <fmt/format.h>

#include <algorithm>

#include "failure.h"
#include "words.h"

namespace tensorwire::perf {
namespace {

bool is_option(std::string_view word) { return word.starts_with("--") || word == "-h"; }

// Adds to `value` the words at the front of `rest` that belong to it, and takes them from `rest`.
void extend(std::string& value, Operand operand, std::span<const std::string>& rest) {
  for (; !rest.empty() && !is_option(rest.front()); rest = rest.subspan(1)) {
    const std::string& next = rest.front();
    if (operand == Operand::address && !value.empty() && !value.ends_with(',') &&
        !next.starts_with(',')) {
      return;
    }
    // Only the library reads addresses, so it gets no space that was not typed inside one.
    value += value.empty() || operand == Operand::address ? next : " " + next;
  }
}

}  // namespace

std::vector<std::string> tidy_arguments(
    std::span<const std::string> words,
    const std::function<Operand(const std::string&)>& operand_of) {
  std::vector<std::string> tidy;
  while (!words.empty() && words.front() != "--") {
    std::string word = words.front();
    words = words.subspan(1);
    if (!word.starts_with("--")) {
      if (!is_option(word) && !word.empty()) {
        extend(word, Operand::address, words);
      }
      tidy.push_back(std::move(word));
      continue;
    }
    const std::size_t equals = std::min(word.find('='), word.size());
    std::string name = normalise(word.substr(0, equals));
    std::replace(name.begin(), name.end(), '_', '-');
    const Operand operand = operand_of(name);
    if (operand == Operand::none) {
      tidy.push_back(name + word.substr(equals));
      continue;
    }
    std::string value = word.substr(std::min(equals + 1, word.size()));
    if (equals == word.size() && !words.empty() && words.front() == "=") {
      words = words.subspan(1);
    }
    extend(value, operand, words);
    if (trim(value).empty()) {
      throw UsageError(fmt::format("{} needs a value", name));
    }
    tidy.insert(tidy.end(), {std::move(name), std::move(value)});
  }
  tidy.insert(tidy.end(), words.begin(), words.end());
  return tidy;
}

}  // namespace tensorwire::perf
