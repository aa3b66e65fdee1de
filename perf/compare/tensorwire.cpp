// Tensorwire, through its public API. Settings: "default", "poll", "tcp", "tcp+poll", and "into",
// which receives a stream of small messages by `read_into`.
// This also compiles against the last release's headers.

#include <tensorwire/tensorwire.h>

#include <array>
#include <deque>
#include <type_traits>

#include "chain.h"
#include "worker.h"

namespace compare {
namespace {

namespace tw = tensorwire;

constexpr std::size_t small_message_bytes = 4096;

void insist(const tw::Status& status) {
  if (!status.ok()) [[unlikely]] {
    abandon(status.message());
  }
}

// The views of a slot's parts, which are made again only when the slot changes.
template <typename View>
class Views {
 public:
  explicit Views(const Slots& slots) : parts_(slots.parts()), views_(parts_.size()) {}

  std::span<const View> of(std::byte* slot) {
    if (slot != slot_) {
      slot_ = slot;
      for (std::size_t i = 0; i < parts_.size(); ++i) {
        views_[i].data = slot + parts_[i].offset;
        views_[i].length = parts_[i].length;
      }
    }
    return views_;
  }

 private:
  std::span<const Part> parts_;
  std::vector<View> views_;
  std::byte* slot_ = nullptr;
};

// A template, since the last release has no `read_into`.
template <typename Pipe>
void read_into(const Pipe& pipe, std::span<const tw::Buffer> buffers) {
  if constexpr (requires { pipe.read_into(buffers); }) {
    insist(pipe.read_into(buffers).status());
  } else {
    abandon("this version has no read_into");
  }
}

class Link {
 public:
  Link(const tw::Pipe& pipe, const Flow& flow) : pipe_(pipe), out_(flow.out), in_(flow.in) {}

  template <typename Then>
  void write(std::byte* slot, Then then) {
    pipe_.write({.tensors = out_.of(slot)}, checked(then));
  }
  template <typename Then>
  void expect(Then then) {
    pipe_.read_descriptor([then](const tw::Result<tw::Descriptor>& descriptor) {
      insist(descriptor.status());
      then();
    });
  }
  template <typename Then>
  void read(std::byte* slot, Then then) {
    pipe_.read(in_.of(slot), checked(then));
  }

  // A ping, a pong or a receiver, in blocking calls.
  void bounce(Flow& flow) {
    while (flow.take_turn()) {
      if (flow.role == Role::ping) {
        insist(pipe_.write({.tensors = out_.of(flow.out.next())}));
      }
      insist(pipe_.read_descriptor().status());
      insist(pipe_.read(in_.of(flow.in.next())));
      if (flow.role == Role::pong) {
        insist(pipe_.write({.tensors = out_.of(flow.out.next())}));
      }
    }
    flow.done = true;
  }

  // A receiver that knows what comes, in one blocking call for each message.
  void receive_into(Flow& flow) {
    while (flow.take_turn()) {
      read_into(pipe_, in_.of(flow.in.next()));
    }
    flow.done = true;
  }

 private:
  template <typename Then>
  static auto checked(Then then) {
    return [then](const tw::Status& status) {
      insist(status);
      then();
    };
  }

  const tw::Pipe& pipe_;
  Views<tw::Tensor> out_;
  Views<tw::Buffer> in_;
};

// Runs a flow of gets or of puts, making each call inside an earlier one's callback.
template <typename Piece>
class Calls {
 public:
  Calls(const tw::Pipe& pipe, const tw::ExposureToken& token, Flow& flow, Countdown& countdown)
      : pipe_(pipe), token_(token), flow_(flow), countdown_(countdown) {}

  void start() {
    while (pending_ < flow_.window && flow_.take_turn()) {
      call();
    }
    if (pending_ == 0) {
      flow_.done = true;
      countdown_.count();
    }
  }

 private:
  static constexpr bool gets = std::is_same_v<Piece, tw::GetPiece>;

  void call() {
    ++pending_;
    const auto then = [this](const tw::Status& status) {
      insist(status);
      --pending_;
      start();
    };
    aim(slots_.next());
    if constexpr (gets) {
      pipe_.get(token_, pieces_, then);
    } else {
      pipe_.put(token_, pieces_, then);
    }
  }

  void aim(std::byte* slot) {
    if (slot != slot_) {
      slot_ = slot;
      pieces_.clear();
      const auto offset = static_cast<std::uint64_t>(slot - slots_.memory().data());
      for (const Part& part : slots_.parts()) {
        pieces_.push_back(
            {.offset = offset + part.offset, .data = slot + part.offset, .length = part.length});
      }
    }
  }

  const tw::Pipe& pipe_;
  const tw::ExposureToken& token_;
  Flow& flow_;
  Countdown& countdown_;
  Slots& slots_ = gets ? flow_.in : flow_.out;
  std::vector<Piece> pieces_;
  std::byte* slot_ = nullptr;
  std::size_t pending_ = 0;
};

template <typename Value>
Value value_of(tw::Result<Value> result) {
  insist(result.status());
  return *std::move(result);
}

class Tensorwire final : public Contestant {
 public:
  explicit Tensorwire(const Seat& seat)
      : seat_(seat),
        polls_(seat.setting.ends_with("poll")),
        tcp_(seat.setting.starts_with("tcp")),
        reads_into_(seat.setting.starts_with("into")),
        context_(
            {.mode = polls_ ? tw::Mode::poll : tw::Mode::thread, .transports = tcp_ ? "tcp" : ""}),
        pipes_(seat.pipes) {}

  std::string version() override { return std::string(tw::version()); }

  std::string address() override {
    if (!seat_.receiver) {
      return {};
    }
    listener_ = value_of(context_.listen("127.0.0.1:0"));
    return listener_.address();
  }

  // A pipe's first message gives its number, since pipes may be accepted in any order.
  void connect(const std::vector<std::string>& addresses) override {
    for (std::size_t i = 0; i < seat_.pipes; ++i) {
      if (seat_.receiver) {
        accept();
      } else {
        pipes_[i] = context_.connect(addresses.front());
        insist(pipes_[i].write({.metadata = std::to_string(seat_.first_pipe + i)}));
      }
    }
  }

  void run(std::span<Flow> flows) override {
    if (reads_into_ && flows[0].role != Role::send) {
      require(flows.size() == 1 && flows[0].role == Role::receive, "into takes one stream only");
      Link(pipes_[0], flows[0]).receive_into(flows[0]);
      return;
    }
    if (flows.size() == 1 && (flows[0].role == Role::ping || flows[0].role == Role::pong)) {
      Link(pipes_[0], flows[0]).bounce(flows[0]);
      return;
    }
    // A small message has arrived by the time that it is asked for, so a window gains nothing.
    if (flows.size() == 1 && flows[0].role == Role::receive && flows[0].in.parts().size() == 1 &&
        flows[0].in.parts()[0].length <= small_message_bytes) {
      Link(pipes_[0], flows[0]).bounce(flows[0]);
      return;
    }
    Countdown countdown(flows.size());
    if (flows[0].role == Role::get) {
      run_all(std::array{Calls<tw::GetPiece>(pipes_[0], token_, flows[0], countdown)}, countdown);
      return;
    }
    if (flows[0].role == Role::put) {
      run_all(std::array{Calls<tw::PutPiece>(pipes_[0], token_, flows[0], countdown)}, countdown);
      return;
    }
    std::deque<Link> links;
    std::deque<Chain<Link>> chains;
    for (std::size_t i = 0; i < flows.size(); ++i) {
      chains.emplace_back(links.emplace_back(pipes_[i], flows[i]), flows[i], countdown);
    }
    run_all(std::move(chains), countdown);
  }

  std::string expose(std::span<std::byte> memory, bool writable) override {
    if (token_ != tw::ExposureToken()) {
      insist(pipes_[0].revoke(token_));
    }
    const tw::Region region =
        memory.data() == region_.data()
            ? region_
            : value_of(context_.register_memory(memory.data(), memory.size()));
    token_ = value_of(pipes_[0].expose(region, {.writable = writable}));
    return std::string(token_.bytes().text());
  }

  void attach(const std::string& key) override { token_ = value_of(tw::ExposureToken::parse(key)); }

  bool tend() override { return polls_ && context_.poll().ok(); }

  std::byte* allocate(std::size_t size) override {
    region_ = value_of(context_.allocate(size));
    return region_.data();
  }

 private:
  template <typename Chains>
  void run_all(Chains chains, Countdown& countdown) {
    // Started in a callback, since callbacks never overlap.
    pipes_[0].wait_connected([&chains](const tw::Status& status) {
      insist(status);
      for (auto& chain : chains) {
        chain.start();
      }
    });
    while (polls_ && !countdown.over()) {
      insist(context_.poll(tw::Deadline()).status());
    }
    countdown.wait();
  }

  void accept() {
    const auto pipe = listener_.accept();
    insist(pipe.status());
    const auto greeting = pipe->read_descriptor();
    insist(greeting.status());
    insist(pipe->read({}));
    pipes_.at(std::stoul(std::string(greeting->metadata().text()))) = *pipe;
    for (const tw::Path& path : pipe->paths()) {
      if (path.name == (tcp_ ? "tcp" : "shm")) {
        require(path.active, path.name + " is not in use: " + path.reason);
      }
    }
  }

  Seat seat_;
  bool polls_;
  bool tcp_;
  bool reads_into_;
  tw::Context context_;
  tw::Listener listener_;
  std::vector<tw::Pipe> pipes_;
  tw::Region region_;
  tw::ExposureToken token_;
};

}  // namespace
}  // namespace compare

int main(int argc, char** argv) {
  return compare::drive(argc, argv, [](const compare::Seat& seat) {
    return std::make_unique<compare::Tensorwire>(seat);
  });
}
