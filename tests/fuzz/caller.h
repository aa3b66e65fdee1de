#pragma once

#include <deque>
#include <map>

#include "tests/core/scripted_peer.h"
#include "tests/fuzz/target.h"

namespace tensorwire::detail::testing {

/// Makes a session's calls, and holds it to its contract whatever its peer sends.
///
/// Each buffer is an allocation of its own, freed the moment that its call ends. So a touch outside
/// it, or after that, is one for AddressSanitizer. So is exposed memory, which is freed the moment
/// that its revocation succeeds.
class Caller final : public ScriptedPeer {
 public:
  using ScriptedPeer::ScriptedPeer;

  struct Attempt : PlainCall {
    using PlainCall::PlainCall;

    std::byte* allocate(std::size_t size) {
      return memory.emplace_back(std::make_unique_for_overwrite<std::byte[]>(size)).get();
    }

    std::size_t order = 0;
    bool ended = false;
    std::vector<std::unique_ptr<std::byte[]>> memory;
  };

  Attempt& make_call(OpKind kind) {
    Attempt& call = calls_.emplace_back(kind);
    call.order = calls_.size();
    return call;
  }
  Attempt& start(OpKind kind) {
    Attempt& call = make_call(kind);
    session.start(call);
    return call;
  }

  void write(std::span<const std::size_t> lengths, std::optional<Device> target, bool at_once) {
    Attempt& call = make_call(OpKind::write);
    std::vector<Tensor> tensors;
    for (const std::size_t length : lengths) {
      std::byte* data = call.allocate(length);
      std::memset(data, 7, length);
      tensors.push_back({.data = data, .length = length, .target = target});
    }
    const Message message{"step", tensors};
    if (at_once && session.write_at_once(Outline(message))) {
      complete(call);
    } else {
      fill_write(call, message);
      insist(call.status.ok(), "a legal message is taken");
      session.start(call);
    }
  }

  void read_descriptor(bool at_once) {
    Attempt& call = make_call(OpKind::read_descriptor);
    if (at_once && session.read_descriptor_at_once(call.descriptor)) {
      complete(call);
    } else {
      session.start(call);
    }
  }

  /// Reads the oldest descriptor in hand, unless it is too large. With none, the read is a mistake.
  void read(bool at_once) {
    std::size_t total = 0;
    const Descriptor descriptor = in_hand_.empty() ? Descriptor() : in_hand_.front();
    for (const TensorInfo& tensor : descriptor.tensors()) {
      total += tensor.length;
    }
    if (total > max_read_bytes) {
      return discard();
    }
    Attempt& call = make_call(OpKind::read);
    std::vector<Buffer> buffers;
    for (const TensorInfo& tensor : descriptor.tensors()) {
      buffers.push_back({call.allocate(tensor.length), tensor.length});
    }
    drop_descriptor();
    if (at_once && session.read_at_once(buffers)) {
      complete(call);
    } else {
      fill_read(call, buffers);
      insist(call.status.ok(), "legal buffers are taken");
      session.start(call);
    }
  }

  void read_into(std::size_t length, bool at_once) {
    Attempt& call = make_call(OpKind::read_into);
    const std::array buffers{Buffer{call.allocate(length), length}};
    if (at_once && session.read_into_at_once(buffers, call.descriptor)) {
      complete(call);
    } else {
      fill_read(call, buffers);
      session.start(call);
    }
  }

  void discard() {
    drop_descriptor();
    start(OpKind::discard);
  }

  /// Both ends' tokens are of this form, so that inputs can name them.
  static TokenFields token_of(std::uint64_t serial, std::uint64_t size) {
    return {.issuer = 1, .serial = serial, .secret = 2, .size = size};
  }

  void expose(std::size_t size, bool writable) {
    Exposed& exposed = exposed_.emplace_back(
        Exposed{token_of(exposed_.size() + 1, size), writable, std::vector(size, exposed_byte)});
    session.expose(exposed.token, {exposed.memory.data(), size}, writable);
  }

  /// With no exposure of that serial, it is a mistake.
  void revoke(std::uint64_t serial) {
    Attempt& call = make_call(OpKind::revoke);
    call.token = serial - 1 < exposed_.size() ? exposed_[serial - 1].token : token_of(serial, 0);
    session.start(call);
  }

  struct Range {
    std::size_t offset;
    std::size_t length;
  };

  /// A get or a put. The ranges are cut to fit the token, as a pipe passes on no others.
  void reach(OpKind kind, const TokenFields& token, std::span<const Range> ranges) {
    Attempt& call = make_call(kind);
    std::vector<GetPiece> pieces;
    for (const Range& range : ranges) {
      const std::size_t offset = std::min<std::size_t>(range.offset, token.size);
      if (const auto length = std::min<std::size_t>(range.length, token.size - offset)) {
        pieces.push_back({.offset = offset, .data = call.allocate(length), .length = length});
        std::memset(pieces.back().data, 7, length);
      }
    }
    fill_one_sided(call, token, pieces);
    session.start(call);
  }

  /// `age` counts back from the newest call.
  void cancel(std::size_t age) {
    if (age < calls_.size() && !calls_[calls_.size() - 1 - age].ended) {
      session.give_up(calls_[calls_.size() - 1 - age], Code::cancelled);
    }
  }

  /// What a pipe does between two steps of its session.
  void run_callbacks() {
    for (Call* request : std::exchange(completed, {})) {
      if (request->kind == OpKind::read_descriptor && request->status.ok()) {
        check(request->descriptor);
        in_hand_.push_back(std::move(request->descriptor));
        session.note_shown();
      }
    }
  }

  /// Ends the session, if it has not ended, and checks that nothing is left behind.
  void finish() {
    session.abort(Code::cancelled, "it was aborted");
    settle();
    run_callbacks();
    insist(session.finished(), "an aborted session finishes");
    for (const Attempt& call : calls_) {
      insist(call.ended, "every call ends");
    }
    insist(exposures_ended_ == exposed_.size(), "every exposure ends once");
    for (Exposed& exposed : exposed_) {
      take_back(exposed);
    }
    insist_escaped(status().message());
    insist_escaped(session.peer_name());
    for (const Path& path : session.paths().report()) {
      insist_escaped(path.reason);
    }
    for (const std::string& line : lines) {
      insist_escaped(line);
    }
  }

 private:
  /// Past one turn's copying, and small enough for thousands of runs a second.
  static constexpr std::size_t max_read_bytes = std::size_t{3} << 20;

  static constexpr std::byte exposed_byte{9};

  struct Exposed {
    TokenFields token;
    bool writable;
    std::vector<std::byte> memory;
  };

  static void take_back(Exposed& exposed) {
    const std::vector<std::byte> memory = std::move(exposed.memory);
    // Each byte equals the next. Unlike a loop, this is not slowed by tracing.
    insist(exposed.writable || memory.empty() ||
               (memory[0] == exposed_byte &&
                std::memcmp(memory.data(), memory.data() + 1, memory.size() - 1) == 0),
           "read-only memory does not change");
  }

  void exposure_ended() noexcept override { ++exposures_ended_; }

  void complete(Call& request) noexcept override {
    auto& call = static_cast<Attempt&>(request);
    insist(!std::exchange(call.ended, true), "a call ends once");
    insist(!call.status.ok() || call.expiry != Code::ok ||
               call.order > std::exchange(last_success_[call.kind], call.order),
           "calls of one kind succeed in order");
    insist_escaped(call.status.message());
    if (call.kind == OpKind::revoke && call.status.ok()) {
      insist(call.token.serial - 1 < exposed_.size(), "only an exposure can be revoked");
      take_back(exposed_[call.token.serial - 1]);
    }
    call.memory.clear();
    completed.push_back(&call);
  }

  void drop_descriptor() {
    if (!in_hand_.empty()) {
      check(in_hand_.front());
      in_hand_.pop_front();
    }
  }

  static void check(const Descriptor& descriptor) {
    // Copying a view shows whether all of it is there.
    std::string texts(descriptor.metadata().text());
    for (const TensorInfo& tensor : descriptor.tensors()) {
      texts = tensor.name;
      insist(tensor.length <= max_message_bytes, "a length could be that of memory");
      insist(tensor.source.index >= 0, "a source is a device");
      insist(!tensor.target || *tensor.target == Device{} ||
                 *tensor.target == Device{DeviceType::cuda, 1},
             "a target is a device of this end");
      if (tensor.shape) {
        insist(tensor.dtype.has_value(), "a shape has a dtype");
        // Exact for every length that could be true, and it cannot overflow.
        long double bits = static_cast<long double>(tensor.dtype->bits) * tensor.dtype->lanes;
        for (const std::int64_t extent : *tensor.shape) {
          insist(extent >= 0, "no extent is negative");
          bits *= static_cast<long double>(extent);
        }
        const auto held = static_cast<long double>(tensor.length) * 8;
        insist(bits <= held && held < bits + 8, "a shape fills its tensor");
      }
    }
  }

  std::deque<Attempt> calls_;
  std::deque<Descriptor> in_hand_;
  /// By serial, from 1.
  std::deque<Exposed> exposed_;
  std::size_t exposures_ended_ = 0;
  std::map<OpKind, std::size_t> last_success_;
};

}  // namespace tensorwire::detail::testing
