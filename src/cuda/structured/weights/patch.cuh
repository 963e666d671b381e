// A walk over a weight in which each thread holds 8 x 8 elements in registers. All its loads are in flight at once, it
// works out one address for 64 elements, and it can transpose them alone.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/structured/weights/operations.hpp"

namespace spmul::cuda {

inline constexpr int patch_size = 8;

struct Corner {
  unsigned batch, row, col;

  [[nodiscard]] __device__ __forceinline__ Corner transposed() const { return {batch, col, row}; }
};

/// A block takes a square tile whose side is the height of a block of metadata. A warp takes 4 x 8 patches, so it
/// writes whole sectors of a packed weight and of its transpose.
struct PatchGrid {
  static constexpr int tile_size = metadata::block_rows, threads = tile_size / patch_size * tile_size / patch_size;

  unsigned batches, down, across;

  template <class AnyView>
  static PatchGrid of(const AnyView& weight) {
    return {static_cast<unsigned>(weight.batches), static_cast<unsigned>(ceil_div(weight.rows, tile_size)),
            static_cast<unsigned>(ceil_div(weight.cols, tile_size))};
  }

  /// Of this thread's patch, which may lie outside the weight.
  [[nodiscard]] __device__ __forceinline__ Corner corner() const {
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, band = blockIdx.x / across;
    return {band / down, band % down * tile_size + (warp / 2 * 4 + lane / 8) * patch_size,
            blockIdx.x % across * tile_size + (warp % 2 * 8 + lane % 8) * patch_size};
  }

  /// The kernel's first argument is the grid.
  template <class... Parameters, class... Arguments>
  void launch(Queue queue, void (*kernel)(PatchGrid, Parameters...), const Arguments&... arguments) const {
    launch_kernel(queue, kernel, batches * down * across, threads, *this, arguments...);
  }
};

/// Neighbouring elements, as words: the compiler would give each narrow element of an array a register of its own.
template <int Bytes, int Count = patch_size>
struct alignas(std::min(Bytes* Count, 16)) Line {
  using Bits =
      std::conditional_t<Bytes == 1, std::uint8_t, std::conditional_t<Bytes == 2, std::uint16_t, std::uint32_t>>;

  std::uint32_t words[Bytes * Count / 4];

  __device__ __forceinline__ Bits operator[](int i) const { return words[i * Bytes / 4] >> i * Bytes % 4 * 8; }

  /// The element must have been zero.
  __device__ __forceinline__ void set(int i, Bits bits) {
    words[i * Bytes / 4] |= std::uint32_t{bits} << i * Bytes % 4 * 8;
  }
};

template <int Bytes>
struct Patch {
  using Bits = typename Line<Bytes>::Bits;

  Line<Bytes> lines[patch_size];

  /// What lies outside the matrix reads as zero.
  __device__ __forceinline__ static Patch load(const View& matrix, Corner at) {
    Patch patch{};
    for_each_piece(
        matrix, at, [&](int r, const Line<Bytes>& line) { patch.lines[r] = line; },
        [&](int r, int c, const Bits& bits) { patch.lines[r].set(c, bits); });
    return patch;
  }

  __device__ __forceinline__ void store(const View& matrix, Corner at) const {
    for_each_piece(
        matrix, at, [&](int r, Line<Bytes>& line) { line = lines[r]; },
        [&](int r, int c, Bits& bits) { bits = lines[r][c]; });
  }

  [[nodiscard]] __device__ __forceinline__ Patch transposed() const {
    static_assert(Bytes > 1);
    Patch result;
#pragma unroll
    for (int c = 0; c < patch_size; ++c) {
#pragma unroll
      for (int i = 0; i < 2 * Bytes; ++i) {
        if constexpr (Bytes == 4) {
          result.lines[c].words[i] = lines[i].words[c];
        } else {
          result.lines[c].words[i] =
              __byte_perm(lines[2 * i].words[c / 2], lines[2 * i + 1].words[c / 2], c % 2 == 0 ? 0x5410 : 0x7632);
        }
      }
    }
    return result;
  }

 private:
  /// Visits the patch's memory by lines where it can, and else by elements.
  template <class VisitLine, class VisitElement>
  __device__ __forceinline__ static void for_each_piece(const View& matrix, Corner at, VisitLine visit_line,
                                                        VisitElement visit_element) {
    const int rows = static_cast<int>(matrix.rows - at.row), cols = static_cast<int>(matrix.cols - at.col);
    if (rows <= 0 || cols <= 0) return;
    Bits* first = &matrix.at<Bits>(at.batch, at.row, at.col);
    constexpr int alignment = alignof(Line<Bytes>);
    if (rows >= patch_size && cols >= patch_size && matrix.col_stride == 1 && is_aligned(first, alignment) &&
        matrix.row_stride % (alignment / Bytes) == 0) {
#pragma unroll
      for (int r = 0; r < patch_size; ++r)
        visit_line(r, *reinterpret_cast<Line<Bytes>*>(first + r * matrix.row_stride));
      return;
    }
#pragma unroll
    for (int r = 0; r < patch_size; ++r, first += matrix.row_stride) {
      Bits* element = first;
#pragma unroll
      for (int c = 0; c < patch_size; ++c, element += matrix.col_stride) {
        if (r < rows && c < cols) visit_element(r, c, *element);
      }
    }
  }
};

}  // namespace spmul::cuda
