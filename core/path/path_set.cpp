#include "core/path/path_set.h"

#include <algorithm>
#include <bit>

#include "core/path/pipe_io.h"

namespace tensorwire::detail {
namespace {

constexpr std::uint16_t verdict_works = 1;

PathId take_lowest(PathMask& mask) {
  const auto id = static_cast<PathId>(std::countr_zero(mask));
  mask &= mask - 1;
  return id;
}

}  // namespace

PathHost::PathHost(PathSet& set, const PathChoice& choice)
    : set_(set),
      fault_(set.fault_),
      type_(*choice.type),
      named_(choice.named),
      refusal_(choice.refusal) {}

bool PathHost::connecting() const noexcept { return set_.connecting_; }

PathInstance& PathHost::needed() const noexcept { return *set_.find(type_.needs)->instance_; }

PipeIo& PathHost::io() const noexcept { return *set_.io_; }

void PathHost::warn(std::string_view text) {
  set_.observer_.log(LogLevel::warning, fmt::format("pipe to {}: {}", fault_.peer(), text));
}

bool PathHost::has(Features feature) const noexcept { return (set_.features_ & feature) != 0; }

void PathHost::remark(std::string_view text) { set_.note_passed_on(type_.id, text); }

void PathHost::send(std::uint64_t argument, Bytes body) {
  TENSORWIRE_ASSERT(body.size() <= max_control_bytes);
  set_.output_.control({.type = FrameType::control, .path = type_.id, .argument = argument}, body);
}

void PathHost::wake() noexcept {
  set_.woken_ |= mask_of(type_.id);
  if (set_.io_ != nullptr) {
    set_.io_->activate();
  }
}

void PathHost::accept() {
  if (!refused() && !std::exchange(accepted_, true)) {
    set_.output_.control({.type = FrameType::verdict, .path = type_.id, .flags = verdict_works});
    note_agreement();
  }
}

void PathHost::refuse(std::string reason) {
  if (!refused()) {
    announce(reason);
    note_refusal(std::move(reason));
  }
}

void PathHost::take_over() {
  refusal_.clear();
  set_.usable_ |= mask_of(type_.id);
  set_.move_to(*this);
  set_.observer_.paths_changed();
}

void PathHost::offers_changed() noexcept { set_.changed_offers_ |= mask_of(type_.id); }

void PathHost::announce(std::string_view refusal) {
  set_.output_.control({.type = FrameType::verdict, .path = type_.id}, reason_bytes(refusal));
}

void PathHost::note_agreement() {
  if (!accepted_ || !peer_accepted_ || refused() || std::exchange(agreed_, true)) {
    return;
  }
  set_.usable_ |= mask_of(type_.id);
  set_.channels_[index_of(type_.id)] = dynamic_cast<Channel*>(instance_.get());
  set_.revocables_[index_of(type_.id)] = dynamic_cast<Revocable*>(instance_.get());
  if (type_.id == PathId::stream) {
    set_.in_band_ = dynamic_cast<InBand*>(instance_.get());
  } else if (type_.id == PathId::devices) {
    set_.devices_ = dynamic_cast<DeviceLink*>(instance_.get());
  }
}

void PathHost::note_refusal(std::string reason) {
  refusal_ = std::move(reason);
  set_.usable_ &= ~mask_of(type_.id);
  if (set_.settled_) {
    set_.warn_once(*this, refusal_);
    set_.observer_.paths_changed();
  }
}

PathSet::PathSet(std::span<const PathChoice> choices, bool connecting, PathObserver& observer,
                 PipeIo* io, Link& link, Output& output, Fault& fault)
    : observer_(observer),
      io_(io),
      link_(link),
      output_(output),
      fault_(fault),
      connecting_(connecting) {
  paths_.reserve(choices.size());
  for (const PathChoice& choice : choices) {
    by_id_[index_of(choice.type->id)] = &paths_.emplace_back(*this, choice);
  }
}

PathSet::~PathSet() { clear(); }

PathMask PathSet::known() const noexcept {
  PathMask mask = 0;
  for (const PathHost& path : paths_) {
    mask |= mask_of(path.type_.id);
  }
  return mask;
}

void PathSet::start(PathMask known_to_peer, Features features) {
  features_ = features;
  for (PathHost& path : paths_) {
    if ((known_to_peer & mask_of(path.type_.id)) == 0) {
      path.refusal_ = path.refused() ? path.refusal_ : "the peer's build lacks it";
    } else if (path.refused()) {
      path.announce(path.refusal_);
    }
  }
}

void PathSet::on_verdict(const FrameHeader& header, Bytes body) {
  PathHost* path = find(header.path);
  if (path == nullptr) {
    fault_.breach("it judged path {}, which this end never named", index_of(header.path));
  } else if (header.flags == verdict_works) {
    path->peer_accepted_ = true;
    path->note_agreement();
  } else if (!path->refused()) {
    path->note_refusal("at the peer: " + reason_text(body));
  }
}

void PathSet::on_control(const FrameHeader& header, Bytes body) {
  const PathHost* path = find(header.path);
  // The peer may have begun a trial before it learnt of the refusal.
  if (path != nullptr && path->refused() && (!path->agreed_ || path->instance_ == nullptr)) {
    return;
  }
  if (path == nullptr || path->instance_ == nullptr) {
    return fault_.breach("it addressed path {}, which is not running", index_of(header.path));
  }
  path->instance_->on_control(header.argument, body);
}

bool PathSet::settle() {
  bool all_ended = true;
  for (PathHost& path : paths_) {
    const PathHost* needed = find(path.type_.needs);
    if (!path.refused() && needed != nullptr && needed->refused()) {
      path.refusal_ = needed->refusal_;
      usable_ &= ~mask_of(path.type_.id);
    }
    const PathHost* before = find(path.type_.after);
    if (!path.refused() && !path.started_ && (needed == nullptr || needed->agreed_) &&
        (before == nullptr || before->agreed_ || before->refused())) {
      path.started_ = true;
      if (path.type_.make != nullptr) {
        path.instance_ = path.type_.make(path);
        path.instance_->start();
      } else {
        path.accept();
      }
    }
    all_ended = all_ended && (path.refused() || path.agreed_);
  }
  if (all_ended) {
    choose_transport();
    drop_unused();
    settled_ = true;
    observer_.paths_changed();
  }
  return all_ended;
}

void PathSet::choose_transport() {
  std::string reasons;
  for (PathHost& path : paths_) {
    if (path.type_.role == PathRole::transport && usable(path.type_.id)) {
      transport_ = path.type_.id;
    } else if (path.type_.role == PathRole::transport) {
      reasons += fmt::format("; {}: {}", path.type_.name, path.refusal_);
    }
  }
  if (transport_ == PathId::none) {
    fault_.raise(Code::unreachable, "no permitted transport works" + reasons);
  } else {
    move_to(*find(transport_));
  }
}

/// Frees the descriptors and memory of trials that led nowhere.
void PathSet::drop_unused() {
  PathMask needed = 0;
  for (auto path = paths_.rbegin(); path != paths_.rend(); ++path) {
    const PathType& type = path->type_;
    const bool used = type.role == PathRole::channel || type.role == PathRole::service
                          ? path->agreed_
                          : type.id == transport_ || (needed & mask_of(type.id)) != 0;
    if (used) {
      needed |= mask_of(type.needs);
    } else {
      drop(*path);
    }
  }
}

void PathSet::move_to(PathHost& transport) noexcept {
  transport_ = transport.type_.id;
  if (transport.instance_ != nullptr) {
    link_.plan_move(transport_, static_cast<TransportPath&>(*transport.instance_).transport());
  }
}

bool PathSet::leave_transport(const Status& why) {
  if (!usable(PathId::tcp)) {
    return false;
  }
  fallbacks_.add(1);
  find(std::exchange(transport_, PathId::tcp))->note_refusal(why.message());
  return true;
}

Fit PathSet::best_fit(const Piece& source, PathMask excluded, PathId& best) const noexcept {
  Fit best_fit = Fit::unable;
  for (PathMask rest = usable_ & ~excluded; rest != 0;) {
    const PathId id = take_lowest(rest);
    const Channel* candidate = channels_[index_of(id)];
    if (const Fit fit = candidate != nullptr ? candidate->fit(source) : Fit::unable;
        fit > best_fit) {
      best_fit = fit;
      best = id;
    }
  }
  return best_fit;
}

bool PathSet::offer(Transfer& source, ByteBuffer& to) {
  const std::size_t start = to.size();
  to.room(max_route_bytes);
  PathId id = PathId::none;
  while (best_fit(source, source.tried, id) != Fit::unable) {
    to.put(id);
    to.put(std::uint8_t{0});
    if (channel(id)->offer(source, to)) {
      to.data()[start + 1] = static_cast<std::byte>(to.size() - start - 2);
      TENSORWIRE_ASSERT(to.size() - start <= max_route_bytes);
      source.channel = id;
      return true;
    }
    to.truncate(start);
    source.tried |= mask_of(id);
  }
  return false;
}

void PathSet::release(Transfer& source) {
  if (Channel* offering = channel(source.channel)) {
    offering->release(source);
  }
}

bool PathSet::check(const Route& route, std::uint64_t length) const noexcept {
  const Channel* named = channel(route.channel);
  return named != nullptr && named->check(route.offer, length);
}

void PathSet::fetch(std::span<Transfer> targets) noexcept {
  while (!targets.empty()) {
    const Transfer& first = targets.front();
    const auto end = std::find_if(targets.begin(), targets.end(), [&](const Transfer& other) {
      return other.channel != first.channel || other.device.type != first.device.type;
    });
    Channel* by = channel(first.channel);
    if (first.channel == PathId::tied) {
      // It has a buffer of its own here, so the peer must offer it after all.
      for (Transfer& target : std::span(targets.begin(), end)) {
        target.owner->fetched(target, Status(Code::discarded, {}));
      }
    } else if (first.device.type == DeviceType::cpu || (by != nullptr && by->traits.for_devices)) {
      by->fetch({targets.begin(), end});
    } else {
      devices_->land({targets.begin(), end});
    }
    targets = {end, targets.end()};
  }
}

std::uint64_t PathSet::notices_due(const Batch& batch) const {
  PathMask used = 0;
  for (const Transfer& transfer : batch.transfers) {
    used |= mask_of(transfer.channel);
  }
  std::uint64_t due = 0;
  while (used != 0) {
    Revocable* each = revocable(take_lowest(used));
    due = each != nullptr ? std::max(due, each->notices_due(batch)) : due;
  }
  return due;
}

void PathSet::note_notice() noexcept {
  ++notices_received_;
  for (std::size_t index = 0; index < max_paths; ++index) {
    if (channels_[index] != nullptr &&
        (channels_[index]->traits.spares_sender || channels_[index]->traits.for_devices)) {
      by_id_[index]->wake();
    }
  }
}

bool PathSet::is_ready(Batch& batch) {
  if (devices_ == nullptr && batch.on_device) {
    batch.status = fault_.describe(Code::invalid_device, "the peer refuses all use of GPUs");
  }
  if (devices_ != nullptr && !devices_->is_ready(batch)) {
    return false;
  }
  batch.wait = DeviceWait::none;
  return true;
}

bool PathSet::note_passed_on(PathId from, std::string_view why) {
  if (from == PathId::tied) {
    return false;
  }
  std::string& remark = find(from)->remark_;
  if (why.empty() || remark == why) {
    return false;
  }
  remark = why;
  observer_.paths_changed();
  return true;
}

bool PathSet::still_fills(const Batch& batch) {
  return std::any_of(paths_.begin(), paths_.end(), [&](const PathHost& path) {
    return path.instance_ != nullptr && path.instance_->still_fills(batch);
  });
}

void PathSet::forget(const RegionMemory& region) {
  for (Channel* each : channels_) {
    if (each != nullptr) {
      each->forget(region);
    }
  }
}

bool PathSet::note_fallback(PathId from, std::string_view why) {
  fallbacks_.add(1);
  return warn_once(*find(from), why);
}

bool PathSet::warn_once(PathHost& path, std::string_view why) {
  const PathType& type = path.type_;
  if ((warned_ & mask_of(type.id)) != 0 || !is_listed(type.role)) {
    return false;
  }
  warned_ |= mask_of(type.id);
  path.warn(fmt::format("the {} {} failed, so the next permitted one takes over: {}", type.name,
                        type.role == PathRole::transport ? "transport" : "channel", why));
  return true;
}

std::string PathSet::explain_channels() const {
  std::string reasons;
  for (const PathHost& path : paths_) {
    if (path.type_.role == PathRole::channel) {
      reasons += fmt::format("; {}: {}", path.type_.name,
                             path.refused()         ? path.refusal_
                             : path.remark_.empty() ? "not for this size or memory"
                                                    : path.remark_);
    }
  }
  return reasons;
}

bool PathSet::work(PathMask paths) {
  bool busy = false;
  while (paths != 0) {
    const PathId id = take_lowest(paths);
    woken_ &= ~mask_of(id);
    Turn turn = Turn::busy;
    fault_.attempt([&] { turn = find(id)->instance_->work(); });
    watching_ |= turn == Turn::watching ? mask_of(id) : 0;
    woken_ |= turn == Turn::busy ? mask_of(id) & ~watching_ : 0;
    busy = busy || turn == Turn::busy;
  }
  return busy;
}

bool PathSet::arm() {
  for (PathMask rest = watching_; rest != 0;) {
    if (!find(take_lowest(rest))->instance_->arm()) {
      return false;
    }
  }
  return true;
}

void PathSet::stop() noexcept {
  watching_ = 0;
  in_band_ = nullptr;
  for (PathHost& path : paths_) {
    if (path.instance_ != nullptr) {
      path.instance_->stop();
    }
  }
}

void PathSet::drop(PathHost& path) noexcept {
  path.instance_.reset();
  channels_[index_of(path.type_.id)] = nullptr;
  woken_ &= ~mask_of(path.type_.id);
  watching_ &= ~mask_of(path.type_.id);
}

void PathSet::clear() noexcept {
  for (auto path = paths_.rbegin(); path != paths_.rend(); ++path) {
    if (path->type_.role != PathRole::service) {
      drop(*path);
    }
  }
}

std::vector<Path> PathSet::report() const {
  std::vector<Path> paths;
  for (const PathHost& path : paths_) {
    const PathType& type = path.type_;
    if (!is_listed(type.role)) {
      continue;
    }
    const bool is_transport = type.role == PathRole::transport;
    Path& shown = paths.emplace_back(Path{
        .name = std::string(type.name),
        .kind = is_transport ? PathKind::transport : PathKind::channel,
        .active = settled_ && (is_transport ? type.id == transport_ : usable(type.id)),
        .reason = path.refused() ? path.refusal_ : path.remark_,
    });
    if (!shown.active && shown.reason.empty()) {
      shown.reason = settled_ && transport_ != PathId::none
                         ? fmt::format("{} is faster", find(transport_)->type_.name)
                         : "the pipe has not connected";
    }
  }
  return paths;
}

}  // namespace tensorwire::detail
