#include "core/wire/handshake.h"

namespace tensorwire::detail {
namespace {

constexpr std::string_view magic = "TNSRWIRE";
constexpr LaneOpening blank_opening;
constexpr std::string_view lane_magic(blank_opening.magic.data(), blank_opening.magic.size());

struct Preamble {
  std::uint16_t oldest_version;
  std::uint16_t newest_version;
  std::uint32_t hello_bytes;
};

constexpr std::size_t opening_bytes = magic.size() + sizeof(Preamble);

enum Tag : std::uint16_t {
  name_tag = 1,
  window_tag = 2,
  paths_tag = 3,
  timeout_tag = 4,
  nonce_tag = 5,
  features_tag = 6,
  encryption_tag = 7,
  trace_tag = 8,
  /// A feature that the sender cannot do without. Any other unknown tag is ignored.
  required = 0x8000,
};

/// Far past any useful window, and far short of overflow.
constexpr std::uint64_t max_window = std::uint64_t{1} << 40;

void put_field(ByteBuffer& to, Tag tag, Bytes value) {
  to.put(tag);
  to.put(static_cast<std::uint16_t>(value.size()));
  to.append(value);
}

}  // namespace

Handshake::Handshake(bool connecting, const Hello& own, const SecretKey* key, Link& link,
                     Output& output, Fault& fault)
    : connecting_(connecting),
      key_(key),
      encryption_(own.encryption),
      link_(link),
      output_(output),
      fault_(fault) {
  ByteBuffer fields;
  put_field(fields, name_tag, encryption_ != Encryption::required ? Bytes(own.name) : Bytes());
  if (encryption_ != Encryption::unknown) {
    put_field(
        fields,
        static_cast<Tag>(encryption_tag | (encryption_ == Encryption::required ? required : 0)),
        bytes_of(encryption_));
  }
  if (own.trace_id != 0) {
    put_field(fields, trace_tag, bytes_of(own.trace_id));
  }
  put_field(fields, window_tag, bytes_of(own.window));
  put_field(fields, paths_tag, bytes_of(own.paths));
  put_field(fields, timeout_tag, bytes_of(static_cast<std::uint32_t>(own.peer_timeout.count())));
  if (own.nonce) {
    put_field(fields, nonce_tag, *own.nonce);
  }
  if (own.features != 0) {
    put_field(fields, features_tag, bytes_of(own.features));
  }
  own_.append(magic);
  own_.put(Preamble{oldest_wire_version, newest_wire_version,
                    static_cast<std::uint32_t>(fields.size())});
  own_.append(fields.view());
  if (connecting) {
    answer();
  }
}

void Handshake::answer() {
  if (!std::exchange(answered_, true)) {
    output_.add(own_.data(), own_.size());
  }
}

bool Handshake::gather(std::size_t total) {
  if (received_.size() < total) {
    const std::size_t wanted = total - received_.size();
    received_.commit(link_.read(received_.room(wanted), wanted));
  }
  return received_.size() >= total;
}

bool Handshake::read() {
  const bool opened = gather(opening_bytes);
  const std::string_view start = received_.view().text();
  const std::string_view word = start.substr(0, magic.size());
  if (!connecting_ && lane_magic.starts_with(word)) {
    if (opened && gather(sizeof(LaneOpening))) {
      lane_ = ByteReader(received_.view()).get<LaneOpening>();
    }
    return false;
  }
  if (!magic.starts_with(word)) {
    fault_.raise(
        Code::protocol_error,
        fmt::format("the peer does not speak Tensorwire: it began with \"{}\"", escape(start)));
    return false;
  }
  if (!opened) {
    return false;
  }
  const auto preamble = ByteReader(start.substr(magic.size())).get<Preamble>();
  answer();
  if (preamble.oldest_version > newest_wire_version ||
      preamble.newest_version < oldest_wire_version) {
    fault_.raise(Code::incompatible_version,
                 fmt::format("the peer speaks wire versions {} to {}, and this end {} to {}; "
                             "upgrade the older one",
                             preamble.oldest_version, preamble.newest_version, oldest_wire_version,
                             newest_wire_version));
    return false;
  }
  if (preamble.hello_bytes > max_control_bytes) {
    fault_.breach("its hello claims {} bytes", preamble.hello_bytes);
    return false;
  }
  return gather(opening_bytes + preamble.hello_bytes) &&
         parse({received_.data() + opening_bytes, preamble.hello_bytes}) && check_encryption() &&
         begin_proofs();
}

bool Handshake::check_encryption() {
  const auto [least, most] = std::minmax(encryption_, peer_.encryption);
  if (most != Encryption::required || least >= Encryption::possible) {
    return true;
  }
  fault_.raise(Code::incompatible_version,
               encryption_ != Encryption::required
                   ? "the peer requires encryption, and this build has no OpenSSL"
               : least == Encryption::not_built
                   ? "this end requires encryption, and the peer's build has no OpenSSL"
                   : "this end requires encryption, which the peer's release lacks; upgrade it");
  return false;
}

std::optional<Proof> Handshake::tls_key() const noexcept {
  return std::max(encryption_, peer_.encryption) == Encryption::required
             ? std::optional(proof_of(KeyUse::tls, spelling_))
             : std::nullopt;
}

bool Handshake::begin_proofs() {
  if (key_ == nullptr && peer_.encryption == Encryption::required) {
    fault_.raise(
        Code::unauthenticated,
        "the peer requires encryption, and this end has no secret; give both ends the same "
        "TENSORWIRE_SECRET");
    return false;
  }
  if ((key_ != nullptr) != peer_.nonce.has_value()) {
    fault_.raise(
        Code::unauthenticated,
        fmt::format("{}; give both ends the same TENSORWIRE_SECRET",
                    key_ != nullptr ? "this end has a secret, and the peer has none"
                                    : "the peer requires a secret, and this end has none"));
    return false;
  }
  if (key_ != nullptr && connecting_) {
    output_.control({.type = FrameType::proof}, proof_of(KeyUse::diallers_proof, 0));
  }
  return true;
}

Proof Handshake::proof_of(KeyUse use, std::size_t spelling) const noexcept {
  return key_->prove(use, (connecting_ ? own_ : received_).view(),
                     (connecting_ ? received_ : own_).view(), spelling);
}

bool Handshake::check_proof(const FrameHeader& header, Bytes body) {
  if (header.type == FrameType::fail && static_cast<Code>(header.flags) != Code::unauthenticated) {
    fault_.raise(Code::peer_lost, "it ended at the peer: " + reason_text(body));
    return false;
  }
  // The listening end answers in the spelling that the dialling end has proved.
  const std::size_t spellings = connecting_ ? 1 : key_->spellings();
  const KeyUse theirs = connecting_ ? KeyUse::listeners_proof : KeyUse::diallers_proof;
  while (spelling_ < spellings && !SecretKey::matches(proof_of(theirs, spelling_), body)) {
    ++spelling_;
  }
  if (header.type != FrameType::proof || spelling_ == spellings) {
    fault_.raise(Code::unauthenticated,
                 "the secret is wrong: the two ends have different ones; give both the same "
                 "TENSORWIRE_SECRET, and look for a stray space, quote or newline");
    return false;
  }
  if (!connecting_) {
    output_.control({.type = FrameType::proof}, proof_of(KeyUse::listeners_proof, spelling_));
  }
  return true;
}

bool Handshake::parse(Bytes fields) {
  ByteReader reader(fields);
  bool whole = true;
  while (reader.left() != 0) {
    const auto tag = reader.get<std::uint16_t>();
    ByteReader value(reader.take(reader.get<std::uint16_t>()));
    if (tag == name_tag) {
      peer_.name = escape(value.rest().text().substr(0, max_context_name_bytes));
    } else if (tag == window_tag) {
      peer_.window = value.get<std::uint64_t>();
    } else if (tag == paths_tag) {
      peer_.paths = value.get<PathMask>();
    } else if (tag == timeout_tag) {
      peer_.peer_timeout = std::chrono::milliseconds(value.get<std::uint32_t>());
    } else if (tag == nonce_tag) {
      peer_.nonce = value.get<Nonce>();
    } else if (tag == features_tag) {
      peer_.features = value.get<Features>();
    } else if ((tag & ~required) == encryption_tag && encryption_ != Encryption::unknown) {
      peer_.encryption = std::min(value.get<Encryption>(), Encryption::required);
    } else if (tag == trace_tag) {
      peer_.trace_id = value.get<std::uint64_t>();
    } else if ((tag & required) != 0) {
      fault_.raise(Code::incompatible_version,
                   fmt::format("the peer requires feature {}, which this release lacks; upgrade it",
                               tag & ~required));
      return false;
    }
    whole = whole && value.ok();
  }
  if (!whole || !reader.ok() || peer_.window == 0 || peer_.window > max_window ||
      (peer_.peer_timeout.count() != 0 && peer_.peer_timeout < min_peer_timeout)) {
    fault_.breach("its hello is malformed");
    return false;
  }
  return true;
}

}  // namespace tensorwire::detail
