#pragma once

#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "protocol.h"
#include "tensorwire/pipe.h"

namespace parameter_server {

/// A connection to the server, for one thread. Each call blocks, and throws `Error` if it fails.
/// A request that the server refuses changes nothing, and the client can go on.
class Client {
 public:
  /// `timeout` bounds each step of a call. A lost server ends a call even without one.
  explicit Client(tensorwire::Pipe pipe,
                  std::chrono::milliseconds timeout = std::chrono::milliseconds::max())
      : pipe_(std::move(pipe)), timeout_(timeout) {}

  /// Gives each key its first value. A key that has one keeps it.
  void init(const Blocks& values) { call("init", values); }

  /// Gives the values of these keys, or of these rows of them, all from the same moment.
  Blocks pull(const Blocks& wanted) { return call("pull", wanted).blocks; }

  /// Makes this client a worker until its pipe ends, and waits for its first turn.
  Turn join() { return call("join", {}).turn; }

  /// Sends all the gradients of a turn, and waits for the next one.
  Turn push(const Blocks& gradients) { return call("push", gradients).turn; }

 private:
  struct Reply {
    Turn turn{};
    Blocks blocks{};
  };

  Reply call(std::string_view verb, const Blocks& blocks) {
    std::vector<tensorwire::Tensor> tensors;
    for (const Block& block : blocks) {
      add_tensors(block, tensors);
    }
    const auto written = pipe_.write({.metadata = verb, .tensors = tensors}, {timeout_});
    // The server discards a request that it will not read, and its reply says why.
    if (written.code() != Code::discarded) {
      check(written);
    }

    const auto descriptor = pipe_.read_descriptor({timeout_});
    check(descriptor.status());
    Reply reply;
    check(pipe_.read(make_room(*descriptor, reply.blocks), {timeout_}));

    const std::string_view metadata = descriptor->metadata().text();
    ReplyHeader header;
    if (metadata.size() < sizeof header) {
      throw Error(Code::protocol_error, "the peer is not a parameter server");
    }
    std::memcpy(&header, metadata.data(), sizeof header);
    if (header.code != 0) {
      throw Error(static_cast<Code>(header.code),
                  tensorwire::escape(metadata.substr(sizeof header)));
    }
    reply.turn = header.turn;
    return reply;
  }

  tensorwire::Pipe pipe_;
  std::chrono::milliseconds timeout_;
};

}  // namespace parameter_server
