#include "words.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

#include "failure.h"

namespace tensorwire::perf {
namespace {

constexpr std::array<std::string_view, 5> binary_units = {"B", "KiB", "MiB", "GiB", "TiB"};

}  // namespace

std::string normalise(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if (std::isspace(byte) == 0) {
      result += static_cast<char>(std::tolower(byte));
    }
  }
  return result;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view spaces = " \t\n\v\f\r";
  text.remove_prefix(std::min(text.find_first_not_of(spaces), text.size()));
  return text.substr(0, text.find_last_not_of(spaces) + 1);
}

std::size_t parse_choice(std::string_view option, std::string_view text,
                         std::span<const std::string_view> choices) {
  const auto spelling = [](std::string word) {
    std::replace(word.begin(), word.end(), '_', '-');
    return word;
  };
  const auto found = std::find_if(choices.begin(), choices.end(), [&](std::string_view choice) {
    return spelling(std::string(choice)) == spelling(normalise(text));
  });
  if (found == choices.end()) {
    const bool several = text.find(',') != std::string_view::npos;
    throw UsageError(fmt::format("{}: {} '{}'; choose one of {}", option,
                                 several ? "takes one value, not the list" : "unknown value",
                                 escape(text), fmt::join(choices, ", ")));
  }
  return static_cast<std::size_t>(found - choices.begin());
}

Memory parse_memory(std::string_view option, std::string_view text) {
  const std::string word = normalise(text);
  Device gpu{.type = DeviceType::cuda};
  if (const std::size_t colon = word.find(':'); colon != std::string::npos) {
    std::from_chars(word.data() + colon + 1, word.data() + word.size(), gpu.index);
  }
  for (const Device device : {Device{}, gpu}) {
    for (const Memory memory : {Memory{false, device}, {true, device}, {false, device, true}}) {
      if (device.index >= 0 && format_memory(memory) == word) {
        return memory;
      }
    }
  }
  throw UsageError(fmt::format(
      "{}: unknown value '{}'; choose one of heap, region, cuda:N, cuda-region:N, cuda-mappable:N",
      option, escape(text)));
}

std::string format_memory(Memory memory) {
  if (memory.on_gpu()) {
    const char* kind = memory.mappable ? "-mappable" : memory.region ? "-region" : "";
    return fmt::format("cuda{}:{}", kind, memory.device.index);
  }
  return memory.region ? "region" : "heap";
}

std::string format_size(std::size_t bytes) {
  std::size_t unit = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && unit + 1 < binary_units.size(); ++unit) {
    bytes /= 1024;
  }
  return fmt::format("{} {}", bytes, binary_units.at(unit));
}

std::string format_amount(std::size_t bytes) {
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < binary_units.size(); ++unit) {
    amount /= 1024;
  }
  return fmt::format("{:.1f} {}", amount, binary_units.at(unit));
}

}  // namespace tensorwire::perf
