#include "tensorwire/pipe.h"

#include <future>

#include "core/pipe/devices.h"
#include "core/pipe/one_sided.h"
#include "core/pipe/pipe_core.h"
#include "core/pipe/submit.h"

// Each call is described once, by a class that both of its forms use. `at_once` is tried if the
// caller can have the loop and the call has not expired. Unless that ends the call, `prepare` fills
// in a request, on the caller's thread.

namespace tensorwire {
namespace detail {
namespace {

/// How long `pending` waits for a loop that another thread holds.
constexpr std::chrono::seconds pending_time(1);

bool spins(PipeCore& pipe, bool blocking) noexcept {
  return blocking && pipe.context().driver().may_spin();
}

template <OpKind Kind>
struct PlainCall {
  static constexpr OpKind kind = Kind;

  static bool at_once(PipeCore& /*pipe*/, Descriptor& /*found*/, bool /*blocking*/) {
    return false;
  }
  static Status prepare(PipeCore& /*pipe*/, Submission& /*submission*/) { return {}; }
};

struct CloseCall : PlainCall<OpKind::close> {
  static Status prepare(PipeCore& /*pipe*/, Submission& submission) {
    if (TimePoint& deadline = submission.request().deadline; deadline == never) {
      deadline = Clock::now() + default_close_time;
    }
    return {};
  }
};

struct MapCall : PlainCall<OpKind::set_device_map> {
  Status prepare(PipeCore& /*pipe*/, Submission& submission) const {
    submission.request().device_map =
        std::make_shared<const std::vector<DeviceMapping>>(map.begin(), map.end());
    return check_device_map(map, submission.make(&Resources::writes));
  }

  std::span<const DeviceMapping> map;
};

struct WriteCall {
  static constexpr OpKind kind = OpKind::write;

  bool at_once(PipeCore& pipe, Descriptor& /*found*/, bool /*blocking*/) const {
    return outline.legal && !pipe.view().has_device_map() && pipe.write_at_once(outline);
  }
  Status prepare(PipeCore& pipe, Submission& submission) const {
    Request& request = submission.request();
    Message message = outline.message;
    request.queued_bytes = outline.legal ? message.metadata.size() + outline.tensor_bytes : 0;
    if (request.mailed) {
      pipe.note_mailed(request);
    }
    std::vector<Tensor> mapped;
    if (outline.legal && pipe.view().has_device_map()) {
      mapped = apply_device_map(*pipe.view().get(&PipeView::Facts::device_map), message.tensors);
      message.tensors = mapped;
    }
    Status fault;
    const Outline sent = outline.legal && mapped.empty() ? outline : Outline(message, &fault);
    if (!fault) {
      return fault;
    }
    Write& write = submission.make(&Resources::writes);
    write.fill(sent);
    return with_devices(write, "tensor");
  }

  Outline outline;
};

struct DescriptorCall : PlainCall<OpKind::read_descriptor> {
  static bool at_once(PipeCore& pipe, Descriptor& found, bool blocking) {
    return pipe.take_at_once([&](Session& session) {
      return session.read_descriptor_at_once(found, spins(pipe, blocking));
    });
  }
};

template <OpKind Kind>
struct ReadCall {
  static constexpr OpKind kind = Kind;

  bool at_once(PipeCore& pipe, Descriptor& found, bool blocking) const {
    if constexpr (Kind == OpKind::read) {
      return pipe.read_at_once(buffers);
    } else {
      return pipe.take_at_once([&](Session& session) {
        return session.read_into_at_once(buffers, found, spins(pipe, blocking));
      });
    }
  }
  Status prepare(PipeCore& /*pipe*/, Submission& submission) const {
    Read& read = submission.make(&Resources::reads);
    const Status status = read.fill(buffers);
    return status ? with_devices(read, "buffer") : status;
  }

  std::span<const Buffer> buffers;
};

struct RevokeCall : PlainCall<OpKind::revoke> {
  Status prepare(PipeCore& /*pipe*/, Submission& submission) const {
    submission.request().token = TokenFields::of(token);
    return {};
  }

  const ExposureToken& token;
};

template <OpKind Kind, typename Given>
struct OneSidedCall : PlainCall<Kind> {
  Status prepare(PipeCore& /*pipe*/, Submission& submission) const {
    return encode_pieces(token, pieces, submission.make(&Resources::one_sided));
  }

  const ExposureToken& token;
  std::span<const Given> pieces;
};
using GetCall = OneSidedCall<OpKind::get, GetPiece>;
using PutCall = OneSidedCall<OpKind::put, PutPiece>;

template <typename Described>
void prepare(PipeCore& pipe, Submission& submission, const CallOptions& options,
             const Described& call) noexcept {
  submission.bound(options);
  if (Status status = unless_out_of_memory([&] { return call.prepare(pipe, submission); });
      !status) {
    submission.request().status = std::move(status);
  }
}

// What follows a failed `at_once` is out of line, so that a call which need not wait stays short.

template <typename Described>
[[gnu::noinline]] void send(PipeCore& pipe, Submission submission, const CallOptions& options,
                            const Described& call) noexcept {
  prepare(pipe, submission, options, call);
  submission.send();
}

template <typename Described>
void wait(PipeCore& pipe, Entry entry, const CallOptions& options, const Described& call,
          Outcome& outcome) noexcept try {
  Submission submission(pipe, entry, Described::kind);
  prepare(pipe, submission, options, call);
  submission.wait(outcome);
} catch (const std::bad_alloc&) {
  outcome.status = out_of_memory();
}

template <typename Given>
Given success(Descriptor& found) noexcept {
  if constexpr (std::is_same_v<Given, Status>) {
    return {};
  } else {
    return std::move(found);
  }
}

template <typename Given, typename Described>
[[gnu::noinline]] Given wait_for(PipeCore& pipe, Entry entry, const CallOptions& options,
                                 const Described& call) noexcept {
  Outcome outcome;
  wait(pipe, entry, options, call, outcome);
  return outcome.status ? success<Given>(outcome.descriptor) : Given(std::move(outcome.status));
}

template <typename Given = Status>
[[gnu::cold, gnu::noinline]] Given explain_refusal(const PipeHandle* handle, OpKind kind) {
  return is_usable(handle) ? blocked_in_callback(name_of(kind)) : empty_handle("Pipe");
}

/// The form with a callback.
template <typename Described, typename Argument>
void post(PipeHandle* handle, Callback<Argument>& callback, const CallOptions& options,
          const Described& call) {
  if (!is_usable(handle)) [[unlikely]] {
    return fail_elsewhere(callback, "Pipe");
  }
  PipeCore& pipe = handle->core();
  const Entry entry(pipe, false);
  // With nobody to tell, a call that ends at once needs no request.
  const bool is_unheard = std::is_same_v<Argument, Status> && !callback;
  if (Descriptor none;
      is_unheard && entry.may_end_at_once(options) && call.at_once(pipe, none, false)) {
    return entry.leave();
  }
  Submission submission(pipe, entry, Described::kind);
  submission.request().set_callback(callback);
  if (!is_unheard && entry.may_end_at_once(options) &&
      call.at_once(pipe, submission.request().descriptor, false)) {
    return submission.end_at_once();
  }
  send(pipe, submission, options, call);
}

/// The blocking form. It gives a `Status`, or a `Result<Descriptor>`.
template <typename Given = Status, typename Described>
Given block(PipeHandle* handle, const CallOptions& options, const Described& call) {
  if (!is_usable(handle) || Loop::in_callback() != nullptr) [[unlikely]] {
    return explain_refusal<Given>(handle, Described::kind);
  }
  PipeCore& pipe = handle->core();
  const Entry entry(pipe, true);
  // Calls that all end at once must not starve the loop. It is tended where that delays nobody:
  // before a wait for a message, and after a write.
  if (Descriptor found; entry.may_end_at_once(options) &&
                        (std::is_same_v<Given, Status> || !pipe.context().loop().neglected()) &&
                        call.at_once(pipe, found, true)) [[likely]] {
    if (Described::kind == OpKind::read_descriptor) {
      pipe.note_shown();
    }
    entry.leave_unblocked(Described::kind == OpKind::write);
    return success<Given>(found);
  }
  return wait_for<Given>(pipe, entry, options, call);
}

}  // namespace
}  // namespace detail

using namespace detail;

Status check_message(const Message& message) noexcept {
  Status fault;
  static_cast<void>(Outline(message, &fault));
  return fault;
}

void Pipe::wait_connected(Callback<Status> callback, const CallOptions& options) const {
  post(handle_.get(), callback, options, PlainCall<OpKind::wait_connected>{});
}

Status Pipe::wait_connected(const CallOptions& options) const {
  return block(handle_.get(), options, PlainCall<OpKind::wait_connected>{});
}

void Pipe::set_device_map(std::span<const DeviceMapping> map, Callback<Status> callback,
                          const CallOptions& options) const {
  post(handle_.get(), callback, options, MapCall{{}, map});
}

Status Pipe::set_device_map(std::span<const DeviceMapping> map, const CallOptions& options) const {
  return block(handle_.get(), options, MapCall{{}, map});
}

[[gnu::flatten]] void Pipe::write(const Message& message, Callback<Status> callback,
                                  const CallOptions& options) const {
  post(handle_.get(), callback, options, WriteCall{Outline(message)});
}

[[gnu::flatten]] Status Pipe::write(const Message& message, const CallOptions& options) const {
  return block(handle_.get(), options, WriteCall{Outline(message)});
}

[[gnu::flatten]] void Pipe::read_descriptor(Callback<Result<Descriptor>> callback,
                                            const CallOptions& options) const {
  post(handle_.get(), callback, options, DescriptorCall{});
}

[[gnu::flatten]] Result<Descriptor> Pipe::read_descriptor(const CallOptions& options) const {
  return block<Result<Descriptor>>(handle_.get(), options, DescriptorCall{});
}

[[gnu::flatten]] void Pipe::read(std::span<const Buffer> buffers, Callback<Status> callback,
                                 const CallOptions& options) const {
  post(handle_.get(), callback, options, ReadCall<OpKind::read>{buffers});
}

[[gnu::flatten]] Status Pipe::read(std::span<const Buffer> buffers,
                                   const CallOptions& options) const {
  return block(handle_.get(), options, ReadCall<OpKind::read>{buffers});
}

[[gnu::flatten]] void Pipe::read_into(std::span<const Buffer> buffers,
                                      Callback<Result<Descriptor>> callback,
                                      const CallOptions& options) const {
  post(handle_.get(), callback, options, ReadCall<OpKind::read_into>{buffers});
}

[[gnu::flatten]] Result<Descriptor> Pipe::read_into(std::span<const Buffer> buffers,
                                                    const CallOptions& options) const {
  return block<Result<Descriptor>>(handle_.get(), options, ReadCall<OpKind::read_into>{buffers});
}

std::optional<Status> Pipe::read_or_detach(std::span<const Buffer> buffers, Deadline until,
                                           Callback<Status> rest) const {
  if (!is_usable(handle_) || Loop::in_callback() != nullptr) [[unlikely]] {
    return explain_refusal(handle_.get(), OpKind::read);
  }
  PipeCore& pipe = handle_->core();
  const Entry entry(pipe, true);
  const ReadCall<OpKind::read> call{buffers};
  Outcome outcome;
  if (entry.may_end_at_once({}) && call.at_once(pipe, outcome.descriptor, true)) {
    entry.leave_unblocked(false);
    return Status();
  }
  outcome.detach_at = until.time();
  outcome.rest = &rest;
  detail::wait(pipe, entry, {}, call, outcome);
  return outcome.rest != nullptr ? std::optional(std::move(outcome.status)) : std::nullopt;
}

bool Pipe::try_write(const Message& message) const noexcept {
  if (!is_usable(handle_) || Loop::in_callback() != nullptr) [[unlikely]] {
    return false;
  }
  const WriteCall call{Outline(message)};
  const Entry entry(handle_->core(), true);
  Descriptor none;
  const bool written = entry.may_end_at_once({}) && call.at_once(handle_->core(), none, true);
  written ? entry.leave_unblocked(true) : entry.leave();
  return written;
}

void Pipe::discard(Callback<Status> callback) const {
  post(handle_.get(), callback, {}, PlainCall<OpKind::discard>{});
}

Status Pipe::discard() const try {
  if (!is_usable(handle_) || Loop::in_callback() != &handle_->core().context().loop()) {
    return block(handle_.get(), {}, PlainCall<OpKind::discard>{});
  }
  // This thread holds the loop, so the request ends at once, and lasts until the round does.
  Submission submission(handle_->core(), Entry(handle_->core(), false), OpKind::discard);
  submission.send();
  return submission.request().status;
} catch (const std::bad_alloc&) {
  return out_of_memory();
}

Result<ExposureToken> Pipe::expose(const Region& region, const ExposeOptions& options) const try {
  if (!is_usable(handle_)) {
    return empty_handle("Pipe");
  }
  PipeCore& pipe = handle_->core();
  if (!Access::is_of(region, pipe.context())) {
    return Status(Code::invalid_argument, "expose needs a region of the pipe's own context");
  }
  const Result<Piece> piece = find_exposed(region, options);
  const Result<TokenFields> token =
      piece ? pipe.token_issuer().issue(piece->length) : piece.status();
  if (!token) {
    return token.status();
  }
  try {
    pipe.context().driver().submit(
        make_task([&pipe, token = *token, memory = *piece, writable = options.writable] {
          pipe.expose(token, memory, writable);
        }));
  } catch (const std::bad_alloc&) {
    pipe.token_issuer().retire();
    throw;
  }
  return std::bit_cast<ExposureToken>(*token);
} catch (const std::bad_alloc&) {
  return out_of_memory();
}

void Pipe::revoke(const ExposureToken& token, Callback<Status> callback,
                  const CallOptions& options) const {
  post(handle_.get(), callback, options, RevokeCall{{}, token});
}

Status Pipe::revoke(const ExposureToken& token, const CallOptions& options) const {
  return block(handle_.get(), options, RevokeCall{{}, token});
}

void Pipe::get(const ExposureToken& token, std::span<const GetPiece> pieces,
               Callback<Status> callback, const CallOptions& options) const {
  post(handle_.get(), callback, options, GetCall{{}, token, pieces});
}

Status Pipe::get(const ExposureToken& token, std::span<const GetPiece> pieces,
                 const CallOptions& options) const {
  return block(handle_.get(), options, GetCall{{}, token, pieces});
}

void Pipe::put(const ExposureToken& token, std::span<const PutPiece> pieces,
               Callback<Status> callback, const CallOptions& options) const {
  post(handle_.get(), callback, options, PutCall{{}, token, pieces});
}

Status Pipe::put(const ExposureToken& token, std::span<const PutPiece> pieces,
                 const CallOptions& options) const {
  return block(handle_.get(), options, PutCall{{}, token, pieces});
}

void Pipe::close(Callback<Status> callback, const CallOptions& options) const {
  post(handle_.get(), callback, options, CloseCall{});
}

Status Pipe::close(const CallOptions& options) const {
  return block(handle_.get(), options, CloseCall{});
}

void Pipe::abort() const {
  if (is_usable(handle_)) {
    handle_->core().request_abort();
  }
}

Status Pipe::status() const {
  return is_usable(handle_) ? handle_->core().view().get(&PipeView::Facts::status)
                            : empty_handle("Pipe");
}

std::string Pipe::peer_name() const {
  return is_usable(handle_) ? handle_->core().view().get(&PipeView::Facts::peer_name) : "";
}

std::string Pipe::peer_address() const {
  return is_usable(handle_) ? handle_->core().address() : "";
}

std::vector<Path> Pipe::paths() const {
  return is_usable(handle_) ? handle_->core().view().get(&PipeView::Facts::paths)
                            : std::vector<Path>();
}

Stats Pipe::stats() const { return is_usable(handle_) ? handle_->core().stats() : Stats(); }

std::vector<PendingCall> Pipe::pending() const {
  if (!is_usable(handle_)) {
    return {};
  }
  PipeCore& pipe = handle_->core();
  std::packaged_task<std::vector<PendingCall>()> list([&pipe] { return pipe.pending(); });
  std::future<std::vector<PendingCall>> calls = list.get_future();
  pipe.context().driver().submit(make_task(std::move(list)));
  if (calls.wait_for(pending_time) != std::future_status::ready) {
    return {{.kind = "callback", .state = "running", .age = pending_time}};
  }
  return calls.get();
}

}  // namespace tensorwire
