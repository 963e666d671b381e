// A warp's share of the mma.sp kernel's tile: some features, some tokens and a part of each stage along k.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/structured/sm80/loader.cuh"

namespace spmul::cuda {

/// The sums, as WarpSums takes them, in `rows` by `cols` fragments of 16 features and 8 tokens.
template <MmaTile Tile>
struct WarpTile {
  static constexpr int row_step = Tile.warps().row_step(), rows = Tile.features / row_step;
  static constexpr int tokens = Tile.warps().warp_tokens(), cols = tokens / 8;

  static_assert(rows <= 2);

  unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  unsigned feature = Tile.warps().row_of(warp) * 16, token = Tile.warps().column_of(warp) * tokens;
  unsigned k_share = Tile.warps().share_of(warp);
  std::uint32_t sums[rows][cols][4]{};

  __device__ __forceinline__ std::uint32_t& sum(int index) {
    return sums[index / 4 / cols][index / 4 % cols][index % 4];
  }

  template <int First, int Count>
  __device__ __forceinline__ void read(std::uint32_t (&bits)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) bits[i] = sum(First + i);
  }
  template <int First, int Count>
  __device__ __forceinline__ void write(const std::uint32_t (&bits)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sum(First + i) = bits[i];
  }

  /// Where a row of fragments starts among the rows of metadata or levels that a stage holds.
  [[nodiscard]] __device__ __forceinline__ unsigned encoded_row(const Job& job, int row) const {
    return feature + row * (row_step + job.up_rows % row_step);
  }

  /// The offset in a stage of a byte of x, in a row of one of this warp's fragments.
  [[nodiscard]] __device__ __forceinline__ unsigned x_at(int col, unsigned row, unsigned byte) const {
    return (token + 8 * col) * Tile.x_pitch() + swizzled(Tile.x_pitch(), row, byte);
  }
  /// This lane's row for ldmatrix. A step is one instruction along k, which takes 64 bytes of x.
  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress x_row(ptx::SharedAddress stage, int col, int step) const {
    return stage + x_at(col, lane % 8, 64 * step + lane / 8 * 16);
  }
};

/// Each format's file defines its product. That holds a `tile`, and has visit_multiply(job, k_stage, visit), which
/// calls visit<Bits>(multiply) once. multiply(stage) adds the next stage from `k_stage` on to the sums, and Bits is as
/// wide as an element of x.
template <MmaTile Tile, class Format = FormatOf<Tile>>
class WarpProduct;

}  // namespace spmul::cuda
