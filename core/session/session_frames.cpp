// A session's stream: frames in, and frames out.

#include "core/session/session.h"

namespace tensorwire::detail {
namespace {

/// A reader that is keeping up comes for a message within this many polls. After that it is copied
/// aside, so that the frames behind it keep flowing.
constexpr std::uint32_t max_polls_held = 4;
/// One poll moves about this much in each direction, so that other pipes get their turn.
constexpr std::size_t bytes_per_poll = std::size_t{512} << 10;
/// What handling a frame costs, in bytes that could have been copied instead.
constexpr std::size_t bytes_per_frame = std::size_t{2} << 10;
/// Messages go ahead of bulk data for this long, and then yield one batch.
constexpr std::size_t max_message_run = std::size_t{256} << 10;
/// A sender whose peer is busy fetching this much sleeps through many answers at a time, for less
/// long than the peer can take.
constexpr std::uint64_t min_nap_backlog = std::uint64_t{8} << 20;
constexpr std::uint64_t fetched_bytes_per_ns = 56;
constexpr Duration longest_nap = std::chrono::microseconds(600);
/// More than an honest peer can be owed, even if every tensor of the largest message changes route.
constexpr std::size_t max_queued_control = std::size_t{128} << 20;

}  // namespace

bool Session::poll() noexcept {
  bool worked = false;
  guarded([&] { worked = pump(polls_held_ < max_polls_held); });
  return worked;
}

bool Session::pump(bool patient) {
  bool worked = paths_.wants_work();
  if (paths_.wants_polls() && running()) {
    worked |= paths_.poll();
    if (phase_ == Phase::negotiating && !fault_) [[unlikely]] {
      negotiate();
    }
  }
  if (running()) [[likely]] {
    worked |= link_.poll();
    worked |= pump_input(patient);
  }
  if ((receiver_.has_gated() || paths_.wants_work()) && (!fault_ || phase_ == Phase::ended)) {
    worked |= receiver_.start_gated();
    paths_.work();
  }
  if (remote_.wants_turn() || exposures_.wants_turn()) [[unlikely]] {
    worked |= remote_.advance();
    worked |= exposures_.advance();
  }
  if (running()) [[likely]] {
    worked |= pump_output();
    if (std::exchange(unflushed_, false)) {
      link_.flush();
    }
  }
  return worked || paths_.wants_work() || (fault_ && phase_ != Phase::ended);
}

void Session::flush() noexcept {
  if (running()) {
    guarded([&] {
      pump_output();
      unflushed_ = false;
      link_.flush();
    });
  }
}

Duration Session::nap() noexcept {
  const std::uint64_t backlog = sender_.take_backlog();
  if (backlog < min_nap_backlog || !is_clear() || !output_.idle() || paths_.wants_output() ||
      paths_.wants_polls() || !receiver_.idle() ||
      std::exchange(messages_at_nap_, receiver_.messages()) != receiver_.messages()) {
    return {};
  }
  return std::min<Duration>(std::chrono::nanoseconds(backlog / fetched_bytes_per_ns), longest_nap);
}

bool Session::arm() noexcept {
  bool armed = false;
  guarded([&] {
    armed = !pump(false) && (!running() || (paths_.arm() && link_.arm(!output_.idle())));
  });
  return armed && !paths_.wants_work();
}

void Session::disarm() noexcept {
  if (running()) {
    link_.disarm();
  }
}

bool Session::pump_input(bool patient) {
  bool worked = false;
  if (phase_ == Phase::greeting) [[unlikely]] {
    if (!read_hello()) {
      return false;
    }
    worked = true;
  }
  for (std::size_t spent = 0; spent < bytes_per_poll && !fault_ && read_frame(patient, worked);) {
    spent += bytes_per_frame + header_.length;
    // Looking further would only delay a caller who now has what it wanted.
    if (patient && header_.type == FrameType::message && !receiver_.hungry()) {
      break;
    }
  }
  return worked;
}

bool Session::read_hello() {
  if (!handshake_->read()) {
    if (handshake_->unanswered() && link_.socket().failure().code() == Code::peer_lost) {
      fault_.raise(Code::peer_lost, "it hung up without a hello");
    } else if (!handshake_->lane()) {
      link_.starved();
    } else if (host_.hand_over(*handshake_->lane())) {
      fault_.raise(Code::closed, "it became a lane of another pipe");
    } else {
      fault_.breach("it opened a lane that no pipe expects");
    }
    return false;
  }
  if (key_ != nullptr) {
    phase_ = Phase::proving;
  } else {
    admit_peer();
  }
  return true;
}

void Session::admit_peer() {
  const Hello& peer = handshake_->peer();
  peer_name_ = peer.name;
  if (!peer_name_.empty()) {
    fault_.set_peer(fmt::format("{} at {}", peer_name_, fault_.peer()));
  }
  phase_ = Phase::negotiating;
  features_ = hello_.features & peer.features;
  sender_.open(peer.window);
  if (const Status status = host_.admitted(peer.peer_timeout); !status) {
    return fault_.raise(status.code(), status.message());
  }
  paths_.start(peer.paths);
  negotiate();
}

bool Session::gather(void* to, std::size_t size, bool& worked, bool past_cache) {
  const std::size_t count =
      link_.read(static_cast<std::byte*>(to) + gathered_, size - gathered_, past_cache);
  worked = worked || count != 0;
  gathered_ += count;
  if (gathered_ < size) {
    worked |= link_.starved();
    return false;
  }
  gathered_ = 0;
  return true;
}

bool Session::gather_bulk(bool& worked) {
  if (!bulk_target_->abandoned()) [[likely]] {
    return gather(bulk_target_->data + bulk_target_->moved, header_.length, worked,
                  bulk_target_->passes_cache());
  }
  for (std::array<std::byte, 4096> bin; gathered_ < header_.length;) {
    const std::size_t count =
        link_.read(bin.data(), std::min(bin.size(), header_.length - gathered_));
    if (count == 0) {
      worked |= link_.starved();
      return false;
    }
    worked = true;
    gathered_ += count;
  }
  gathered_ = 0;
  return true;
}

/// Gives whether it finished a frame.
bool Session::read_frame(bool patient, bool& worked) {
  if (input_ == Input::header) {
    if (!gather(&header_, sizeof header_, worked)) {
      return false;
    }
    begin_frame();
    if (fault_) [[unlikely]] {
      return false;
    }
  }
  if (input_ == Input::message) {
    const Receiver::Progress progress = receiver_.continue_message(header_, patient, worked);
    if (progress == Receiver::Progress::held) {
      ++polls_held_;
      return false;
    }
    if (progress == Receiver::Progress::starved) {
      worked |= link_.starved();
      return false;
    }
  } else if (input_ == Input::bulk ? !gather_bulk(worked)
                                   : !gather(body_, header_.length, worked)) {
    return false;
  } else if (input_ == Input::bulk) {
    paths_.channel(header_.path)->bulk_arrived(header_);
  } else {
    on_control_frame({body_, header_.length});
  }
  input_ = Input::header;
  ++frames_;
  return true;
}

void Session::begin_frame() {
  const bool negotiation = header_.type == FrameType::control ||
                           header_.type == FrameType::verdict || header_.type == FrameType::beat ||
                           header_.type == FrameType::proof || header_.type == FrameType::fail;
  if (phase_ == Phase::proving && header_.type != FrameType::proof &&
      header_.type != FrameType::fail) [[unlikely]] {
    fault_.raise(Code::unauthenticated, "the peer went on without proving that it has the secret");
  } else if (phase_ != Phase::open && !negotiation) [[unlikely]] {
    fault_.breach("it sent a frame of type {} during the handshake",
                  static_cast<int>(header_.type));
  } else if (header_.type == FrameType::message) {
    input_ = Input::message;
    receiver_.begin_message(header_);
  } else if (header_.type == FrameType::bulk) {
    input_ = Input::bulk;
    Channel* channel = paths_.channel(header_.path);
    bulk_target_ = channel != nullptr ? channel->bulk_target(header_) : nullptr;
    if (bulk_target_ == nullptr) {
      fault_.breach("it sent {} bytes that nobody asked for", header_.length);
    }
  } else if (header_.length > max_control_bytes) {
    fault_.breach("a frame of type {} claims {} bytes", static_cast<int>(header_.type),
                  header_.length);
  } else {
    input_ = Input::control;
    body_ = control_body_.room(header_.length);
  }
}

void Session::on_control_frame(Bytes body) {
  if (phase_ == Phase::proving) [[unlikely]] {
    if (handshake_->check_proof(header_, body)) {
      // This end's own proof must leave before its first heartbeat can.
      pump_output();
      link_.flush();
      admit_peer();
    }
    return;
  }
  if (output_.control_bytes() > max_queued_control) {
    return fault_.breach("it keeps asking, and never reads the answers");
  }
  switch (header_.type) {
    case FrameType::beat:
      return link_.on_beat(header_);
    case FrameType::done:
      return sender_.on_done(header_, body);
    case FrameType::credit:
      return sender_.on_credit(header_.argument);
    case FrameType::reroute:
      return sender_.on_reroute(header_, body);
    case FrameType::route:
      return receiver_.on_route(header_, body);
    case FrameType::exposed:
      return remote_.on_exposed(header_, body);
    case FrameType::revoked:
      return remote_.on_revoked(header_.argument);
    case FrameType::released:
      return exposures_.on_released(header_.argument);
    case FrameType::sync:
      return output_.control({.type = FrameType::synced});
    case FrameType::synced:
      return remote_.on_synced();
    case FrameType::move:
      return link_.move_input(header_.path);
    case FrameType::close:
      if (has(feature::receipts)) {
        link_.socket().send_receipt();
      }
      return fault_.raise(Code::closed, "the peer closed it");
    case FrameType::fail:
      peer_saw_all_ = header_.argument == sender_.messages();
      return fault_.raise(Code::peer_lost, "it ended at the peer: " + reason_text(body));
    case FrameType::control:
      paths_.on_control(header_, body);
      break;
    case FrameType::verdict:
      paths_.on_verdict(header_, body);
      break;
    default:
      return fault_.breach("it sent a frame of unknown type {}", static_cast<int>(header_.type));
  }
  if (phase_ == Phase::negotiating && !fault_) {
    negotiate();
  }
}

bool Session::pump_output() {
  bool worked = false;
  for (std::size_t spent = 0; spent < bytes_per_poll && !fault_; spent += bytes_per_frame) {
    if (output_.idle()) {
      if (!stage_batch()) {
        break;
      }
      worked = true;
      if (output_.idle()) {
        continue;
      }
    }
    const std::size_t count = output_.drain();
    worked = worked || count != 0;
    unflushed_ = unflushed_ || count != 0;
    spent += count;
    message_run_ += batch_ == Batch::message ? count : 0;
    if (!output_.idle()) {
      break;
    }
    if (batch_ == Batch::message) {
      sender_.staged_left();
    } else if (batch_ == Batch::bulk) {
      producer_->produced();
    } else if (batch_ == Batch::close) {
      closing_ = Closing::left;
      closed_on_socket_ = link_.writes_to_socket();
    }
  }
  return worked;
}

/// At a frame boundary, chooses what goes next. Gives false if there is nothing to do.
bool Session::stage_batch() {
  if (closing_ >= Closing::left) [[unlikely]] {
    return false;
  }
  link_.note_boundary();
  // Credit counts as returned only here, where it can leave: a peer that never reads gets none.
  if (receiver_.credit_due()) [[unlikely]] {
    receiver_.return_credit();
  }
  if (output_.has_control()) {
    batch_ = closing_ == Closing::queued ? Batch::close : Batch::other;
    output_.stage_control();
    return true;
  }
  if (phase_ != Phase::open) [[unlikely]] {
    return false;
  }
  if (link_.move_due()) [[unlikely]] {
    link_.move_output();
    return true;
  }
  if (paths_.wants_output() && (message_run_ >= max_message_run || !sender_.can_stage())) {
    message_run_ = 0;
    producer_ = paths_.produce();
    if (producer_ != nullptr) {
      batch_ = Batch::bulk;
      return true;
    }
  }
  if (!sender_.can_stage()) {
    return false;
  }
  batch_ = Batch::message;
  sender_.stage();
  return true;
}

}  // namespace tensorwire::detail
