// Lanes come and go as a set. The listening end numbers each set and invites the other to dial it.
// Either end may drop it, when a lane fails or all are idle, and what was under way is then pulled
// again on the next set.

#include "channels/lanes/lanes.h"

#include <deque>

#include "channels/lanes/lane.h"
#include "channels/source_table.h"
#include "core/path/lane_registry.h"
#include "core/path/path_set.h"
#include "platform/interfaces.h"
#include "platform/socket.h"

namespace tensorwire::detail {
namespace {

constexpr std::uint32_t default_lanes = 4;
/// Below this, one flow is done before the others would have got up to speed.
constexpr std::size_t min_striped_bytes = std::size_t{1} << 20;
constexpr std::size_t min_lane_stripe_bytes = std::size_t{64} << 10;
/// Short, so that a slow lane holds little of a tensor back.
constexpr std::size_t max_lane_stripe_bytes = std::size_t{512} << 10;
/// Keeps a flow of 10 Gbit/s busy over a round trip of 3 ms.
constexpr std::size_t max_bytes_per_lane = std::size_t{4} << 20;
constexpr std::size_t max_pulls_per_lane = 64;
constexpr Duration idle_time = std::chrono::seconds(10);
/// In idle times. As for a handshake, a poll-mode peer may take long over a turn.
constexpr int opening_patience = 3;
/// Heartbeats cover only the pipe's first connection, so lanes are inspected this often.
constexpr int inspections_per_timeout = 4;
/// Sets in a row that may fail without bringing a stripe.
constexpr int max_failures = 2;

enum LaneStep : std::uint64_t { greeting = 1, want, invite, pull, down, ping, echo };

struct Greeting {
  /// 0 if the user has not chosen.
  std::uint32_t lanes;
  std::uint32_t named;
};

struct LaneInvitation {
  std::uint64_t set;
  Token ticket;
  Token answer;
};

struct StripedPull {
  std::uint64_t set;
  std::uint64_t lane;
  std::uint64_t handle;
  std::uint64_t offset;
  std::uint64_t length;
};

class Lanes final : public Channel, public Revocable {
 public:
  explicit Lanes(PathHost& host)
      : Channel(host, {.withdraws_messages = true, .least_get_bytes = min_striped_bytes}),
        registry_(host.io().shared<LaneRegistry>()) {}
  ~Lanes() override { registry_.hosts.erase(invitation_.ticket); }

  void start() override {
    const SocketTransport& first = *host().io().socket;
    if (first.is_unix()) {
      return host().refuse("the pipe is on a Unix socket");
    }
    ::getpeername(first.fd().get(), peer_.get(), &peer_.length);
    count_ = static_cast<std::uint32_t>(host().io().options().lanes.value_or(0));
    host().send(greeting, bytes_of(Greeting{count_, host().named() ? 1U : 0U}));
  }

  void on_control(std::uint64_t step, Bytes body) override {
    ByteReader reader(body);
    if (std::exchange(greeted_, true) == (step == greeting)) {
      host().fault().breach("it greeted the lanes channel out of turn");
    } else if (step == greeting && body.size() == sizeof(Greeting)) {
      on_greeting(reader.get<Greeting>());
    } else if (step == want && !host().connecting()) {
      wanted_ = lanes_.empty();
    } else if (step == invite && host().connecting() && body.size() == sizeof(LaneInvitation)) {
      on_invitation(reader.get<LaneInvitation>());
    } else if (step == pull && body.size() == sizeof(StripedPull)) {
      on_pull(reader.get<StripedPull>());
    } else if (step == ping) {
      host().send(echo, {});
    } else if (step == echo && pings_ != 0) {
      --pings_;
    } else if (step != down || body.size() < sizeof invitation_.set) {
      host().fault().breach("it sent the lanes channel a malformed frame");
    } else if (reader.get<std::uint64_t>() == invitation_.set && !lanes_.empty()) {
      drop_set(reader.left() != 0 ? "at the peer: " + reason_text(reader.rest()) : "");
    }
    host().wake();
  }

  Turn work() override {
    if (host().fault()) {
      return Turn::idle;
    }
    if (std::exchange(ping_due_, false)) {
      ++pings_;
      host().send(ping, {});
    }
    bool more = false;
    for (Lane& lane : lanes_) {
      lane.pump().allow_zeros(allows_zeros());
      more = lane.advance() || more;
      collect_sent(lane, false);
      while (const std::optional<FetchRange> part = lane.pump().take_received()) {
        failures_ = 0;
        used_ = true;
        part->settle({});
      }
    }
    judge_set();
    for (; !new_.empty(); new_.pop()) {
      waiting_.emplace_back(*new_.first());
    }
    if (failures_ >= max_failures) {
      host().refuse(last_failure_);
      give_up(Status(Code::unreachable, last_failure_));
    }
    if (lanes_.empty() && (!waiting_.empty() || wanted_)) {
      ask_for_set();
    }
    return dispatch() || more || !new_.empty() ? Turn::busy : Turn::idle;
  }

  void stop() noexcept override {
    const Status& status = host().fault().status();
    close_lanes();
    give_up(status);
    while (Transfer* target = new_.pop()) {
      target->owner->fetched(*target, status);
    }
  }

  [[nodiscard]] Fit fit(const Piece& source) const noexcept override {
    if (source.device.type != DeviceType::cpu) {
      return Fit::unable;
    }
    return source.length >= min_striped_bytes && host().paths().transport() == PathId::tcp
               ? Fit::striped
               : Fit::last_resort;
  }

  bool offer(Transfer& source, ByteBuffer& to) override {
    sources_.offer(source, to);
    return true;
  }

  bool share(Transfer& source, ByteBuffer& to) override { return offer(source, to); }

  // A lane has no framing, so zeros take the place of what was withdrawn. They could overtake the
  // notice, which goes by another connection. So a get asks for notices afterwards. A message is
  // spared that round trip: its zeros wait until the peer has echoed a frame behind the notice.
  Withdrawal withdraw(Transfer& source, std::uint64_t /*notice*/) override {
    bool unsent = sources_.withdraw(source);
    ping_due_ = ping_due_ || source.batch != nullptr;
    for (Lane& lane : lanes_) {
      unsent = lane.pump().withdraw(source.handle, allows_zeros()) || unsent;
    }
    host().wake();
    return unsent ? Withdrawal::certain : Withdrawal::unsure;
  }
  std::uint64_t notices_due(const Batch& batch) override {
    return batch.is_message() ? 0 : ~std::uint64_t{0};
  }

  bool still_fills(const Batch& /*batch*/) override {
    for (Lane& lane : lanes_) {
      lane.pump().drop_abandoned();
    }
    return false;
  }

  void release(Transfer& source) override {
    for (const bool surely : {false, true}) {
      for (auto lane = lanes_.begin(); lane != lanes_.end() && sources_.is_being_pulled(source);
           ++lane) {
        collect_sent(*lane, surely);
      }
    }
    if (sources_.is_being_pulled(source)) {
      host().fault().breach("it ended a message while still receiving it");
      close_lanes();
    }
    sources_.remove(source);
  }

  [[nodiscard]] bool check(Bytes offer, std::uint64_t /*length*/) const noexcept override {
    return SourceTable::is_offer(offer);
  }

  void fetch(std::span<Transfer> targets) noexcept override {
    new_.push_each(targets);
    host().wake();
  }

 private:
  void wake() noexcept { host().wake(); }
  void collect_sent(Lane& lane, bool surely) noexcept {
    while (const std::optional<std::uint64_t> handle = lane.pump().take_sent(surely)) {
      sources_.end_pull(*handle);
      used_ = true;
    }
  }
  [[nodiscard]] bool allows_zeros() const noexcept { return !ping_due_ && pings_ == 0; }

  void give_up(const Status& status) {
    while (!waiting_.empty()) {
      settle_first(status);
    }
  }
  void settle_first(const Status& status) {
    const FetchRange range = waiting_.front();
    waiting_.pop_front();
    range.settle(status);
  }

  void on_greeting(const Greeting& peer) {
    const Fd& first = host().io().socket->fd();
    if (peer.lanes > max_lanes) {
      return host().fault().breach("it asked for {} lanes", peer.lanes);
    }
    count_ = count_ != 0 && peer.lanes != 0 ? std::min(count_, peer.lanes)
                                            : std::max(count_, peer.lanes);
    count_ = count_ != 0 ? count_ : default_lanes;
    if (!host().named() && peer.named == 0 &&
        (is_loopback(peer_) || own_end(first).address == peer_end(first).address)) {
      host().refuse("the connection does not leave this host");
    } else {
      host().accept();
    }
  }

  void ask_for_set() {
    if (host().connecting()) {
      if (!std::exchange(asked_, true)) {
        host().send(want, {});
      }
      return;
    }
    const Result<Token> ticket = make_token();
    const Result<Token> answer = make_token();
    if (!ticket || !answer) {
      return host().fault().raise((ticket ? answer : ticket).status());
    }
    begin_set({invitation_.set + 1, *ticket, *answer});
    registry_.hosts.emplace(*ticket, [this](std::uint64_t lane, Fd socket) {
      if (lane >= lanes_.size() || lanes_[lane].has_socket()) {
        return false;
      }
      lanes_[lane].adopt(std::move(socket), invitation_.answer);
      wake();
      return true;
    });
    host().send(invite, bytes_of(invitation_));
  }

  void on_invitation(const LaneInvitation& invitation) {
    if (!lanes_.empty() || count_ == 0) {
      return host().fault().breach("it invited lanes out of turn");
    }
    begin_set(invitation);
    for (std::size_t lane = 0; lane < lanes_.size(); ++lane) {
      lanes_[lane].dial(peer_, {.ticket = invitation.ticket, .lane = lane}, invitation.answer);
    }
  }

  void begin_set(const LaneInvitation& invitation) {
    invitation_ = invitation;
    wanted_ = asked_ = check_due_ = false;
    checks_ = 0;
    for (std::uint32_t lane = 0; lane < count_; ++lane) {
      std::optional<TlsKey> key;
      if (TlsSession* tls = host().io().socket->tls()) {
        const Result<TlsKey> derived =
            tls->derive_key(bytes_of(std::array<std::uint64_t, 2>{invitation.set, lane}));
        if (!derived) {
          return host().fault().raise(derived.status());
        }
        key = *derived;
      }
      lanes_.emplace_back(
          host().io(), [this] { wake(); }, key);
    }
    timer_.emplace(host().io().loop().reactor(), [this] {
      check_due_ = true;
      wake();
    });
    idle_at_ = Clock::now() + idle_time;
    timer_->set(Clock::now() + check_interval());
  }

  [[nodiscard]] Duration peer_timeout() const {
    return host().io().options().peer_timeout.value_or(std::chrono::seconds(0));
  }
  [[nodiscard]] Duration check_interval() const {
    return peer_timeout() == Duration::zero()
               ? idle_time / 2
               : std::min(idle_time / 2, peer_timeout() / inspections_per_timeout);
  }

  /// Drops the set if a lane has failed or will not open, or if all are idle.
  void judge_set() {
    std::string failure;
    bool all_open = true;
    const bool due = !lanes_.empty() && std::exchange(check_due_, false);
    for (Lane& lane : lanes_) {
      if (due &&
          lane.inspect(check_interval(), static_cast<int>(peer_timeout() / check_interval()))) {
        used_ = true;
      }
      failure = failure.empty() ? lane.failure() : failure;
      all_open = all_open && lane.is_open();
      used_ = used_ || lane.pump().owed() != 0 || lane.pump().expected() != 0;
    }
    bool idle = false;
    if (due) {
      timer_->set(Clock::now() + check_interval());
    }
    if (due && Clock::now() + check_interval() / 2 >= idle_at_) {
      idle_at_ = Clock::now() + idle_time;
      idle = !std::exchange(used_, false) && all_open;
      // The listening end cannot tell a slow lane from a peer that is busy and has yet to dial.
      if (!all_open && host().connecting() && ++checks_ == opening_patience) {
        failure = "a lane did not open in time";
      }
    }
    if (idle || !failure.empty()) {
      host().send(down, std::string(bytes_of(invitation_.set).text()) +
                            std::string(reason_bytes(failure).text()));
      drop_set(failure);
    }
  }

  /// `failure` is empty if the set was only idle.
  void drop_set(const std::string& failure) {
    for (Lane& lane : lanes_) {
      lane.close();
      while (lane.pump().expected() != 0) {
        waiting_.emplace_front();
        waiting_.front() = *lane.pump().take_received();
      }
    }
    close_lanes();
    if (!failure.empty() && !waiting_.empty()) {
      ++failures_;
      last_failure_ = failure;
    }
  }

  void close_lanes() noexcept {
    for (Lane& lane : lanes_) {
      lane.close();
    }
    for (Lane& lane : lanes_) {
      collect_sent(lane, false);
      // These are left only when the pipe is ending.
      while (const std::optional<FetchRange> stripe = lane.pump().take_received()) {
        stripe->settle(host().fault().status());
      }
    }
    registry_.hosts.erase(invitation_.ticket);
    lanes_.clear();
    timer_.reset();
  }

  /// Gives whether it pulled anything.
  bool dispatch() {
    bool pulled = false;
    while (!waiting_.empty()) {
      if (waiting_.front().is_futile()) {
        settle_first({});
        continue;
      }
      std::size_t best = lanes_.size();
      std::size_t least = max_bytes_per_lane;
      for (std::size_t index = 0; index < lanes_.size(); ++index) {
        const Lane& lane = lanes_[index];
        // A lane that opens first must leave work for the others.
        if (!lane.is_open()) {
          return false;
        }
        if (lane.pump().expected() < max_pulls_per_lane && lane.pump().expected_bytes() < least) {
          best = index;
          least = lane.pump().expected_bytes();
        }
      }
      if (best == lanes_.size()) {
        break;
      }
      pull_next(best);
      pulled = true;
    }
    return pulled;
  }

  void pull_next(std::size_t index) {
    const Transfer& target = waiting_.front().target();
    FetchRange rest = waiting_.front();
    const FetchRange stripe = rest.take(
        std::clamp(target.length / count_ + 1, min_lane_stripe_bytes, max_lane_stripe_bytes));
    LanePump& pump = lanes_[index].pump();
    pump.make_room();
    host().send(pull,
                bytes_of(StripedPull{invitation_.set, index, SourceTable::handle_in(target.offer),
                                     target.offset + stripe.offset(), stripe.length()}));
    pump.expect(stripe);
    waiting_.front() = rest;
    if (rest.length() == 0) {
      waiting_.pop_front();
    }
  }

  void on_pull(const StripedPull& asked) {
    if (asked.set != invitation_.set || lanes_.empty()) {
      return;  // The peer is about to hear that the set has gone.
    }
    if (asked.lane >= lanes_.size() || !sources_.covers(asked.handle, asked.offset, asked.length)) {
      return host().fault().breach("it pulled bytes that were not offered");
    }
    Lane& lane = lanes_[asked.lane];
    collect_sent(lane, lane.pump().owed() >= max_pulls_per_lane);
    if (lane.pump().owed() >= max_pulls_per_lane) {
      host().fault().breach("it has more than {} pulls unanswered on a lane", max_pulls_per_lane);
    } else {
      lane.pump().owe(asked.handle, sources_.begin_pull(asked.handle, asked.offset, asked.length),
                      asked.length);
    }
  }

  LaneRegistry& registry_;
  SocketAddress peer_;
  std::uint32_t count_ = 0;
  bool greeted_ = false;

  /// Of the present set, or the last.
  LaneInvitation invitation_{};
  std::deque<Lane> lanes_;
  /// The dialling end has asked for a set: as the listening end knows it, and as it does itself.
  bool wanted_ = false;
  bool asked_ = false;
  std::optional<Timer> timer_;
  TimePoint idle_at_{};
  bool check_due_ = false;
  bool used_ = false;
  int checks_ = 0;
  int failures_ = 0;
  std::string last_failure_;

  SourceTable sources_;
  bool ping_due_ = false;
  /// Those that have not been echoed.
  std::size_t pings_ = 0;
  Queue<Transfer> new_;
  std::deque<FetchRange> waiting_;
};

}  // namespace

std::unique_ptr<PathInstance> make_lanes_channel(PathHost& host) { return make_path<Lanes>(host); }

}  // namespace tensorwire::detail
