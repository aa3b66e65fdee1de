#pragma once

#include "errors.h"

namespace tensorwire::python {

void bind_groups(nb::module_& module);

}  // namespace tensorwire::python
