#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>
#include <utility>

#include "tensorwire/status.h"

namespace tensorwire::python {

namespace nb = nanobind;

/// Text from a peer need not be UTF-8. Other bytes become lone surrogates, as in file names.
inline nb::str to_str(std::string_view text) {
  PyObject* made = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape");
  if (made == nullptr) {
    throw nb::python_error();
  }
  return nb::steal<nb::str>(made);
}

inline std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

/// The subclass of `tensorwire.Error` that has this code.
inline nb::object error_type(Code code) {
  const nb::module_ errors = nb::module_::import_("tensorwire._errors");
  return errors.attr("BY_CODE").attr("get")(to_str(to_string(code)), errors.attr("Error"));
}

/// It runs no Python code, in which a daemon thread that the exit has just woken could be ended
/// under its callers.
[[noreturn]] inline void fail(Code code, std::string_view message) {
  PyErr_SetObject(error_type(code).ptr(), to_str(message).ptr());
  throw nb::python_error();
}

/// Such as "list" or "numpy.ndarray".
inline std::string type_name_of(nb::handle object) { return nb::inst_name(object).c_str(); }

/// A function of the package's own.
inline nb::object helper(const char* module, const char* name) {
  return nb::module_::import_(module).attr(name);
}

inline std::size_t count_of_bytes(const char* argument, nb::handle given) {
  return nb::cast<std::size_t>(helper("tensorwire._arguments", "size")(argument, given));
}

/// Raises `TypeError`. `wanted` is such as "bytes".
[[noreturn]] inline void wrong_type(const char* argument, const char* wanted, nb::handle given) {
  PyErr_Format(PyExc_TypeError, "`%s` must be %s, not %s", argument, wanted,
               type_name_of(given).c_str());
  throw nb::python_error();
}

[[noreturn]] inline void refuse(std::string_view message) { fail(Code::invalid_argument, message); }

inline void check(const Status& status) {
  if (!status) [[unlikely]] {
    fail(status.code(), status.message());
  }
}

template <typename T>
T value_of(Result<T> result) {
  check(result.status());
  return *std::move(result);
}

}  // namespace tensorwire::python
