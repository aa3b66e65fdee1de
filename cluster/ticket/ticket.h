#pragma once

#include <string>

#include "cluster/base/errors.h"
#include "cluster/base/fields.h"
#include "cluster/node/greeting.h"

// docs/wire-format.md has the layout of a ticket, and how one is fetched.

namespace tensorwire::cluster {

struct Ticket {
  static constexpr std::string_view magic = "TWT1";

  Key key{};
  /// Its owner's.
  std::string address{};

  static Key service() noexcept { return derive({}, "tickets"); }

  [[nodiscard]] std::string encode() const {
    return std::string(magic) + FieldWriter().put(key).bytes() + address;
  }
  static Result<Ticket> parse(Bytes bytes) {
    constexpr std::size_t head = magic.size() + sizeof(Key);
    const std::string_view text = bytes.text();
    if (!text.starts_with(magic) || text.size() <= head || text.size() > head + max_address_bytes) {
      return mistake("these {} bytes are not a ticket from `publish`", text.size());
    }
    return Ticket{FieldReader(text.substr(magic.size())).get<Key>(),
                  std::string(text.substr(head))};
  }
};

inline Status withdrawn() {
  return {Code::revoked, "the ticket has been withdrawn, or is not of this node"};
}

}  // namespace tensorwire::cluster
