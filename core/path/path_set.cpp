#include "core/path/path_set.h"

#include <algorithm>
#include <bit>

namespace tensorwire::detail {
namespace {

constexpr std::uint16_t verdict_works = 1;

PathId take_lowest(PathMask& mask) {
  const auto id = static_cast<PathId>(std::countr_zero(mask));
  mask &= mask - 1;
  return id;
}

std::string_view noun_of(const PathType& type) {
  return type.role == PathRole::transport ? "transport" : "channel";
}

}  // namespace

class PathSet::Slot final : public PathHost {
 public:
  Slot(PathSet& set, const PathChoice& choice)
      : type(*choice.type), refusal(choice.refusal), set_(set), named_(choice.named) {}

  [[nodiscard]] bool connecting() const noexcept override { return set_.connecting_; }
  [[nodiscard]] PathInstance& needed() const noexcept override {
    return *set_.find(type.needs)->instance;
  }
  [[nodiscard]] PathId transport() const noexcept override { return set_.transport_; }
  [[nodiscard]] PipeIo& io() const noexcept override { return set_.host_.io(); }
  [[nodiscard]] PathSet& paths() const noexcept override { return set_; }
  [[nodiscard]] Fault& fault() const noexcept override { return set_.fault_; }

  [[nodiscard]] bool works(PathId other) const noexcept override { return set_.usable(other); }
  [[nodiscard]] bool named() const noexcept override { return named_; }
  void warn(std::string_view text) override {
    set_.host_.warn(fmt::format("pipe to {}: {}", set_.fault_.peer(), text));
  }

  void send(std::uint64_t argument, Bytes body) override {
    set_.output_.control({.type = FrameType::control, .path = type.id, .argument = argument}, body);
  }
  void accept() override {
    if (!refused() && !std::exchange(accepted_, true)) {
      set_.output_.control({.type = FrameType::verdict, .path = type.id, .flags = verdict_works});
      note_agreement();
    }
  }
  void refuse(std::string reason) override {
    if (!refused()) {
      announce(reason);
      note_refusal(std::move(reason));
    }
  }
  void take_over() override {
    refusal.clear();
    set_.usable_ |= mask_of(type.id);
    set_.move_to(*this);
    set_.host_.paths_changed();
  }
  void want_polls() noexcept override { set_.polled_.push_back(instance.get()); }
  void want_work() noexcept override { set_.working_ |= mask_of(type.id); }
  void want_output() noexcept override { set_.producing_ |= mask_of(type.id); }
  void want_reshare() noexcept override { set_.resharing_ |= mask_of(type.id); }

  [[nodiscard]] bool refused() const noexcept { return !refusal.empty(); }
  void announce(std::string_view reason) {
    set_.output_.control({.type = FrameType::verdict, .path = type.id}, reason_bytes(reason));
  }
  void note_peer_accepted() {
    peer_accepted_ = true;
    note_agreement();
  }
  void note_refusal(std::string reason) {
    refusal = std::move(reason);
    set_.usable_ &= ~mask_of(type.id);
    if (set_.settled_) {
      set_.warn_once(*this, refusal);
      set_.host_.paths_changed();
    }
  }

  const PathType& type;
  std::string refusal;
  /// Why it last left a tensor to another channel.
  std::string remark;
  std::unique_ptr<PathInstance> instance;
  bool started = false;
  /// It has worked at both ends, whatever has happened since.
  bool agreed = false;

 private:
  void note_agreement() {
    if (accepted_ && peer_accepted_ && !refused() && !agreed) {
      agreed = true;
      set_.usable_ |= mask_of(type.id);
      set_.channels_[index_of(type.id)] = instance != nullptr ? instance->as_channel() : nullptr;
      if (DeviceLink* devices = instance != nullptr ? instance->as_device_link() : nullptr) {
        set_.devices_ = devices;
      }
    }
  }

  PathSet& set_;
  const bool named_;
  bool accepted_ = false;
  bool peer_accepted_ = false;
};

PathSet::PathSet(std::span<const PathChoice> choices, bool connecting, SessionHost& host,
                 Link& link, Output& output, Fault& fault)
    : host_(host), link_(link), output_(output), fault_(fault), connecting_(connecting) {
  polled_.reserve(choices.size());
  for (const PathChoice& choice : choices) {
    slots_.push_back(std::make_unique<Slot>(*this, choice));
  }
}

PathSet::~PathSet() { clear(); }

PathSet::Slot* PathSet::find(PathId id) const noexcept {
  const auto found = std::find_if(slots_.begin(), slots_.end(),
                                  [&](const auto& slot) { return slot->type.id == id; });
  return found != slots_.end() ? found->get() : nullptr;
}

PathMask PathSet::known() const noexcept {
  PathMask mask = 0;
  for (const auto& slot : slots_) {
    mask |= mask_of(slot->type.id);
  }
  return mask;
}

void PathSet::start(PathMask known_to_peer) {
  for (const auto& slot : slots_) {
    if ((known_to_peer & mask_of(slot->type.id)) == 0) {
      slot->refusal = slot->refused() ? slot->refusal : "the peer's build lacks it";
    } else if (slot->refused()) {
      slot->announce(slot->refusal);
    }
  }
}

void PathSet::on_verdict(const FrameHeader& header, Bytes body) {
  Slot* slot = find(header.path);
  if (slot == nullptr) {
    fault_.breach("it judged path {}, which this end never named", index_of(header.path));
  } else if (header.flags == verdict_works) {
    slot->note_peer_accepted();
  } else if (!slot->refused()) {
    slot->note_refusal("at the peer: " + reason_text(body));
  }
}

void PathSet::on_control(const FrameHeader& header, Bytes body) {
  Slot* slot = find(header.path);
  // The peer may have begun a trial before it learnt of the refusal.
  if (slot != nullptr && slot->refused() && (!slot->agreed || slot->instance == nullptr)) {
    return;
  }
  if (slot == nullptr || slot->instance == nullptr) {
    fault_.breach("it addressed path {}, which is not running", index_of(header.path));
    return;
  }
  slot->instance->on_control(header.argument, body);
}

bool PathSet::settle() {
  bool all_ended = true;
  for (const auto& slot : slots_) {
    const Slot* needed = find(slot->type.needs);
    if (!slot->refused() && needed != nullptr && needed->refused()) {
      slot->refusal = needed->refusal;
      usable_ &= ~mask_of(slot->type.id);
    }
    const Slot* before = find(slot->type.after);
    if (!slot->refused() && !slot->started && (needed == nullptr || needed->agreed) &&
        (before == nullptr || before->agreed || before->refused())) {
      slot->started = true;
      if (slot->type.make != nullptr) {
        slot->instance = slot->type.make(*slot);
        slot->instance->start();
      } else {
        slot->accept();
      }
    }
    all_ended = all_ended && (slot->refused() || slot->agreed);
  }
  if (all_ended) {
    choose_transport();
    drop_unused();
    settled_ = true;
    host_.paths_changed();
  }
  return all_ended;
}

void PathSet::choose_transport() {
  std::string reasons;
  for (const auto& slot : slots_) {
    if (slot->type.role == PathRole::transport && usable(slot->type.id)) {
      transport_ = slot->type.id;
    } else if (slot->type.role == PathRole::transport) {
      reasons += fmt::format("; {}: {}", slot->type.name, slot->refusal);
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
  for (auto slot = slots_.rbegin(); slot != slots_.rend(); ++slot) {
    const PathType& type = (*slot)->type;
    const bool used = type.role == PathRole::channel || type.role == PathRole::service
                          ? (*slot)->agreed
                          : type.id == transport_ || (needed & mask_of(type.id)) != 0;
    if (used) {
      needed |= mask_of(type.needs);
    } else {
      std::erase(polled_, (*slot)->instance.get());
      (*slot)->instance.reset();
      working_ &= ~mask_of(type.id);
    }
  }
}

void PathSet::move_to(Slot& transport) noexcept {
  transport_ = transport.type.id;
  if (transport.instance != nullptr) {
    link_.plan_move(transport_, *transport.instance->as_transport());
  }
}

bool PathSet::leave_transport(const Status& why) {
  if (!usable(PathId::tcp)) {
    return false;
  }
  host_.count_fallback();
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

void PathSet::fetch(Transfer& target) noexcept {
  Channel* by = channel(target.channel);
  if (target.device.type == DeviceType::cpu || (by != nullptr && by->is_for_devices())) {
    by->fetch(target);
  } else {
    devices_->land(target);
  }
}

bool PathSet::is_ready(Request& request) {
  if (devices_ == nullptr && request.on_device) {
    request.status = fault_.describe(Code::invalid_device, "the peer refuses all use of GPUs");
  }
  if (devices_ != nullptr && !devices_->is_ready(request)) {
    return false;
  }
  request.wait = DeviceWait::none;
  return true;
}

bool PathSet::note_passed_on(PathId from, std::string_view why) {
  std::string& remark = find(from)->remark;
  if (why.empty() || remark == why) {
    return false;
  }
  remark = why;
  host_.paths_changed();
  return true;
}

bool PathSet::reads_sources() const noexcept {
  return std::any_of(slots_.begin(), slots_.end(), [](const auto& slot) {
    return slot->instance != nullptr && slot->instance->reads_sources();
  });
}

bool PathSet::still_fills(const Request& request) {
  return std::any_of(slots_.begin(), slots_.end(), [&](const auto& slot) {
    return slot->instance != nullptr && slot->instance->still_fills(request);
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
  host_.count_fallback();
  return warn_once(*find(from), why);
}

bool PathSet::warn_once(const Slot& slot, std::string_view why) {
  if ((warned_ & mask_of(slot.type.id)) == 0 && is_listed(slot.type.role)) {
    warned_ |= mask_of(slot.type.id);
    host_.warn(fmt::format("pipe to {}: the {} {} failed, so the next permitted one takes over: {}",
                           fault_.peer(), slot.type.name, noun_of(slot.type), why));
    return true;
  }
  return false;
}

std::string PathSet::explain_channels() const {
  std::string reasons;
  for (const auto& slot : slots_) {
    if (slot->type.role == PathRole::channel) {
      reasons += fmt::format("; {}: {}", slot->type.name,
                             slot->refused()        ? slot->refusal
                             : slot->remark.empty() ? "not for this size or memory"
                                                    : slot->remark);
    }
  }
  return reasons;
}

bool PathSet::poll() {
  bool worked = false;
  for (PathInstance* instance : polled_) {
    worked |= instance->poll();
  }
  return worked;
}

bool PathSet::arm() {
  return std::all_of(polled_.begin(), polled_.end(),
                     [](PathInstance* instance) { return instance->arm(); });
}

void PathSet::work() {
  for (PathMask rest = std::exchange(working_, 0); rest != 0;) {
    const PathId id = take_lowest(rest);
    if (find(id)->instance->work()) {
      working_ |= mask_of(id);
    }
  }
}

Channel* PathSet::produce() {
  for (PathMask rest = producing_; rest != 0;) {
    const PathId id = take_lowest(rest);
    if (Channel* producer = channel(id); producer->produce(output_)) {
      return producer;
    }
    producing_ &= ~mask_of(id);
  }
  return nullptr;
}

void PathSet::stop() noexcept {
  producing_ = 0;
  for (const auto& slot : slots_) {
    if (slot->instance != nullptr) {
      slot->instance->stop();
    }
  }
}

void PathSet::clear() noexcept {
  channels_ = {};
  polled_.clear();
  producing_ = 0;
  for (auto slot = slots_.rbegin(); slot != slots_.rend(); ++slot) {
    if ((*slot)->type.role != PathRole::service) {
      (*slot)->instance.reset();
      working_ &= ~mask_of((*slot)->type.id);
    }
  }
}

std::vector<Path> PathSet::report() const {
  std::vector<Path> paths;
  for (const auto& slot : slots_) {
    const PathType& type = slot->type;
    if (!is_listed(type.role)) {
      continue;
    }
    const bool is_transport = type.role == PathRole::transport;
    Path& path = paths.emplace_back(Path{
        .name = std::string(type.name),
        .kind = is_transport ? PathKind::transport : PathKind::channel,
        .active = settled_ && (is_transport ? type.id == transport_ : usable(type.id)),
        .reason = slot->refused() ? slot->refusal : slot->remark,
    });
    if (!path.active && path.reason.empty()) {
      path.reason = settled_ && transport_ != PathId::none
                        ? fmt::format("{} is faster", find(transport_)->type.name)
                        : "the pipe has not connected";
    }
  }
  return paths;
}

}  // namespace tensorwire::detail
