#pragma once

#include <c10/util/Exception.h>

#include <string>

namespace tensorwire_torch {

/// An exception's text, without the C++ stack that PyTorch's own carry.
inline std::string what(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  return own != nullptr ? own->what_without_backtrace() : error.what();
}

}  // namespace tensorwire_torch
