// A dense weight is copied to the stack a region at a time, so that the group kernels see no strides or ragged edges.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/parallel.hpp"
#include "cpu/structured/backend.hpp"

namespace spmul::cpu {

/// 32 rows share cache lines of metadata, and 32 KiB of them fit the first-level cache.
inline constexpr int region_rows = 32, region_bytes = 1024;

struct Region {
  std::int64_t batch, row, col;
  int rows, cols;  ///< How many lie inside the weight.

  [[nodiscard]] int groups(Pattern pattern) const { return ceil_div(cols, group_size_of(pattern)); }
};

/// Visits the regions of a weight's first `rows` rows, which may reach into the metadata's padding.
template <class Visit>
void for_each_region(const View& weight, std::int64_t rows, const Visit& visit) {
  constexpr int regions_a_task = 8;  // Enough work to pay for waking a thread.
  const int region_cols = region_bytes / size_of(weight.type);
  const std::int64_t across = ceil_div(weight.cols, region_cols), down = ceil_div(rows, region_rows);
  const std::int64_t regions = weight.batches * down * across;
  for_each_range(regions, task_work / regions_a_task, [&](Range range) {
    for (std::int64_t i = range.begin; i < range.end; ++i) {
      const std::int64_t row = i / across % down * region_rows, col = i % across * region_cols;
      visit(Region{i / across / down, row, col,
                   static_cast<int>(std::clamp<std::int64_t>(weight.rows - row, 0, region_rows)),
                   static_cast<int>(std::min<std::int64_t>(weight.cols - col, region_cols))});
    }
  });
}

/// A region's elements, row-major, with zeros up to the multiple of 4 x 64 that prune_tile may read.
class RegionCopy {
 public:
  /// A cache line more than a row, so that a column does not fall into a few cache sets.
  static constexpr int stride = region_bytes + 64;

  std::byte* operator[](int row) { return bytes_[row]; }

  void read(const View& weight, const Region& region) {
    for_each_run(weight, region, [](std::byte* own, std::byte* far, auto bytes) { std::memcpy(own, far, bytes); });
    const std::size_t size = size_of(weight.type), filled = region.cols * size,
                      whole = round_up(region.cols, 64) * size;
    for (int r = 0; r < round_up(region.rows, 4); ++r) {
      std::fill(bytes_[r] + (r < region.rows ? filled : 0), bytes_[r] + whole, std::byte{0});
    }
  }

  void write(const View& weight, const Region& region) {
    for_each_run(weight, region, [](std::byte* own, std::byte* far, auto bytes) { std::memcpy(far, own, bytes); });
  }

 private:
  template <class Move>
  void for_each_run(const View& weight, const Region& region, Move move) {
    const std::int64_t size = size_of(weight.type);
    const std::int64_t down = weight.row_stride * size, across = weight.col_stride * size;
    std::byte* corner = weight.address(region.batch, region.row, region.col);
    const auto by_element = [=, this]<int Size>(std::integral_constant<int, Size> bytes) {
      // Columns outermost suit a transposed weight, and cost other strides little.
      for (std::int64_t c = 0; c < region.cols; ++c) {
        for (int r = 0; r < region.rows; ++r) move(bytes_[r] + c * Size, corner + r * down + c * across, bytes);
      }
    };
    if (weight.has_contiguous_rows()) {
      for (int r = 0; r < region.rows; ++r) move(bytes_[r], corner + r * down, region.cols * size);
    } else if (size == 1) {
      by_element(std::integral_constant<int, 1>{});
    } else if (size == 2) {
      by_element(std::integral_constant<int, 2>{});
    } else {
      by_element(std::integral_constant<int, 4>{});
    }
  }

  alignas(64) std::byte bytes_[region_rows][stride];
};

}  // namespace spmul::cpu
