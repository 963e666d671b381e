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
//
// That takes as long for a zero as for a value. So a very sparse matrix has a bit for each pair of neighbours in a row,
// which fill one of wgmma's registers. A pair is stored whole if either element is. Pairs run by warp, lane and
// register, and a lane just loads its next one for each bit. Few lanes load at once, so few meet in a bank.
#pragma once

#include <algorithm>

#include "core/general/csr.hpp"

namespace spmul::general::device::bitmap {

inline constexpr int strip_rows = 128, slice_cols = 64;
inline constexpr int warp_rows = 16, step_cols = 8, team_lanes = 8, lane_elements = 4;
inline constexpr int warps = strip_rows / warp_rows, steps = slice_cols / step_cols, teams = 32 / team_lanes;
inline constexpr int value_bytes = 2;

/// What a bit stands for.
enum class Unit : std::uint8_t { element, pair };

struct alignas(16) ElementHeader {
  std::uint32_t bits[warps][teams][steps];
  /// How many values lie between a team's first in a step and its first in the step before, or the warp's first.
  std::uint8_t advances[warps][teams][steps];
  std::uint16_t starts[warps];  ///< Where each warp's values begin, in bytes from the tile's start.
};

/// Bit 2 * step is for a lane's upper row, and the next for its lower. Its pairs begin `start` bytes into the tile.
struct alignas(4) LanePairs {
  std::uint16_t bits, start;
};
using PairHeader = LanePairs[warps][32];

SPMUL_HOST_DEVICE constexpr int unit_bytes(Unit unit) { return unit == Unit::pair ? 2 * value_bytes : value_bytes; }

SPMUL_HOST_DEVICE constexpr int tile_bytes(Unit unit, int stored) {
  return static_cast<int>(unit == Unit::pair ? sizeof(PairHeader) : sizeof(ElementHeader)) +
         round_up(stored * unit_bytes(unit), 16);
}

inline constexpr int full_tile_bytes = tile_bytes(Unit::element, strip_rows* slice_cols);
static_assert(tile_bytes(Unit::pair, strip_rows* slice_cols / 2) <= full_tile_bytes);

SPMUL_HOST_DEVICE std::int64_t count_strips(const Csr& matrix) { return ceil_div(matrix.rows, strip_rows); }
SPMUL_HOST_DEVICE std::int64_t count_slices(const Csr& matrix) { return ceil_div(matrix.cols, slice_cols); }

SPMUL_HOST_DEVICE std::int64_t count_tiles(const Csr& matrix) { return count_strips(matrix) * count_slices(matrix); }

/// The share of the tiles' elements that are stored.
inline double density_of(const Csr& matrix) {
  return static_cast<double>(matrix.entries) / std::max(static_cast<double>(count_tiles(matrix)), 1.0) /
         (strip_rows * slice_cols);
}

/// Pairs take up to twice the bytes. Beyond this density, reading those costs more than their quick decoding saves.
inline Unit unit_for(const Csr& matrix) { return density_of(matrix) < 0.22 ? Unit::pair : Unit::element; }

/// No pattern with this shape and this many entries needs more.
inline std::int64_t most_bytes(const Csr& matrix, Unit unit) {
  return count_tiles(matrix) * tile_bytes(unit, 1) + matrix.entries * unit_bytes(unit);
}

struct Tiles {
  Unit unit = Unit::element;
  const std::byte* data = nullptr;
  const std::int64_t* offsets = nullptr;  ///< In bytes, with one more for the end.
  int largest_bytes = full_tile_bytes;
  bool are_complete = false;  ///< Otherwise the kernel before this one in the stream may still be writing them.
};

}  // namespace spmul::general::device::bitmap
