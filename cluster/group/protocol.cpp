#include "cluster/group/protocol.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "cluster/schedule/reduction.h"

namespace tensorwire::cluster {

Key proof_of(const Key& token, bool dials, int from, int to) {
  return derive(token, fmt::format("{} {} {}", dials ? "dial" : "answer", from, to));
}

std::string_view name_of(Kind kind) noexcept {
  constexpr std::array<std::string_view, 11> names{
      "barrier", "broadcast",  "reduce", "all_reduce", "reduce_scatter", "gather", "all_gather",
      "scatter", "all_to_all", "send",   "recv"};
  const auto index = static_cast<std::size_t>(kind);
  return index < names.size() ? names[index] : "an unknown call";
}

std::string describe(const Signature& call) {
  std::vector<std::string> parts;
  if (reduces(call.kind)) {
    parts.emplace_back(name_of(call.op));
  }
  if (call.dtype_bits != 0) {
    parts.push_back(name_of(DType{call.dtype_code, call.dtype_bits}));
  }
  if (call.kind != Kind::barrier && call.kind != Kind::all_to_all) {
    parts.push_back(call.detail == 0
                        ? fmt::format("{} bytes", call.bytes)
                        : fmt::format("uneven lengths up to {} bytes, with the hash {:x}",
                                      call.bytes, call.detail & 0xffffff));
  }
  if (has_root(call.kind)) {
    parts.push_back(fmt::format("root {}", call.root()));
  }
  if (call.tag() != 0 || !is_collective(call.kind)) {
    parts.push_back(fmt::format("tag {}", call.tag()));
  }
  return fmt::format("{}({})", name_of(call.kind), fmt::join(parts, ", "));
}

std::string list_ranks(std::span<const int> ranks, const std::function<std::string(int)>& name) {
  constexpr std::size_t most_listed = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t index = 0; index < std::min(ranks.size(), most_listed); ++index) {
    text += fmt::format("{}{}",
                        index == 0                  ? ""
                        : index + 1 == ranks.size() ? " and "
                                                    : ", ",
                        ranks[index]);
    text += name ? fmt::format(" ({})", name(ranks[index])) : "";
  }
  return ranks.size() > most_listed
             ? fmt::format("{} and {} more", text, ranks.size() - most_listed)
             : text;
}

}  // namespace tensorwire::cluster
