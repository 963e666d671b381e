// The tiles that the mma.sp and fp32 kernels are compiled for, and the shared memory that each needs.
#pragma once

#include "cuda/structured/dispatch/family.hpp"

namespace spmul::cuda {

/// The mma.sp kernel's 8 warps divide a tile's features, its tokens and the slices of each stage.
struct MmaTile {
  static constexpr int threads = 256;

  Staging staging;
  int features, tokens;
  int feature_warps, token_warps;
  int stages;

  [[nodiscard]] constexpr int k_warps() const { return threads / 32 / feature_warps / token_warps; }
  [[nodiscard]] constexpr int depth() const { return k_warps() * staging.unit_slices; }  ///< The slices in a stage.
  [[nodiscard]] constexpr WarpGrid warps() const { return {features, tokens, feature_warps, token_warps, k_warps()}; }

  /// Three blocks leave a thread 80 registers, which is enough beside 16 sums.
  [[nodiscard]] constexpr int blocks_by_registers() const { return warps().sum_bytes() <= 32 * 16 * 4 ? 3 : 2; }

  // A stage holds x, the weight's plain values, and then the rest of the weight.
  [[nodiscard]] constexpr int x_pitch() const { return depth() * slice_bytes; }
  [[nodiscard]] constexpr int value_pitch() const { return depth() * staging.value_bytes; }
  [[nodiscard]] constexpr int values_start() const { return tokens * x_pitch(); }
  [[nodiscard]] constexpr int values_end() const { return values_start() + features * value_pitch(); }
  [[nodiscard]] constexpr int stage_bytes(StagedWeight weight) const {
    return values_end() + weight.encoded_bytes(features, depth());
  }
  /// The size of MmaHeader, in whole lines of shared memory.
  [[nodiscard]] constexpr int header_bytes() const {
    return round_up(8 * WarpGrid::most_warps + operand_bytes(features, tokens), 128);
  }
  /// The split-k buffer reuses the stages.
  [[nodiscard]] constexpr int shared_bytes(StagedWeight weight, int split) const {
    return header_bytes() + std::max(stages * stage_bytes(weight), warps().split_k_bytes(split));
  }
};

/// Without split-k, each fits the 99 KB that a block can have on the smallest cards.
inline constexpr auto mma_tiles = std::to_array<MmaTile>({{two_four, 32, 16, 2, 1, 4},
                                                          {two_four, 32, 32, 2, 1, 3},
                                                          {two_four, 64, 16, 4, 1, 6},
                                                          {two_four, 64, 64, 2, 2, 3},
                                                          {two_four, 128, 64, 4, 2, 4},
                                                          {two_four, 128, 128, 4, 2, 3},
                                                          {quantized, 64, 8, 4, 1, 4},
                                                          {quantized, 64, 32, 4, 1, 3},
                                                          {quantized, 128, 64, 4, 2, 3}});

/// The CUDA-core kernel gives each lane a feature, and its 8 warps take turns at panels of 64 columns.
struct Fp32Tile {
  static constexpr Staging staging = two_four;
  static constexpr int features = 32, warps = 8, panel_cols = 64;

  int tokens;

  /// Counted in floats. The padding starts four consecutive columns of x in different banks.
  [[nodiscard]] constexpr int x_pitch() const { return tokens == 4 ? 4 : tokens + 4; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return operand_bytes(features, tokens) + warps * 4 * panel_cols * x_pitch();
  }
};

inline constexpr std::array fp32_tiles{Fp32Tile{4}, Fp32Tile{32}};

void launch_mma(Queue queue, const Product& product, const Choice& choice);
void launch_fp32(Queue queue, const Product& product, const Choice& choice);

}  // namespace spmul::cuda
