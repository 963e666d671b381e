// How a product with a dense matrix is divided among blocks.
//
// The work is a path that takes one step for each entry and one for the end of each row. It is cut at equal distances,
// so neither long rows nor empty ones can unbalance it. A cut in a short row then moves back to that row's start, so
// only long rows are split, and most matrices need no second kernel to add up the parts.
//
//   rows   |..|....|||.|..........................|...|..|
//   cuts   ^       ^       ^       ^       ^      ^      ^
#pragma once

#include <algorithm>

#include "cuda/general/search.hpp"

namespace spmul::general::device {

inline constexpr int tile_threads = 256;
/// The entries of complex128 that 48 KiB of shared memory can stage.
inline constexpr int most_tile_entries = 2048;
inline constexpr int longest_spacing = most_tile_entries - 256;
/// The blocks that a multiprocessor is to run at once.
inline constexpr int resident_tiles = 4;

struct alignas(16) Cut {
  std::int64_t position;
  std::int32_t row;
  bool splits_row;
};

/// A small matrix is bound by latency, so it is spread over the whole card.
inline int cut_spacing(const Csr& matrix, int multiprocessors) {
  constexpr int shortest_spacing = 128;
  const std::int64_t even = ceil_div(matrix.entries + matrix.rows, multiprocessors * resident_tiles);
  return static_cast<int>(std::clamp<std::int64_t>(even, shortest_spacing, longest_spacing));
}

SPMUL_HOST_DEVICE std::int64_t count_tiles(const Csr& matrix, int spacing) {
  return ceil_div(matrix.entries + matrix.rows, spacing);
}

SPMUL_HOST_DEVICE std::int64_t steps_before(const Csr& matrix, std::int64_t row) { return matrix.offsets[row] + row; }

/// Tile t lies between cuts t and t + 1.
SPMUL_HOST_DEVICE Cut find_cut(const Csr& matrix, int spacing, std::int64_t index) {
  const std::int64_t steps = index * spacing;
  const auto has_begun = [&](std::int64_t row) { return steps_before(matrix, row) <= steps; };
  const auto row = static_cast<std::int32_t>(first_failing<std::int64_t>(1, matrix.rows + 1, has_begun) - 1);
  if (row == matrix.rows || matrix.length(row) <= most_tile_entries - spacing) return {matrix.offsets[row], row, false};
  return {steps - row, row, steps - row > matrix.offsets[row]};
}

/// Whether a row that an earlier tile began ends in this one, which starts at `cut`.
SPMUL_HOST_DEVICE bool finishes_split_row(const Csr& matrix, int spacing, std::int64_t tile, Cut cut) {
  return cut.splits_row && steps_before(matrix, cut.row + 1) <= (tile + 1) * spacing;
}

}  // namespace spmul::general::device
