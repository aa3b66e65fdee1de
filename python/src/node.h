#pragma once

#include "errors.h"

namespace tensorwire::python {

void bind_nodes(nb::module_& module);

}  // namespace tensorwire::python
