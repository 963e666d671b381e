// The tiles that Hopper's two kernels are compiled for, and the shared memory that each needs.
#pragma once

#include "cuda/structured/dispatch/family.hpp"

namespace spmul::cuda {

/// A wgmma multiplies this many features, which we call an m-tile.
inline constexpr int wgmma_m = 64;
/// TMA's 128-byte swizzle repeats every 8 rows, so swizzled buffers start at multiples of this.
inline constexpr int swizzle_period = 8 * slice_bytes;

/// An x whose tokens are contiguous arrives in square slabs, with a swizzled row of 16-bit tokens for each column.
inline constexpr int slab_tokens = slice_bytes / 2;

/// How a block's consumer warpgroups divide its work.
enum class Team : std::uint8_t {
  together,  ///< Two share each tile, unless it has only one m-tile.
  alone,     ///< One holds both halves of the tile, as a gated product needs.
  in_turns,  ///< Each of two has tiles of its own, and finishes one while the other multiplies.
};

/// In the wide kernel, each chunk of an m-tile's results leaves through a store buffer. A warpgroup fills one
/// while TMA drains the rest. Six for each are what the largest tiles leave room for.
inline constexpr int store_buffer_elements = wgmma_m * most_chunk_tokens, fewest_store_buffers = 2,
                     most_store_buffers = 6;

struct HopperTile {
  static constexpr int most_stages = 8;

  Staging staging;
  int features, tokens;
  int depth;  ///< The slices in a stage. With two, a row of values is 128 bytes, and L2 serves one of 64 no faster.
  int blocks_by_registers = 1;  ///< How many blocks a multiprocessor's registers are to hold. It caps each thread's.
  Team team = Team::together;
  bool is_for_any_gate = false;

  /// Whether a gated weight's `up` may start inside a box of metadata. That slows each stage of every product.
  [[nodiscard]] constexpr bool gates_anywhere() const {
    return warps().can_gate() && (staging != two_four || team == Team::alone || is_for_any_gate);
  }
  [[nodiscard]] constexpr bool takes_turns() const { return team == Team::in_turns; }
  [[nodiscard]] constexpr bool serves(Family family, StagedWeight weight) const {
    return staging == weight.staging && takes_turns() == (family == Family::ping_pong) &&
           (weight.is_gated ? gates_anywhere() || warps().gates_whole_boxes(weight) : team != Team::alone);
  }

  /// The warpgroups that multiply one tile, the m-tiles of each, and the sums that each of their threads holds.
  [[nodiscard]] constexpr int consumers() const { return team == Team::together && features > wgmma_m ? 2 : 1; }
  [[nodiscard]] constexpr int m_tiles() const { return features / wgmma_m / consumers(); }
  [[nodiscard]] constexpr int accumulators() const { return m_tiles() * tokens / 2; }
  /// Promotion's partial sums, for one m-tile, follow the accumulators.
  [[nodiscard]] constexpr int sum_registers() const { return accumulators() + (can_promote() ? tokens / 2 : 0); }
  [[nodiscard]] constexpr WarpGrid warps() const { return {features, tokens, 4 * consumers()}; }

  /// Few stages of a large tile fit. So each is divided into substages with their own barriers, which refill sooner.
  [[nodiscard]] constexpr int substages() const { return accumulators() > 64 ? depth / staging.unit_slices : 1; }

  /// A consumer has 232 registers. While it adds up its partial sums, another must keep the tensor cores busy.
  [[nodiscard]] constexpr bool can_promote() const {
    return staging.has_fp8 && accumulators() + tokens / 2 <= 192 && !takes_turns();
  }
  [[nodiscard]] constexpr bool can_transpose() const {
    return staging.takes_column_major_x && tokens % slab_tokens == 0;
  }
  /// Odd strides, results of 8 or 32 bits, and the rare epilogues that work by element, need more registers than the
  /// largest tiles leave.
  [[nodiscard]] constexpr bool has_general_epilogue() const { return accumulators() <= 128; }

  // Shared memory holds a header, a buffer of x for each stage, and then the weight's buffers.
  [[nodiscard]] constexpr int x_bytes() const { return depth * tokens * slice_bytes; }
  [[nodiscard]] constexpr int value_bytes() const { return depth * features * staging.value_bytes; }
  [[nodiscard]] constexpr int weight_bytes(StagedWeight weight) const {
    return value_bytes() + weight.encoded_bytes(weight.encoded_rows(features), depth);
  }
  [[nodiscard]] constexpr int weight_pitch(StagedWeight weight) const {
    return round_up(weight_bytes(weight), swizzle_period);
  }

  /// A stage's weight is needed with its first substage and is free only after its last. A spare buffer lets it load as
  /// early as that substage's x. Only a tile of 256 tokens has room for one, beside the two stages that fit.
  [[nodiscard]] constexpr bool has_spare_weight() const { return substages() > 1 && tokens == 256; }
  [[nodiscard]] constexpr int weight_buffers(int stages) const { return stages + (has_spare_weight() ? 1 : 0); }

  /// The size of SharedHeader: barriers of 8 bytes, and the epilogue's operands.
  [[nodiscard]] constexpr int header_bytes() const {
    return round_up(8 * (2 * most_stages + 6 + 4 * most_store_buffers) + operand_bytes(features, tokens),
                    swizzle_period);
  }
  [[nodiscard]] constexpr int pipeline_bytes(StagedWeight weight, int stages) const {
    return header_bytes() + stages * x_bytes() + weight_buffers(stages) * weight_pitch(weight);
  }
};

inline constexpr auto narrow_tiles = std::to_array<HopperTile>({{two_four, 64, 16, 2, 6},
                                                                {two_four, 64, 32, 2, 5},
                                                                {two_four, 64, 64, 2, 4},
                                                                {two_four, 128, 32, 2, 3},
                                                                {two_four, 128, 64, 2, 2},
                                                                {two_four, 128, 96, 2, 1},
                                                                {two_four, 128, 128, 2, 1},
                                                                {two_four, 128, 256, 2, 1},
                                                                {two_four, 128, 16, 2, 4, Team::alone},
                                                                {two_four, 128, 32, 2, 4, Team::alone},
                                                                {two_four, 128, 64, 2, 2, Team::alone},
                                                                {quantized, 64, 8, 4, 5},
                                                                {quantized, 64, 16, 4, 5},
                                                                {quantized, 128, 16, 4, 2},
                                                                {quantized, 128, 32, 4, 2},
                                                                {quantized, 128, 64, 2, 2},
                                                                {quantized, 128, 128, 2, 1},
                                                                {quantized, 128, 16, 2, 4, Team::alone},
                                                                {quantized, 128, 64, 2, 2, Team::alone}});

inline constexpr auto wide_tiles = std::to_array<HopperTile>({{two_four, 128, 128, 2},
                                                              {two_four, 128, 192, 2},
                                                              {two_four, 128, 256, 2},
                                                              {two_four, 256, 96, 2},
                                                              {two_four, 256, 128, 2},
                                                              {two_four, 256, 160, 2},
                                                              {two_four, 256, 192, 2},
                                                              {two_four, 384, 128, 2},
                                                              {two_four, 128, 128, 2, 1, Team::in_turns, true},
                                                              {two_four, 128, 192, 2, 1, Team::in_turns},
                                                              {quantized, 128, 128, 2},
                                                              {quantized, 256, 128, 2}});

/// A last wave of large tiles can leave most of the card idle. Its tokens then get a launch of their own, on these
/// small tiles.
inline constexpr Config tail_config{Family::wide, 128, 128, 1, 3, 2, 1};

void launch_narrow(Queue queue, const Product& product, const Choice& choice);
void launch_wide(Queue queue, const Product& product, const Config& config, int store_buffers, const Problem& problem);

}  // namespace spmul::cuda
