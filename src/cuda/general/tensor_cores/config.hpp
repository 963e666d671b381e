// The ways in which the kernel can run, and the shared memory that each takes.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/general/tensor_cores/bitmap.hpp"

namespace spmul::general::device::bitmap {

/// The kernel is compiled for each. A token is a column of the dense factor.
inline constexpr std::array tile_tokens{16, 32, 64, 128, 256};

/// The blocks whose registers a multiprocessor can hold.
SPMUL_HOST_DEVICE constexpr int resident_blocks(int tokens) { return tokens <= 64 ? 2 : 1; }

/// The depth of the pipeline. Each stage holds a slice of both factors. More only delay the first.
inline constexpr int stages = 4;
/// The barriers come first, and the swizzle wants the stages at a multiple of this.
inline constexpr int barrier_bytes = 1024;
/// Lanes load values that they then drop, up to two beyond a tile's end.
inline constexpr int overread_bytes = 16;
/// The floats between lines of staged sums, which put a warp's stores in different banks.
inline constexpr int line_padding = 4;

SPMUL_HOST_DEVICE constexpr int dense_stage_bytes(int tokens) { return tokens * slice_cols * value_bytes; }

struct Config {
  int tokens = 0;  ///< In a block's tile of the result, whose rows are a strip.
  int split = 1;   ///< Split-k: how many blocks of a cluster share that tile.

  /// The sums are staged where the pipeline was.
  [[nodiscard]] constexpr int shared_bytes(int largest_tile_bytes) const {
    const int pipeline = stages * (dense_stage_bytes(tokens) + largest_tile_bytes + overread_bytes);
    const int sums = (strip_rows + line_padding) * (tokens + line_padding) * static_cast<int>(sizeof(float));
    return barrier_bytes + std::max(pipeline, sums);
  }
};

}  // namespace spmul::general::device::bitmap
