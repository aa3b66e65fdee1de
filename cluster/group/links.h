#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cluster/group/protocol.h"
#include "cluster/node/pairing.h"

namespace tensorwire::cluster {

class GroupCore;

/// A group's pipes, one to each rank that has been needed. Each is always read, so that no message
/// waits behind another. One that has ended is never made again.
///
/// The link to this rank itself is the two ends of one pipe. It carries what a rank sends itself,
/// and its copies to and from GPUs.
class Links {
 public:
  Links(GroupCore& group, int size) : group_(group), links_(size) {}

  /// Takes a pipe on which both ends have shown who they are.
  void attach(int rank, const Pipe& pipe);
  void on_greeting(const Greeting& greeting, const Pipe& pipe);

  /// From any thread, and only to look at. Empty if there is none.
  [[nodiscard]] Pipe pipe_to(int rank) const;

  /// Whether messages can be written to it. If not, it is dialled, unless it has ended.
  bool reach(int rank) {
    Link& link = links_[rank];
    if (link.state == State::unused) [[unlikely]] {
      dial(rank);
    }
    return link.state == State::ready;
  }
  [[nodiscard]] bool is_ready(int rank) const noexcept {
    return links_[rank].state == State::ready;
  }
  /// Whether the rank answers a dial, but has yet to make this group.
  [[nodiscard]] bool is_late(int rank) const noexcept {
    return links_[rank].pairing != nullptr && links_[rank].pairing->was_put_off();
  }
  /// Success until it has ended and all that came on it has been read. Then `closed` if the rank
  /// left in good order.
  [[nodiscard]] const Status& ending(int rank) const noexcept { return links_[rank].ending; }

  // These two are for a link that is ready.
  void write(int rank, const Header& header, std::span<const Tensor> tensors, Callback<Status> done,
             const CallOptions& options) const {
    std::array<std::byte, sizeof(Header)> encoded;
    links_[rank].pipe.write({{encoded.data(), header.encode(encoded.data())}, tensors},
                            std::move(done), options);
  }
  /// The pieces are on the host, and have at most `max_packed_bytes` in all.
  void write_packed(int rank, const Header& header, std::span<const Buffer> pieces) const {
    std::array<std::byte, sizeof(Header) + max_packed_bytes> encoded;
    std::size_t size = header.encode(encoded.data());
    for (const Buffer& piece : pieces) {
      std::memcpy(&encoded[std::exchange(size, size + piece.length)], piece.data, piece.length);
    }
    links_[rank].pipe.write({.metadata = {encoded.data(), size}}, nullptr);
  }
  /// Sends a message with no tensors, as soon as that can be done, if ever.
  void notify(int rank, const Header& header, std::string_view rest = {});

  /// Answers the message that is being handled, which is otherwise dropped. `done` takes a
  /// `Status`.
  template <typename Done>
  void read(const Incoming& message, std::span<const Buffer> buffers, Done done,
            const CallOptions& options = {}) {
    Link& link = links_[message.link];
    link.inbound.read(
        buffers,
        [self = self(), rank = message.link, done = std::move(done)](const Status& status) mutable {
          if (!status) [[unlikely]] {
            self->drop_if_unanswered(rank);
          }
          done(status);
          if (Link& same = self->links_[rank]; --same.reads == 0 && !same.cause.ok()) {
            self->end(rank);
          }
        },
        options);
    ++link.reads;
    answered_ = true;
  }

  /// For a rank that has broken the protocol.
  void breach(int rank, std::string_view what);
  /// Closes every pipe, and gives `done` the first failure.
  void close(Deadline deadline, Callback<Status> done);

 private:
  enum class State : std::uint8_t { unused, dialling, ready, ended };
  struct Link {
    State state = State::unused;
    Pipe pipe;
    /// The same, but for the link to this rank.
    Pipe inbound;
    std::shared_ptr<Pairing> pairing;
    std::vector<std::string> unsent;
    std::size_t reads = 0;
    /// Why nothing more will come, which becomes `ending` once the reads have ended.
    Status cause;
    Status ending;
  };

  /// It keeps the group alive.
  std::shared_ptr<Links> self();
  void dial(int rank);
  void make_ready(int rank, const Pipe& pipe);
  void listen(std::shared_ptr<Links> self, int rank);
  void on_message(int rank, const Descriptor& descriptor);
  void drop_if_unanswered(int rank) const;
  void note_cause(int rank, const Status& cause);
  void end(int rank);

  GroupCore& group_;
  std::vector<Link> links_;
  /// For changes of a `Link::pipe`, and for other threads' reads of one.
  mutable std::mutex mutex_;
  bool answered_ = false;
  bool closed_ = false;
};

}  // namespace tensorwire::cluster
