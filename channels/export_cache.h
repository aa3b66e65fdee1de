#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>

namespace tensorwire::detail {

/// What a channel keeps for each region that it has opened to the peer, by the region's id. An
/// export is *in use* from each `use` until its `release`.
template <typename Export>
class ExportCache {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return entries_.size(); }
  [[nodiscard]] bool contains(std::uint64_t region) const { return entries_.contains(region); }
  void add(std::uint64_t region, Export value) {
    entries_.emplace(region, Entry{std::move(value)});
  }

  const Export& use(std::uint64_t region) {
    Entry& entry = entries_.at(region);
    ++entry.uses;
    entry.last_use = ++clock_;
    return entry.value;
  }
  void release(std::uint64_t region) { --entries_.at(region).uses; }

  /// Each takes an export out, if there is one: the region's, or the one longest out of use.
  std::optional<Export> remove(std::uint64_t region) {
    auto entry = entries_.extract(region);
    return entry ? std::optional(std::move(entry.mapped().value)) : std::nullopt;
  }
  std::optional<Export> evict() {
    const auto oldest =
        std::min_element(entries_.begin(), entries_.end(), [](auto& one, auto& other) {
          return std::pair(one.second.uses != 0, one.second.last_use) <
                 std::pair(other.second.uses != 0, other.second.last_use);
        });
    return oldest != entries_.end() && oldest->second.uses == 0 ? remove(oldest->first)
                                                                : std::nullopt;
  }

 private:
  struct Entry {
    Export value;
    std::size_t uses = 0;
    std::uint64_t last_use = 0;
  };

  std::unordered_map<std::uint64_t, Entry> entries_;
  std::uint64_t clock_ = 0;
};

}  // namespace tensorwire::detail
