#include "tests/core/simulated_end.h"

#include <gtest/gtest.h>

namespace tensorwire::detail::testing {
namespace {

Memory pattern(std::uint32_t message, std::size_t tensor, std::size_t length) {
  Memory memory(length);
  std::uint64_t word = message * 0x9e3779b97f4a7c15 + tensor;
  for (std::size_t offset = 0; offset < length; offset += sizeof word) {
    word = word * 6364136223846793005 + 1;
    std::memcpy(memory.data() + offset, &word, std::min(sizeof word, length - offset));
  }
  return memory;
}

std::uint32_t number_of(const Descriptor& descriptor) {
  return ByteReader(descriptor.metadata()).get<std::uint32_t>();
}

}  // namespace

struct SimulatedEnd::Attempt : PlainCall {
  using PlainCall::PlainCall;

  std::vector<Buffer> buffers() {
    std::vector<Buffer> all;
    for (Memory& each : memory) {
      all.push_back({each.data(), each.size()});
    }
    return all;
  }

  std::size_t order = 0;
  int endings = 0;
  /// For a put: the next message to be written.
  std::uint32_t message = 0;
  /// The code that a deliberate mistake must give.
  Code expected = Code::ok;
  std::vector<Memory> memory;
  std::vector<Tensor> tensors;
  std::vector<GetPiece> pieces;

  SimulatedExposure* exposure = nullptr;
  /// It was made after its exposure's revoke had succeeded.
  bool late = false;
  /// For a get: what each range held at the call.
  std::vector<Memory> before;
};

SimulatedEnd::SimulatedEnd(Network& network, bool connecting, std::vector<PathChoice> paths,
                           std::uint64_t window, Features features)
    : network_(network),
      connecting_(connecting),
      paths_(std::move(paths)),
      session_(*this, resources,
               {.name = "end",
                .connecting = connecting,
                .paths = paths_,
                .window = window,
                .features = features}) {
  session_.attach(network.sockets[connecting]);
}

SimulatedEnd::~SimulatedEnd() = default;

SimulatedEnd::Attempt& SimulatedEnd::make(OpKind kind) {
  Attempt& call = *calls_.emplace_back(std::make_unique<Attempt>(kind));
  call.order = calls_.size();
  return call;
}

void SimulatedEnd::start(Attempt& call) {
  asleep_ = false;
  session_.start(call);
  run_callbacks();
}

template <typename AtOnce>
void SimulatedEnd::start(Attempt& call, AtOnce at_once) {
  asleep_ = false;
  if (network_.one_in(2) && at_once()) {
    ++ended_at_once[call.kind];
    completed.push_back(&call);
    return run_callbacks();
  }
  if (call.kind == OpKind::write) {
    fill_write(call, {bytes_of(call.message), call.tensors});
  } else if (call.kind == OpKind::read || call.kind == OpKind::read_into) {
    fill_read(call, call.buffers());
  }
  start(call);
}

void SimulatedEnd::write() {
  Attempt& call = make(OpKind::write);
  call.message = next_message_++;
  std::vector<Tensor>& tensors = call.tensors;
  tensors.resize(network_.one_in(20) ? 40 : network_.below(4));
  lengths_.emplace_back();
  call.memory.reserve(tensors.size());
  for (Tensor& tensor : tensors) {
    std::size_t length =
        network_.one_in(6) ? 0 : network_.below(std::size_t{4} << network_.below(10));
    length += network_.one_in(120) ? limits::max_inline_tensor_bytes - 2 : 0;
    call.memory.push_back(pattern(call.message, call.memory.size(), length));
    lengths_.back().push_back(length);
    tensor = {.data = call.memory.back().data(), .length = length};
    if (network_.one_in(60)) {
      tensor.target = Device{DeviceType::cuda, 7};
      call.expected = Code::invalid_device;
    }
  }
  ++pending_calls_;
  start(call, [&] { return session_.write_at_once(Outline({bytes_of(call.message), tensors})); });
}

void SimulatedEnd::read_descriptor() {
  ++asking_;
  Attempt& call = make(OpKind::read_descriptor);
  start(call, [&] { return session_.read_descriptor_at_once(call.descriptor); });
}

void SimulatedEnd::read_into() {
  const std::size_t guess = described.empty() ? 0 : *described.rbegin() + 1;
  if (guess >= peer->lengths_.size()) {
    return;
  }
  ++asking_;
  Attempt& call = make(OpKind::read_into);
  for (const std::size_t length : peer->lengths_[guess]) {
    call.memory.emplace_back(length);
  }
  start(call, [&] { return session_.read_into_at_once(call.buffers(), call.descriptor); });
}

bool SimulatedEnd::answer(bool always_read) {
  if (in_hand_.empty()) {
    return false;
  }
  const Descriptor descriptor = in_hand_.front();
  Attempt& call = make(!always_read && network_.one_in(6) ? OpKind::discard : OpKind::read);
  call.message = number_of(descriptor);
  if (call.kind == OpKind::read) {
    for (const TensorInfo& tensor : descriptor.tensors()) {
      call.memory.emplace_back(tensor.length);
    }
    if (!always_read && !closing && !session_.fault() && network_.one_in(10)) {
      call.memory.emplace_back(1);
      call.expected = Code::invalid_argument;
    }
  }
  if (call.expected == Code::ok) {
    in_hand_.pop_front();
  }
  start(call, [&] { return call.kind == OpKind::read && session_.read_at_once(call.buffers()); });
  // A message that has been withdrawn takes any read for its answer.
  if (call.expected != Code::ok && call.status.code() == Code::cancelled) {
    in_hand_.pop_front();
  }
  return true;
}

void SimulatedEnd::expose() {
  const std::size_t size = network_.one_in(100)
                               ? SimulatedExposure::max_size - network_.below(6)
                               : 1 + network_.below(std::size_t{64} << network_.below(8));
  const TokenFields token{connecting_ ? 1U : 2U, exposures_.size() + 1, network_.random(), size};
  SimulatedExposure& exposure = exposures_.emplace_back(token, !network_.one_in(5));
  asleep_ = false;
  session_.expose(token, exposure.piece(), exposure.writable);
  run_callbacks();
}

/// One of the last few, so that calls meet on it.
SimulatedExposure* SimulatedEnd::pick_exposure() {
  const std::size_t count = exposures_.size();
  return count == 0 ? nullptr
                    : &exposures_[count - 1 - network_.below(std::min<std::size_t>(count, 3))];
}

void SimulatedEnd::revoke() {
  if (SimulatedExposure* exposure = pick_exposure()) {
    Attempt& call = make(OpKind::revoke);
    call.exposure = exposure;
    call.token = exposure->token;
    exposure->revoke_called = true;
    exposure->unannounced = exposure->unannounced || !session_.connected();
    ++pending_calls_;
    start(call);
  }
}

void SimulatedEnd::reach(OpKind kind) {
  SimulatedExposure* exposure = peer->pick_exposure();
  if (exposure == nullptr) {
    return;
  }
  Attempt& call = make(kind);
  call.exposure = exposure;
  call.late = exposure->refilled();
  call.message = next_message_;
  call.token = exposure->token;
  call.token.secret += network_.one_in(20) ? 1 : 0;
  if (call.token != exposure->token || (kind == OpKind::put && !exposure->writable)) {
    call.expected = Code::invalid_argument;
  }
  const std::size_t size = exposure->token.size;
  const std::size_t count = 1 + network_.below(3);
  while (call.pieces.size() < count) {
    const std::size_t length = 1 + network_.below(1 + (size - 1) / count);
    const std::size_t offset = network_.below(size - length + 1);
    Memory& memory = call.memory.emplace_back(length, reused);
    if (kind == OpKind::get) {
      call.before.emplace_back(exposure->content() + offset, exposure->content() + offset + length);
    } else if (call.expected == Code::ok) {
      std::memcpy(memory.data(), exposure->to_put(offset), length);
    }
    call.pieces.push_back({.offset = offset, .data = memory.data(), .length = length});
  }
  fill_one_sided(call, call.token, call.pieces);
  ++pending_calls_;
  start(call);
}

void SimulatedEnd::cancel_something() {
  if (calls_.empty()) {
    return;
  }
  // A recent call is the likeliest to be pending.
  Attempt& call =
      *calls_[calls_.size() - 1 - network_.below(std::min<std::size_t>(calls_.size(), 12))];
  const bool again = call.expiry != Code::ok;
  if (call.endings != 0 || (again && !network_.one_in(3))) {
    return;
  }
  const bool had_ended = static_cast<bool>(session_.fault());
  session_.give_up(call, Code::cancelled);
  if (!had_ended && session_.fault() && !session_.fault().came_from_peer()) {
    // Only the second time could a device be in the way, and only one of gets and puts.
    EXPECT_TRUE(call.kind == OpKind::close || !session_.has(feature::withdrawal) ||
                (again && call.exposure != nullptr))
        << session_.fault().status().message();
    broke_pipe = true;
  }
  asleep_ = false;
  run_callbacks();
}

void SimulatedEnd::tick() {
  asleep_ = false;
  session_.tick();
  for (const auto& call : calls_) {
    if (call->endings == 0 && call->operation != nullptr) {
      EXPECT_LE(session_.bytes_done(*call), call->operation->bytes);
      EXPECT_NE(session_.state_of(*call), OpState::draining);
    }
  }
  run_callbacks();
}

void SimulatedEnd::check_counters() {
  const Flow& received = session_.counters().received;
  EXPECT_EQ(received.messages.get(), read.size());
  if (exposures_.empty() && peer->exposures_.empty()) {
    EXPECT_EQ(received.sum() - received.messages.get(), bytes_read_);
  }
}

void SimulatedEnd::close() {
  if (!std::exchange(closing, true)) {
    start(make(OpKind::close));
  }
}

void SimulatedEnd::abort() {
  broke_pipe = true;
  asleep_ = false;
  session_.abort(Code::cancelled, "it was aborted");
  run_callbacks();
}

bool SimulatedEnd::turn() {
  // Nothing announces that a close has been delivered, so a real pipe looks again on a timer.
  if (session_.finished() || (asleep_ && !network_.sockets[connecting_].would_wake() &&
                              !network_.fast[connecting_].would_wake() && !session_.lingering())) {
    return false;
  }
  bool worked = session_.poll();
  asleep_ = !worked && session_.arm();
  worked = !asleep_ || !completed.empty();
  run_callbacks();
  return worked;
}

void SimulatedEnd::run_callbacks() {
  for (Call* call : std::exchange(completed, {})) {
    on_ended(static_cast<Attempt&>(*call));
  }
  network_.socket_wires[connecting_].writer_gone = session_.finished();
  if (session_.finished()) {
    for (SimulatedExposure& exposure : exposures_) {
      exposure.refill();
    }
  }
}

void SimulatedEnd::on_ended(Attempt& call) {
  // A write that has wholly left succeeds when it is given up. A real pipe would have checked its
  // targets before that.
  const bool unchecked =
      call.status.ok() && call.expiry != Code::ok && call.expected == Code::invalid_device;
  const Code code = unchecked ? call.expected : call.status.code();
  const bool asks = call.kind == OpKind::read_descriptor || call.kind == OpKind::read_into;
  SCOPED_TRACE(std::string(name_of(call.kind)) + ": " + call.status.message());
  ASSERT_EQ(++call.endings, 1);
  EXPECT_NE(code, Code::protocol_error);
  ++outcomes[{call.kind, code}];
  if (code == Code::invalid_argument && call.kind != OpKind::revoke && call.exposure != nullptr &&
      call.exposure->unannounced) {
    call.expected = code;
  }
  if (code == Code::ok) {
    EXPECT_EQ(call.expected, Code::ok);
    // One that is given up when it has nothing left to do succeeds out of turn.
    if (call.expiry == Code::ok) {
      EXPECT_GT(call.order, std::exchange(last_success_[call.kind], call.order));
    }
  } else if ((code == Code::invalid_argument && call.kind != OpKind::read_into) ||
             code == Code::invalid_device) {
    EXPECT_EQ(code, call.expected);
  }
  if (call.kind == OpKind::write) {
    written[call.message] = code;
    if (call.status.message().ends_with("was withdrawn") ||
        call.status.message().ends_with("before it began")) {
      withdrawn.insert(call.message);
    }
    --pending_calls_;
  } else if (call.kind == OpKind::revoke) {
    --pending_calls_;
    EXPECT_TRUE(code == Code::ok || call.expiry != Code::ok);
    if (code == Code::ok) {
      call.exposure->refill();
    }
  } else if (call.exposure != nullptr) {
    --pending_calls_;
    on_reach_ended(call);
  } else if (call.kind == OpKind::close) {
    closed = code;
  } else if (asks) {
    --asking_;
    saw_end = saw_end ||
              (code != Code::ok && call.kind == OpKind::read_descriptor && call.expiry == Code::ok);
  }
  if (code == Code::ok && asks) {
    call.message = number_of(call.descriptor);
    // A `read_into` is reported only once it has moved, and so perhaps after later descriptors.
    EXPECT_TRUE(call.kind == OpKind::read_into || described.empty() ||
                call.message > *described.rbegin());
    EXPECT_TRUE(described.insert(call.message).second);
    peer->check_puts_before(call.message);
  }
  if (code == Code::ok && call.kind == OpKind::read_descriptor) {
    in_hand_.push_back(std::move(call.descriptor));
    session_.note_shown();
  } else if (code == Code::ok && (call.kind == OpKind::read || call.kind == OpKind::read_into)) {
    read.insert(call.message);
    for (std::size_t index = 0; index < call.memory.size(); ++index) {
      EXPECT_TRUE(call.memory[index] == pattern(call.message, index, call.memory[index].size()));
      bytes_read_ += call.memory[index].size();
    }
  } else if (code != Code::ok && call.kind == OpKind::read_into &&
             call.descriptor.metadata().size() != 0) {
    described.insert(number_of(call.descriptor));
  }
  for (Memory& memory : call.memory) {
    std::fill(memory.begin(), memory.end(), reused);
  }
}

void SimulatedEnd::on_reach_ended(const Attempt& call) const {
  const SimulatedExposure& exposure = *call.exposure;
  const Code code = call.status.code();
  if (code == Code::revoked) {
    EXPECT_TRUE(exposure.revoke_called);
  } else if (code != Code::ok && code != Code::invalid_argument) {
    EXPECT_TRUE(call.expiry != Code::ok || session_.fault() || closing || peer->closing);
  }
  for (std::size_t index = 0; code == Code::ok && index < call.memory.size(); ++index) {
    const Memory& memory = call.memory[index];
    const std::size_t offset = call.pieces[index].offset;
    EXPECT_FALSE(call.late) << "it succeeded on what had been taken back";
    EXPECT_TRUE(call.kind == OpKind::put
                    ? exposure.was_put(offset, memory.size())
                    : SimulatedExposure::lies_between(call.before[index].data(), memory.data(),
                                                      exposure.content() + offset, memory.size()));
  }
}

/// A put that ends well is checked for its bytes at that moment.
void SimulatedEnd::check_puts_before(std::uint32_t message) const {
  for (const auto& call : calls_) {
    if (call->kind == OpKind::put && call->message <= message) {
      EXPECT_EQ(call->endings, 1) << "message " << message << " overtook a put";
    }
  }
}

void SimulatedEnd::check_exposures() const {
  std::size_t over = 0;
  for (const SimulatedExposure& exposure : exposures_) {
    SCOPED_TRACE("exposure " + std::to_string(exposure.token.serial));
    const bool is_over = exposure.revoke_called || session_.finished();
    over += is_over ? 1 : 0;
    EXPECT_EQ(exposure.region.pins, is_over ? 1 : 2);
    EXPECT_TRUE(exposure.is_sound());
    EXPECT_TRUE(!exposure.refilled() || exposure.holds_only_refill())
        << "a byte landed after it had been taken back";
  }
  EXPECT_EQ(exposures_ended_, over);
}

void SimulatedEnd::check_all_ended() const {
  for (const auto& call : calls_) {
    EXPECT_EQ(call->endings, 1) << name_of(call->kind) << " " << call->order;
    for (const Memory& memory : call->memory) {
      EXPECT_TRUE(memory == Memory(memory.size(), reused));
    }
  }
}

}  // namespace tensorwire::detail::testing
