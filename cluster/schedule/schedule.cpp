#include "cluster/schedule/schedule.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <map>

// A pattern is written once, as a *plan* that spreads blocks from their owners. Run backwards, the
// same plan collects them: that makes a reduce of a broadcast, a gather of a scatter, and a
// reduce-scatter of an all-gather.

namespace tensorwire::cluster {
namespace {

using Action = Step::Action;
using Ranks = std::vector<int>;
using Blocks = std::vector<int>;

/// Blocks start on cache lines, and so on elements.
constexpr std::size_t block_alignment = 64;

struct Hop {
  bool sends = false;
  int peer = 0;
  Blocks blocks;
};
using Plan = std::vector<Hop>;

int count_of(const Ranks& ranks) { return static_cast<int>(ranks.size()); }

int place_in(const Ranks& members, int rank) {
  return static_cast<int>(std::find(members.begin(), members.end(), rank) - members.begin());
}

Plan reversed(Plan plan) {
  std::reverse(plan.begin(), plan.end());
  for (Hop& hop : plan) {
    hop.sends = !hop.sends;
  }
  return plan;
}

/// Gives every member all the members' blocks, in ceil(log2 n) rounds, for any n. Each receives a
/// block once, so it is also the least in bytes. In a round, a member that has the blocks of the
/// next `have` members gets more from the one just past them.
void add_all_gather(Plan& plan, const Ranks& members, int rank,
                    const std::function<Blocks(int place)>& blocks_of) {
  const int count = count_of(members);
  const int own = place_in(members, rank);
  const auto add = [&](bool sends, int peer, int first, int last) {
    Hop hop{sends, members[peer % count], {}};
    for (int place = first; place < last; ++place) {
      const Blocks blocks = blocks_of(place % count);
      hop.blocks.insert(hop.blocks.end(), blocks.begin(), blocks.end());
    }
    if (!hop.blocks.empty()) {
      std::sort(hop.blocks.begin(), hop.blocks.end());
      plan.push_back(std::move(hop));
    }
  };
  std::vector<int> goals;
  for (int goal = count; goal > 1; goal = (goal + 1) / 2) {
    goals.insert(goals.begin(), goal);
  }
  for (const int goal : goals) {
    const int have = (goal + 1) / 2;
    add(true, own + count - have, own, own + goal - have);
    add(false, own + have, own + have, own + goal);
  }
}

/// Between hosts, each lane's ranks gather among themselves, so a block enters a host once. Then
/// each host's ranks gather. `of_ranks` says that there is a block for each rank, and not for each
/// lane of each host.
Plan plan_all_gather(const Topology& topology, int rank, bool of_ranks) {
  const int lanes = topology.lanes;
  const auto hosts = static_cast<int>(topology.hosts.size());
  const Ranks& local = topology.hosts[topology.host_of[rank]];
  const int place = place_in(local, rank);
  const auto blocks_at = [&](int lane, int host) {
    Blocks blocks;
    for (int index = lane; of_ranks && index < count_of(topology.hosts[host]); index += lanes) {
      blocks.push_back(topology.hosts[host][index]);
    }
    return of_ranks ? blocks : Blocks{lane * hosts + host};
  };
  Plan plan;
  if (place < lanes) {
    for (int index = place + lanes; of_ranks && index < count_of(local); index += lanes) {
      plan.push_back({false, local[index], {local[index]}});
    }
    Ranks lane;
    for (const Ranks& host : topology.hosts) {
      lane.push_back(host[place]);
    }
    add_all_gather(plan, lane, rank, [&](int host) { return blocks_at(place, host); });
  } else if (of_ranks) {
    plan.push_back({true, local[place % lanes], {rank}});
  }
  add_all_gather(plan, local, rank, [&](int lane) {
    Blocks blocks;
    for (int host = 0; lane < lanes && host < hosts; ++host) {
      const Blocks more = blocks_at(lane, host);
      blocks.insert(blocks.end(), more.begin(), more.end());
    }
    return blocks;
  });
  return plan;
}

/// The hosts' ranks, with the root's host first, and the root first on it.
std::vector<Ranks> hosts_from(const Topology& topology, int root) {
  std::vector<Ranks> hosts = topology.hosts;
  std::rotate(hosts.begin(), hosts.begin() + topology.host_of[root], hosts.end());
  std::rotate(hosts[0].begin(), hosts[0].begin() + place_in(hosts[0], root), hosts[0].end());
  return hosts;
}

/// Block 0 goes from the first member to the second, and from each after that to `children` more.
void add_tree(Plan& plan, const Ranks& members, int rank, int children) {
  const int own = place_in(members, rank);
  if (own == count_of(members)) {
    return;
  }
  if (own != 0) {
    plan.push_back({false, members[own == 1 ? 0 : (own - 2) / children + 1], {0}});
  }
  const int first = own == 0 ? 1 : (own - 1) * children + 2;
  for (int child = first; child < std::min(own * children + 2, count_of(members)); ++child) {
    plan.push_back({true, members[child], {0}});
  }
}

Plan plan_broadcast(const Topology& topology, int rank, const Recipe& recipe) {
  const std::vector<Ranks> hosts = hosts_from(topology, recipe.root);
  const int children = recipe.shallow ? 2 : 1;
  Ranks leaders;
  for (const Ranks& host : hosts) {
    leaders.push_back(host[0]);
  }
  Plan plan;
  add_tree(plan, leaders, rank, children);
  for (const Ranks& host : hosts) {
    add_tree(plan, host, rank, children);
  }
  return plan;
}

/// A binomial tree, which takes each member's block from the first member to it.
Plan plan_halving(const Ranks& members, int rank) {
  const int own = place_in(members, rank);
  Plan plan;
  for (int first = 0, last = count_of(members); last - first > 1;) {
    const int middle = first + (last - first + 1) / 2;
    if (own == first || own == middle) {
      plan.push_back({own == first, members[own == first ? middle : first],
                      Blocks(members.begin() + middle, members.begin() + last)});
    }
    (own < middle ? last : first) = middle;
  }
  return plan;
}

Plan plan_scatter(const Topology& topology, int rank, const Recipe& recipe) {
  Ranks members;
  for (const Ranks& host : hosts_from(topology, recipe.root)) {
    members.insert(members.end(), host.begin(), host.end());
  }
  if (recipe.shallow) {
    return plan_halving(members, rank);
  }
  if (rank != recipe.root) {
    return {{false, recipe.root, {rank}}};
  }
  Plan plan;
  for (int place = 1; place < count_of(members); ++place) {
    plan.push_back({true, members[place], {members[place]}});
  }
  return plan;
}

/// Turns plans into steps, and keeps track of where each block is.
class Builder {
 public:
  /// The blocks that are not `own`, which is -1 for none, go to `others`.
  Builder(int rank, int blocks, Space start, int own, Space others)
      : rank_(rank), own_(own), others_(others), where_(blocks, start), sent_(blocks, false) {
    program_.blocks = blocks;
  }

  /// A block that this rank has not sent away is combined with the one that comes, if `reducing`.
  void add(const Plan& plan, bool reducing, bool merging = false) {
    for (const Hop& hop : plan) {
      Step step{.action = hop.sends                           ? Action::send
                          : reducing && !sent_[hop.blocks[0]] ? Action::reduce
                                                              : Action::receive,
                .peer = hop.peer};
      for (const int block : hop.blocks) {
        const Piece piece{block, 1, where_[block], block == own_ ? Space::output : others_};
        Piece* last = merging && !step.pieces.empty() ? &step.pieces.back() : nullptr;
        if (last != nullptr && last->first + last->count == block) {
          ++last->count;
        } else {
          step.pieces.push_back(piece);
        }
        where_[block] = hop.sends ? where_[block] : piece.to;
        sent_[block] = sent_[block] || hop.sends;
        program_.uses_work |= !hop.sends && piece.to == Space::work;
      }
      add(std::move(step));
    }
  }

  void add(Step step) {
    if (step.action != Action::complete) {
      step.ordinal = (step.action == Action::send ? sends_ : receives_)[step.peer]++;
    }
    program_.steps.push_back(std::move(step));
  }

  /// Unless a step has put it there.
  void copy_to_output(int block) {
    if (where_[block] == Space::input) {
      add({.action = Action::copy, .peer = rank_, .pieces = {{.first = block}}});
    }
  }
  void complete(int block) {
    add({.action = Action::complete, .peer = rank_, .pieces = {{.first = block}}});
  }

  Program finish() {
    const std::vector<Step>& steps = program_.steps;
    for (std::size_t index = 0; index < steps.size(); ++index) {
      if (steps[index].action != Action::send && steps[index].action != Action::complete) {
        program_.inbound.push_back(static_cast<int>(index));
      }
    }
    std::stable_sort(program_.inbound.begin(), program_.inbound.end(),
                     [&](int one, int other) { return steps[one].peer < steps[other].peer; });
    receives_.erase(rank_);
    for (const auto& [peer, count] : receives_) {
      program_.sources.push_back(peer);
    }
    sends_.merge(receives_);
    for (const auto& [peer, count] : sends_) {
      program_.peers.push_back(peer);
    }
    return std::move(program_);
  }

 private:
  const int rank_;
  const int own_;
  const Space others_;
  std::vector<Space> where_;
  std::vector<bool> sent_;
  std::map<int, std::uint16_t> sends_;
  std::map<int, std::uint16_t> receives_;
  Program program_;
};

Program make_all_reduce(const Topology& topology, int rank) {
  const auto hosts = static_cast<int>(topology.hosts.size());
  const int host = topology.host_of[rank];
  const Plan plan = plan_all_gather(topology, rank, false);
  Builder builder(rank, topology.lanes * hosts, Space::output, -1, Space::output);
  builder.add(reversed(plan), true, true);
  if (const int lane = place_in(topology.hosts[host], rank); lane < topology.lanes) {
    builder.complete(lane * hosts + host);
  }
  builder.add(plan, false, true);
  return builder.finish();
}

Program make_all_to_all(int size, int rank) {
  Builder builder(rank, size, Space::input, -1, Space::output);
  // Each rank starts with another peer, so that none is the target of all at once.
  for (int distance = 1; distance < size; ++distance) {
    builder.add({{true, (rank + distance) % size, {(rank + distance) % size}}}, false);
  }
  builder.copy_to_output(rank);
  for (int distance = size - 1; distance > 0; --distance) {
    builder.add({{false, (rank + distance) % size, {(rank + distance) % size}}}, false);
  }
  return builder.finish();
}

int blocks_of(const Topology& topology, Kind kind) noexcept {
  return kind == Kind::all_reduce ? topology.lanes * static_cast<int>(topology.hosts.size())
         : has_one_tensor(kind)   ? 1
                                  : topology.size();
}

}  // namespace

Topology::Topology(std::span<const int> host_numbers) {
  std::map<int, int> indices;
  for (const int number : host_numbers) {
    const int host = indices.try_emplace(number, static_cast<int>(indices.size())).first->second;
    hosts.resize(indices.size());
    hosts[host].push_back(size());
    host_of.push_back(host);
  }
  lanes = size();
  for (const Ranks& host : hosts) {
    lanes = std::min(lanes, count_of(host));
  }
}

int Program::find(int peer, std::uint16_t ordinal) const noexcept {
  const auto first = std::partition_point(inbound.begin(), inbound.end(),
                                          [&](int step) { return steps[step].peer < peer; });
  return ordinal < inbound.end() - first && steps[first[ordinal]].peer == peer ? first[ordinal]
                                                                               : -1;
}

Program make_agreement(const Topology& topology, int rank) {
  // With several hosts, only the first rank of each doubles.
  Ranks members = topology.hosts[0];
  Plan within_host;
  if (topology.hosts.size() > 1) {
    members.clear();
    for (const Ranks& host : topology.hosts) {
      members.push_back(host[0]);
    }
    within_host = plan_halving(topology.hosts[topology.host_of[rank]], rank);
    for (Hop& hop : within_host) {
      hop.blocks = {0};
    }
  }
  // Those past a power of two leave it to one of the others.
  const int own = place_in(members, rank);
  const auto doubling = static_cast<int>(std::bit_floor(members.size()));
  if (own < count_of(members) && (own ^ doubling) < count_of(members)) {
    within_host.insert(within_host.begin(), {own < doubling, members[own ^ doubling], {0}});
  }
  Builder builder(rank, 1, Space::output, 0, Space::output);
  builder.add(reversed(within_host), true);
  for (int distance = 1; own < doubling && distance < doubling; distance *= 2) {
    builder.add({{true, members[own ^ distance], {0}}}, false);
    builder.add({.action = Action::reduce,
                 .peer = members[own ^ distance],
                 .pieces = {{.from = Space::output}},
                 .peer_is_first = (own & distance) != 0,
                 .after_sends = true});
  }
  if (own < doubling) {
    builder.complete(0);
  }
  builder.add(within_host, false);
  return builder.finish();
}

Slicing choose_slicing(const Topology& topology, Kind kind, Sizes sizes) noexcept {
  // On one host, a window's slices stay in a core's own cache, and in the rings. Between hosts, a
  // message must be long enough for lanes and RDMA, and a GPU's for the cost of each copy.
  constexpr std::size_t local_bytes = std::size_t{64} << 10;
  constexpr std::size_t remote_bytes = std::size_t{1} << 20;
  constexpr std::size_t device_bytes = std::size_t{8} << 20;
  // A reduction needs up to twice a slice of memory of its own, for each slice of the window.
  constexpr std::size_t max_reduced_slice_bytes = std::size_t{2} << 20;
  constexpr std::size_t min_reduced_block_bytes = std::size_t{16} << 10;
  const bool is_local = topology.hosts.size() == 1;
  const auto blocks = static_cast<std::size_t>(blocks_of(topology, kind));
  const std::size_t parts = has_one_tensor(kind) ? blocks : 1;
  const auto aligned = [](std::size_t bytes) {
    return (bytes + block_alignment - 1) / block_alignment * block_alignment;
  };
  if (is_eager(kind, topology.size(), sizes.longest)) {
    return {.block_bytes =
                parts == 1 ? sizes.longest : aligned((sizes.longest + parts - 1) / parts)};
  }
  std::size_t bytes = sizes.on_device ? device_bytes : is_local ? local_bytes : remote_bytes;
  if (kind == Kind::broadcast && topology.size() > 2) {
    // Each slice wakes every rank of the chain in turn.
    bytes = std::max(bytes, 4 * local_bytes);
  }
  if (reduces(kind) && blocks > 1) {
    // The longest message has half the blocks.
    bytes = aligned(std::min(std::max(2 * bytes / blocks, min_reduced_block_bytes),
                             max_reduced_slice_bytes / blocks));
  }
  const std::size_t slices = (sizes.longest + bytes * parts - 1) / (bytes * parts);
  return {.block_bytes = bytes,
          .slices = static_cast<std::uint32_t>(std::max<std::size_t>(slices, 1)),
          .window = is_local ? 4U : 8U};
}

Recipe choose_recipe(const Topology& topology, Kind kind, int root, Sizes sizes) noexcept {
  if (!has_root(kind)) {
    return {.kind = kind};
  }
  if (!has_one_tensor(kind)) {
    return {kind, root, is_eager(kind, topology.size(), sizes.longest)};
  }
  // A chain sends each byte once from each rank, but needs many slices to fill it.
  std::size_t length = topology.hosts.size();
  for (const Ranks& host : topology.hosts) {
    length = std::max(length, host.size());
  }
  return {kind, root, choose_slicing(topology, kind, sizes).slices < 2 * length};
}

Program make_program(const Topology& topology, int rank, Recipe recipe) {
  const int size = topology.size();
  const bool is_root = rank == recipe.root;
  switch (recipe.kind) {
    case Kind::all_reduce:
      return make_all_reduce(topology, rank);
    case Kind::all_to_all:
      return make_all_to_all(size, rank);
    case Kind::broadcast: {
      Builder builder(rank, 1, Space::output, 0, Space::output);
      builder.add(plan_broadcast(topology, rank, recipe), false);
      return builder.finish();
    }
    case Kind::reduce: {
      Builder builder(rank, 1, Space::output, is_root ? 0 : -1, Space::work);
      builder.add(reversed(plan_broadcast(topology, rank, recipe)), true);
      if (is_root) {
        builder.complete(0);
      }
      return builder.finish();
    }
    case Kind::all_gather:
    case Kind::reduce_scatter: {
      const bool reducing = recipe.kind == Kind::reduce_scatter;
      const Plan plan = plan_all_gather(topology, rank, true);
      Builder builder(rank, size, Space::input, rank, reducing ? Space::work : Space::output);
      builder.add(reducing ? reversed(plan) : plan, reducing);
      builder.copy_to_output(rank);
      if (reducing) {
        builder.complete(rank);
      }
      return builder.finish();
    }
    default: {
      const bool gathering = recipe.kind == Kind::gather;
      const Plan plan = plan_scatter(topology, rank, recipe);
      Builder builder(rank, size, Space::input, rank, is_root ? Space::output : Space::work);
      builder.add(gathering ? reversed(plan) : plan, false);
      if (is_root) {
        builder.copy_to_output(rank);
      }
      return builder.finish();
    }
  }
}

ByteRange locate(const Piece& piece, Kind kind, int blocks, const Slicing& slicing,
                 std::uint32_t slice, std::size_t length) noexcept {
  const std::size_t parts = has_one_tensor(kind) ? static_cast<std::size_t>(blocks) : 1;
  const std::size_t start = std::min(length, slice * slicing.block_bytes * parts);
  const std::size_t bytes = std::min(length - start, slicing.block_bytes * parts);
  if (parts == 1) {
    return {start, bytes};
  }
  // The last slice is cut evenly too.
  const std::size_t lines = (bytes + block_alignment - 1) / block_alignment;
  const auto edge = [&](int block) {
    return std::min(bytes, lines * static_cast<std::size_t>(block) / parts * block_alignment);
  };
  return {start + edge(piece.first), edge(piece.first + piece.count) - edge(piece.first)};
}

}  // namespace tensorwire::cluster
