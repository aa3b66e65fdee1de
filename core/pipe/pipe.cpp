#include "tensorwire/pipe.h"

#include "core/pipe/devices.h"
#include "core/pipe/one_sided.h"
#include "core/pipe/pipe_shortcuts.h"
#include "core/pipe/submit.h"
#include "core/session/encoding.h"

namespace tensorwire {
namespace {

using detail::Entry;
using detail::is_usable;
using detail::Loop;
using detail::OpKind;
using detail::PipeCore;
using detail::PipeHandle;
using detail::Submission;

constexpr auto no_shortcut = [](PipeCore&) { return false; };
constexpr auto nothing_more = [](Submission&, PipeCore&) {};

// Each call first tries `shortcut`. The long way is kept out of line, so that the short one stays
// short.

template <typename Prepare>
[[gnu::noinline]] void submit(PipeCore& pipe, Entry entry, OpKind kind, Callback<Status>& callback,
                              const CallOptions& options, Prepare prepare) {
  Submission submission(pipe, entry, kind, options);
  submission.operation().on_status = std::move(callback);
  prepare(submission, pipe);
  submission.send();
}

template <typename Shortcut, typename Prepare>
void call(PipeHandle* handle, OpKind kind, Callback<Status>& callback, const CallOptions& options,
          Shortcut shortcut, Prepare prepare) {
  if (!is_usable(handle)) [[unlikely]] {
    detail::fail_elsewhere(std::move(callback), "Pipe");
    return;
  }
  PipeCore& pipe = handle->core();
  const Entry entry(pipe, false);
  if (entry.allows_shortcut(options) && pipe.context().quick_statuses().prepare() &&
      shortcut(pipe)) {
    if (callback) {
      pipe.call_back_soon(kind, callback);
    }
    entry.leave();
  } else {
    submit(pipe, entry, kind, callback, options, prepare);
  }
}

[[gnu::cold]] Status explain_refusal(const PipeHandle* handle, OpKind kind) {
  return is_usable(handle) ? detail::blocked_in_callback(detail::name_of(kind))
                           : detail::empty_handle("Pipe");
}

template <typename Prepare>
[[gnu::noinline]] Status submit_and_wait(PipeCore& pipe, Entry entry, OpKind kind,
                                         const CallOptions& options, Prepare prepare) try {
  Submission submission(pipe, entry, kind, options);
  prepare(submission, pipe);
  return submission.wait();
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

template <typename Shortcut, typename Prepare>
Status call_and_wait(PipeHandle* handle, OpKind kind, const CallOptions& options, Shortcut shortcut,
                     Prepare prepare) {
  if (!is_usable(handle) || Loop::in_callback() != nullptr) [[unlikely]] {
    return explain_refusal(handle, kind);
  }
  PipeCore& pipe = handle->core();
  const Entry entry(pipe, true);
  if (entry.allows_shortcut(options) && shortcut(pipe)) {
    // A read follows a `read_descriptor`, and comes before the answer that the peer waits for.
    entry.leave_unblocked(kind != OpKind::read);
    return {};
  }
  return submit_and_wait(pipe, entry, kind, options, prepare);
}

[[gnu::noinline]] Result<Descriptor> wait_for_descriptor(PipeCore& pipe, Entry entry,
                                                         const CallOptions& options) try {
  detail::Outcome outcome;
  Submission(pipe, entry, OpKind::read_descriptor, options).wait(outcome);
  if (!outcome.status) {
    return std::move(outcome.status);
  }
  return std::move(outcome.descriptor);
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

Status with_devices(Status encoded, detail::Request& request) {
  return encoded && (request.on_device || detail::gpu::in_use()) ? detail::prepare_devices(request)
                                                                 : encoded;
}

Status encode_mapped(const Message& message, std::span<const DeviceMapping> map,
                     detail::Request& write) {
  std::vector<Tensor> tensors(message.tensors.begin(), message.tensors.end());
  for (Tensor& tensor : tensors) {
    for (const DeviceMapping& mapping : map) {
      if (!tensor.target && tensor.device == mapping.source) {
        tensor.target = mapping.target;
      }
    }
  }
  return detail::encode_message({message.metadata, tensors}, write);
}

auto mapping(std::span<const DeviceMapping> map) {
  return [map](Submission& submission, PipeCore&) {
    submission.check([&] { return detail::encode_device_map(map, submission.operation()); });
  };
}

auto sending(const Message& message) {
  return [&message](Submission& submission, PipeCore& pipe) {
    detail::Operation& write = submission.operation();
    submission.check([&] {
      return with_devices(pipe.has_device_map() ? encode_mapped(message, *pipe.device_map(), write)
                                                : detail::encode_message(message, write),
                          write);
    });
    if (write.mailed) {
      pipe.stats().note_mailed(write);
    }
  };
}

auto filling(std::span<const Buffer> buffers) {
  return [buffers](Submission& submission, PipeCore&) {
    detail::Operation& read = submission.operation();
    submission.check([&] { return with_devices(detail::encode_buffers(buffers, read), read); });
  };
}

template <typename Given>
auto reaching(const ExposureToken& token, std::span<const Given> pieces) {
  return [&token, pieces](Submission& submission, PipeCore&) {
    detail::Operation& call = submission.operation();
    submission.check(
        [&] { return with_devices(detail::encode_pieces(token, pieces, call), call); });
  };
}

auto naming(const ExposureToken& token) {
  return [&token](Submission& submission, PipeCore&) {
    submission.operation().rma.token = detail::TokenFields::of(token);
  };
}

Result<detail::Piece> find_exposed(const Region& region, const ExposeOptions& options) {
  const std::size_t rest = region.size() - std::min(options.offset, region.size());
  detail::Piece piece{region.data() + (region.size() - rest), options.length.value_or(rest),
                      region.device()};
  if (piece.length == 0 || piece.length > rest) {
    return detail::error(
        Code::invalid_argument,
        "expose was given {} bytes at offset {}, which is not a range of its region of {}",
        piece.length, options.offset, region.size());
  }
  if (piece.device != Device{}) {
    const auto allocation = detail::gpu::check_range(piece.data, piece.length, piece.device);
    if (!allocation) {
      return Status(allocation.status().code(), "the region " + allocation.status().message());
    }
    piece.managed = allocation->managed;
  }
  return piece;
}

void bound_close(Submission& submission, PipeCore& /*pipe*/) {
  if (detail::TimePoint& deadline = submission.operation().deadline; deadline == detail::never) {
    deadline = detail::Clock::now() + detail::default_close_time;
  }
}

}  // namespace

void Pipe::wait_connected(Callback<Status> callback, const CallOptions& options) const {
  call(handle_.get(), OpKind::wait_connected, callback, options, no_shortcut, nothing_more);
}

Status Pipe::wait_connected(const CallOptions& options) const {
  return call_and_wait(handle_.get(), OpKind::wait_connected, options, no_shortcut, nothing_more);
}

void Pipe::set_device_map(std::span<const DeviceMapping> map, Callback<Status> callback,
                          const CallOptions& options) const {
  call(handle_.get(), OpKind::set_device_map, callback, options, no_shortcut, mapping(map));
}

Status Pipe::set_device_map(std::span<const DeviceMapping> map, const CallOptions& options) const {
  return call_and_wait(handle_.get(), OpKind::set_device_map, options, no_shortcut, mapping(map));
}

[[gnu::flatten]] void Pipe::write(const Message& message, Callback<Status> callback,
                                  const CallOptions& options) const {
  call(
      handle_.get(), OpKind::write, callback, options,
      [&](PipeCore& pipe) { return !pipe.has_device_map() && pipe.try_write(message, false); },
      sending(message));
}

[[gnu::flatten]] Status Pipe::write(const Message& message, const CallOptions& options) const {
  return call_and_wait(
      handle_.get(), OpKind::write, options,
      [&](PipeCore& pipe) { return !pipe.has_device_map() && pipe.try_write(message, true); },
      sending(message));
}

void Pipe::read_descriptor(Callback<Result<Descriptor>> callback,
                           const CallOptions& options) const {
  if (!is_usable(handle_)) [[unlikely]] {
    detail::fail_elsewhere(std::move(callback), "Pipe");
    return;
  }
  PipeCore& pipe = handle_->core();
  const Entry entry(pipe, false);
  if (Descriptor descriptor; entry.allows_shortcut(options) && callback &&
                             pipe.context().quick_descriptors().prepare() &&
                             pipe.try_read_descriptor(descriptor, 0)) {
    pipe.call_back_soon(descriptor, callback);
    entry.leave();
    return;
  }
  Submission submission(pipe, entry, OpKind::read_descriptor, options);
  submission.operation().on_descriptor = std::move(callback);
  submission.send();
}

[[gnu::flatten]] Result<Descriptor> Pipe::read_descriptor(const CallOptions& options) const {
  if (!is_usable(handle_) || Loop::in_callback() != nullptr) [[unlikely]] {
    return explain_refusal(handle_.get(), OpKind::read_descriptor);
  }
  PipeCore& pipe = handle_->core();
  const Entry entry(pipe, true);
  if (Descriptor descriptor; entry.allows_shortcut(options) && !pipe.context().loop().neglected() &&
                             pipe.try_read_descriptor(descriptor, pipe.spins_for_descriptor())) {
    pipe.note_shown();
    entry.leave_unblocked(false);
    return descriptor;
  }
  return wait_for_descriptor(pipe, entry, options);
}

[[gnu::flatten]] void Pipe::read(std::span<const Buffer> buffers, Callback<Status> callback,
                                 const CallOptions& options) const {
  call(
      handle_.get(), OpKind::read, callback, options,
      [&](PipeCore& pipe) { return pipe.try_read(buffers); }, filling(buffers));
}

[[gnu::flatten]] Status Pipe::read(std::span<const Buffer> buffers,
                                   const CallOptions& options) const {
  return call_and_wait(
      handle_.get(), OpKind::read, options, [&](PipeCore& pipe) { return pipe.try_read(buffers); },
      filling(buffers));
}

std::optional<Status> Pipe::read_or_detach(std::span<const Buffer> buffers, Deadline until,
                                           Callback<Status> rest) const try {
  PipeHandle* handle = handle_.get();
  if (!is_usable(handle) || Loop::in_callback() != nullptr) [[unlikely]] {
    return explain_refusal(handle, OpKind::read);
  }
  const Entry entry(handle->core(), true);
  if (entry.allows_shortcut({}) && handle->core().try_read(buffers)) {
    entry.leave_unblocked(false);
    return Status();
  }
  Submission submission(handle->core(), entry, OpKind::read, {});
  filling(buffers)(submission, handle->core());
  detail::Outcome outcome;
  outcome.detach_at = until.time();
  outcome.rest = &rest;
  submission.wait(outcome);
  return outcome.rest != nullptr ? std::optional(std::move(outcome.status)) : std::nullopt;
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

void Pipe::discard(Callback<Status> callback) const {
  call(handle_.get(), OpKind::discard, callback, {}, no_shortcut, nothing_more);
}

Status Pipe::discard() const try {
  if (!is_usable(handle_) || Loop::in_callback() != &handle_->core().context().loop()) {
    return call_and_wait(handle_.get(), OpKind::discard, {}, no_shortcut, nothing_more);
  }
  // This thread holds the loop, so the operation ends at once, and lasts until the round does.
  Submission submission(handle_->core(), Entry(handle_->core(), false), OpKind::discard, {});
  submission.send();
  return submission.operation().status;
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

Result<ExposureToken> Pipe::expose(const Region& region, const ExposeOptions& options) const try {
  if (!is_usable(handle_)) {
    return detail::empty_handle("Pipe");
  }
  PipeCore& pipe = handle_->core();
  if (!detail::Access::is_of(region, pipe.context())) {
    return Status(Code::invalid_argument, "expose needs a region of the pipe's own context");
  }
  const Result<detail::Piece> piece = find_exposed(region, options);
  if (!piece) {
    return piece.status();
  }
  std::vector<detail::Piece> pieces{*piece};
  const Result<detail::TokenFields> token = pipe.token_issuer().issue(piece->length);
  if (!token) {
    return token.status();
  }
  std::optional<Submission> submission;
  try {
    submission.emplace(pipe, Entry(pipe, false), OpKind::expose, CallOptions());
  } catch (const std::bad_alloc&) {
    pipe.token_issuer().retire();
    throw;
  }
  detail::Operation& operation = submission->operation();
  operation.pieces = std::move(pieces);
  operation.rma.token = *token;
  operation.rma.writable = options.writable;
  submission->send();
  return std::bit_cast<ExposureToken>(*token);
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

void Pipe::revoke(const ExposureToken& token, Callback<Status> callback,
                  const CallOptions& options) const {
  call(handle_.get(), OpKind::revoke, callback, options, no_shortcut, naming(token));
}

Status Pipe::revoke(const ExposureToken& token, const CallOptions& options) const {
  return call_and_wait(handle_.get(), OpKind::revoke, options, no_shortcut, naming(token));
}

void Pipe::get(const ExposureToken& token, std::span<const GetPiece> pieces,
               Callback<Status> callback, const CallOptions& options) const {
  call(handle_.get(), OpKind::get, callback, options, no_shortcut, reaching(token, pieces));
}

Status Pipe::get(const ExposureToken& token, std::span<const GetPiece> pieces,
                 const CallOptions& options) const {
  return call_and_wait(handle_.get(), OpKind::get, options, no_shortcut, reaching(token, pieces));
}

void Pipe::put(const ExposureToken& token, std::span<const PutPiece> pieces,
               Callback<Status> callback, const CallOptions& options) const {
  call(handle_.get(), OpKind::put, callback, options, no_shortcut, reaching(token, pieces));
}

Status Pipe::put(const ExposureToken& token, std::span<const PutPiece> pieces,
                 const CallOptions& options) const {
  return call_and_wait(handle_.get(), OpKind::put, options, no_shortcut, reaching(token, pieces));
}

void Pipe::close(Callback<Status> callback, const CallOptions& options) const {
  call(handle_.get(), OpKind::close, callback, options, no_shortcut, bound_close);
}

Status Pipe::close(const CallOptions& options) const {
  return call_and_wait(handle_.get(), OpKind::close, options, no_shortcut, bound_close);
}

void Pipe::abort() const {
  if (is_usable(handle_)) {
    handle_->core().request_abort();
  }
}

Status Pipe::status() const {
  return is_usable(handle_) ? handle_->core().status() : detail::empty_handle("Pipe");
}

std::string Pipe::peer_name() const {
  return is_usable(handle_) ? handle_->core().peer_name() : "";
}

std::string Pipe::peer_address() const {
  return is_usable(handle_) ? handle_->core().address() : "";
}

std::vector<Path> Pipe::paths() const {
  return is_usable(handle_) ? handle_->core().paths() : std::vector<Path>();
}

Stats Pipe::stats() const {
  if (!is_usable(handle_)) {
    return {};
  }
  return handle_->core().stats().read(handle_->core().context().settings().paths);
}

}  // namespace tensorwire
