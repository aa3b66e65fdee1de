#pragma once

#include <atomic>

#include "core/wire/token.h"
#include "platform/error.h"
#include "platform/token.h"
#include "tensorwire/limits.h"

namespace tensorwire::detail {

/// Makes one pipe's tokens, and counts its exposures. For any thread, so that `expose` need not
/// wait for the loop.
class TokenIssuer {
 public:
  Result<TokenFields> issue(std::uint64_t size) {
    const Result<Token> random = make_token();
    if (!random) {
      return random.status();
    }
    if (live_.fetch_add(1) >= limits::max_exposures) {
      retire();
      return error(Code::resource_exhausted,
                   "the pipe has {} exposures, which is the limit; a revoked one counts until the "
                   "peer has heard of that",
                   limits::max_exposures);
    }
    std::uint64_t none = 0;
    issuer_.compare_exchange_strong(none, (*random)[0] | 1);
    return TokenFields{issuer_.load(), ++last_serial_, (*random)[1], size};
  }
  void retire() noexcept { --live_; }

 private:
  std::atomic<std::uint64_t> issuer_ = 0;
  std::atomic<std::uint64_t> last_serial_ = 0;
  std::atomic<std::size_t> live_ = 0;
};

}  // namespace tensorwire::detail
