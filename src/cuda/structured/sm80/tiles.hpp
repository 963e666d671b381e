// The tiles that the mma.sp kernel is compiled for, and the shared memory that each needs.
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
  bool splits_fp32 = false;  ///< It multiplies fp32 at full precision, and nothing else.
  bool is_only_for_gates = false;

  /// Whether a gated weight's `up` may start inside a box of metadata. That slows each stage of every product.
  [[nodiscard]] constexpr bool gates_anywhere() const {
    return warps().can_gate() && (staging != two_four || splits_fp32 || is_only_for_gates);
  }
  [[nodiscard]] constexpr bool serves(Family family, StagedWeight weight) const {
    return staging == weight.staging && splits_fp32 == (family == Family::fp32) &&
           (weight.is_gated ? gates_anywhere() || warps().gates_whole_boxes(weight) : !is_only_for_gates);
  }

  [[nodiscard]] constexpr int k_warps() const { return threads / 32 / feature_warps / token_warps; }
  [[nodiscard]] constexpr int depth() const { return k_warps() * staging.unit_slices; }  ///< The slices in a stage.
  [[nodiscard]] constexpr WarpGrid warps() const { return {features, tokens, feature_warps, token_warps, k_warps()}; }

  /// Three blocks leave a thread 80 registers, which is enough for one row of fragments. fp32's parts take more.
  [[nodiscard]] constexpr int blocks_by_registers() const {
    if (splits_fp32) return warps().warp_tokens() > 32 ? 1 : 2;
    return warps().can_gate() ? 2 : 3;
  }

  // A stage holds x, the weight's plain values, and then the rest of the weight.
  [[nodiscard]] constexpr int x_pitch() const { return depth() * slice_bytes; }
  [[nodiscard]] constexpr int value_pitch() const { return depth() * staging.value_bytes; }
  [[nodiscard]] constexpr int values_start() const { return tokens * x_pitch(); }
  [[nodiscard]] constexpr int values_end() const { return values_start() + features * value_pitch(); }
  [[nodiscard]] constexpr int stage_bytes(StagedWeight weight) const {
    return values_end() + weight.encoded_bytes(weight.encoded_rows(features), depth());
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

/// Without split-k or a third box, each fits the 99 KB that a block can have on the smallest cards.
inline constexpr auto mma_tiles = std::to_array<MmaTile>({{two_four, 32, 16, 2, 1, 4},
                                                          {two_four, 32, 32, 2, 1, 3},
                                                          {two_four, 64, 16, 4, 1, 6},
                                                          {two_four, 64, 64, 2, 2, 3},
                                                          {two_four, 128, 16, 4, 1, 3},
                                                          {two_four, 128, 64, 4, 2, 4},
                                                          {two_four, 128, 128, 4, 2, 3},
                                                          {two_four, 64, 32, 2, 2, 4, false, true},
                                                          {quantized, 64, 8, 4, 1, 4},
                                                          {quantized, 64, 32, 4, 1, 3},
                                                          {quantized, 128, 16, 4, 2, 4},
                                                          {quantized, 128, 64, 4, 2, 3},
                                                          {two_four, 32, 8, 2, 1, 5, true},
                                                          {two_four, 64, 16, 2, 1, 3, true},
                                                          {two_four, 64, 64, 2, 2, 3, true},
                                                          {two_four, 128, 128, 4, 2, 3, true}});

void launch_mma(Queue queue, const Product& product, const Choice& choice);

}  // namespace spmul::cuda
