#pragma once

#include <span>

#include "core/session/operation.h"
#include "tensorwire/region.h"

namespace tensorwire::detail {

/// The memory that `expose` is asked to open.
Result<Piece> find_exposed(const Region& region, const ExposeOptions& options);

/// Checks a caller's pieces against the token, and fills in a get or a put. Empty pieces are left
/// out, and those that are adjacent at both ends are merged. Any thread may call it.
Status encode_pieces(const ExposureToken& token, std::span<const GetPiece> pieces, OneSided& get);
Status encode_pieces(const ExposureToken& token, std::span<const PutPiece> pieces, OneSided& put);

}  // namespace tensorwire::detail
