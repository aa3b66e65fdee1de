#include "pipe_end.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "batch.h"
#include "core/session/access.h"
#include "pieces.h"

namespace tensorwire::python {
namespace {

/// Gives `call()`, and remembers its error, which the end of a `with` block then does not repeat.
template <typename Call>
auto noting_errors(PipeEnd& self, Call call) {
  try {
    return call();
  } catch (const nb::python_error& error) {
    self.note_error(error.type());
    throw;
  }
}

void require_bytes(const char* argument, nb::handle given) {
  if (PyObject_CheckBuffer(given.ptr()) == 0) [[unlikely]] {
    wrong_type(argument, "bytes", given);
  }
}

/// How a call that moves data is made: it blocks, or it gives the `Operation` that it started.
struct Blocking {
  template <typename Call>
  static void run(PipeEnd& self, Timeout timeout, Call call, std::vector<Array>& /*held*/,
                  Pace pace) {
    noting_errors(self, [&] { check(transfer(deadline_after(timeout), pace, call)); });
  }
};

struct Starting {
  template <typename Call>
  static std::shared_ptr<Operation> run(PipeEnd& /*self*/, Timeout timeout, Call call,
                                        std::vector<Array>& held, Pace /*pace*/) {
    const auto unlocked_call = [&](auto callback, const CallOptions& options) {
      const Unlocked unlocked;
      call(std::move(callback), options);
    };
    return Operation::start(deadline_after(timeout), unlocked_call, std::move(held));
  }
};

template <typename Form>
auto send(PipeEnd& self, nb::handle objects, nb::handle metadata, Timeout timeout) {
  HeldBuffer held;
  require_bytes("metadata", metadata);
  const Py_buffer& bytes = held.hold(metadata, PyBUF_ND | PyBUF_FORMAT);
  if (bytes.itemsize != 1) {
    refuse("metadata must be bytes, but its items take " + std::to_string(bytes.itemsize) +
           " bytes each");
  }
  Batch batch = borrow_message(objects);
  const std::vector<Tensor> tensors = tensors_of(batch);
  const Message message{Bytes(bytes.buf, bytes.len), tensors};
  if constexpr (std::is_same_v<Form, Starting>) {
    if (seconds_of(timeout).value_or(1) > 0 &&
        without_gil([&] { return detail::Access::try_write(self.pipe, message); })) {
      return std::shared_ptr<Operation>();
    }
  }
  return Form::run(
      self, timeout,
      [&](auto&&... rest) {
        return self.pipe.write(message, std::forward<decltype(rest)>(rest)...);
      },
      batch.arrays, pace_of(batch.arrays));
}

ExposureToken parse_token(nb::handle token) {
  HeldBuffer held;
  require_bytes("token", token);
  const Py_buffer& bytes = held.hold(token, PyBUF_SIMPLE);
  return value_of(ExposureToken::parse(Bytes(bytes.buf, bytes.len)));
}

/// A get, or a put.
template <typename Form, typename Piece>
auto reach(PipeEnd& self, nb::handle token, nb::handle objects, nb::handle offset,
           nb::handle blocks, nb::handle block_bytes, Timeout timeout) {
  constexpr bool gets = std::is_same_v<Piece, GetPiece>;
  const ExposureToken parsed = parse_token(token);
  const bool is_paged = !blocks.is_none() || !block_bytes.is_none();
  Batch batch = borrow_all(objects, gets ? Use::fill : is_paged ? Use::view : Use::send);
  const std::vector<Piece> pieces =
      is_paged ? pieces_of<Piece>(batch.arrays, offset, blocks, block_bytes)
               : pieces_of<Piece>(batch.arrays, offset);
  return Form::run(
      self, timeout,
      [&](auto&&... rest) {
        if constexpr (gets) {
          return self.pipe.get(parsed, pieces, std::forward<decltype(rest)>(rest)...);
        } else {
          return self.pipe.put(parsed, pieces, std::forward<decltype(rest)>(rest)...);
        }
      },
      batch.arrays, pace_of(batch.arrays));
}

template <typename Form>
auto revoke(PipeEnd& self, nb::handle token, Timeout timeout) {
  const ExposureToken parsed = parse_token(token);
  std::vector<Array> nothing;
  return Form::run(
      self, timeout,
      [&](auto&&... rest) {
        return self.pipe.revoke(parsed, std::forward<decltype(rest)>(rest)...);
      },
      nothing, Pace::may_stall);
}

template <typename Form>
auto close(PipeEnd& self, Timeout timeout) {
  std::vector<Array> nothing;
  return Form::run(
      self, timeout,
      [&](auto&&... rest) { return self.pipe.close(std::forward<decltype(rest)>(rest)...); },
      nothing, Pace::may_stall);
}

/// For a pipe that has ended, or is ending. Revoking is how to wait until the peer is shut out.
void release_exposed(PipeEnd& self) {
  const auto exposed = std::exchange(self.exposed, {});
  const Unlocked unlocked;
  for (const auto& [token, region] : exposed) {
    // It can fail only in a forked child, whose memory no peer reaches.
    static_cast<void>(self.pipe.revoke(*ExposureToken::parse(token)));
  }
}

void abort_pipe(PipeEnd& self) {
  self.aborted = true;
  without_gil([&] { self.pipe.abort(); });
  release_exposed(self);
}

nb::bytes expose(PipeEnd& self, nb::handle object, nb::handle offset, nb::handle length,
                 bool writable) {
  if (!nb::isinstance<RegionArray>(object)) {
    wrong_type("region", "a Region, from Context.allocate or Context.register", object);
  }
  const auto& region = nb::cast<const RegionArray&>(object);
  ExposeOptions options{.offset = count_of_bytes("offset", offset), .writable = writable};
  if (!length.is_none()) {
    options.length = count_of_bytes("length", length);
  }
  region.storage.check();
  if (writable && region.readonly) {
    refuse("the region is read-only, so it cannot be exposed for writing");
  }
  const ExposureToken token = noting_errors(self, [&] {
    return value_of(without_gil([&] { return self.pipe.expose(region.region, options); }));
  });
  self.exposed.emplace(token.bytes().text(), region);
  return nb::bytes(token.bytes().data(), token.bytes().size());
}

/// `Inbox::receive_at_once`, if the turn is free.
std::optional<Received> receive_at_once(PipeEnd& self, nb::handle into, bool may_wait) {
  if (!self.inbox.try_take_turn()) {
    return std::nullopt;
  }
  const std::unique_ptr<Inbox, decltype([](Inbox* inbox) { inbox->end_turn(); })> turn(&self.inbox);
  return noting_errors(self, [&] { return self.inbox.receive_at_once(into, may_wait); });
}

void wait_connected(PipeEnd& self) {
  Status status;
  wait_in_slices({}, [&](Deadline until) {
    status = self.pipe.wait_connected({until});
    const bool ended = status || !self.pipe.status();
    self.connect_slices += ended ? 0 : 1;
    // With no deadline of its own, the call gives that of `connect`.
    status = ended && !status ? self.pipe.wait_connected() : status;
    return ended || status.code() != Code::timed_out;
  });
  check(status);
}

nb::tuple stats_of(const PipeEnd& self) {
  const Stats stats = without_gil([&] { return self.pipe.stats(); });
  nb::dict sent;
  nb::dict received;
  for (const ChannelStats& channel : stats.channels) {
    sent[to_str(channel.name)] = channel.bytes_sent;
    received[to_str(channel.name)] = channel.bytes_received;
  }
  const std::uint64_t unseen =
      std::min(stats.errors, self.inbox.unseen_errors() + self.connect_slices);
  return nb::make_tuple(stats.messages_sent, stats.messages_received, stats.queued_messages,
                        stats.queued_bytes, stats.fallbacks, stats.errors - unseen, sent, received);
}

nb::list pending_of(const PipeEnd& self) {
  nb::list calls;
  for (const PendingCall& call : without_gil([&] { return self.pipe.pending(); })) {
    calls.append(nb::make_tuple(to_str(call.kind), to_str(call.state),
                                std::chrono::duration<double>(call.age).count(), call.bytes_done,
                                call.bytes_total));
  }
  return calls;
}

nb::object error_of(const PipeEnd& self) {
  const Status status = self.pipe.status();
  return status ? nb::none() : error_type(status.code())(to_str(status.message()));
}

void bind_public_calls(nb::class_<PipeEnd>& type) {
  const auto timeout = nb::arg("timeout") = nb::none();
  const auto blocks = nb::arg("blocks") = nb::none();
  const auto block_bytes = nb::arg("block_bytes") = nb::none();
  type.def("send", send<Blocking>, nb::arg("tensors") = nb::tuple(),
           nb::arg("metadata") = nb::bytes(""), nb::kw_only(), timeout,
           "Send a tensor, or a tree of lists, dicts, tensors and plain values.\n\n"
           "On return the tensors are free to change. Large ones wait for the peer to receive.\n"
           "A timeout withdraws the message, and the pipe goes on.")
      .def(
          "recv",
          [](PipeEnd& self, nb::handle into, nb::handle device, Timeout seconds) {
            const nb::object target = destination(into, device);
            return noting_errors(self, [&] { return self.inbox.receive(target, seconds); });
          },
          nb::arg("into") = nb::none(), nb::kw_only(), nb::arg("device") = nb::none(), timeout,
          "Receive the next message, in the tensors of `into`, or in fresh memory on `device`.\n\n"
          "If `into` does not suit the message, the call fails and the message stays. A message\n"
          "that its sender withdraws is skipped, unless `peek` or a selector has reported it.")
      .def(
          "peek",
          [](PipeEnd& self, Timeout seconds) {
            return noting_errors(self, [&] { return self.inbox.peek(seconds); });
          },
          nb::kw_only(), timeout,
          "Describe the next message, and leave it for `recv` or `discard`.")
      .def(
          "discard",
          [](PipeEnd& self, Timeout seconds) {
            noting_errors(self, [&] { self.inbox.discard(seconds); });
          },
          nb::kw_only(), timeout, "Drop the next message.")
      .def("expose", expose, nb::arg("region"), nb::kw_only(), nb::arg("offset") = 0,
           nb::arg("length") = nb::none(), nb::arg("writable") = false,
           "Open bytes of a region to the peer until `revoke`, and give the token to send it.")
      .def("get", reach<Blocking, GetPiece>, nb::arg("token"), nb::arg("into"), nb::kw_only(),
           nb::arg("offset") = 0, blocks, block_bytes, timeout,
           "Fill tensors from what the peer has exposed.\n\n"
           "They lie one after another from the byte `offset`, or each at its own.\n"
           "With `blocks=(remote_ids, local_ids)`, `into` is a pool of blocks of `block_bytes`.")
      .def("put", reach<Blocking, PutPiece>, nb::arg("token"), nb::arg("tensors"), nb::kw_only(),
           nb::arg("offset") = 0, blocks, block_bytes, timeout,
           "Write tensors to what the peer has exposed. The rest is as in `get`.")
      .def("abort", abort_pipe, "End the pipe at once. The peer sees it as lost.")
      .def_prop_ro(
          "closed", [](const PipeEnd& self) { return !self.pipe.status(); },
          "Whether the pipe has ended. Messages that had arrived may still be there to receive.")
      .def_prop_ro("error", error_of,
                   "None until the pipe has ended, and then why: `ClosedError` if in good order.")
      .def_prop_ro(
          "peer_name", [](const PipeEnd& self) { return to_str(self.pipe.peer_name()); },
          "The name of the peer's context.")
      .def_prop_ro(
          "peer_address", [](const PipeEnd& self) { return to_str(self.pipe.peer_address()); },
          "The address that was dialled, or that the peer came from.");
}

void bind_steps(nb::class_<PipeEnd>& type) {
  const auto timeout = nb::arg("timeout").none();
  const auto into = nb::arg("into").none();
  type.def("_wait_connected", wait_connected)
      .def("_revoke", revoke<Blocking>, nb::arg("token"), timeout)
      .def("_close", close<Blocking>, timeout)
      .def("_forget",
           [](PipeEnd& self, nb::handle token) {
             self.exposed.extract(std::string(parse_token(token).bytes().text()));
           })
      .def("_release_exposed", release_exposed)
      .def_ro("_aborted", &PipeEnd::aborted)
      .def_ro("_end_reported", &PipeEnd::end_reported)
      .def("_note_error", &PipeEnd::note_error)
      .def("_paths",
           [](const PipeEnd& self) {
             return to_list(without_gil([&] { return self.pipe.paths(); }));
           })
      .def("_stats", stats_of)
      .def("_pending", pending_of)
      .def("_start_connect",
           [](const PipeEnd& self) {
             return Operation::start({}, [&](auto callback, const CallOptions& options) {
               self.pipe.wait_connected(std::move(callback), options);
             });
           })
      .def("_start_send", send<Starting>, nb::arg("tensors"), nb::arg("metadata"), timeout)
      .def("_start_get", reach<Starting, GetPiece>, nb::arg("token"), into, nb::arg("offset"),
           nb::arg("blocks").none(), nb::arg("block_bytes").none(), timeout)
      .def("_start_put", reach<Starting, PutPiece>, nb::arg("token"), nb::arg("tensors"),
           nb::arg("offset"), nb::arg("blocks").none(), nb::arg("block_bytes").none(), timeout)
      .def("_recv_at_once", receive_at_once, into, nb::arg("may_wait"))
      .def("_start_revoke", revoke<Starting>, nb::arg("token"), timeout)
      .def("_start_close", close<Starting>, timeout)
      .def_prop_ro("_inbox", [](PipeEnd& self) -> Inbox& { return self.inbox; });
}

}  // namespace

void PipeEnd::note_error(nb::handle type) {
  if (inbox.first_read() != nullptr) {
    nb::find(*this).attr("_note_unclaimed")();
  }
  const Code end = pipe.status().code();
  end_reported =
      end_reported ||
      (end != Code::ok && (type.is(error_type(end)) || type.is(error_type(Code::timed_out))));
}

PipeEnd::~PipeEnd() {
  for (const auto& [token, region] : exposed) {
    // It can fail only in a forked child, whose memory no peer reaches.
    static_cast<void>(pipe.revoke(*ExposureToken::parse(token)));
  }
}

nb::list to_list(const std::vector<Path>& paths) {
  nb::list list;
  for (const Path& path : paths) {
    list.append(nb::make_tuple(to_str(path.name),
                               to_str(path.kind == PathKind::transport ? "transport" : "channel"),
                               path.active, to_str(path.reason)));
  }
  return list;
}

void bind_pipes(nb::module_& module) {
  const nb::class_<Pipe> handle(module, "PipeHandle");
  nb::class_<Inbox>(module, "Inbox")
      .def("try_take_turn", &Inbox::try_take_turn)
      .def("reserve_turns", &Inbox::reserve_turns)
      .def("receive_at_once", &Inbox::receive_at_once, nb::arg("into").none(), nb::arg("may_wait"))
      .def("check_process", &Inbox::check_process)
      .def_static("transfer_time", &Inbox::transfer_time, nb::arg("timeout").none())
      .def("end_turn", &Inbox::end_turn)
      .def("has_message", &Inbox::has_message)
      .def("start_peek", &Inbox::start_peek, nb::arg("timeout").none())
      .def("finish_peek", &Inbox::finish_peek)
      .def("note_selected", &Inbox::note_selected)
      .def("show", &Inbox::show)
      .def("first_read", &Inbox::first_read)
      .def("start_read", &Inbox::start_read, nb::arg("into").none(), nb::arg("timeout").none())
      .def("claim", &Inbox::claim, nb::arg("into").none())
      .def("leave_read", &Inbox::leave_read)
      .def("drop", &Inbox::drop)
      .def("length", &Inbox::length)
      .def("may_read_ahead", &Inbox::may_read_ahead, nb::arg("into").none())
      .def("finish_peek_ahead", &Inbox::finish_peek_ahead)
      .def("read_ahead", &Inbox::read_ahead, nb::arg("into").none());
  nb::class_<PipeEnd> type(module, "Pipe");
  type.def("__init__", [](PipeEnd* self, Pipe& pipe, std::size_t max_message_bytes) {
    new (self) PipeEnd(std::exchange(pipe, Pipe()), max_message_bytes);
  });
  bind_public_calls(type);
  bind_steps(type);
}

}  // namespace tensorwire::python
