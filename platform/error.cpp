#include "platform/error.h"

#include <cerrno>
#include <exception>
#include <system_error>

namespace tensorwire::detail {

Status format_error(Code code, fmt::string_view format, fmt::format_args arguments) noexcept {
  try {
    return {code, fmt::vformat(format, arguments)};
  } catch (const std::exception&) {
    return {code, {}};
  }
}

std::string describe_errno(int number) {
  std::string text = std::generic_category().message(number);
  if (number == EMFILE) {
    text += " (raise the limit with `ulimit -n`)";
  }
  return text;
}

bool is_shortage(int number) noexcept {
  return number == EMFILE || number == ENFILE || number == ENOMEM || number == ENOBUFS;
}

Status os_error(Code otherwise, std::string_view what, int number) {
  Code code = otherwise;
  if (is_shortage(number)) {
    code = Code::resource_exhausted;
  } else if (number == EADDRINUSE) {
    code = Code::address_in_use;
  }
  return error(code, "{}: {}", what, describe_errno(number));
}

const Status& out_of_memory() noexcept {
  // Never destroyed, since a loop's thread may outlive `main`.
  static const union Immortal {
    Immortal() noexcept : status(Code::resource_exhausted, "this process is out of memory") {}
    ~Immortal() {}  // NOLINT(modernize-use-equals-default): a union's default one is deleted.
    Status status;
  } immortal;
  return immortal.status;
}

}  // namespace tensorwire::detail
