#pragma once

#include <memory>
#include <stop_token>
#include <vector>

#include "cluster/group/call.h"
#include "cluster/group/scratch.h"

namespace tensorwire::cluster {

class GroupCore;

/// A message's blocks, where they wait for their step: in scratch memory, or in its metadata.
struct HeldBlocks {
  Bytes bytes{};
  Scratch::Lease memory{};
  Descriptor descriptor{};

  /// Makes room for these pieces, and points them at it.
  static HeldBlocks make_room(Scratch& scratch, std::span<Buffer> pieces, std::size_t size) {
    HeldBlocks held{.memory = scratch.lend(size)};
    held.bytes = {held.memory.data(), size};
    std::byte* to = held.memory.data();
    for (Buffer& piece : pieces) {
      piece = {std::exchange(to, to + piece.length), piece.length};
    }
    return held;
  }
};

/// Runs a group's collectives' programs, one collective at a time: its agreement, and a window of
/// its slices.
///
/// A rank is sent only slices that are in its window, so each message has a place to land at once.
/// Unless the collective is eager, no slice starts before the agreement has ended.
class Execution {
 public:
  Execution(GroupCore& group, Scratch& scratch);

  void begin(Call& call, std::uint64_t number);
  /// Takes every step that can be taken, and gives whether that was the last.
  bool advance();
  /// For a message of this collective.
  void on_message(const Incoming& message);
  /// The same, for one whose bytes have all come.
  void on_message(int rank, const Header& header, HeldBlocks blocks);

  /// Stops the transfers, for good.
  void halt();
  /// Whether a transfer may still use the call's buffers.
  [[nodiscard]] bool is_transferring() const noexcept { return transfers_ != 0; }

 private:
  /// The message for one step.
  struct Arrival {
    enum class State : std::uint8_t {
      awaited,
      landing,
      /// It is in `blocks`.
      held,
      /// It goes from `blocks` or from an input to a GPU, by the rank's own link.
      forwarded,
      landed,
    } state = State::awaited;
    HeldBlocks blocks{};
  };
  /// The agreement, or one slice.
  struct Run {
    const Program* program = nullptr;
    std::uint32_t slice = 0;
    std::size_t step = 0;
    std::size_t sends = 0;
    std::vector<Arrival> arrivals;
    Scratch::Lease work;

    [[nodiscard]] bool is_over() const noexcept {
      return step == program->steps.size() && sends == 0;
    }
  };
  /// Counts of finished slices.
  struct PeerProgress {
    std::uint32_t heard = 0;
    std::uint32_t told = 0;
  };

  void begin_slices();
  const Program& program_for(Recipe recipe);
  void start(Run& run, const Program& program, std::uint32_t slice);
  Run& run_of(std::uint32_t slice) noexcept { return slices_[slice % slicing_.window]; }
  bool advance(Run& run);
  void report_progress();

  bool send(Run& run, const Step& step);
  bool receive(Run& run, const Step& step, Arrival& arrival);
  bool reduce(Run& run, const Step& step, Arrival& arrival);
  bool copy(Run& run, const Step& step, Arrival& arrival);
  bool forward(Run& run, const Step& step, Arrival& arrival);
  void write(Run& run, int link, const Header& header);
  bool is_reached(int peer);
  void on_transferred(int peer, const Status& status);

  /// The run and the step that a message is for. The run is null if the group is failing for it.
  std::pair<Run*, std::size_t> admit(int rank, const Header& header);
  bool check_signature(int rank, const Header& header);
  [[gnu::cold]] void report_mismatch(int rank, const Signature& own, const Signature& theirs,
                                     bool is_pair);
  [[nodiscard]] Header header_for(const Run& run, const Step& step) const noexcept;
  [[nodiscard]] Buffer buffer_of(const Run& run, const Piece& piece, Space space) const noexcept;
  /// Sets `pieces_` to those that are not empty, and gives their bytes.
  std::size_t list(const Run& run, const Step& step, Space Piece::*side);

  GroupCore& group_;
  Scratch& scratch_;
  const Program agreement_program_;
  std::vector<std::pair<Recipe, std::unique_ptr<Program>>> programs_;

  Call* call_ = nullptr;
  std::uint64_t number_ = 0;
  Sizes sizes_;
  Run agreement_;
  /// Null until the slices have begun, and if there are none.
  const Program* program_ = nullptr;
  Slicing slicing_;
  std::vector<Run> slices_;
  std::uint32_t finished_ = 0;
  std::vector<PeerProgress> progress_;

  std::size_t transfers_ = 0;
  bool stuck_ = false;
  std::stop_source stop_;
  const CallOptions until_halted_{.stop = stop_.get_token()};
  std::vector<Buffer> pieces_;
  std::vector<Tensor> tensors_;
};

}  // namespace tensorwire::cluster
