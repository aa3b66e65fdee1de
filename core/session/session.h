#pragma once

#include <optional>

#include "core/session/receiver.h"
#include "core/session/remote_access.h"
#include "core/session/sender.h"
#include "core/wire/handshake.h"

namespace tensorwire::detail {

/// A pipe's state machine. It takes calls and bytes, and gives bytes and completions. It makes no
/// system call and reads no clock, so it runs as well under a simulator or a fuzzer.
class Session {
 public:
  enum class Phase : std::uint8_t { dialling, greeting, proving, negotiating, open, ended };

  struct Setup {
    std::string_view name{};
    /// How errors name the peer.
    std::string address{};
    bool connecting = false;
    std::span<const PathChoice> paths{};
    std::uint64_t window = limits::eager_allowance_bytes;
    std::chrono::milliseconds peer_timeout{};
    /// Null if there is no secret. With one, the nonce must be fresh.
    const SecretKey* key = nullptr;
    std::optional<Nonce> nonce{};
    Features features = 0;
  };

  Session(SessionHost& host, IncomingPool& pool, const Setup& setup);

  [[nodiscard]] Phase phase() const noexcept { return phase_; }
  /// Whether the handshake succeeded, whatever has happened since.
  [[nodiscard]] bool connected() const noexcept { return connected_; }
  /// Ended, with nothing in flight. The socket is no longer used.
  [[nodiscard]] bool finished() const noexcept {
    return phase_ == Phase::ended && receiver_.idle() && sender_.idle() && remote_.idle() &&
           exposures_.empty();
  }
  /// Finished, with nothing left to read either. It needs no more turns.
  [[nodiscard]] bool exhausted() const noexcept { return finished() && !receiver_.has_messages(); }
  /// Closed but for the delivery of that, which no event announces, or the peer's receipt.
  [[nodiscard]] bool lingering() const noexcept {
    return closing_ >= Closing::queued && phase_ != Phase::ended;
  }
  [[nodiscard]] const std::string& peer_name() const noexcept { return peer_name_; }
  /// Changes whenever a frame arrives, on any transport.
  [[nodiscard]] std::uint64_t arrivals() const noexcept { return frames_ + receiver_.messages(); }
  [[nodiscard]] const Fault& fault() const noexcept { return fault_; }
  [[nodiscard]] std::vector<Path> paths() const { return paths_.report(); }
  /// Whether both ends have the feature.
  [[nodiscard]] bool has(Features feature) const noexcept { return (features_ & feature) != 0; }

  /// Replaces that of the set-up, for the next connection.
  void set_nonce(const std::optional<Nonce>& nonce) noexcept { hello_.nonce = nonce; }
  void attach(Transport& socket) noexcept;
  /// Takes any request but `accept` and `select`. What it gives to send may wait until `flush`.
  void start(Request& request) noexcept;
  void note_shown() noexcept { receiver_.note_shown(); }
  [[nodiscard]] bool has_messages() const noexcept { return receiver_.has_messages(); }
  /// As `Receiver::set_selected`.
  void set_selected(bool selected) noexcept { receiver_.set_selected(selected); }
  void expire(ExpiryScan& scan) noexcept;
  void close() noexcept;
  void abort(Code code, std::string_view cause) noexcept;
  void abort(Status status) noexcept;
  /// The deadline or the stop request of `connect` has come.
  void give_up_connecting(Code code, std::string_view cause) noexcept;
  void forget(const RegionMemory& region) noexcept;

  // In shortcuts.h.
  enum class Attempt : std::uint8_t { done, nothing_yet, unsuited };
  bool try_write(const Message& message, std::size_t& tensor_bytes);
  Attempt try_read_descriptor(Descriptor& descriptor);
  bool try_read(std::span<const Buffer> buffers, std::size_t& tensor_bytes) noexcept;
  [[nodiscard]] bool arrives_unaided() const noexcept {
    return is_clear() && link_.input().arrives_unaided();
  }
  /// Open, and with no exposure that the peer could need it to serve.
  [[nodiscard]] bool is_at_ease() const noexcept { return is_clear() && exposures_.empty(); }
  [[nodiscard]] bool is_on_socket() const noexcept { return link_.fast() == nullptr; }
  /// All that `flush` has to do after `try_write`.
  void flush_transport() {
    unflushed_ = false;
    link_.flush();
  }

  bool poll() noexcept;
  [[nodiscard]] bool has_output() const noexcept {
    return unflushed_ || output_.has_control() || receiver_.credit_due();
  }
  void flush() noexcept;
  /// As `Poller::nap`.
  Duration nap() noexcept;
  bool arm() noexcept;
  void disarm() noexcept;

 private:
  enum class Input : std::uint8_t { header, message, bulk, control };
  enum class Batch : std::uint8_t { other, message, bulk, close };
  /// The steps of an orderly close. The last three tell how far the `close` frame has come.
  enum class Closing : std::uint8_t { no, finishing, queued, left, sent };

  /// Runs one step, and ends the session if that raised the fault.
  template <typename Step>
  void guarded(Step step) noexcept {
    try {
      step();
      if (closing_ != Closing::no && !fault_) [[unlikely]] {
        advance_close();
      }
    } catch (const std::bad_alloc&) {
      fault_.raise(out_of_memory());
    }
    if (fault_ && phase_ != Phase::ended && !reject_connection()) {
      end();
    }
    if (phase_ == Phase::ended) [[unlikely]] {
      wind_down();
    }
  }
  [[nodiscard]] bool is_clear() const noexcept {
    return phase_ == Phase::open && closing_ == Closing::no && !fault_;
  }
  [[nodiscard]] bool running() const noexcept {
    return phase_ != Phase::dialling && phase_ != Phase::ended;
  }

  // In session.cpp: calls, and the pipe's life.
  void begin(Request& request);
  void refuse(Request& request, Status status) noexcept;
  void begin_close();
  void advance_close();
  [[nodiscard]] bool needs_receipt() const noexcept;
  [[nodiscard]] bool peer_took_all() noexcept;
  void negotiate();
  [[nodiscard]] Status handshake_outcome(const Request& waiter) const noexcept;
  bool reject_connection() noexcept;
  void end() noexcept;
  void wind_down() noexcept;
  void say_farewell() noexcept;

  // In session_frames.cpp: the stream.
  bool pump(bool patient);
  bool pump_input(bool patient);
  bool read_frame(bool patient, bool& worked);
  bool read_hello();
  void admit_peer();
  bool gather(void* to, std::size_t size, bool& worked, bool past_cache = false);
  bool gather_bulk(bool& worked);
  void begin_frame();
  void on_control_frame(Bytes body);
  bool pump_output();
  bool stage_batch();

  SessionHost& host_;
  Fault fault_;
  Link link_;
  Output output_;
  PathSet paths_;
  Sender sender_;
  RemoteAccess remote_;
  Exposures exposures_;
  Receiver receiver_;

  Phase phase_ = Phase::dialling;
  Input input_ = Input::header;
  FrameHeader header_{};
  std::size_t gathered_ = 0;
  std::uint64_t frames_ = 0;
  std::byte* body_ = nullptr;
  Transfer* bulk_target_ = nullptr;
  /// Polls for which a message has lain in the transport, with no call for it.
  std::uint32_t polls_held_ = 0;

  Batch batch_ = Batch::other;
  Channel* producer_ = nullptr;
  /// Bytes of messages since a channel last had a turn.
  std::size_t message_run_ = 0;
  bool unflushed_ = false;
  std::uint64_t messages_at_nap_ = 0;

  bool connected_ = false;
  Closing closing_ = Closing::no;
  bool closed_on_socket_ = false;
  /// The peer has failed, and said that it had seen every message.
  bool peer_saw_all_ = false;
  /// Those that both ends have.
  Features features_ = 0;
  Queue<Request> connect_waiters_;
  Queue<Request> close_waiters_;

  const bool connecting_;
  const SecretKey* const key_;
  Hello hello_;
  std::optional<Handshake> handshake_;
  std::string peer_name_;
  ByteBuffer control_body_;
};

}  // namespace tensorwire::detail
