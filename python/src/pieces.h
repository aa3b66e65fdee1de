#pragma once

#include <vector>

#include "array.h"

// How the arguments of `get` and `put` become pieces. `Piece` is `GetPiece` or `PutPiece`.

namespace tensorwire::python {

/// `offset` is one for each array, or else where the first lies, with the others right behind it.
template <typename Piece>
std::vector<Piece> pieces_of(const std::vector<Array>& arrays, nb::handle offset);

/// Each array is a pool, which lies at the peer as that says. The same blocks of each are moved.
template <typename Piece>
std::vector<Piece> pieces_of(const std::vector<Array>& pools, nb::handle offset, nb::handle blocks,
                             nb::handle block_bytes);

}  // namespace tensorwire::python
