// The form in which tensor cores take a 16-bit matrix of any pattern: a bit for each element, and the stored values.
//
// A strip is 128 rows and a slice is 64 columns. Each tile, where they cross, is one run of bytes that one copy
// fetches: a header, then the values in the order in which lanes want them. A strip's tiles follow one another.
//
// A warp decodes 16 rows of a tile, in steps of 8 columns. In a step, a lane owns the four elements that wgmma wants
// from it. Eight lanes form a team, whose 32 bits are one word:
//
//                 columns 0 1   2 3   4 5   6 7
//     row 0         lane  0     1     2     3   \  team 0        Elements 0 and 1 of a lane are in these rows,
//         1               4     5     6     7   /                and elements 2 and 3 are eight rows down.
//         2               8     9    10    11   \  team 1
//                              ...                               Bit 8 * element + lane % 8 says if one is stored.
//
// Values run by warp, step, lane and element. So a step's loads fall in neighbouring banks, and a lane finds its own
// by counting bits in its team's word, with no word from another lane.
#pragma once

#include "core/general/csr.hpp"

namespace spmul::general::device::bitmap {

inline constexpr int strip_rows = 128, slice_cols = 64;
inline constexpr int warp_rows = 16, step_cols = 8, team_lanes = 8, lane_elements = 4;
inline constexpr int warps = strip_rows / warp_rows, steps = slice_cols / step_cols, teams = 32 / team_lanes;
inline constexpr int value_bytes = 2;

struct alignas(16) Header {
  std::uint32_t bits[warps][teams][steps];
  /// How many values lie between a team's first in a step and its first in the step before, or the warp's first.
  std::uint8_t advances[warps][teams][steps];
  std::uint16_t starts[warps];  ///< Where each warp's values begin, in bytes from the tile's start.
};

SPMUL_HOST_DEVICE constexpr int tile_bytes(int entries) {
  return static_cast<int>(sizeof(Header) + round_up(entries * value_bytes, alignof(Header)));
}

inline constexpr int full_tile_bytes = tile_bytes(strip_rows * slice_cols);

SPMUL_HOST_DEVICE std::int64_t count_strips(const Csr& matrix) { return ceil_div(matrix.rows, strip_rows); }
SPMUL_HOST_DEVICE std::int64_t count_slices(const Csr& matrix) { return ceil_div(matrix.cols, slice_cols); }

/// No pattern with this shape and this many entries needs more.
inline std::int64_t most_bytes(const Csr& matrix) {
  return count_strips(matrix) * count_slices(matrix) * tile_bytes(1) + matrix.entries * value_bytes;
}

struct Tiles {
  const std::byte* data = nullptr;
  const std::int64_t* offsets = nullptr;  ///< In bytes, with one more for the end.
  int largest_bytes = full_tile_bytes;
  bool are_complete = false;  ///< Otherwise the kernel before this one in the stream may still be writing them.
};

}  // namespace spmul::general::device::bitmap
