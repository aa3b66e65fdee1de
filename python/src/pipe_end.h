#pragma once

#include <map>
#include <string>
#include <vector>

#include "inbox.h"
#include "tensorwire/diagnostics.h"

namespace tensorwire::python {

/// The base of Python's `Pipe`.
struct PipeEnd {
  PipeEnd(const Pipe& pipe, std::size_t max_message_bytes)
      : pipe(pipe), inbox(pipe, max_message_bytes) {}
  /// For an error that a call has raised.
  void note_error(nb::handle type);
  /// Revokes what is still exposed, before that memory can be freed.
  ~PipeEnd();

  const Pipe pipe;
  Inbox inbox;
  /// By token.
  std::map<std::string, RegionArray> exposed;
  /// As `Inbox::unseen_errors`, for the wait to connect.
  std::uint64_t connect_slices = 0;
  bool aborted = false;
  /// A call has raised the error that ended it.
  bool end_reported = false;
};

/// Tuples of a name, a kind, whether it is active, and a reason.
nb::list to_list(const std::vector<Path>& paths);

void bind_pipes(nb::module_& module);

}  // namespace tensorwire::python
