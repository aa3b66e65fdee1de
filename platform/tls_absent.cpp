#include "platform/tls.h"

namespace tensorwire::detail {

bool TlsSession::is_available() noexcept { return false; }

Result<std::unique_ptr<TlsSession>> TlsSession::make(const Fd&, bool, const TlsKey&,
                                                     std::uint64_t) {
  return Status(Code::invalid_argument, "this build has no OpenSSL");
}

}  // namespace tensorwire::detail
