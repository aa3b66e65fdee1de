#include "channels/verbs/fetcher.h"

#include <algorithm>

namespace tensorwire::detail {
namespace {

/// Keeps 400 Gbit/s busy over a round trip of 150 µs, and bounds what a rail pins for other memory.
constexpr std::size_t max_bytes_per_rail = 4 * max_segment_bytes;
/// A tensor is striped no finer than this. It is also the head start of a rail near the memory.
constexpr std::size_t min_stripe_bytes = std::size_t{256} << 10;

Status flush(const Piece& target) {
  return target.device.type == DeviceType::cpu ? Status()
                                               : gpu::flush_rdma_writes(target.device.index);
}

std::optional<RemoteAddress> find_address(const Transfer& target, const Rail& rail) {
  ByteReader reader(target.offer);
  const auto offer = reader.get<VerbsOffer>();
  while (reader.left() != 0) {
    if (const auto key = reader.get<RailKey>(); key.rail == rail.id()) {
      return RemoteAddress{offer.address + target.offset, key.key};
    }
  }
  return std::nullopt;
}

bool reaches(const Rail& rail, const Transfer& target) {
  return rail.works() && (ByteReader(target.offer).get<VerbsOffer>().handle != standing_handle ||
                          find_address(target, rail));
}

}  // namespace

void Fetcher::fetch(std::span<Transfer> targets) noexcept {
  new_.push_each(targets);
  host_.wake();
}

void Fetcher::admit(Transfer& target) {
  const bool on_host = target.device.type == DeviceType::cpu;
  if (!on_host && !suits_gpudirect(target)) {
    return target.owner->fetched(target,
                                 Status(Code::discarded, "a NIC cannot reach the buffer's memory"));
  }
  std::size_t rails = 0;
  bool nodes_differ = false;
  for (const std::unique_ptr<Rail>& rail : rails_.all()) {
    rails += rail->works() ? 1 : 0;
    nodes_differ |= rail->port().info.numa_node != rails_.all()[0]->port().info.numa_node;
  }
  const bool zero_copy = target.region != nullptr && target.offer.size() > sizeof(VerbsOffer);
  const std::size_t stripe = (target.length + rails) / std::max<std::size_t>(rails, 1);
  target.handle = !zero_copy && on_host && target.length < min_registered_bytes
                      ? max_bounce_bytes
                      : std::clamp(stripe, min_stripe_bytes, max_segment_bytes);
  waiting_.push_back(
      {FetchRange(target), nodes_differ && on_host ? numa_node_of(target.data) : -1});
  ++fetches_;
}

void Fetcher::dispatch() {
  while (Transfer* target = new_.pop()) {
    if (!host_.fault().attempt([&] { admit(*target); })) {
      target->owner->fetched(*target, host_.fault().status());
    }
  }
  while (!waiting_.empty()) {
    const Range range = waiting_.front();
    if (const char* obstacle = find_obstacle(range.target());
        obstacle != nullptr || range.is_futile()) {
      waiting_.pop_front();
      settle(range, obstacle != nullptr ? Status(Code::unreachable, obstacle) : Status());
    } else if (RailState* state = choose_rail(range)) {
      start(*state);
    } else {
      break;
    }
  }
  for (auto& [id, state] : rail_states_) {
    confirm_stores(state);
    state.rail.queue().ring_doorbell();
  }
}

/// A WRITE's completion shows only that the far NIC has it. A READ behind it shows that memory has.
void Fetcher::confirm_stores(RailState& state) const {
  if (state.unconfirmed != 0) {
    state.segments[state.last_store].confirms = std::exchange(state.unconfirmed, 0);
    state.rail.queue().read(state.memory.scratch(), state.last_stored,
                            static_cast<std::uint8_t>(first_tag_ + state.last_store));
  }
}

bool Fetcher::still_fills(const Batch& batch) {
  for (const auto& [id, state] : rail_states_) {
    for (const Segment& segment : state.segments) {
      if (segment.state >= Segment::State::reading && segment.bounce == nullptr &&
          segment.range.target().batch == &batch) {
        return true;
      }
    }
  }
  Device flushed;
  for (const Piece& piece : fetches_ != 0 ? batch.pieces : std::span<const Piece>()) {
    if (std::exchange(flushed, piece.device) != piece.device) {
      static_cast<void>(flush(piece));
    }
  }
  return false;
}

const char* Fetcher::find_obstacle(const Transfer& target) const noexcept {
  const char* obstacle = "no RDMA rail is up";
  for (const std::unique_ptr<Rail>& rail : rails_.all()) {
    if (reaches(*rail, target)) {
      const auto state = rail_states_.find(rail->id());
      if (state == rail_states_.end() || !state->second.starved) {
        return nullptr;
      }
      obstacle = "no memory could be pinned for RDMA";
    }
  }
  return obstacle;
}

void Fetcher::starve(RailState& state, std::size_t slot) {
  waiting_.push_front(state.segments[slot].range);
  vacate(state, slot);
  state.starved = true;
}

Fetcher::RailState* Fetcher::choose_rail(const Range& range) {
  RailState* best = nullptr;
  std::size_t least = 0;
  for (const std::unique_ptr<Rail>& rail : rails_.all()) {
    if (!reaches(*rail, range.target())) {
      continue;
    }
    RailState& state = rail_states_.try_emplace(rail->id(), host_, rails_, *rail).first->second;
    const bool far = range.numa_node >= 0 && range.numa_node != rail->port().info.numa_node;
    const std::size_t load = state.bytes + (far ? min_stripe_bytes : 0);
    // More READs than the peer accepts would hold up the frames behind them.
    if (!state.starved && state.count < std::min<std::size_t>(segment_slots, rail->max_reads()) &&
        state.bytes < max_bytes_per_rail && (best == nullptr || load < least)) {
      best = &state;
      least = load;
    }
  }
  return best;
}

void Fetcher::start(RailState& state) {
  const auto slot = static_cast<std::size_t>(
      std::find_if(state.segments.begin(), state.segments.end(),
                   [](const Segment& each) { return each.state == Segment::State::free; }) -
      state.segments.begin());
  Segment& segment = state.segments[slot];
  segment = {Segment::State::asked, waiting_.front()};
  waiting_.pop_front();
  ++state.count;
  state.bytes += segment.range.length();
  shorten(state, segment.range,
          std::min<std::size_t>(segment.range.target().handle, state.rail.max_transfer()));

  const Transfer& target = segment.range.target();
  const std::uint64_t offset = target.offset + segment.range.offset();
  if (const std::optional<RemoteAddress> start = find_address(target, state.rail)) {
    return read(state, slot, {start->address + segment.range.offset(), start->key});
  }
  const auto offer = ByteReader(target.offer).get<VerbsOffer>();
  host_.send(verbs_want,
             bytes_of(Want{offer.handle, offset, static_cast<std::uint32_t>(segment.range.length()),
                           state.rail.id(), slot}));
}

/// Puts what lies past `length` back at the head of the queue.
void Fetcher::shorten(RailState& state, Range& range, std::size_t length) {
  if (length < range.length()) {
    waiting_.push_front(range);
    state.bytes -= range.length() - length;
    range = {waiting_.front().take(length), range.numa_node};
  }
}

void Fetcher::on_grant(const Grant& grant) {
  const auto found = rail_states_.find(grant.rail);
  if (found == rail_states_.end()) {
    return;  // The rail has failed, and the segment has gone to another.
  }
  RailState& state = found->second;
  if (grant.slot >= segment_slots || state.segments[grant.slot].state != Segment::State::asked ||
      grant.length > state.segments[grant.slot].range.length()) {
    return host_.fault().breach("it granted a read that nobody asked for");
  }
  host_.wake();
  if (grant.length == 0) {
    return starve(state, grant.slot);
  }
  Range& range = state.segments[grant.slot].range;
  if (range.target().abandoned()) {
    return settle(vacate(state, grant.slot), {});
  }
  if (grant.length < range.length()) {
    range.target().handle = grant.length;
    shorten(state, range, grant.length);
  }
  read(state, grant.slot, {grant.address, grant.key});
}

void Fetcher::read(RailState& state, std::size_t slot, RemoteAddress from) {
  Segment& segment = state.segments[slot];
  Range& range = segment.range;
  const RailMemory::Window window =
      state.memory.open(slot, range.target(), range.offset(), range.length());
  const Transfer& target = range.target();
  if (window.length == 0 || (target.writable && state.memory.scratch().length == 0)) {
    return starve(state, slot);
  }
  if (window.length < range.length()) {
    range.target().handle = window.length;
    shorten(state, range, window.length);
  }
  const LocalRange local{window.data, static_cast<std::uint32_t>(window.length),
                         window.key->local()};
  if (target.writable) {
    if (window.bounced) {
      std::memcpy(window.data, range.data(), window.length);
    }
    segment.state = Segment::State::storing;
    state.rail.queue().store(local, from);
    state.unconfirmed |= 1U << slot;
    state.last_store = slot;
    state.last_stored = from;
    return;
  }
  segment.state = Segment::State::reading;
  segment.bounce = window.bounced ? window.data : nullptr;
  state.rail.queue().read(local, from, static_cast<std::uint8_t>(first_tag_ + slot));
}

void Fetcher::on_read(const Rail& rail, std::size_t tag) {
  const std::size_t slot = tag - first_tag_;
  if (slot >= segment_slots) {
    return;  // It is the other channel's.
  }
  RailState& state = rail_states_.at(rail.id());
  const Segment& segment = state.segments[slot];
  if (!waiting_.empty()) {
    host_.wake();
  }
  if (segment.state == Segment::State::storing) {
    for (std::uint32_t rest = segment.confirms; rest != 0; rest &= rest - 1) {
      settle(vacate(state, static_cast<std::size_t>(std::countr_zero(rest))), {});
    }
    return;
  }
  if (segment.bounce != nullptr && !segment.range.target().abandoned()) {
    std::memcpy(segment.range.data(), segment.bounce, segment.range.length());
  }
  rail.counters().reads.add(1);
  rail.counters().bytes_read.add(segment.range.length());
  settle(vacate(state, slot), {});
}

Fetcher::Range Fetcher::vacate(RailState& state, std::size_t slot) noexcept {
  Segment& segment = state.segments[slot];
  segment.state = Segment::State::free;
  state.memory.close(slot);
  --state.count;
  state.bytes -= segment.range.length();
  return segment.range;
}

void Fetcher::settle(const Range& range, const Status& status) {
  if (!range.is_last()) {
    return range.settle(status);
  }
  if (--fetches_ == 0) {
    for (auto& [id, state] : rail_states_) {
      state.starved = false;
    }
  }
  // Also after a failure, lest what the NIC wrote land on top of what comes another way.
  const Status flushed = flush(range.target());
  range.settle(status && !flushed ? Status(Code::device_error, flushed.message()) : status);
}

void Fetcher::on_rail_down(const Rail& rail) {
  if (const auto found = rail_states_.find(rail.id()); found != rail_states_.end()) {
    for (std::size_t slot = 0; slot < segment_slots; ++slot) {
      if (found->second.segments[slot].state != Segment::State::free) {
        starve(found->second, slot);
      }
    }
    rail_states_.erase(found);
  }
  host_.wake();
}

void Fetcher::forget(const RegionMemory& region) noexcept {
  for (auto& [id, state] : rail_states_) {
    state.memory.forget(region);
  }
}

void Fetcher::stop() noexcept {
  for (auto& [id, state] : rail_states_) {
    for (std::size_t slot = 0; slot < segment_slots; ++slot) {
      if (state.segments[slot].state != Segment::State::free) {
        settle(vacate(state, slot), host_.fault().status());
      }
    }
  }
  rail_states_.clear();
  for (; !waiting_.empty(); waiting_.pop_front()) {
    settle(waiting_.front(), host_.fault().status());
  }
  while (Transfer* target = new_.pop()) {
    target->owner->fetched(*target, host_.fault().status());
  }
}

}  // namespace tensorwire::detail
