#include "cluster/group/execution.h"

#include <algorithm>
#include <cstring>

#include "cluster/base/errors.h"
#include "cluster/group/group_core.h"

namespace tensorwire::cluster {
namespace {

/// Only a job that takes many ranks as roots in turn has more.
constexpr std::size_t max_kept_programs = 64;

bool is_on_host(const Buffer& buffer) noexcept { return buffer.device == Device{}; }

std::byte* bytes_at(const Buffer& buffer) noexcept { return static_cast<std::byte*>(buffer.data); }

}  // namespace

Execution::Execution(GroupCore& group, Scratch& scratch)
    : group_(group),
      scratch_(scratch),
      agreement_program_(make_agreement(group.topology(), group.rank())),
      progress_(group.size()) {}

void Execution::begin(Call& call, std::uint64_t number) {
  call_ = &call;
  number_ = number;
  sizes_ = {call.signature.bytes, call.on_device};
  program_ = nullptr;
  finished_ = 0;
  if (call.kind() == Kind::all_to_all) {
    for (const Buffer& buffer : call.buffers) {
      sizes_.longest = std::max(sizes_.longest, buffer.length);
    }
  }
  start(agreement_, agreement_program_, 0);
  for (const int peer : number == 0 ? agreement_program_.peers : std::span<const int>()) {
    group_.links().reach(peer);
  }
  if (!is_done_by_agreement(call.kind(), sizes_.longest) &&
      is_eager(call.kind(), group_.size(), sizes_.longest)) {
    begin_slices();
  }
}

void Execution::begin_slices() {
  const Topology& topology = group_.topology();
  slicing_ = choose_slicing(topology, call_->kind(), sizes_);
  program_ = &program_for(choose_recipe(topology, call_->kind(), call_->signature.root(), sizes_));
  for (const int peer : program_->peers) {
    progress_[peer] = {};
    group_.links().reach(peer);
  }
  slices_.resize(std::max<std::size_t>(slices_.size(), slicing_.window));
  for (std::uint32_t slice = 0; slice < std::min(slicing_.slices, slicing_.window); ++slice) {
    start(run_of(slice), *program_, slice);
  }
}

const Program& Execution::program_for(Recipe recipe) {
  for (const auto& [known, program] : programs_) {
    if (known == recipe) {
      return *program;
    }
  }
  if (programs_.size() == max_kept_programs) {
    programs_.clear();
  }
  auto program = std::make_unique<Program>(make_program(group_.topology(), group_.rank(), recipe));
  return *programs_.emplace_back(recipe, std::move(program)).second;
}

void Execution::start(Run& run, const Program& program, std::uint32_t slice) {
  run.program = &program;
  run.slice = slice;
  run.step = 0;
  run.arrivals.resize(program.steps.size());
  for (Arrival& arrival : run.arrivals) {
    arrival.state = Arrival::State::awaited;
  }
  if (program.uses_work) {
    run.work = scratch_.lend(slicing_.block_bytes * program.blocks);
  }
}

bool Execution::advance() {
  if (stuck_) {
    return false;
  }
  const bool agreed = advance(agreement_);
  if (is_done_by_agreement(call_->kind(), sizes_.longest)) {
    return agreed;
  }
  if (program_ == nullptr) {
    if (agreement_.step != agreement_program_.steps.size()) {
      return false;
    }
    begin_slices();
  }
  // The oldest first, since the window waits for it.
  for (std::uint32_t slice = finished_;
       slice < slicing_.slices && slice - finished_ < slicing_.window; ++slice) {
    if (Run& run = run_of(slice); advance(run) && slice == finished_) {
      ++finished_;
      run.work = {};
      if (slicing_.slices - slice > slicing_.window) {
        start(run, *program_, slice + slicing_.window);
      }
    }
  }
  report_progress();
  return agreed && finished_ == slicing_.slices;
}

/// Most ranks learn it from the slices that they are sent.
void Execution::report_progress() {
  if (slicing_.slices <= slicing_.window) {
    return;
  }
  for (const int peer : program_->sources) {
    if (std::uint32_t& told = progress_[peer].told;
        finished_ - told >= slicing_.window / 2 && slicing_.slices - told > slicing_.window) {
      told = finished_;
      group_.links().notify(peer, {.type = MessageType::progress,
                                   .collective = static_cast<std::uint32_t>(number_),
                                   .finished = told});
    }
  }
}

bool Execution::advance(Run& run) {
  for (const std::vector<Step>& steps = run.program->steps; run.step < steps.size(); ++run.step) {
    const Step& step = steps[run.step];
    Arrival& arrival = run.arrivals[run.step];
    bool taken = true;
    switch (step.action) {
      case Step::Action::send:
        taken = send(run, step);
        break;
      case Step::Action::receive:
        taken = receive(run, step, arrival);
        break;
      case Step::Action::reduce:
        taken = reduce(run, step, arrival);
        break;
      case Step::Action::copy:
        taken = copy(run, step, arrival);
        break;
      case Step::Action::complete: {
        const Buffer own = buffer_of(run, step.pieces[0], Space::output);
        call_->reduction.complete(bytes_at(own), own.length, group_.size());
      }
    }
    if (!taken) {
      return false;
    }
  }
  return run.is_over();
}

// Each step gives whether it has been taken. After the first slice, there is no empty message.

bool Execution::send(Run& run, const Step& step) {
  const std::size_t bytes = list(run, step, &Piece::from);
  if (bytes == 0 && run.slice != 0) {
    return true;
  }
  PeerProgress& progress = progress_[step.peer];
  if (!is_reached(step.peer) || run.slice >= std::uint64_t{progress.heard} + slicing_.window) {
    return false;
  }
  progress.told = &run != &agreement_ ? finished_ : progress.told;
  if (bytes <= max_packed_bytes && !call_->on_device) {
    group_.links().write_packed(step.peer, header_for(run, step), pieces_);
  } else {
    write(run, step.peer, header_for(run, step));
  }
  return true;
}

bool Execution::receive(Run& run, const Step& step, Arrival& arrival) {
  if (arrival.state == Arrival::State::awaited) {
    if (run.slice != 0 && list(run, step, &Piece::to) == 0) {
      return true;
    }
    is_reached(step.peer);
  } else if (arrival.state == Arrival::State::held) {
    list(run, step, &Piece::to);
    const bool on_host = std::all_of(pieces_.begin(), pieces_.end(), is_on_host);
    auto* from = const_cast<std::byte*>(arrival.blocks.bytes.data());
    for (Buffer& piece : pieces_) {
      if (on_host) {
        std::memcpy(piece.data, from, piece.length);
      }
      piece = {std::exchange(from, from + piece.length), piece.length};
    }
    if (!on_host) {
      return forward(run, step, arrival);
    }
    arrival.state = Arrival::State::landed;
    arrival.blocks = {};
  }
  return arrival.state == Arrival::State::landed;
}

bool Execution::reduce(Run& run, const Step& step, Arrival& arrival) {
  if (arrival.state != Arrival::State::held) {
    return receive(run, step, arrival);
  }
  if (step.after_sends && run.sends != 0) {
    return false;
  }
  const std::byte* theirs = arrival.blocks.bytes.data();
  for (const Piece& piece : step.pieces) {
    const Buffer to = buffer_of(run, piece, piece.to);
    const std::byte* own =
        bytes_at(piece.from == piece.to ? to : buffer_of(run, piece, piece.from));
    if (to.length != 0) {
      call_->reduction.combine(bytes_at(to), step.peer_is_first ? theirs : own,
                               step.peer_is_first ? own : theirs, to.length);
      theirs += to.length;
    }
  }
  arrival.state = Arrival::State::landed;
  arrival.blocks = {};
  return true;
}

bool Execution::copy(Run& run, const Step& step, Arrival& arrival) {
  if (arrival.state != Arrival::State::awaited) {
    return arrival.state == Arrival::State::landed;
  }
  const Buffer from = buffer_of(run, step.pieces[0], Space::input);
  const Buffer to = buffer_of(run, step.pieces[0], Space::output);
  if (from.length == 0 || from.data == to.data) {
    return true;
  }
  if (is_on_host(from) && is_on_host(to)) {
    std::memcpy(to.data, from.data, to.length);
    return true;
  }
  pieces_.assign({from});
  return forward(run, step, arrival);
}

/// Sends `pieces_` to this rank, as if they were the step's message.
bool Execution::forward(Run& run, const Step& step, Arrival& arrival) {
  if (is_reached(group_.rank())) {
    Header header = header_for(run, step);
    header.origin = step.peer;
    write(run, group_.rank(), header);
    arrival.state = Arrival::State::forwarded;
  }
  return false;
}

void Execution::write(Run& run, int link, const Header& header) {
  tensors_.clear();
  std::transform(pieces_.begin(), pieces_.end(), std::back_inserter(tensors_), tensor_of);
  group_.links().write(
      link, header, tensors_,
      [self = group_.shared_from_this(), this, &run, link](const Status& status) {
        --run.sends;
        on_transferred(link, status);
      },
      until_halted_);
  ++run.sends;
  ++transfers_;
}

/// The collective cannot do without this peer.
bool Execution::is_reached(int peer) {
  if (group_.links().reach(peer)) [[likely]] {
    return true;
  }
  if (!group_.links().ending(peer).ok()) {
    stuck_ = true;
    group_.fail({.from = number_, .cause = group_.explain_loss(peer)});
  }
  return false;
}

void Execution::on_transferred(int peer, const Status& status) {
  --transfers_;
  if (!status && !std::exchange(stuck_, true)) [[unlikely]] {
    group_.on_failed_transfer(number_, peer, status);
  }
  group_.collectives().advance();
}

void Execution::halt() {
  stuck_ = true;
  stop_.request_stop();
}

void Execution::on_message(const Incoming& message) {
  const Header& header = message.header;
  if (header.type == MessageType::progress) {
    progress_[message.rank].heard = std::max(progress_[message.rank].heard, header.finished);
    return;
  }
  if (message.tensors.empty()) {
    return on_message(message.rank, header,
                      {.bytes = message.rest, .descriptor = *message.descriptor});
  }
  const auto [run, index] = admit(message.rank, header);
  if (run == nullptr) {
    return;
  }
  const Step& step = run->program->steps[index];
  Arrival& arrival = run->arrivals[index];
  const std::size_t bytes = list(*run, step, &Piece::to);
  const bool is_forwarded = message.link == group_.rank();
  if (arrival.state != (is_forwarded ? Arrival::State::forwarded : Arrival::State::awaited) ||
      !std::equal(
          pieces_.begin(), pieces_.end(), message.tensors.begin(), message.tensors.end(),
          [](const Buffer& own, const TensorInfo& sent) { return own.length == sent.length; })) {
    return group_.links().breach(message.link, "it sent a block twice, or of the wrong length");
  }
  const bool is_held = step.action == Step::Action::reduce;
  if (is_held) {
    arrival.blocks = HeldBlocks::make_room(scratch_, pieces_, bytes);
  }
  group_.links().read(
      message, pieces_,
      [this, &arrival, peer = message.rank, is_held](const Status& status) {
        arrival.state = is_held ? Arrival::State::held : Arrival::State::landed;
        on_transferred(peer, status);
      },
      until_halted_);
  arrival.state = Arrival::State::landing;
  ++transfers_;
}

void Execution::on_message(int rank, const Header& header, HeldBlocks blocks) {
  const auto [run, index] = admit(rank, header);
  if (run == nullptr) {
    return;
  }
  Arrival& arrival = run->arrivals[index];
  if (arrival.state != Arrival::State::awaited ||
      list(*run, run->program->steps[index], &Piece::to) != blocks.bytes.size()) {
    return group_.links().breach(rank, "it sent a block twice, or of the wrong length");
  }
  arrival.state = Arrival::State::held;
  arrival.blocks = std::move(blocks);
}

std::pair<Execution::Run*, std::size_t> Execution::admit(int rank, const Header& header) {
  if (stuck_ || (rank != group_.rank() && !check_signature(rank, header))) {
    return {};
  }
  Run* run = &agreement_;
  if (program_ == nullptr) {
    sizes_.on_device |= (header.flags & Header::on_device) != 0;
  }
  if (header.type == MessageType::data) {
    // Its sender has finished the agreement, so that has succeeded.
    if (program_ == nullptr && !is_done_by_agreement(call_->kind(), sizes_.longest)) {
      begin_slices();
    }
    const bool is_running = program_ != nullptr && header.slice >= finished_ &&
                            header.slice < slicing_.slices &&
                            header.slice - finished_ < slicing_.window;
    run = is_running ? &run_of(header.slice) : nullptr;
    progress_[rank].heard = std::max(progress_[rank].heard, header.finished);
  }
  const int step = run != nullptr ? run->program->find(rank, header.ordinal) : -1;
  if (step < 0) {
    group_.links().breach(rank, "it sent a block that the schedule does not have");
    return {};
  }
  return {run, step};
}

bool Execution::check_signature(int rank, const Header& header) {
  Signature own = call_->signature;
  const Signature& theirs = header.call;
  const bool is_pair = own.kind == Kind::all_to_all && theirs.kind == Kind::all_to_all &&
                       header.type == MessageType::data;
  if (is_pair) {
    own.bytes = call_->outputs()[rank].length;
    own.detail = call_->inputs()[rank].length;
  }
  if (own.agrees_with(theirs)) [[likely]] {
    // A rank that gave no dtype passes on what it hears, so that any two that differ meet.
    if (own.dtype_bits == 0) {
      call_->signature.dtype_code = theirs.dtype_code;
      call_->signature.dtype_bits = theirs.dtype_bits;
    }
    return true;
  }
  report_mismatch(rank, own, theirs, is_pair);
  return false;
}

void Execution::report_mismatch(int rank, const Signature& own, const Signature& theirs,
                                bool is_pair) {
  const auto tell = [&](int who, int other, const Signature& call, std::uint64_t sends,
                        std::uint64_t expects) {
    return fmt::format(
        "{} called {}{}", group_.name_ranks({&who, 1}), describe(call),
        is_pair ? fmt::format(" to send rank {} {} bytes and receive {}", other, sends, expects)
                : "");
  };
  std::array calls{tell(group_.rank(), rank, own, own.detail, own.bytes),
                   tell(rank, group_.rank(), theirs, theirs.bytes, theirs.detail)};
  stuck_ = true;
  group_.fail(
      {.from = number_,
       .cause = mistake("ranks disagree on collective {}: {}, but {}", number_ + 1,
                        calls[rank < group_.rank() ? 1 : 0], calls[rank < group_.rank() ? 0 : 1])});
}

Header Execution::header_for(const Run& run, const Step& step) const noexcept {
  const bool is_data = &run != &agreement_;
  Header header{.type = is_data ? MessageType::data : MessageType::agreement,
                .flags = sizes_.on_device ? Header::on_device : std::uint8_t{0},
                .ordinal = step.ordinal,
                .collective = static_cast<std::uint32_t>(number_),
                .call = call_->signature,
                .slice = run.slice,
                .finished = is_data ? finished_ : 0};
  if (is_data && call_->kind() == Kind::all_to_all) {
    header.call.bytes = call_->inputs()[step.peer].length;
    header.call.detail = call_->outputs()[step.peer].length;
  }
  return header;
}

inline Buffer Execution::buffer_of(const Run& run, const Piece& piece, Space space) const noexcept {
  if (&run == &agreement_) {
    const bool carries = call_->kind() == Kind::all_reduce && sizes_.longest <= max_doubling_bytes;
    return carries ? call_->buffers[0] : Buffer{};
  }
  // A block in the work space is as long as the same block of the inputs, or of the one output.
  const bool is_input = space == Space::work ? call_->input_count != 0 : space == Space::input;
  const std::span<const Buffer> side = is_input ? call_->inputs() : call_->outputs();
  const Buffer& whole = side[side.size() > 1 ? piece.first : 0];
  const ByteRange range =
      locate(piece, call_->kind(), program_->blocks, slicing_, run.slice, whole.length);
  if (space == Space::work) {
    return {run.work.data() + slicing_.block_bytes * piece.first, range.length};
  }
  return {bytes_at(whole) + range.offset, range.length, whole.device, whole.stream};
}

inline std::size_t Execution::list(const Run& run, const Step& step, Space Piece::*side) {
  std::size_t bytes = 0;
  pieces_.clear();
  for (const Piece& piece : step.pieces) {
    if (const Buffer buffer = buffer_of(run, piece, piece.*side); buffer.length != 0) {
      pieces_.push_back(buffer);
      bytes += buffer.length;
    }
  }
  return bytes;
}

}  // namespace tensorwire::cluster
