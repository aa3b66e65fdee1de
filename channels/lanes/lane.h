#pragma once

#include <functional>
#include <optional>
#include <string>

#include "channels/fetch_range.h"
#include "core/path/pipe_io.h"
#include "platform/address.h"
#include "transport/shared/ring_queue.h"

namespace tensorwire::detail {

/// One connection of the `lanes` channel. After its opening it carries bare bytes: in each
/// direction, the stripes that were pulled on it, in their order.
class Lane {
 public:
  struct Owed {
    std::uint64_t handle = 0;
    /// Null for zeros.
    const std::byte* next = nullptr;
    std::size_t left = 0;
  };

  class Owner {
   public:
    /// From a watcher.
    virtual void wake() noexcept = 0;
    virtual void on_sent(std::uint64_t handle) noexcept = 0;
    /// Some of a stripe, or the rest of it.
    virtual void on_received(const FetchRange& part) = 0;
    /// Whether zeros may be sent yet.
    [[nodiscard]] virtual bool allows_filler() const noexcept = 0;

   protected:
    ~Owner() = default;
  };

  Lane(PipeIo& io, Owner& owner) noexcept : io_(io), owner_(owner) {}

  /// The far end must answer the opening with `answer`.
  void dial(const SocketAddress& address, const LaneOpening& opening, const Token& answer);
  void adopt(Fd socket, const Token& answer);
  [[nodiscard]] bool has_socket() const noexcept { return stage_ != Stage::absent; }
  [[nodiscard]] bool is_open() const noexcept { return stage_ == Stage::open; }
  [[nodiscard]] const std::string& failure() const noexcept { return failure_; }

  /// Moves a bounded amount each way, and gives whether more could move at once.
  bool advance();
  /// To be called at each `interval`. Fails the lane once the far host has ignored it for
  /// `patience` intervals, unless that is zero. Gives whether it still holds bytes that were sent.
  bool inspect(Duration interval, int patience);

  RingQueue<Owed> owed;
  RingQueue<FetchRange> expected;
  std::size_t expected_bytes = 0;

 private:
  enum class Stage : std::uint8_t { absent, dialling, awaiting_answer, open };

  void watch(Fd socket);
  void note_failure(const std::string& why);
  void greet();
  [[nodiscard]] bool can_send() noexcept {
    return !owed.empty() && (owed.front().next != nullptr || owner_.allows_filler());
  }
  bool send();
  bool receive();
  /// Takes a system call's outcome, and gives how many bytes moved.
  std::size_t count_of(ssize_t outcome);

  PipeIo& io_;
  Owner& owner_;
  Stage stage_ = Stage::absent;
  LaneOpening opening_{};
  Token answer_{};
  Token heard_{};
  /// Of the answer.
  std::size_t received_ = 0;
  int silences_ = 0;
  std::string failure_;
  Fd socket_;
  std::optional<Watcher> watcher_;
};

}  // namespace tensorwire::detail
