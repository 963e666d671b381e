// A block's share of a product with a dense matrix.
#pragma once

#include "cuda/general/launch.cuh"
#include "cuda/general/tiling.hpp"

namespace spmul::general::device {

struct TiledProduct {
  Csr a;
  View b;
  Scaling scaling;
  const Cut* cuts;
  std::int64_t tiles;
  void* parts;  ///< Sums for split rows, as [tile][Part][column].

  /// The row that a tile finishes for earlier ones, and the row that it leaves to later ones.
  enum Part { head, tail, parts_per_tile };

  template <class Sum>
  __device__ Sum& part(std::int64_t tile, Part which, std::int64_t col) const {
    return static_cast<Sum*>(parts)[(tile * parts_per_tile + which) * scaling.out.cols + col];
  }
};

/// Any strides. Each column of b takes its own pass over a.
void multiply_columns(const Context& context, const TiledProduct& product);

/// The elements of a row that one thread loads at once. More than 8 would cost too many registers for their sums.
constexpr int pack_elements(int element_bytes) { return std::min(8, 16 / element_bytes); }

/// The rows of b must be contiguous, aligned to a pack, and readable up to the end of their last pack.
void multiply_packed_rows(const Context& context, const TiledProduct& product);

/// A segment is as much of a row as lies in the tile.
class Tile {
 public:
  /// Segment s is the tile's entries from bounds[s] to bounds[s + 1].
  using Bounds = std::uint16_t[longest_spacing + 2];

  __device__ explicit Tile(const TiledProduct& product)
      : product_(product), begin_(product.cuts[blockIdx.x]), end_(product.cuts[blockIdx.x + 1]) {}

  __device__ int entries() const { return static_cast<int>(end_.position - begin_.position); }
  __device__ int segments() const { return end_.row - begin_.row + end_.splits_row; }
  __device__ std::int64_t row(int segment) const { return begin_.row + segment; }
  __device__ const std::int32_t* columns() const { return product_.a.columns + begin_.position; }

  template <class T>
  __device__ const T* values() const {
    return product_.a.values_as<T>() + begin_.position;
  }

  __device__ void stage(Bounds& bounds) const {
    for (int s = threadIdx.x; s <= segments(); s += tile_threads) {
      const std::int64_t start = load_once(product_.a.offsets + row(s)) - begin_.position;
      bounds[s] = start < 0 ? 0 : start > entries() ? entries() : start;
    }
  }

  /// How many threads can share each segment and still cover all of them at once: a power of two, up to a warp.
  __device__ int threads_per_segment() const {
    return max(1, min(warp_size, tile_threads >> ceil_log2(max(1, segments()))));
  }

  __device__ bool is_whole_row(int segment) const {
    return row(segment) != end_.row && (segment > 0 || !begin_.splits_row);
  }

  template <class T>
  __device__ void store(int segment, std::int64_t col, SumOf<T> sum) const {
    if (is_whole_row(segment)) return product_.scaling.store<T>(row(segment), col, sum);
    product_.part<SumOf<T>>(blockIdx.x, row(segment) == end_.row ? TiledProduct::tail : TiledProduct::head, col) = sum;
  }

 private:
  const TiledProduct& product_;
  Cut begin_, end_;
};

}  // namespace spmul::general::device
