#pragma once

#include "core/session/dispatcher.h"

namespace tensorwire::detail {

/// A pipe's state machine. It takes calls and bytes, and gives bytes and completions. It makes no
/// system call and reads no clock, so it runs as well under a simulator or a fuzzer.
class Session : private Dispatcher {
 public:
  using Setup = SessionSetup;

  Session(SessionHost& host, Resources& resources, const Setup& setup)
      : Dispatcher(host, resources, setup) {}

  [[nodiscard]] Phase phase() const noexcept { return connection.phase; }
  [[nodiscard]] bool connected() const noexcept { return opening.connected(); }
  /// Open, and neither closing nor failed.
  [[nodiscard]] bool is_steady() const noexcept {
    return connection.is_in_service && !connection.fault;
  }
  /// Ended, with nothing in flight. The socket is no longer used.
  [[nodiscard]] bool finished() const noexcept {
    return phase() == Phase::ended && reads.empty() && sender.empty() && remote.empty() &&
           exposures.empty();
  }
  /// Finished, with nothing left to read either. It needs no more turns.
  [[nodiscard]] bool exhausted() const noexcept { return finished() && !has_messages(); }
  [[nodiscard]] bool lingering() const noexcept { return closing.lingering(); }
  [[nodiscard]] bool has_messages() const noexcept { return receiver.has_messages(); }
  /// Steady, and with nothing that the peer could need it to serve.
  [[nodiscard]] bool is_at_ease() const noexcept {
    return is_steady() && exposures.empty() && reads.empty() && sender.empty() && remote.empty();
  }
  [[nodiscard]] std::uint64_t trace_id() const noexcept { return opening.trace_id(); }
  [[nodiscard]] const std::string& peer_name() const noexcept { return opening.peer_name(); }
  [[nodiscard]] const Fault& fault() const noexcept { return connection.fault; }
  [[nodiscard]] const Link& link() const noexcept { return connection.link; }
  [[nodiscard]] const PathSet& paths() const noexcept { return connection.paths; }
  [[nodiscard]] bool has(Features feature) const noexcept { return connection.has(feature); }
  Counters& counters() noexcept { return connection.counters; }
  /// Changes whenever a byte is read, on any transport.
  [[nodiscard]] std::uint64_t arrivals() const noexcept { return connection.input.position(); }
  /// Each changes whenever bytes of messages or tensors move that way.
  [[nodiscard]] std::uint64_t motion_out() const noexcept {
    return connection.counters.sent.sum() + writer.bytes_written();
  }
  [[nodiscard]] std::uint64_t motion_in() const noexcept {
    return connection.counters.received.sum() + receiver.messages() + connection.input.left();
  }

  // A call first tries to end at once. That takes the same steps as it would later, but needs no
  // `Call` and no operation. If it gives false, `start` must follow. What is written may wait until
  // `flush`.

  bool write_at_once(const Outline& outline) noexcept try {
    if (!is_steady() || !sender.write_at_once(outline)) {
      return false;
    }
    writer.note_unflushed();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
  /// `note_shown` follows once the caller has the descriptor.
  bool read_descriptor_at_once(Descriptor& descriptor, bool spins = false) noexcept {
    DescriptorData* message = find_unasked(spins);
    if (message != nullptr) {
      descriptor = receiver.give(*message);
    }
    return message != nullptr;
  }
  bool read_at_once(std::span<const Buffer> buffers) noexcept {
    DescriptorData* message = receiver.first_shown();
    polls_held = 0;
    return is_steady() && message != nullptr &&
           receiver.read_at_once(*message, buffers, OpKind::read);
  }
  bool read_into_at_once(std::span<const Buffer> buffers, Descriptor& descriptor,
                         bool spins = false) noexcept {
    DescriptorData* message = find_unasked(spins);
    if (message == nullptr) {
      return false;
    }
    Descriptor kept = Access::share_first(*message);
    if (!receiver.read_at_once(*message, buffers, OpKind::read_into)) {
      return false;
    }
    descriptor = std::move(kept);
    return true;
  }
  void note_shown() noexcept { receiver.note_shown(); }

  /// Takes any call on a pipe. One whose status is an error already just ends.
  void start(Call& call) noexcept;
  /// The deadline or stop request of a call that has not ended has come. If the call has to wait
  /// for the peer or a device, this is to be called again a little later, to end the pipe if need
  /// be.
  void give_up(Call& call, Code code) noexcept;
  /// These two are for a call that has not ended.
  [[nodiscard]] OpState state_of(const Call& call) const noexcept;
  [[nodiscard]] std::uint64_t bytes_done(const Call& call) const noexcept;
  void expose(const TokenFields& token, const Piece& memory, bool writable) noexcept;
  void set_selected(bool selected) noexcept { receiver.set_selected(selected); }
  void forget(const RegionMemory& region) noexcept;

  void attach(Transport& socket, const std::optional<Nonce>& nonce = {}) noexcept;
  void close() noexcept;
  void abort(Code code, std::string_view cause) noexcept;
  void abort(Status status) noexcept;
  /// The deadline or the stop request of `connect` has come.
  void give_up_connecting(Code code, std::string_view cause) noexcept;

  // As for a `Poller`.
  bool poll() noexcept;
  Duration nap() noexcept;
  bool arm() noexcept;
  void disarm() noexcept;
  [[nodiscard]] bool has_output() const noexcept { return writer.has_news(); }
  [[nodiscard]] bool owes_credit() const noexcept { return connection.peer_credit.is_due(); }
  void flush() noexcept;
  /// All that `flush` has to do after `write_at_once`.
  void flush_transport() { writer.flush(); }
  /// Brings the counters up to date, at both ends.
  void tick() noexcept;

 private:
  /// Runs one step, and then whatever that has made due.
  template <typename Step>
  void guarded(Step step) noexcept {
    connection.fault.attempt(step);
    if (!is_steady() || !connection.spent.empty()) {
      after_step();
    }
  }
  /// The message that the next `read_descriptor` would give, if it has come. Where looking is
  /// cheap, `spins` has it look for a moment more.
  DescriptorData* find_unasked(bool spins) noexcept {
    if (!is_steady() || receiver.has_askers()) {
      return nullptr;
    }
    if (receiver.first_unasked() == nullptr) {
      Transport& in = connection.link.input();
      if (in.arrives_unaided() && in.peek().empty() && !(spins && spin(in))) {
        return nullptr;
      }
      guarded([this] { read_frames(Patience::take_descriptor); });
      polls_held = 0;
    }
    return receiver.first_unasked();
  }

  [[gnu::noinline]] static bool spin(Transport& in) noexcept;
  [[gnu::noinline]] void after_step() noexcept;
  bool pump(Patience patience);
  [[gnu::noinline]] bool do_chores();
  void begin(Call& call);
  void begin_close();
  void give_up_closing(Call& call) noexcept;
  [[nodiscard]] bool idle() const noexcept {
    return sender.idle() && reads.idle() && remote.idle();
  }
  void end() noexcept;
  void wind_down() noexcept;

  std::uint64_t messages_at_nap_ = 0;
};

}  // namespace tensorwire::detail
