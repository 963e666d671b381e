// Making the bitmap form of a matrix.
#pragma once

#include "cuda/general/memory.hpp"
#include "cuda/general/tensor_cores/bitmap.hpp"

namespace spmul::general::device::bitmap {

struct OwnedTiles final : Analysis {
  Buffer data, offsets;
  Tiles view;

  [[nodiscard]] std::size_t bytes() const override { return data.bytes() + offsets.bytes(); }
};

/// Waits for the stream, to take no more memory than the pattern needs. The tiles may be read once the stream is idle.
OwnedTiles pack_to_keep(const Context& context, const Csr& matrix, Unit unit);

/// Does not wait. The tiles may be read by later work on the same stream.
OwnedTiles pack_for_one_product(const Context& context, const Csr& matrix, Unit unit);

}  // namespace spmul::general::device::bitmap
