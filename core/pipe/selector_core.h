#pragma once

#include <atomic>
#include <list>
#include <unordered_map>

#include "core/pipe/endpoint_handle.h"
#include "core/pipe/selectable.h"

namespace tensorwire::detail {

/// Everything behind a `Selector`. A member tells it when it may have become ready, so a wait looks
/// at those alone.
class SelectorCore final : public Endpoint {
 public:
  /// Any thread may make one. It does nothing until `open`.
  explicit SelectorCore(ContextCore& context) noexcept : Endpoint(context, true) {}

  void open() noexcept;
  void add(Selectable& endpoint, std::uint64_t key) noexcept;
  void remove(Selectable& endpoint) noexcept;
  void note_ready(Selectable& endpoint) noexcept;
  void shut_down(TimePoint deadline) noexcept override;

  // From any thread.

  void request_close() noexcept {
    closed_ = true;
    request_cut_off();
  }
  [[nodiscard]] bool is_closed() const noexcept { return closed_; }
  static Status closed_status() noexcept {
    return {Code::closed, "the selector, or its context, has been closed"};
  }

 private:
  struct Member {
    Selectable* endpoint;
    std::uint64_t key;
    /// Which of the two lists it is in.
    bool is_candidate = false;
  };
  using Members = std::list<Member>;

  void begin(Request& request) noexcept override;
  void catch_up() noexcept override { answer_waits(); }
  void give_up(Request& request, Code code) noexcept override;
  void cut_off() noexcept override { shut_down(never); }
  void callback_threw(OpKind kind, std::string_view what) noexcept override;

  void answer_waits() noexcept;
  void end(const Status& status) noexcept;

  /// Members move between these with no allocation. A candidate has been ready since the last wait
  /// that found it idle.
  Members idle_;
  Members candidates_;
  std::unordered_map<Selectable*, Members::iterator> members_;
  List<Request> waits_;
  /// Why it has ended, once it has.
  Status ended_;
  std::atomic<bool> closed_ = false;
  RequestedTask<SelectorCore, &SelectorCore::answer_waits> answer_task_{*this};
};

/// What the copies of one `Selector` share.
class SelectorHandle : public EndpointHandle<SelectorCore> {
 public:
  using EndpointHandle::EndpointHandle;
};

}  // namespace tensorwire::detail
