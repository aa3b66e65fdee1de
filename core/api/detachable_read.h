#pragma once

#include <optional>
#include <span>

#include "tensorwire/pipe.h"

namespace tensorwire::detail {

/// A blocking `read` whose wait can end without ending the read, for the Python package. Gives the
/// read's status; or, once `until` has passed, nothing, and the read then ends in `rest` as if that
/// had been its callback. One at a time on a pipe.
TENSORWIRE_API std::optional<Status> read_or_detach(const Pipe& pipe,
                                                    std::span<const Buffer> buffers, Deadline until,
                                                    Callback<Status> rest);

}  // namespace tensorwire::detail
