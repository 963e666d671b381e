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
/// A format that does not store plain values unpacks them into the window too. So its kernels serve every format.
class Window {
 public:
  static constexpr int rows = 32, most_cols = 4096, col_multiple = 64;
  static constexpr int word_values = 8, pair_distance = 8;
  /// From one pair's positions to the next's. A spare cache line serves loads that overrun, and keeps the pairs in
  /// different cache sets.
  static constexpr int pair_bytes = 4 * (most_cols / 2 / word_values) + 64;

  static int most_cols_of(const PackedView& weight) {
    return visit_format(weight, [](const auto& format) { return deepest(format); });
  }

  /// `depth` is a multiple of col_multiple, and at most most_cols_of(weight).
  Window(const PackedView& weight, const Tile& tile, int depth) : weight_(weight), tile_(tile), depth_(depth) {}

  /// `feature` counts from the tile's first, in whole windows.
  [[gnu::noinline]] void move_to(int feature, std::int64_t col) {
    kept_ = round_up(cols_from(col), group_size_of(weight_.pattern)) / 2;
    prefetched_blocks_ = 0;
    visit_format(weight_, [&](const auto& format) { load(format, feature, col); });
  }

  /// Asks the cache for the next of `parts` equal parts of the next window's metadata. It lies in short runs, a page or
  /// more apart, which no hardware prefetcher follows.
  [[gnu::noinline]] void prefetch_next_positions(int parts) {
    const int end = std::min(next_.blocks, prefetched_blocks_ + ceil_div(next_.blocks, parts));
    for (; prefetched_blocks_ < end; ++prefetched_blocks_) {
      const std::uint32_t* block = next_.words + prefetched_blocks_ * block_stride_;
      for (const std::uint32_t* run : {block, block + second_run_}) {
        // A run of 32 words may touch three cache lines.
        for (const int word : {0, 16, 31}) __builtin_prefetch(run + word, 0, 2);
      }
    }
  }

  [[nodiscard]] int cols_from(std::int64_t col) const {
    return static_cast<int>(std::min<std::int64_t>(depth_, weight_.cols - col));
  }
  [[nodiscard]] int rows_inside() const { return here_.rows; }
  [[nodiscard]] int kept() const { return kept_; }  ///< How many values each row has.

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
  static constexpr int most_unpacked_cols = 256;  // All that the wide kernel takes, and the stack has little to spare.

  struct Place {
    const std::byte* values = nullptr;
    const std::uint32_t* words = nullptr;
    int rows = 0, blocks = 0;
  };

  // Each format's file defines its load.
  static int deepest(const TwoFour& /*weight*/) { return most_cols; }
  void load(const TwoFour& weight, int feature, std::int64_t col);
  static int deepest(const Quantized& /*weight*/) { return most_unpacked_cols; }
  void load(const Quantized& weight, int feature, std::int64_t col);

  /// The widest vector of values may reach four words beyond those that were filled.
  void pad_positions(int filled) {
    for (auto& words : positions_) std::fill_n(words + filled, 4, padding_word);
  }

  alignas(64) std::uint32_t positions_[rows / 2][pair_bytes / 4];
  alignas(64) std::uint16_t unpacked_[rows][most_unpacked_cols / 2 + 32];  ///< With a spare line too.
  const PackedView& weight_;
  const Tile& tile_;
  int depth_, kept_ = 0, prefetched_blocks_ = 0, second_run_ = 0;
  std::int64_t row_bytes_ = 0, block_stride_ = 0;
  Place here_, next_;
};

}  // namespace spmul::cpu
