#include "cluster/node/greeting.h"

#include "cluster/base/fields.h"
#include "tensorwire/limits.h"

namespace tensorwire::cluster {
namespace {

using Magic = std::array<char, 4>;
constexpr Magic greeting_magic{'T', 'W', 'N', '1'};
constexpr Magic answer_magic{'T', 'W', 'A', '1'};

}  // namespace

std::string Greeting::encode() const {
  FieldWriter fields;
  fields.put(greeting_magic).put(service).put(proof).put(rank);
  return fields.put_text(name).put_text(address).put_text(detail).bytes();
}

std::optional<Greeting> Greeting::decode(const Descriptor& message) {
  FieldReader fields(message.metadata());
  const auto magic = fields.get<Magic>();
  Greeting greeting{.service = fields.get<Key>(),
                    .proof = fields.get<Key>(),
                    .rank = fields.get<int>(),
                    .name = std::string(fields.get_text(max_name_bytes)),
                    .address = std::string(fields.get_text(max_address_bytes)),
                    .detail = std::string(fields.get_text(max_reason_bytes))};
  return fields.ok() && magic == greeting_magic && message.tensors().empty()
             ? std::optional(std::move(greeting))
             : std::nullopt;
}

std::string Answer::encode() const {
  return FieldWriter().put(answer_magic).put(verdict).put(proof).put_text(detail).bytes();
}

std::optional<Answer> Answer::decode(const Descriptor& message) {
  FieldReader fields(message.metadata());
  const auto magic = fields.get<Magic>();
  Answer answer{.verdict = fields.get<Verdict>(), .proof = fields.get<Key>()};
  answer.detail = fields.get_text(answer.verdict == Verdict::welcome ? limits::max_metadata_bytes
                                                                     : max_reason_bytes);
  return fields.ok() && magic == answer_magic && answer.verdict <= Verdict::refused &&
                 message.tensors().empty()
             ? std::optional(std::move(answer))
             : std::nullopt;
}

}  // namespace tensorwire::cluster
