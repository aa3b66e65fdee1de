#include "program.h"

#include <cstdlib>
#include <stdexcept>

namespace tensorwire::test {

std::string example(std::string_view name) {
  // For tests that have been moved since they were built.
  const char* moved = std::getenv("TENSORWIRE_TEST_EXAMPLES");
  return std::string(moved == nullptr ? EXAMPLES_FOLDER : moved) + "/" + std::string(name);
}

std::string Program::address() {
  constexpr std::string_view prefix = "listening on ";
  do {
    const std::size_t start = output_.text.find(prefix);
    const std::size_t end = output_.text.find('\n', start);
    if (end != std::string::npos) {
      return output_.text.substr(start + prefix.size(), end - start - prefix.size());
    }
  } while (output_.read_more(patience()));
  throw std::runtime_error("the program never listened, and printed: " + escape(output_.text));
}

Verdict Program::exits_with(int status, Words words, std::chrono::milliseconds timeout) {
  while (output_.read_more(timeout)) {
  }
  const int actual = child_.wait();
  // A sanitizer's exit status may be the one that was expected.
  if (actual != status || output_.text.find("Sanitizer") != std::string::npos) {
    return ::testing::AssertionFailure() << "exit status " << actual << ", after:\n"
                                         << output_.text;
  }
  return contains(output_.text, words);
}

}  // namespace tensorwire::test
