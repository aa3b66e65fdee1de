#pragma once

#include "errors.h"

namespace tensorwire::python {

/// The two ends of a message that does not go by a pipe, and so describes itself.
void bind_layouts(nb::module_& module);

}  // namespace tensorwire::python
