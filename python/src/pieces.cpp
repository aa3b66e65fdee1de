#include "pieces.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "borrow.h"
#include "tensorwire/exposure.h"
#include "tensorwire/limits.h"

namespace tensorwire::python {
namespace {

using Numbers = std::vector<std::int64_t>;

std::vector<std::uint64_t> offsets_of(const std::vector<Array>& arrays, nb::handle offset) {
  std::vector<std::uint64_t> offsets;
  if (std::uint64_t next = 0; nb::try_cast(offset, next)) {
    for (const Array& array : arrays) {
      offsets.push_back(next);
      next += std::min<std::uint64_t>(array.nbytes, UINT64_MAX - next);
    }
  } else if (!nb::try_cast(offset, offsets) || offsets.size() != arrays.size()) {
    refuse("`offset` must be a count of bytes, or a sequence with one for each tensor");
  }
  return offsets;
}

template <typename Integer>
Numbers widen(const Array& array) {
  std::vector<Integer> numbers(array.nbytes / sizeof(Integer));
  std::copy_n(array.data, array.nbytes, reinterpret_cast<std::byte*>(numbers.data()));
  return {numbers.begin(), numbers.end()};
}

Numbers block_numbers(nb::handle given) {
  const char* const wanted =
      "block numbers must be integers on the host: a list, or an array of 32 or 64 bits";
  if (PyObject_CheckBuffer(given.ptr()) == 0 && !nb::hasattr(given, "__dlpack__")) {
    Numbers numbers;
    if (!nb::try_cast(given, numbers)) {
      refuse(wanted);
    }
    return numbers;
  }
  const Array array = borrow(given, Use::send);
  const DType type = array.dtype;
  if (array.device != Device{} || (array.nbytes != 0 && (type.code > dtypes::uint8.code ||
                                                         type.bits < 32 || type.lanes != 1))) {
    refuse(wanted);
  }
  return type.bits == 64         ? widen<std::int64_t>(array)
         : type == dtypes::int32 ? widen<std::int32_t>(array)
                                 : widen<std::uint32_t>(array);
}

}  // namespace

template <typename Piece>
std::vector<Piece> pieces_of(const std::vector<Array>& arrays, nb::handle offset) {
  const std::vector<std::uint64_t> offsets = offsets_of(arrays, offset);
  std::vector<Piece> pieces;
  pieces.reserve(arrays.size());
  for (const Array& array : arrays) {
    pieces.push_back(
        {offsets[pieces.size()], array.data, array.nbytes, array.device, array.stream});
  }
  return pieces;
}

template <typename Piece>
std::vector<Piece> pieces_of(const std::vector<Array>& pools, nb::handle offset, nb::handle blocks,
                             nb::handle block_bytes) {
  if (block_bytes.is_none() || PySequence_Check(blocks.ptr()) == 0 || nb::len(blocks) != 2) {
    refuse("a paged transfer needs both `blocks=(remote_ids, local_ids)` and `block_bytes`");
  }
  if (pools.size() > 1 && PySequence_Check(offset.ptr()) == 0) {
    refuse(
        "with several pools, `offset` must say where each begins at the peer, whose pools may have "
        "another size");
  }
  const std::size_t size = count_of_bytes("block_bytes", block_bytes);
  const Numbers remote = block_numbers(nb::object(blocks[0]));
  const Numbers local = block_numbers(nb::object(blocks[1]));
  if (size == 0 || remote.size() != local.size()) {
    refuse(size == 0 ? "`block_bytes` is 0"
                     : "`blocks` has " + std::to_string(remote.size()) + " remote numbers, but " +
                           std::to_string(local.size()) + " local ones");
  }
  const std::vector<std::uint64_t> offsets = offsets_of(pools, offset);
  std::vector<Piece> pieces;
  pieces.reserve(std::min(pools.size() * local.size(), limits::max_pieces));
  for (std::size_t index = 0; index < pools.size(); ++index) {
    const Array& pool = pools[index];
    const auto capacity = static_cast<std::int64_t>(pool.nbytes / size);
    // Past the limit, the library has only to refuse them.
    for (std::size_t place = 0; place < local.size() && pieces.size() <= limits::max_pieces;
         ++place) {
      std::uint64_t there = 0;
      if (local[place] < 0 || local[place] >= capacity) {
        refuse("there is no local block " + std::to_string(local[place]) + " in a pool of " +
               std::to_string(capacity));
      }
      if (__builtin_mul_overflow(remote[place], size, &there) ||
          __builtin_add_overflow(there, offsets[index], &there)) {
        refuse("there is no remote block " + std::to_string(remote[place]));
      }
      if (place != 0 && local[place] - 1 == local[place - 1] &&
          remote[place] - 1 == remote[place - 1]) {
        pieces.back().length += size;
      } else {
        pieces.push_back({there, pool.data + local[place] * size, size, pool.device, pool.stream});
      }
    }
  }
  return pieces;
}

template std::vector<GetPiece> pieces_of(const std::vector<Array>&, nb::handle);
template std::vector<PutPiece> pieces_of(const std::vector<Array>&, nb::handle);
template std::vector<GetPiece> pieces_of(const std::vector<Array>&, nb::handle, nb::handle,
                                         nb::handle);
template std::vector<PutPiece> pieces_of(const std::vector<Array>&, nb::handle, nb::handle,
                                         nb::handle);

}  // namespace tensorwire::python
