#pragma once

#include "errors.h"

namespace tensorwire::python {

/// The library's selector, which serves one context. The package joins several.
void bind_selectors(nb::module_& module);

}  // namespace tensorwire::python
