#pragma once

#include <span>

#include "core/path/request.h"

namespace tensorwire::detail {

/// Checks a caller's pieces against the token, and fills in a get or a put. Empty pieces are left
/// out, and those that are adjacent at both ends are merged. Any thread may call it.
Status encode_pieces(const ExposureToken& token, std::span<const GetPiece> pieces, Request& get);
Status encode_pieces(const ExposureToken& token, std::span<const PutPiece> pieces, Request& put);

}  // namespace tensorwire::detail
