#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <unordered_set>

#include "core/pipe/endpoint_handle.h"
#include "core/pipe/selectable.h"
#include "platform/socket.h"

namespace tensorwire::detail {

class PipeCore;

/// Everything behind a `Listener`. It owns each new pipe until an `accept` takes it.
class ListenerCore final : public Selectable {
 public:
  /// Any thread may make one. It does nothing until `open`.
  ListenerCore(ContextCore& context, ListeningSocket socket, bool is_unix);

  void open() noexcept;
  void on_admitted(PipeCore& pipe) noexcept;
  void on_connected(PipeCore& pipe);
  void on_failed(PipeCore& pipe) noexcept;
  void shut_down(TimePoint deadline) noexcept override;
  [[nodiscard]] bool is_ready() const noexcept override { return closed_ || !connected_.empty(); }

  // From any thread.

  [[nodiscard]] const std::string& address() const noexcept { return socket_.address(); }
  [[nodiscard]] const std::vector<std::string>& addresses() const noexcept {
    return socket_.addresses();
  }
  /// Frees the address at once, even if the loop is busy.
  void stop_listening() noexcept;

 private:
  void begin(Request& request) noexcept override;
  void give_up(Request& request, Code code) noexcept override { refuse(request, code); }
  void check_times(TimerScan& scan) noexcept override;
  void cut_off() noexcept override { shut_down(never); }
  void callback_threw(OpKind kind, std::string_view what) noexcept override;

  void accept_connections() noexcept;
  bool drop_oldest_stranger() noexcept;
  void pause(int number);
  void update_watcher() noexcept;
  void match() noexcept;
  void refuse(Request& accept, Code code) noexcept;

  std::mutex socket_mutex_;
  ListeningSocket socket_;
  const bool is_unix_;
  /// The address, escaped.
  const std::string name_;
  std::optional<Watcher> watcher_;
  /// Why it could not begin to listen, if so.
  Status failure_;
  bool closed_ = false;
  bool warned_ = false;
  TimePoint resume_at_ = never;

  std::unordered_set<PipeCore*> greeting_;
  /// Those of them that have yet to greet and prove themselves, oldest first, and when each came.
  std::vector<std::pair<PipeCore*, TimePoint>> strangers_;
  std::deque<PipeCore*> connected_;
  List<Request> accepts_;
};

/// What the copies of one `Listener` share.
class ListenerHandle : public EndpointHandle<ListenerCore> {
 public:
  using EndpointHandle::EndpointHandle;
  ~ListenerHandle() {
    if (!core().context().inherited()) {
      core().stop_listening();
    }
  }
};

}  // namespace tensorwire::detail
