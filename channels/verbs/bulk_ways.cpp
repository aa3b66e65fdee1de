// How a `BulkFetcher`'s job gets ready to post: its rails, and on each the registration, the peer's
// keys and the queue pairs.

#include "channels/verbs/bulk_fetcher.h"
#include "core/path/path_set.h"

namespace tensorwire::detail {

bool BulkFetcher::choose_ways(Job& job) {
  if (job.has_chosen) {
    return true;
  }
  if (job.memory.device != Device{} && !suits_gpudirect(job.memory)) {
    give_up(job, Status(Code::discarded, "a NIC cannot reach the buffer's memory"));
    return false;
  }
  const Distances own = distances_from(job.memory, rails_);
  const Distances peer = job.offer.distances;
  if ((own.is_of_gpu() || peer.is_of_gpu()) && awaits_nearest_rail(own, peer)) {
    return false;
  }
  std::vector<Rail*> rails;
  for (const std::unique_ptr<Rail>& rail : rails_.all()) {
    if (rail->works() && std::count(job.excluded.begin(), job.excluded.end(), rail->id()) == 0) {
      rails.push_back(rail.get());
    }
  }
  keep_best_rails(rails, own, peer, [](const Rail* rail) { return rail->ends(); });
  if (rails.empty()) {
    give_up(job,
            Status(Code::unreachable, job.obstacle.empty() ? "no RDMA rail is up" : job.obstacle));
    return false;
  }
  if (const Rail::Ends& ends = rails.front()->ends();
      std::max(own.to(ends.own), peer.to(ends.peer)) == PciDistance::other_socket &&
      host_.paths().usable(PathId::cuda_staged)) {
    give_up(job, Status(Code::discarded, "no RDMA port that works is on the GPU's socket"));
    return false;
  }
  // A rail costs such a job a registration or a window, which a short stripe would not repay.
  if (const std::size_t enough = job.bytes / Link::max_chain_bytes + 1;
      job.pins && enough < rails.size()) {
    // An allocation keeps to the rails that have it registered.
    const std::size_t first = job.memory.device != Device{} ? job.memory.identity : next_rail_++;
    std::rotate(rails.begin(), rails.begin() + static_cast<std::ptrdiff_t>(first % rails.size()),
                rails.end());
    rails.resize(enough);
  }
  // A way that is no longer the best keeps its registration, for the requests that use it.
  for (Way& way : job.ways) {
    way.is_chosen = std::erase(rails, way.rail) != 0;
  }
  for (Rail* rail : rails) {
    job.ways.push_back({rail});
  }
  return job.has_chosen = true;
}

/// Rails join the ports of one name. GPUs that are nearest to two others need one of their own.
bool BulkFetcher::awaits_nearest_rail(Distances own, Distances peer) {
  const std::vector<std::size_t> here = nearest_ports(rails_.own_ports(), own);
  const std::vector<std::size_t> there = nearest_ports(rails_.peer_ports(), peer);
  const auto is_nearest = [&](const std::unique_ptr<Rail>& rail) {
    return rail->works() && std::count(here.begin(), here.end(), rail->ends().own) != 0 &&
           std::count(there.begin(), there.end(), rail->ends().peer) != 0;
  };
  if (std::any_of(rails_.all().begin(), rails_.all().end(), is_nearest)) {
    return false;
  }
  TimePoint until{};
  for (std::size_t index = 0; index < std::min(here.size(), there.size()); ++index) {
    until = std::max(until, rails_.want(here[index], there[index]));
  }
  if (Clock::now() >= until) {
    return false;
  }
  if (!timer_) {
    timer_.emplace(host_.io().loop().reactor(), [this] { wake(); });
  }
  // Other jobs may be waiting for other rails.
  timer_->set(std::min(until, Clock::now() + std::chrono::milliseconds(100)));
  return true;
}

bool BulkFetcher::prepare(Job& job, Way& way) {
  if (!way.is_chosen || way.bulk != nullptr) {
    return true;
  }
  Rail& rail = *way.rail;
  const auto [keys, is_new] = job.span->try_emplace(rail.id());
  if (is_new) {
    host_.send(keys_ask, bytes_of(KeyRequest{job.offer.span, rail.id()}));
  }
  if (!job.bounces && !std::exchange(way.has_asked_local, true)) {
    way.local =
        Registrar::can_keep(job.memory)
            ? registrar_.shared(job.memory, rail,
                                job.stores ? Registrar::Use::source : Registrar::Use::target)
            : registrar_.single(job.memory, rail, shared_domain_of(rail.port().nic),
                                job.stores ? 0 : IBV_ACCESS_LOCAL_WRITE);
  }
  if (way.local != nullptr && !registrar_.await(*way.local, host_)) {
    is_waiting_ = true;
    return false;
  }
  if (way.local != nullptr &&
      (!way.local->failure || (!job.stores && (way.local->access & IBV_ACCESS_LOCAL_WRITE) == 0))) {
    const Status failure = std::exchange(way.local, nullptr)->failure;
    if (job.memory.device != Device{}) {
      host_.remark(failure.message());
      exclude(job, rail.id(), failure ? "the NIC cannot write to the buffer" : failure.message());
      return false;
    }
    rails_.warn_of_memlock(failure, "tensors are copied through small buffers, which is slow");
  }
  if (keys->second.keys.empty()) {
    return false;
  }
  BulkRail<Job>& bulk = bulk_rails_.at({rail.id(), keys->second.grant.kind});
  const std::optional<Status> buffers =
      way.local == nullptr || job.stores ? bulk.make_buffers(registrar_, host_) : Status();
  if (!buffers) {
    is_waiting_ = true;
    return false;
  }
  if (!*buffers) {
    exclude(job, rail.id(), buffers->message());
    return false;
  }
  way.keys = &keys->second;
  way.bulk = &bulk;
  return true;
}

void BulkFetcher::exclude(Job& job, std::uint32_t rail, std::string_view why) {
  job.excluded.push_back(rail);
  job.obstacle = why;
  job.has_chosen = job.is_ready = false;
}

void BulkFetcher::on_grant(Bytes body) {
  ByteReader reader(body);
  const auto grant = reader.get<KeyGrant>();
  const auto bulk = bulk_rails_.find({grant.rail, grant.kind});
  const bool is_refused = grant.kind == KeyKind::refused;
  if (reader.ok() && rails_.working(grant.rail) == nullptr) {
    return;
  }
  const std::size_t count = reader.left() / sizeof(std::uint32_t);
  if (!reader.ok() ||
      (!is_refused && (bulk == bulk_rails_.end() || grant.pairs == 0 ||
                       grant.pairs > bulk->second.pairs().size() || grant.size == 0 ||
                       grant.part_bytes == 0 || count % grant.pairs != 0 ||
                       count / grant.pairs != (grant.size - 1) / grant.part_bytes + 1))) {
    return host_.fault().breach(
        "it gave keys that are malformed, or for queue pairs that it lacks");
  }
  // The fetches that asked may have ended.
  const std::shared_ptr<SpanKeys> span = keys_of(grant.span);
  if (span == nullptr || !span->contains(grant.rail) || !span->at(grant.rail).keys.empty()) {
    return;
  }
  if (is_refused) {
    const std::string why = "at the peer: " + reason_text(reader.rest());
    span->erase(grant.rail);
    for (Job& each : jobs_) {
      if (each.span == span) {
        exclude(each, grant.rail, why);
      }
    }
  } else {
    Keys keys{grant, std::vector<std::uint32_t>(count)};
    for (std::uint32_t& key : keys.keys) {
      key = reader.get<std::uint32_t>();
    }
    span->at(grant.rail) = std::move(keys);
  }
  wake();
}

void BulkFetcher::on_pairs_open(const PairsEnd& peer) {
  Rail* rail = rails_.working(peer.rail);
  if (rail == nullptr) {
    return;
  }
  const std::pair key(peer.rail, peer.kind);
  if (peer.kind >= KeyKind::refused || peer.count == 0 || peer.count > max_bulk_pairs ||
      bulk_rails_.contains(key)) {
    return host_.fault().breach("it opened queue pairs twice, or too many");
  }
  const PairsEnd own =
      bulk_rails_.try_emplace(key, *rail, peer).first->second.pairs().describe(peer.kind);
  if (own.count == 0) {
    bulk_rails_.erase(key);
  }
  host_.send(pairs_ready, bytes_of(own));
}

}  // namespace tensorwire::detail
