#pragma once

#include <functional>
#include <optional>
#include <string>

#include "channels/lanes/lane_pump.h"
#include "core/path/pipe_io.h"
#include "platform/address.h"

namespace tensorwire::detail {

/// One connection of the `lanes` channel: its opening, and its health. Its pump moves the bytes.
class Lane {
 public:
  /// `wake` is called from a watcher. With a key, the lane is encrypted.
  Lane(PipeIo& io, std::function<void()> wake, const std::optional<TlsKey>& key)
      : io_(io), wake_(std::move(wake)), key_(key) {}
  ~Lane() { close(); }
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;

  /// The far end must answer the opening with `answer`.
  void dial(const SocketAddress& address, const LaneOpening& opening, const Token& answer);
  void adopt(Fd connected, const Token& answer);
  void close() noexcept {
    watcher_.reset();
    pump_->close();
  }
  [[nodiscard]] bool has_socket() const noexcept { return stage_ != Stage::absent; }
  [[nodiscard]] bool is_open() const noexcept { return stage_ == Stage::open; }
  [[nodiscard]] const std::string& failure() const noexcept { return failure_; }
  [[nodiscard]] LanePump& pump() const noexcept { return *pump_; }

  /// Does a bounded amount, and gives whether more could be done at once.
  bool advance();
  /// To be called at each `interval`. Fails the lane once the far host has ignored it for
  /// `patience` intervals, unless that is zero. Gives whether it still holds bytes that were sent.
  bool inspect(Duration interval, int patience);

 private:
  enum class Stage : std::uint8_t { absent, dialling, awaiting_answer, securing, open };

  [[nodiscard]] const Fd& socket() const noexcept { return pump_->socket.fd; }
  void watch(Fd connected);
  void note_failure(const std::string& why);
  void note_errno(int number);
  void greet();
  void secure(bool is_client);
  void open();
  /// Takes a system call's outcome, and gives how many bytes moved.
  std::size_t count_of(ssize_t outcome);

  PipeIo& io_;
  const std::function<void()> wake_;
  const std::optional<TlsKey> key_;
  const std::shared_ptr<LanePump> pump_ = std::make_shared<LanePump>();
  Stage stage_ = Stage::absent;
  LaneOpening opening_{};
  Token answer_{};
  Token heard_{};
  /// Of the answer.
  std::size_t received_ = 0;
  int silences_ = 0;
  std::string failure_;
  /// Null unless workers move its bytes. The watcher is then for this, and not for the socket.
  std::shared_ptr<Bell> bell_;
  std::optional<Watcher> watcher_;
};

}  // namespace tensorwire::detail
