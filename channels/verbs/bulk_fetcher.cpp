#include "channels/verbs/bulk_fetcher.h"

namespace tensorwire::detail {
namespace {

constexpr std::size_t max_jobs = 256;
/// Past this, no more fetches begin that pin memory for themselves alone.
constexpr std::uint64_t max_pinning_bytes = std::uint64_t{256} << 20;
/// Spans whose keys are kept while no fetch uses them.
constexpr std::size_t max_lasting_spans = 32768;
constexpr std::size_t least_stripe_bytes = std::size_t{256} << 10;

/// A short piece of the heap is copied sooner than it is registered.
bool is_bounced(const Piece& piece) noexcept {
  return piece.length < min_registered_bytes && !Registrar::can_keep(piece);
}

Status flush_to(Device device) {
  return device == Device{} ? Status() : gpu::flush_rdma_writes(device.index);
}

}  // namespace

Turn BulkFetcher::work() {
  const bool worked = collect();
  if (std::exchange(is_due_, false) || worked || is_waiting_) {
    dispatch();
  }
  return worked ? Turn::busy : bulk_rails_.empty() ? Turn::idle : Turn::watching;
}

void BulkFetcher::dispatch() {
  is_waiting_ = false;
  for (bool has_room = true; has_room;) {
    admit();
    for (Job& job : jobs_) {
      advance(job);
    }
    has_abandoned_ = false;
    has_room = retire() && !new_.empty() && !host_.fault();
  }
  for (auto& [key, bulk] : bulk_rails_) {
    for (Link& link : bulk.links()) {
      link.ring();
    }
    note_failure_of(bulk);
  }
}

bool BulkFetcher::retire() {
  const std::size_t before = jobs_.size();
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    if (!next->unposted.empty() || next->posted != 0) {
      ++next;
      continue;
    }
    const Job ended = std::move(*next);
    next = jobs_.erase(next);
    if (ended.offer.span.kind != SpanKind::tensor) {
      continue;
    }
    const auto was_all_read = [&](const SpanKeys::value_type& entry) {
      return entry.second.grant.kind == KeyKind::by_registration &&
             entry.second.grant.size == ended.end;
    };
    if (Job* const sibling = job_of(ended.offer.span)) {
      sibling->end = std::max(sibling->end, ended.end);
    } else if ((!jobs_.empty() || !new_.empty()) &&
               std::ranges::any_of(*ended.span, was_all_read)) {
      // Or the sender would pin it until the whole message had been read.
      host_.send(keys_spent, bytes_of(ended.offer.span));
    }
  }
  return jobs_.size() != before;
}

BulkFetcher::Job* BulkFetcher::job_of(SpanName name) noexcept {
  const auto found = std::ranges::find(jobs_, name, [](const Job& job) { return job.offer.span; });
  return found != jobs_.end() ? &*found : nullptr;
}

std::shared_ptr<BulkFetcher::SpanKeys> BulkFetcher::keys_of(SpanName name) noexcept {
  if (const auto found = lasting_.find(name); found != lasting_.end()) {
    return found->second;
  }
  const Job* job = job_of(name);
  return job != nullptr ? job->span : nullptr;
}

bool BulkFetcher::joins(const Job& job, const Transfer& target, const KeyedOffer& offer) noexcept {
  const Piece& first = job.memory;
  if (job.offer.span != offer.span || job.stores != target.writable ||
      first.device != target.device || first.region != target.region) {
    return false;
  }
  return first.region != nullptr ||
         (first.device != Device{} ? first.identity == target.identity && !target.managed
                                   : job.bounces && is_bounced(target));
}

void BulkFetcher::admit() {
  std::uint64_t pinning = 0;
  for (const Job& job : jobs_) {
    pinning += job.pins ? job.bytes : 0;
  }
  for (Job* last = nullptr; !new_.empty(); new_.pop()) {
    Transfer& target = *new_.first();
    const auto offer = ByteReader(target.offer).get<KeyedOffer>();
    if (last == nullptr || !joins(*last, target, offer)) {
      if (jobs_.size() >= max_jobs || pinning >= max_pinning_bytes) {
        return;
      }
      Job job{offer, nullptr, target, target.writable, is_bounced(target)};
      job.pins =
          offer.span.kind == SpanKind::tensor || (!job.bounces && !Registrar::can_keep(target));
      if (lasting_.size() >= max_lasting_spans) {
        std::erase_if(lasting_, [](const auto& entry) { return entry.second.use_count() <= 1; });
      }
      job.span = keys_of(offer.span);
      if (job.span == nullptr) {
        job.span = std::make_shared<SpanKeys>();
      }
      if (offer.span.kind != SpanKind::tensor) {
        lasting_.emplace(offer.span, job.span);
      }
      last = &jobs_.emplace_back(std::move(job));
    }
    last->unposted.emplace_back(target);
    last->bytes += target.length;
    last->end = std::max<std::uint64_t>(last->end, target.offset + target.length);
    pinning += last->pins ? target.length : 0;
  }
}

void BulkFetcher::advance(Job& job) {
  for (std::size_t left = has_abandoned_ ? job.unposted.size() : 0; left != 0; --left) {
    const FetchRange range = job.unposted.front();
    if (!range.is_futile()) {
      job.unposted.push_back(range);
    }
    job.unposted.pop_front();
    if (range.is_futile()) {
      range.settle({});
    }
  }
  while (!job.unposted.empty() && !job.is_ready) {
    if (!choose_ways(job)) {
      return;
    }
    // All are awaited, or the first to be ready would take the whole of a short tensor.
    const std::size_t excluded = job.excluded.size();
    bool is_ready = true;
    for (Way& way : job.ways) {
      is_ready = prepare(job, way) && is_ready;
    }
    job.is_ready = is_ready;
    if (job.excluded.size() != excluded) {
      job.has_chosen = false;
    } else if (!is_ready) {
      return;
    }
  }
  post(job);
}

/// Each stripe goes to the queue pair that will be done soonest.
void BulkFetcher::post(Job& job) {
  std::size_t links = 0;
  for (const Way& way : job.ways) {
    links += way.is_chosen && way.bulk != nullptr ? way.keys->grant.pairs : 0;
  }
  const std::size_t stripe =
      std::max(job.bytes / std::max<std::size_t>(links, 1), least_stripe_bytes);
  while (!job.unposted.empty() && !host_.fault()) {
    const Way* best = nullptr;
    std::size_t best_place = 0;
    double least = 0;
    for (const Way& way : job.ways) {
      for (std::size_t place = 0; way.is_chosen && place < way.keys->grant.pairs; ++place) {
        const Link& link = way.link(place);
        const double load =
            static_cast<double>(link.bytes() + stripe) / (way.rail->ends().mbit_per_s + 1.0);
        if (link.room(way.local == nullptr) != 0 && (best == nullptr || load < least)) {
          std::tie(best, best_place, least) = std::tuple(&way, place, load);
        }
      }
    }
    if (best == nullptr) {
      return;
    }
    post_on(job, *best, best_place, stripe);
  }
}

/// Adds to one chain, until that has been rung for or has had `quota` bytes.
void BulkFetcher::post_on(Job& job, const Way& way, std::size_t place, std::size_t quota) {
  Link& link = way.link(place);
  const KeyGrant& grant = way.keys->grant;
  do {
    FetchRange& next = job.unposted.front();
    const Transfer& target = next.target();
    if (next.is_futile()) {
      const FetchRange futile = next;
      job.unposted.pop_front();
      futile.settle({});
      continue;
    }
    const std::uint64_t offset =
        ByteReader(target.offer).get<VerbsOffer>().address + target.offset + next.offset();
    if (offset > grant.size || next.length() > grant.size - offset) {
      return host_.fault().breach("it offered bytes outside the {} that its keys open", grant.size);
    }
    std::size_t length = std::min({next.length(), quota, link.room(way.local == nullptr),
                                   std::size_t{way.rail->max_transfer()}});
    // A stripe ends where a page does, so that no two NICs write to one.
    if (const std::size_t excess =
            reinterpret_cast<std::uintptr_t>(next.data() + length) % stripe_alignment;
        length < next.length() && excess < length) {
      length -= excess;
    }
    length = std::min<std::size_t>(length, grant.part_bytes - offset % grant.part_bytes);
    FetchRange rest = next;
    link.add(
        job, rest.take(length),
        way.local != nullptr ? std::optional(way.local->key.local()) : std::nullopt,
        {grant.address + offset, way.keys->keys[offset / grant.part_bytes * grant.pairs + place]});
    ++job.posted;
    quota -= length;
    if (next = rest; rest.length() == 0) {
      job.unposted.pop_front();
    }
  } while (!job.unposted.empty() && link.has_open_chain() && quota >= stripe_alignment &&
           link.room(way.local == nullptr) != 0);
}

bool BulkFetcher::collect() {
  bool worked = false;
  for (auto& [key, bulk] : bulk_rails_) {
    for (Link& link : bulk.links()) {
      if (link.requests().empty() || !link.pair().poll()) {
        continue;
      }
      worked = true;
      // One flush covers all that had ended before it.
      std::optional<std::pair<Device, Status>> flushed;
      while (const std::optional<Link::Request> ended = link.take_ended()) {
        const Transfer& target = ended->range.target();
        --ended->owner->posted;
        if (!target.writable) {
          if (ended->bounce != nullptr && !target.abandoned()) {
            std::memcpy(ended->range.data(), ended->bounce, ended->range.length());
          }
          bulk.rail().counters().reads.add(1);
          bulk.rail().counters().bytes_read.add(ended->range.length());
        }
        if (!flushed || flushed->first != target.device) {
          const Status status = flush_to(target.device);
          flushed = {target.device, status ? status : Status(Code::device_error, status.message())};
        }
        ended->range.settle(flushed->second);
      }
      note_failure_of(bulk);
    }
  }
  return worked;
}

void BulkFetcher::note_failure_of(const BulkRail<Job>& bulk) {
  if (const std::string_view failure = bulk.pairs().failure(); !failure.empty()) [[unlikely]] {
    bulk.rail().queue().fail(std::string(failure));
    host_.io().activate();
  }
}

bool BulkFetcher::arm() {
  for (auto& [key, bulk] : bulk_rails_) {
    for (Link& link : bulk.links()) {
      if (!link.requests().empty()) {
        link.pair().arm();
      }
    }
  }
  // What completed before that raises no event.
  is_due_ = collect() || is_due_;
  return !is_due_;
}

bool BulkFetcher::still_fills(const Batch& batch) {
  if (!jobs_.empty()) {
    has_abandoned_ = true;
    wake();
  }
  for (auto& [key, bulk] : bulk_rails_) {
    for (const Link& link : bulk.links()) {
      for (const Link::Request& request : link.requests()) {
        if (request.bounce == nullptr && request.range.target().batch == &batch) {
          return true;
        }
      }
    }
  }
  return false;
}

void BulkFetcher::give_up(Job& job, const Status& status) {
  for (; !job.unposted.empty(); job.unposted.pop_front()) {
    const FetchRange range = job.unposted.front();
    Transfer& target = range.target();
    if (segments_ != nullptr && job.offer.span.kind != SpanKind::exposure && !host_.fault() &&
        range.length() == target.length && !range.is_futile()) {
      target.offer = Bytes(target.offer.data(), sizeof(VerbsOffer));
      segments_->fetch({&target, 1});
    } else {
      range.settle(status);
    }
  }
}

void BulkFetcher::on_rail_up() noexcept {
  for (Job& job : jobs_) {
    job.has_chosen = job.is_ready = false;
  }
  wake();
}

/// Stops its queue pairs, and takes their requests back: to be posted again, unless the pipe has
/// ended.
void BulkFetcher::take_back(BulkRail<Job>& bulk) noexcept {
  for (Link& link : bulk.links()) {
    link.pair().stop();
  }
  for (const Link& link : bulk.links()) {
    for (const Link::Request& request : link.requests()) {
      --request.owner->posted;
      // Lest what the NIC wrote land on top of what comes another way.
      host_.fault().attempt([&] { static_cast<void>(flush_to(request.range.target().device)); });
      if (host_.fault() ||
          !host_.fault().attempt([&] { request.owner->unposted.push_front(request.range); })) {
        request.range.settle(host_.fault().status());
      }
    }
  }
}

void BulkFetcher::on_rail_down(const Rail& rail) noexcept {
  for (auto entry = bulk_rails_.begin(); entry != bulk_rails_.end();) {
    if (entry->first.first == rail.id()) {
      take_back(entry->second);
      entry = bulk_rails_.erase(entry);
    } else {
      ++entry;
    }
  }
  for (Job& job : jobs_) {
    std::erase_if(job.ways, [&](const Way& way) { return way.rail == &rail; });
    job.span->erase(rail.id());
  }
  for (const auto& [name, span] : lasting_) {
    span->erase(rail.id());
  }
  on_rail_up();
}

void BulkFetcher::stop() noexcept {
  timer_.reset();
  for (auto& [key, bulk] : bulk_rails_) {
    take_back(bulk);
  }
  bulk_rails_.clear();
  for (; !jobs_.empty(); jobs_.pop_front()) {
    for (const FetchRange& range : jobs_.front().unposted) {
      range.settle(host_.fault().status());
    }
  }
  while (Transfer* target = new_.pop()) {
    target->owner->fetched(*target, host_.fault().status());
  }
}

}  // namespace tensorwire::detail
