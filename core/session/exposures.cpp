#include "core/session/exposures.h"

#include <algorithm>

#include "platform/error.h"

namespace tensorwire::detail {

void Exposures::open() {
  open_ = true;
  for (auto& [serial, exposure] : exposures_) {
    if (exposure.revoked) {
      // Its token may be in a message that has yet to leave.
      announce(exposure);
      withdraw(exposure);
    } else {
      share(exposure);
    }
  }
}

void Exposures::expose(Request& request) {
  const TokenFields& token = request.rma.token;
  newest_ = token.serial > newest_.serial ? token : newest_;
  Exposure* exposure = nullptr;
  try {
    if (!fault_) {
      Exposure fresh{token, request.pieces.front(), request.rma.writable};
      exposure = &exposures_.try_emplace(token.serial, std::move(fresh)).first->second;
    }
  } catch (const std::bad_alloc&) {
    fault_.raise(out_of_memory());
  }
  if (exposure == nullptr) {
    host_.exposure_ended(nullptr);
  } else if (exposure->memory.region != nullptr) {
    ++exposure->memory.region->pins;
    exposure->memory.region->was_exposed = true;
  }
  request.holds = 1;
  host_.complete(request);
  if (exposure != nullptr && open_) {
    share(*exposure);
  }
}

void Exposures::share(Exposure& exposure) {
  PathMask tried = 0;
  for (PathId id{}; paths_.best_fit(exposure.memory, tried, id) != Fit::unable;
       tried |= mask_of(id)) {
    ByteBuffer offer;
    Transfer& source = exposure.shares.emplace_back(Transfer{exposure.memory});
    source.writable = exposure.writable;
    if (paths_.channel(id)->share(source, offer)) {
      source.channel = id;
      exposure.offers.push_back(std::move(offer));
    } else {
      exposure.shares.pop_back();
    }
  }
  announce(exposure);
}

void Exposures::reshare(Exposure& exposure, PathMask channels) {
  bool changed = false;
  for (std::size_t index = 0; index < exposure.shares.size(); ++index) {
    Transfer& source = exposure.shares[index];
    if ((channels & mask_of(source.channel)) != 0) {
      exposure.offers[index].truncate(0);
      paths_.channel(source.channel)->share(source, exposure.offers[index]);
      changed = true;
    }
  }
  if (changed) {
    announce(exposure);
  }
}

void Exposures::announce(const Exposure& exposure) {
  ByteBuffer body;
  body.put(exposure.token);
  for (std::size_t index = 0; index < exposure.shares.size(); ++index) {
    body.put(exposure.shares[index].channel);
    body.put(static_cast<std::uint8_t>(exposure.offers[index].size()));
    body.append(exposure.offers[index].view());
  }
  output_.control(
      {.type = FrameType::exposed, .flags = exposure.writable ? writable_flag : no_flags},
      body.view());
}

void Exposures::revoke(Request& request) {
  const TokenFields& token = request.rma.token;
  const auto found = exposures_.find(token.serial);
  if (found != exposures_.end() ? found->second.token != token : !token.is_no_later_than(newest_)) {
    request.status = Status(Code::invalid_argument,
                            "revoke was given a token that expose did not give on this pipe");
    return host_.complete(request);
  }
  request.holds = 1;
  revokes_.push(request);
  if (found != exposures_.end() && !fault_ && !std::exchange(found->second.revoked, true) &&
      open_) {
    withdraw(found->second);
  }
  advance();
}

void Exposures::withdraw(Exposure& exposure) {
  // The notice goes first: the peer must have it before anything that a withdrawn offer yields.
  output_.control({.type = FrameType::revoked, .argument = exposure.token.serial});
  ++notices_;
  for (Transfer& source : exposure.shares) {
    paths_.channel(source.channel)->withdraw(source, notices_);
  }
  for (Landing& landing : landings_) {
    if (landing.rma.token.serial == exposure.token.serial && landing.holds != 0) {
      landing.abandoned = true;
      landing.status = Status(Code::revoked, token_was_revoked);
    }
  }
}

bool Exposures::is_quiet(const Exposure& exposure) {
  return std::none_of(exposure.shares.begin(), exposure.shares.end(),
                      [&](const Transfer& source) {
                        return paths_.channel(source.channel)->still_touches(source);
                      }) &&
         std::none_of(landings_.begin(), landings_.end(), [&](const Landing& landing) {
           return landing.rma.token.serial == exposure.token.serial && landing.holds != 0 &&
                  paths_.still_fills(landing);
         });
}

void Exposures::on_released(std::uint64_t serial) {
  const auto found = exposures_.find(serial);
  if (found == exposures_.end() || !found->second.revoked ||
      std::exchange(found->second.released, true)) {
    return fault_.breach("it let go of exposure {}, which was not revoked", serial);
  }
  for (Exposure& exposure = found->second; !exposure.shares.empty() && !fault_;) {
    paths_.release(exposure.shares.back());
    if (!fault_) {
      exposure.shares.pop_back();
    }
  }
  released_.push_back(serial);
}

Request* Exposures::accept_put(const DescriptorData& put, Status& refusal) {
  ByteReader reader(put.metadata);
  const auto token = reader.get<TokenFields>();
  if (!reader.ok() || reader.left() != put.tensors.size() * sizeof(std::uint64_t)) {
    fault_.breach("put {} is malformed", put.id);
    return nullptr;
  }
  const auto found = exposures_.find(token.serial);
  const Exposure* exposure = found != exposures_.end() ? &found->second : nullptr;
  if (exposure != nullptr ? exposure->token != token : !token.is_no_later_than(newest_)) {
    refusal = Status(Code::invalid_argument, token_is_unknown);
  } else if (exposure == nullptr || exposure->revoked) {
    refusal = Status(Code::revoked, token_was_revoked);
  } else if (!exposure->writable) {
    refusal = Status(Code::invalid_argument, token_is_read_only);
  }
  if (!refusal) {
    return nullptr;
  }
  std::vector<Piece> pieces(put.tensors.size(), exposure->memory);
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    const auto offset = reader.get<std::uint64_t>();
    pieces[index].length = put.tensors[index].length;
    if (!token.covers(offset, pieces[index].length)) {
      refusal = error(Code::invalid_argument, "{} bytes at offset {} lie outside the {} exposed",
                      pieces[index].length, offset, token.size);
      return nullptr;
    }
    pieces[index].data += offset;
  }
  Landing& landing = landings_.emplace_back();
  landing.kind = OpKind::read;
  landing.keeper = this;
  landing.rma.token = token;
  landing.pieces = std::move(pieces);
  landing.on_device = exposure->memory.device != Device{};
  landing.wait = landing.on_device ? DeviceWait::due : DeviceWait::none;
  return &landing;
}

bool Exposures::advance() {
  bool worked = landed_ != 0;
  for (; landed_ != 0; --landed_) {
    host_.put_landed(landings_.front());
    landings_.pop_front();
  }
  if (fault_) {
    return false;  // Only `end` can tell when the channels have let go.
  }
  if (const PathMask channels = paths_.take_reshare()) {
    for (auto& [serial, exposure] : exposures_) {
      reshare(exposure, exposure.revoked ? 0 : channels);
    }
    worked = true;
  }
  // An abandoned landing may still name the region.
  std::erase_if(released_, [&](std::uint64_t serial) {
    const bool unused = std::none_of(landings_.begin(), landings_.end(), [&](const Landing& each) {
      return each.rma.token.serial == serial;
    });
    if (unused) {
      erase(serial);
    }
    return unused;
  });
  for (; !revokes_.empty(); worked = true) {
    const auto found = exposures_.find(revokes_.first()->rma.token.serial);
    if (found != exposures_.end() && !is_quiet(found->second)) {
      break;
    }
    host_.complete(*revokes_.pop());
  }
  return worked;
}

void Exposures::expire(ExpiryScan& scan) {
  revokes_.extract([&](Request& revoke) {
    const Code code = scan.judge(revoke);
    if (code != Code::ok) {
      revoke.status =
          expiry_of(fault_, revoke.kind, code,
                    ", so bytes may still land; it goes on, and another call waits for it again");
      host_.complete(revoke);
    }
    return code != Code::ok;
  });
}

void Exposures::erase(std::uint64_t serial) noexcept {
  host_.exposure_ended(exposures_.extract(serial).mapped().memory.region);
}

void Exposures::end() noexcept {
  while (!exposures_.empty()) {
    erase(exposures_.begin()->first);
  }
  released_.clear();
  while (Request* revoke = revokes_.pop()) {
    host_.complete(*revoke);
  }
}

}  // namespace tensorwire::detail
