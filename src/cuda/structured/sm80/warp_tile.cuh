// A warp's share of the mma.sp kernel's tile: some features, some tokens and a part of each stage along k.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/structured/sm80/loader.cuh"

namespace spmul::cuda {

/// The sums, as WarpSums takes them, in `rows` by `cols` fragments of 16 features and 8 tokens.
template <MmaTile Tile>
struct WarpTile {
  static constexpr int row_step = 16, rows = Tile.warps().warp_features() / row_step;
  static constexpr int tokens = Tile.warps().warp_tokens(), cols = tokens / 8;

  unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  unsigned feature = Tile.warps().row_of(warp) * (row_step * rows), token = Tile.warps().column_of(warp) * tokens;
  unsigned k_share = Tile.warps().share_of(warp);
  std::uint32_t sums[rows][cols][4]{};

  template <int Index>
  [[nodiscard]] __device__ __forceinline__ std::uint32_t get() const {
    return sums[Index / 4 / cols][Index / 4 % cols][Index % 4];
  }
  template <int Index>
  __device__ __forceinline__ void set(std::uint32_t bits) {
    sums[Index / 4 / cols][Index / 4 % cols][Index % 4] = bits;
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

/// Each format's file defines its product. That holds a `tile`, and has visit_multiply(weight, visit), which calls
/// visit<Bits>(multiply) once. multiply(stage) adds a stage to the sums, and Bits is as wide as an element of x.
template <MmaTile Tile, class Format = FormatOf<Tile>>
class WarpProduct;

}  // namespace spmul::cuda
