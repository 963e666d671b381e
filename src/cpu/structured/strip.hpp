// How the CPU's kernels walk a packed weight.
#pragma once

#include <algorithm>

#include "cpu/structured/kernels.hpp"

namespace spmul::cpu {

/// A window on a tile's part of the weight: the 32 rows that share cache lines of metadata, and `depth` columns. It
/// expects to move down the tile, and then on to the next columns.
///
/// The packed metadata is ordered for the GPU's threads and differs by type, so the window holds a copy in one order of
/// its own, where 1:2 is a case of 2:4. A word has two bits for each of 8 kept values of a row, and then those of the
/// row 8 below. Such rows are a pair.
///
/// Of a quantized weight it holds the kept values too, in the weight's type. So every kernel multiplies by those.
class Strip {
 public:
  static constexpr int rows = 32, most_cols = 4096, col_multiple = 64;
  static constexpr int word_values = 8, pair_distance = 8;

  static int most_cols_of(const PackedView& weight) { return weight.is_quantized() ? most_unpacked_cols : most_cols; }

  /// `depth` is a multiple of col_multiple, and at most most_cols_of(weight).
  Strip(const PackedView& weight, const Tile& tile, int depth);

  /// `feature` counts from the tile's first, in whole strips.
  void move_to(int feature, std::int64_t col);

  /// Asks the cache for the next of `parts` equal parts of the next window's metadata. It lies in short runs, a page or
  /// more apart, which no hardware prefetcher follows.
  void prefetch_next_positions(int parts);

  [[nodiscard]] int cols_from(std::int64_t col) const {
    return static_cast<int>(std::min<std::int64_t>(depth_, weight_.cols - col));
  }
  [[nodiscard]] int rows_inside() const { return here_.rows; }
  [[nodiscard]] int kept() const { return kept_; }  ///< In each row.

  /// Rows past the weight's end repeat its last. Those from 32 up are the next window's, for prefetching.
  [[nodiscard]] const std::byte* values(int row) const {
    const Place& place = row < rows ? here_ : next_;
    return place.values + std::min(row & (rows - 1), place.rows - 1) * row_bytes_;
  }

  /// The words of a row's pair. Eight may be loaded from any of them.
  [[nodiscard]] const std::uint32_t* positions(unsigned row) const {
    return positions_[row / (2 * pair_distance) * pair_distance + row % pair_distance];
  }
  static constexpr unsigned first_bit(unsigned row) { return row / pair_distance % 2 * 2 * word_values; }

 private:
  static constexpr int most_unpacked_cols = 1024;

  struct Place {
    const std::byte* values = nullptr;
    const std::uint32_t* words = nullptr;
    int rows = 0, blocks = 0;
  };

  [[nodiscard]] Place place_of(int feature, std::int64_t col) const;
  void copy_positions();
  void unpack_records(int feature, std::int64_t col);

  /// The spare cache line also keeps the pairs in different cache sets.
  alignas(64) std::uint32_t positions_[rows / 2][most_cols / 2 / word_values + 16];
  alignas(64) std::uint16_t unpacked_[rows][most_unpacked_cols / 2 + 32];
  const PackedView& weight_;
  const Tile& tile_;
  int depth_, block_cols_, kept_ = 0, prefetched_blocks_ = 0;
  std::int64_t row_bytes_, block_stride_;
  Place here_, next_;
};

}  // namespace spmul::cpu
