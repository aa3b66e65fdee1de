#pragma once

// The messages of the soak. A seed decides all of one, so its receiver knows what to expect.

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

#include "soak/board.h"
#include "tensorwire/tensorwire.h"

namespace soak {

/// The pattern of memory that holds no message.
inline constexpr std::uint64_t scribble = 0;

/// A message's metadata.
struct Header {
  std::uint64_t link;
  /// Tells the pipes of one link apart.
  Time dialled;
  std::uint64_t sequence;
  std::uint64_t seed;
  /// The seed of a loan that it makes, or 0; and that loan's token.
  std::uint64_t lent = 0;
  tensorwire::ExposureToken token{};
  /// The seed of a loan that it gives back, or 0.
  std::uint64_t returned = 0;
  /// Whether its write is given up; and how many writes in a row just before it were.
  std::uint64_t given_up = 0;
  std::uint64_t given_up_before = 0;
};

struct Plan {
  explicit Plan(std::uint64_t seed) {
    Random random(seed);
    discarded = random.below(20) == 0;
    read_given_up = random.below(15) == 0;
    const bool many = random.below(50) == 0;
    sizes.resize(many ? random.below(200) : random.below(5));
    for (std::size_t& size : sizes) {
      // Mostly small, with enough on either side of the inline limit and of a lane's stripe.
      const std::size_t share = many ? 0 : random.below(100);
      const std::size_t bits = share < 80 ? random.below(17) : share < 97 ? 19 : 22;
      size = random.below(std::size_t{1} << bits);
    }
  }

  [[nodiscard]] std::size_t bytes() const {
    return std::accumulate(sizes.begin(), sizes.end(), std::size_t{0});
  }

  std::vector<std::size_t> sizes;
  /// Whether the receiver drops it unread.
  bool discarded = false;
  /// Whether the receiver gives up on its read, perhaps too late.
  bool read_given_up = false;
};

/// The memory of one message's tensors, each of a kind and an alignment chosen at random.
class Payload {
 public:
  Payload(tensorwire::Context& context, const Plan& plan, Random& random) {
    for (const std::size_t size : plan.sizes) {
      const std::size_t offset = random.below(16);
      const std::size_t kind = size < least_in_region ? 0 : random.below(3);
      Block& block = blocks_.emplace_back();
      if (kind == 2) {
        block.region = region_of(context.allocate(offset + size));
      } else {
        block.heap = std::make_unique_for_overwrite<std::byte[]>(offset + size);
      }
      if (kind == 1) {
        block.region = region_of(context.register_memory(block.heap.get(), offset + size));
      }
      block.bytes = {(block.heap ? block.heap.get() : block.region.data()) + offset, size};
    }
  }

  /// The tensors end to end in one region, of either kind. The plan must have some bytes.
  static Payload in_one_region(tensorwire::Context& context, const Plan& plan, Random& random) {
    Payload payload;
    // The first block holds the memory of all.
    Block& whole = payload.blocks_.emplace_back();
    const std::size_t size = plan.bytes();
    if (random.below(2) == 0) {
      whole.region = region_of(context.allocate(size));
    } else {
      whole.heap = std::make_unique_for_overwrite<std::byte[]>(size);
      whole.region = region_of(context.register_memory(whole.heap.get(), size));
    }
    std::byte* next = whole.region.data();
    payload.blocks_.resize(plan.sizes.size());
    for (std::size_t index = 0; index < plan.sizes.size(); next += plan.sizes[index++]) {
      payload.blocks_[index].bytes = {next, plan.sizes[index]};
    }
    return payload;
  }
  [[nodiscard]] const tensorwire::Region& region() const { return blocks_.front().region; }

  /// As `GetPiece`s or as `PutPiece`s, for such a region.
  template <typename Piece>
  [[nodiscard]] std::vector<Piece> pieces() const {
    std::vector<Piece> all;
    std::uint64_t offset = 0;
    for (const Block& block : blocks_) {
      all.push_back({.offset = offset, .data = block.bytes.data(), .length = block.bytes.size()});
      offset += block.bytes.size();
    }
    return all;
  }

  /// As `Tensor`s or as `Buffer`s.
  template <typename View>
  [[nodiscard]] std::vector<View> views() const {
    std::vector<View> all;
    for (const Block& block : blocks_) {
      all.push_back({.data = block.bytes.data(), .length = block.bytes.size()});
    }
    return all;
  }

  void fill(std::uint64_t seed) const {
    Random random(seed);
    for (const Block& block : blocks_) {
      const std::byte* source = pattern(random);
      for (std::size_t at = 0; at < block.bytes.size(); at += period) {
        std::memcpy(&block.bytes[at], source, std::min(period, block.bytes.size() - at));
      }
    }
  }

  /// Where it first differs from the seed's pattern, or an empty string.
  [[nodiscard]] std::string difference(std::uint64_t seed) const {
    Random random(seed);
    for (std::size_t index = 0; index < blocks_.size(); ++index) {
      const std::span<const std::byte> bytes = blocks_[index].bytes;
      const std::byte* expected = pattern(random);
      for (std::size_t at = 0; at < bytes.size(); at += period) {
        const std::size_t count = std::min(period, bytes.size() - at);
        if (std::memcmp(&bytes[at], expected, count) != 0) {
          const std::byte* wrong = std::mismatch(expected, expected + count, &bytes[at]).second;
          return "byte " + std::to_string(wrong - bytes.data()) + " of " +
                 std::to_string(bytes.size()) + " in tensor " + std::to_string(index);
        }
      }
    }
    return {};
  }

 private:
  // A prime, so that bytes misplaced by a power of two never match.
  static constexpr std::size_t period = 65'521;
  // Smaller tensors go inline wherever they lie, and a region for each would take most of the time.
  static constexpr std::size_t least_in_region = 4096;

  struct Block {
    std::unique_ptr<std::byte[]> heap;
    tensorwire::Region region;
    std::span<std::byte> bytes;
  };

  Payload() = default;

  static tensorwire::Region region_of(const tensorwire::Result<tensorwire::Region>& result) {
    if (!result) {
      throw std::runtime_error("no region: " + result.status().message());
    }
    return *result;
  }

  // Windows on a table of noise keep filling and checking at the speed of memcpy.
  static const std::byte* pattern(Random& random) {
    static const std::vector<std::byte> table = [] {
      std::vector<std::byte> bytes(2 * period);
      Random noise(1);
      for (std::size_t at = 0; at < period; ++at) {
        bytes[at] = bytes[at + period] = static_cast<std::byte>(noise.next());
      }
      return bytes;
    }();
    return &table[random.below(period)];
  }

  std::vector<Block> blocks_;
};

}  // namespace soak
