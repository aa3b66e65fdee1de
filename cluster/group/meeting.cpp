#include "cluster/group/meeting.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <fstream>
#include <mutex>
#include <sstream>

#include "cluster/base/errors.h"
#include "tensorwire/limits.h"

// With a store, rank 0 leaves an *invitation* there. It may be that of an earlier group, so a rank
// that is not let in reads it again. Rank 0 listens on loopback until a rank says, through the
// store, that it is on another network; it then starts afresh, on every address.

namespace tensorwire::cluster {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view invitation_key = "tensorwire/invitation";
constexpr std::string_view afar_key = "tensorwire/afar";
constexpr std::string_view loopback_address = "127.0.0.1:0";
constexpr std::string_view any_address = "*:0";
/// Between looks at the store, and tries of rank 0.
constexpr auto longest_meeting_pause = 100ms;
/// For a rank whose time is up, to hear from rank 0 who is missing.
constexpr auto inquiry_time = 500ms;
/// For an invitation whose host does not answer, as an earlier group's may not.
constexpr auto stale_invitation_time = 10s;

Key meeting_service() { return derive({}, "meeting"); }

/// The same for processes that share a loopback interface.
Key network_identity() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  struct stat network {};
  ::stat("/proc/self/ns/net", &network);
  return derive({}, fmt::format("{} {} {}", host.data(), boot, network.st_ino));
}

/// Where a rank may not share memory, it is a host of its own.
Key host_identity(const Context& context, int rank) {
  const std::vector<Path> paths = context.paths();
  const bool shares = std::any_of(paths.begin(), paths.end(), [](const Path& path) {
    return path.name == "shm" && path.active;
  });
  return shares ? network_identity() : derive({}, std::to_string(rank));
}

/// An address's host, in lower case, and its port with the colon.
std::pair<std::string, std::string> split_address(std::string address) {
  std::erase_if(address, [](unsigned char letter) { return std::isspace(letter) != 0; });
  std::transform(address.begin(), address.end(), address.begin(),
                 [](unsigned char letter) { return std::tolower(letter); });
  address.erase(0, address.starts_with("tcp://") ? 6 : 0);
  const std::size_t colon = std::min(address.rfind(':'), address.size());
  return {address.substr(0, colon), address.substr(colon)};
}

bool is_numeric(const std::string& host) {
  return host.starts_with('[') || host.find_first_not_of("0123456789.") == std::string::npos;
}

bool is_loopback(const std::string& address) {
  const std::string host = split_address(address).first;
  return host == "localhost" || host == "[::1]" || host == "unix" || host.starts_with("unix:") ||
         (host.starts_with("127.") && is_numeric(host));
}

struct Invitation {
  Key token{};
  Key network{};
  std::string address{};

  [[nodiscard]] std::string encode() const {
    return fmt::format("1 {} {} {}", to_hex(token), to_hex(network), address);
  }
  static std::optional<Invitation> decode(const std::string& text) {
    std::istringstream words(text);
    std::string version;
    std::string token;
    std::string network;
    std::string address;
    std::getline(words >> version >> token >> network >> std::ws, address);
    if (version != "1" || !from_hex(token) || !from_hex(network) || address.empty()) {
      return std::nullopt;
    }
    return Invitation{*from_hex(token), *from_hex(network), address};
  }
};

/// What both sides of a meeting have.
class Participant {
 protected:
  Participant(Context& context, const GroupOptions& group, const CallOptions& options)
      : context_(context), group_(group), options_(options) {}

  Status open(std::string_view listen) {
    const Result<std::shared_ptr<NodeCore>> node = NodeCore::open(context_, group_.name, listen);
    meeting_ = {.node = node ? std::make_shared<NodeOwner>(*node) : nullptr};
    return node.status();
  }
  [[nodiscard]] const NodeCore& node() const { return *meeting_.node->core(); }
  [[nodiscard]] Member own_entry() const { return {node().name(), node().address()}; }

  [[nodiscard]] bool is_over() const {
    return options_.stop.stop_requested() || Clock::now() >= options_.deadline.time();
  }
  [[nodiscard]] Status expiry(std::string_view why) const {
    const bool stopped = options_.stop.stop_requested();
    return failure(stopped ? Code::cancelled : Code::timed_out, "joining the group {}: {}",
                   stopped ? "was cancelled" : "timed out", why);
  }
  [[nodiscard]] CallOptions at_most(Clock::duration time) const {
    return {std::min(options_.deadline.time(), Clock::now() + time), options_.stop};
  }
  /// Each is longer than the last.
  Clock::duration next_pause() {
    return std::exchange(pause_, std::min<Clock::duration>(2 * pause_, longest_meeting_pause));
  }
  /// With a rendezvous, the secret does what a store's token would.
  [[nodiscard]] bool uses_store() const { return group_.rendezvous.empty(); }

  Context& context_;
  const GroupOptions& group_;
  const CallOptions options_;
  Meeting meeting_;

 private:
  Clock::duration pause_ = 1ms;
};

/// Rank 0.
class Convener : Participant {
 public:
  Convener(Context& context, const GroupOptions& group, const CallOptions& options)
      : Participant(context, group, options) {}

  Result<Meeting> run() {
    Status status = invite(listening_address());
    while (status && static_cast<int>(meeting_.pipes.size()) + 1 < group_.size) {
      status = is_over() ? expiry(name_missing()) : take_turn();
    }
    std::string roster = status ? encode_roster() : "";
    for (const auto& [rank, pipe] : meeting_.pipes) {
      status ? Answer{.proof = proof_of(invitation_.token, false, 0, rank), .detail = roster}.send(
                   pipe)
             : refuse(pipe, status);
    }
    selector_.close();
    if (!status) {
      // The context may be about to close, and would not wait for long.
      for (const auto& [rank, pipe] : meeting_.pipes) {
        ignore(pipe.close({inquiry_time}));
      }
      return status;
    }
    return std::move(meeting_);
  }

 private:
  static constexpr Selector::Key listener_key = 0;

  /// A name may stand for loopback on its own host, as Debian's do.
  [[nodiscard]] std::string listening_address() const {
    if (uses_store()) {
      return group_.listen.empty() ? std::string(loopback_address) : group_.listen;
    }
    const auto [host, port] = split_address(group_.rendezvous);
    return !group_.listen.empty()                               ? group_.listen
           : is_numeric(host) || is_loopback(group_.rendezvous) ? group_.rendezvous
                                                                : "*" + port;
  }

  Status invite(std::string_view listen) {
    accepted_.clear();
    const Result<Key> token = random_key();
    Result<Selector> selector = token ? context_.selector() : token.status();
    Status status = selector ? open(listen) : selector.status();
    if (!status) {
      return status;
    }
    selector_ = *selector;
    meeting_.roster = {*token, std::vector<Member>(group_.size)};
    meeting_.roster.members[0] = own_entry();
    hosts_ = {{host_identity(context_, 0), 0}};
    invitation_ = {uses_store() ? *token : Key{}, network_identity(), node().address()};
    status = selector_.add(node().listener(), listener_key);
    return status && uses_store() ? group_.store.set(invitation_key, invitation_.encode()) : status;
  }

  Status take_turn() {
    const Result<std::vector<Selector::Key>> ready = selector_.wait(at_most(next_pause()));
    if (!ready) {
      const Code code = ready.status().code();
      return code == Code::timed_out || code == Code::cancelled ? widen_if_asked() : ready.status();
    }
    Status status;
    for (const Selector::Key key : *ready) {
      status = !status ? status : key == listener_key ? accept() : hear(key);
    }
    return status;
  }

  Status widen_if_asked() {
    if (!uses_store() || !group_.listen.empty() || !is_loopback(invitation_.address)) {
      return {};
    }
    const Result<std::optional<std::string>> asked = group_.store.get(afar_key);
    return asked && *asked == to_hex(derive(invitation_.token, "afar")) ? invite(any_address)
                                                                        : asked.status();
  }

  Status accept() {
    const Result<Pipe> pipe = node().listener().accept({0s});
    if (!pipe) {
      return pipe.status().code() == Code::timed_out ? Status() : pipe.status();
    }
    accepted_[++last_key_] = {*pipe, 0};
    return selector_.add(*pipe, last_key_);
  }

  /// A rank that leaves before the others have come may join again.
  Status hear(Selector::Key key) {
    const auto found = accepted_.find(key);
    if (found == accepted_.end()) {
      return {};
    }
    auto& [pipe, rank] = found->second;
    const Result<Descriptor> message = pipe.read_into({}, {0s});
    Status status;
    if (message && rank != 0) {
      refuse(pipe, expiry(name_missing()));
    } else if (const auto greeting = message ? Greeting::decode(*message) : std::nullopt) {
      status = admit(*greeting, pipe, rank);
      if (rank != 0) {
        return status;
      }
    }
    meeting_.pipes.erase(rank);
    ignore(selector_.remove(pipe));
    accepted_.erase(found);
    return status;
  }

  /// Sets `joined` if it lets the rank in. A failure is that of the whole meeting.
  Status admit(const Greeting& greeting, const Pipe& pipe, int& joined) {
    const int rank = greeting.rank;
    FieldReader fields(greeting.detail);
    const int size = fields.get<int>();
    const Key host = fields.get<Key>();
    if (greeting.service != meeting_service() || !fields.ok() ||
        !keys_match(greeting.proof, proof_of(invitation_.token, true, rank, 0))) {
      Answer{.verdict = Answer::Verdict::later}.send(pipe);
      return {};
    }
    Status status;
    const std::string name = escape(greeting.name);
    if (size != group_.size || rank <= 0 || rank >= size) {
      status = mistake(
          "ranks disagree on the group's size: rank 0 ({}) gave {}, but rank {} ({}) gave {}",
          escape(node().name()), group_.size, rank, name, size);
    } else if (const auto other = meeting_.pipes.find(rank); other != meeting_.pipes.end()) {
      status = mistake("both {} and {} say that they are rank {}",
                       escape(meeting_.roster.members[rank].name), name, rank);
    }
    if (!status) {
      refuse(pipe, status);
      return status;
    }
    const int number = hosts_.try_emplace(host, static_cast<int>(hosts_.size())).first->second;
    meeting_.roster.members[rank] = {greeting.name, greeting.address, number, rank};
    meeting_.pipes[joined = rank] = pipe;
    return {};
  }

  static void refuse(const Pipe& pipe, const Status& why) {
    const std::string_view text = std::string_view(why.message()).substr(0, max_reason_bytes / 2);
    Answer{.verdict = Answer::Verdict::refused,
           .detail = FieldWriter().put(why.code()).put_text(text).bytes()}
        .send(pipe);
  }

  [[nodiscard]] std::string name_missing() const {
    std::vector<int> missing;
    for (int rank = 1; rank < group_.size; ++rank) {
      if (!meeting_.pipes.contains(rank)) {
        missing.push_back(rank);
      }
    }
    return fmt::format("{} {} not joined", list_ranks(missing),
                       missing.size() == 1 ? "has" : "have");
  }

  [[nodiscard]] std::string encode_roster() const {
    FieldWriter fields;
    // Whoever can read the network does not learn a store's token.
    fields.put(uses_store() ? Key{} : meeting_.roster.token);
    for (const Member& member : meeting_.roster.members) {
      fields.put_text(member.name).put_text(member.address).put(member.host);
    }
    return fields.bytes();
  }

  Invitation invitation_;
  Selector selector_;
  /// With each one's rank, or 0 until it has joined.
  std::map<Selector::Key, std::pair<Pipe, int>> accepted_;
  Selector::Key last_key_ = listener_key;
  std::map<Key, int> hosts_;
};

/// Any other rank.
class Joiner : Participant {
 public:
  Joiner(Context& context, const GroupOptions& group, const CallOptions& options)
      : Participant(context, group, options) {}

  Result<Meeting> run() {
    for (;;) {
      if (const Status status = attempt(); !status) {
        return status;
      }
      if (!meeting_.pipes.empty()) {
        return std::move(meeting_);
      }
      std::mutex mutex;
      std::unique_lock lock(mutex);
      const CallOptions pause = at_most(next_pause());
      std::condition_variable_any().wait_until(lock, pause.stop, pause.deadline.time(),
                                               [] { return false; });
      if (is_over()) {
        return expiry(obstacle_);
      }
    }
  }

 private:
  /// Succeeds too if it is only to be tried again.
  Status attempt() {
    if (!uses_store()) {
      return join({.address = group_.rendezvous});
    }
    const Result<std::optional<std::string>> text = group_.store.get(invitation_key);
    const std::optional<Invitation> invitation =
        text && *text ? Invitation::decode(**text) : std::nullopt;
    if (!invitation) {
      obstacle_ = "rank 0 has not joined";
      return text.status();
    }
    if (is_loopback(invitation->address) && invitation->network != network_identity() &&
        !invitation->address.starts_with("unix:")) {
      obstacle_ = "rank 0 has not joined, or listens only on the loopback of another host";
      return group_.store.set(afar_key, to_hex(derive(invitation->token, "afar")));
    }
    return join(*invitation);
  }

  Status join(const Invitation& invitation) {
    const Pipe pipe = context_.connect(invitation.address);
    Status status = pipe.wait_connected(uses_store() ? at_most(stale_invitation_time) : options_);
    if (status) {
      const std::string_view nearby =
          is_loopback(invitation.address) ? loopback_address : any_address;
      status = open(group_.listen.empty() ? nearby : group_.listen);
      return status ? greet(invitation, pipe) : status;
    }
    pipe.abort();
    // Another program may have an earlier group's port by now.
    const Code code = status.code();
    const bool may_pass = code == Code::unreachable || code == Code::peer_lost ||
                          code == Code::timed_out || code == Code::cancelled ||
                          (uses_store() && code == Code::protocol_error);
    if (!is_over() || obstacle_.empty()) {
      obstacle_ = "rank 0 has not joined, or cannot be reached: " + status.message();
    }
    return may_pass ? context_.status() : status;
  }

  Status greet(const Invitation& invitation, const Pipe& pipe) {
    const Greeting greeting{
        .service = meeting_service(),
        .proof = proof_of(invitation.token, true, group_.rank, 0),
        .rank = group_.rank,
        .name = node().name(),
        .address = node().address(),
        .detail = FieldWriter().put(group_.size).put(host_identity(context_, group_.rank)).bytes()};
    pipe.write({.metadata = greeting.encode()}, nullptr);
    Result<Descriptor> message = pipe.read_into({}, options_);
    if (message.status().code() == Code::timed_out) {
      pipe.write({}, nullptr);
      message = pipe.read_into({}, {inquiry_time});
    }
    const std::optional<Answer> answer = message ? Answer::decode(*message) : std::nullopt;
    if (!answer || answer->verdict == Answer::Verdict::later) {
      pipe.abort();
      obstacle_ = message ? fmt::format("rank 0 has not joined: {} is another group's address",
                                        escape(invitation.address))
                          : "rank 0 has not answered: " + message.status().message();
      return context_.status();
    }
    FieldReader fields(answer->detail);
    if (answer->verdict == Answer::Verdict::refused) {
      const auto code = fields.get<Code>();
      const bool is_known = code == Code::timed_out || code == Code::invalid_argument;
      return {is_known ? code : Code::peer_lost,
              (is_known ? "" : "at rank 0: ") + escape(fields.get_text(max_reason_bytes))};
    }
    const Key sent = fields.get<Key>();
    meeting_.roster.token = uses_store() ? invitation.token : sent;
    for (int rank = 0; rank < group_.size; ++rank) {
      meeting_.roster.members.push_back({std::string(fields.get_text(max_name_bytes)),
                                         std::string(fields.get_text(max_address_bytes)),
                                         fields.get<int>(), rank});
    }
    if (!fields.ok() ||
        !keys_match(answer->proof, proof_of(invitation.token, false, 0, group_.rank))) {
      return failure(Code::protocol_error, "what listens at {} is not this group's rank 0",
                     escape(invitation.address));
    }
    meeting_.pipes[0] = pipe;
    return {};
  }

  /// What kept the last attempt from succeeding.
  std::string obstacle_;
};

Status check_options(const Context& context, const GroupOptions& group) {
  if (group.size > static_cast<int>(limits::max_peers)) {
    return failure(Code::resource_exhausted, "a group has at most {} ranks, not {}",
                   limits::max_peers, group.size);
  }
  if (group.rank < 0 || group.rank >= group.size) {
    return mistake("there is no rank {} in a group of {}", group.rank, group.size);
  }
  if (group.timeout.count() < 0) {
    return mistake("a group's timeout cannot be negative");
  }
  if (group.rendezvous.empty() ? !group.store.get || !group.store.set
                               : group.store.get || group.store.set) {
    return mistake("give a group either rank 0's address as its rendezvous, or a store");
  }
  if (group.rendezvous.empty()) {
    return {};
  }
  if (split_address(group.rendezvous).second == ":0" && group.size > 1) {
    return mistake("the rendezvous {} has port 0, which the other ranks could not find",
                   escape(group.rendezvous));
  }
  const bool is_open = !is_loopback(group.rendezvous) ||
                       (group.rank == 0 && !group.listen.empty() && !is_loopback(group.listen));
  if (is_open && !context.has_secret()) {
    return failure(Code::unauthenticated,
                   "the rendezvous {} is beyond loopback, where anyone could join: give every rank "
                   "the same TENSORWIRE_SECRET, or meet through a store",
                   escape(group.rendezvous));
  }
  return {};
}

}  // namespace

Result<Meeting> meet(Context& context, const GroupOptions& group, const CallOptions& options) {
  Status status = context.status();
  status = status ? check_options(context, group) : status;
  if (!status) {
    return status;
  }
  const bool is_default = options.deadline.never() && group.timeout.count() != 0;
  const CallOptions bounded{is_default ? Deadline(group.timeout) : options.deadline, options.stop};
  return group.rank == 0 ? Convener(context, group, bounded).run()
                         : Joiner(context, group, bounded).run();
}

}  // namespace tensorwire::cluster
