// A block's share of a product with a dense matrix.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "core/general/backend.hpp"
#include "cuda/general/launch.cuh"
#include "cuda/general/tiling.hpp"

namespace spmul::general::device {

struct Tiling final : Analysis {
  int spacing = 0;
  std::int64_t tiles = 0;
  int split_rows = 0;
  Buffer cuts, low_offsets;
  Buffer finishers;  ///< For each split row, the tile in which it ends.

  [[nodiscard]] std::size_t bytes() const override { return cuts.bytes() + low_offsets.bytes() + finishers.bytes(); }
};

struct TiledProduct {
  Csr a;
  View b;
  Scaling scaling;
  const Cut* cuts;
  const std::uint16_t* low_offsets;  ///< The low bits of a's offsets, which are all that a tile needs.
  std::int64_t tiles;
  void* parts;  ///< Sums for split rows, as [tile][Part][column].
  Algebra algebra;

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

template <class T>
inline constexpr int pack_size = pack_elements(sizeof(T));

template <class T>
struct alignas(pack_size<T> * sizeof(T)) Pack {
  T elements[pack_size<T>];
};

/// Whether each row is whole packs, contiguous and aligned.
inline bool is_in_packs(const View& view) {
  const int size = size_of(view.type), pack = pack_elements(size);
  return view.has_aligned_rows(pack * size) && view.cols % pack == 0;
}

/// The rows of b must be contiguous, aligned to a pack, and readable up to the end of their last pack.
void multiply_packed_rows(const Context& context, const TiledProduct& product);

/// Stops the compiler from folding the arithmetic behind an address into each access, where it costs five instructions.
template <class T>
__device__ const T* settled(const T* address) {
  asm("" : "+l"(address));
  return address;
}

/// One column of a dense matrix, read by the columns of a sparse one.
class DenseColumn {
 public:
  template <class T>
  __device__ DenseColumn(const T* first, std::int64_t stride)
      : first_(settled(reinterpret_cast<const char*>(first))), stride_bytes_(stride * std::int64_t{sizeof(T)}) {}

  /// T may span several columns.
  template <class T>
  __device__ T load(std::uint32_t row) const {
    const auto* words = reinterpret_cast<const Word<alignof(T)>*>(first_ + row * stride_bytes_);
    if constexpr (is_complex_value<T>) {
      return {bit_cast<decltype(T::real)>(__ldg(words)), bit_cast<decltype(T::real)>(__ldg(words + 1))};
    } else {
      return bit_cast<T>(__ldg(words));
    }
  }

 private:
  const char* first_;
  std::int64_t stride_bytes_;
};

/// A segment is as much of a row as lies in the tile.
class Tile {
 public:
  /// Offsets are staged 16 bytes to a thread, so that one load brings them all.
  static constexpr int offsets_per_thread = sizeof(uint4) / sizeof(std::uint16_t);
  using Offsets = uint4[longest_spacing / offsets_per_thread + 2];
  static_assert(sizeof(Offsets) <= tile_threads * sizeof(uint4));

  struct Span {
    int begin, end;
  };

  __device__ explicit Tile(const TiledProduct& product)
      : product_(product), begin_(load_cut(product.cuts + blockIdx.x)), end_(load_cut(product.cuts + blockIdx.x + 1)) {}

  __device__ int entries() const { return static_cast<int>(end_.position - begin_.position); }
  __device__ std::int64_t first_position() const { return begin_.position; }
  __device__ int segments() const { return end_.row - begin_.row + end_.splits_row; }
  __device__ int row(int segment) const { return begin_.row + segment; }
  __device__ const std::int32_t* columns() const { return settled(product_.a.columns + begin_.position); }

  template <class T>
  __device__ const T* values() const {
    return settled(product_.a.values_as<T>() + begin_.position);
  }

  /// The copy passes no register, so nothing waits for it before finish_staging.
  __device__ void start_staging(Offsets& offsets) const {
    const auto* first = reinterpret_cast<const uint4*>(product_.low_offsets + begin_.row - skipped_offsets());
    if (static_cast<int>(threadIdx.x) * offsets_per_thread <= skipped_offsets() + segments()) {
      __pipeline_memcpy_async(&offsets[threadIdx.x], first + threadIdx.x, sizeof(uint4));
    }
    __pipeline_commit();
  }

  __device__ static void finish_staging() {
    __pipeline_wait_prior(0);
    __syncthreads();
  }

  /// A segment's entries, counted from the tile's first.
  __device__ Span span(const Offsets& offsets, int segment) const {
    const std::uint16_t* low = reinterpret_cast<const std::uint16_t*>(offsets) + skipped_offsets() + segment;
    const auto origin = static_cast<int>(begin_.position & 0xffff);
    return {segment == 0 ? 0 : (low[0] - origin) & 0xffff,
            segment == segments() - 1 ? entries() : (low[1] - origin) & 0xffff};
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
  __device__ static Cut load_cut(const Cut* cut) { return bit_cast<Cut>(__ldg(reinterpret_cast<const uint4*>(cut))); }
  __device__ int skipped_offsets() const { return begin_.row & (offsets_per_thread - 1); }

  const TiledProduct& product_;
  Cut begin_, end_;
};

}  // namespace spmul::general::device
