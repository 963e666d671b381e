// The tiles that the 2:4 kernels are compiled for, and the shared memory that each needs.
//
// k is counted in slices of 128 bytes of a dense row: two sparse instructions, and one row of TMA's widest swizzle.
// In these units every element type has the same geometry, but for the 8-bit types' double share of metadata.
#pragma once

#include <algorithm>
#include <array>

#include "core/product.hpp"

namespace spmul::cuda {

inline constexpr int slice_bytes = 128;
inline constexpr int slice_value_bytes = slice_bytes / 2;

constexpr int metadata_blocks_per_slice(Type type) { return size_of(type) == 1 ? 2 : 1; }
constexpr std::int64_t slices_of(const PackedLayout& weight) {
  return ceil_div(weight.cols * size_of(weight.type), slice_bytes);
}

/// A tile of raw sums in shared memory, in either orientation, with 4 words of padding a line against bank conflicts.
constexpr int staged_sum_bytes(int features, int tokens) {
  return 4 * (features * tokens + 4 * std::max(features, tokens));
}

/// A scale and a bias for each feature and each token.
constexpr int term_bytes(int features, int tokens) { return 8 * (features + tokens); }

struct HopperTile {
  static constexpr int most_stages = 16;

  int features, tokens;
  int depth;  ///< Slices in a stage.
  int variant = 0;

  /// Warpgroups that multiply, and how many bands of 64 features each has.
  [[nodiscard]] constexpr int consumers() const { return features == 64 ? 1 : 2; }
  [[nodiscard]] constexpr int bands() const { return features / 64 / consumers(); }
  [[nodiscard]] constexpr int accumulators() const { return bands() * tokens / 2; }

  /// fp8's partial sums need a second set of accumulators.
  [[nodiscard]] constexpr bool can_promote() const { return accumulators() <= 96; }
  /// An x whose tokens are contiguous arrives in slabs of 64 tokens.
  [[nodiscard]] constexpr bool can_transpose() const { return tokens % 64 == 0; }
  /// The general epilogue needs more registers than the largest tiles leave.
  [[nodiscard]] constexpr bool has_general_epilogue() const { return accumulators() <= 128; }

  // A stage is x, then the values, then the metadata.
  [[nodiscard]] constexpr int x_bytes() const { return depth * tokens * slice_bytes; }
  [[nodiscard]] constexpr int value_bytes() const { return depth * features * slice_value_bytes; }
  [[nodiscard]] constexpr int metadata_block_bytes() const { return features * metadata::block_groups / 2; }
  [[nodiscard]] constexpr int loaded_bytes(Type type) const {
    return x_bytes() + value_bytes() + depth * metadata_blocks_per_slice(type) * metadata_block_bytes();
  }
  /// The swizzle repeats every 1024 bytes.
  [[nodiscard]] constexpr int stage_bytes(Type type) const { return round_up(loaded_bytes(type), 1024); }

  /// The barriers and the epilogue's terms, which precede the stages.
  [[nodiscard]] constexpr int header_bytes() const {
    return round_up(16 * (most_stages + 1) + term_bytes(features, tokens), 1024);
  }
  [[nodiscard]] constexpr int pipeline_bytes(Type type, int stages) const {
    return header_bytes() + stages * stage_bytes(type);
  }
};

inline constexpr std::array narrow_tiles{
    HopperTile{64, 8, 2},    HopperTile{64, 16, 2},  HopperTile{64, 32, 2},   HopperTile{64, 64, 2},
    HopperTile{64, 128, 2},  HopperTile{128, 32, 2}, HopperTile{128, 64, 2},  HopperTile{128, 128, 2},
    HopperTile{128, 256, 1}, HopperTile{256, 64, 2}, HopperTile{256, 128, 1},
};

inline constexpr std::array wide_tiles{
    HopperTile{128, 128, 2},    HopperTile{128, 192, 1, 2}, HopperTile{128, 256, 1},    HopperTile{256, 96, 1, 2},
    HopperTile{256, 128, 1},    HopperTile{256, 160, 1},    HopperTile{256, 192, 1, 2}, HopperTile{384, 128, 1, 2},
    HopperTile{256, 128, 2, 3}, HopperTile{128, 256, 1, 2}, HopperTile{256, 128, 1, 2},
};

/// The narrow kernel's sums reuse its stages.
constexpr int narrow_shared_bytes(HopperTile tile, Type type, int stages) {
  return std::max(tile.pipeline_bytes(type, stages),
                  tile.header_bytes() + staged_sum_bytes(tile.features, tile.tokens));
}

/// The wide kernel's results leave a warpgroup in chunks, each through a slot of the shared memory that the stages
/// leave.
namespace chunk {
inline constexpr int features = 64, tokens = 32;
inline constexpr int slot_bytes = features * tokens * 2;
inline constexpr int fewest_slots = 3, most_slots = 12;
static_assert(staged_sum_bytes(features, tokens) <= fewest_slots * slot_bytes);
}  // namespace chunk

constexpr int wide_slots(HopperTile tile, Type type, int stages, int shared_bytes) {
  return std::min((shared_bytes - tile.pipeline_bytes(type, stages)) / tile.consumers() / chunk::slot_bytes,
                  chunk::most_slots);
}

/// The mma.sp kernel's 8 warps divide a tile's features, its tokens and the slices of each stage.
struct MmaTile {
  static constexpr int threads = 256, most_stages = 6;

  int features, tokens;
  int feature_warps, token_warps;

  [[nodiscard]] constexpr int depth() const { return threads / 32 / feature_warps / token_warps; }
  /// A warp's share, in instructions of 16 features by 8 tokens.
  [[nodiscard]] constexpr int feature_fragments() const { return features / feature_warps / 16; }
  [[nodiscard]] constexpr int token_fragments() const { return tokens / token_warps / 8; }

  // An odd number of 16-byte units a row keeps ldmatrix free of bank conflicts.
  [[nodiscard]] constexpr int x_pitch() const { return depth() * slice_bytes + 16; }
  [[nodiscard]] constexpr int value_pitch() const { return depth() * slice_value_bytes + 16; }
  [[nodiscard]] constexpr int values_start() const { return tokens * x_pitch(); }
  [[nodiscard]] constexpr int metadata_start() const { return values_start() + features * value_pitch(); }
  [[nodiscard]] constexpr int stage_bytes(Type type) const {
    return metadata_start() + threads * 4 * feature_fragments() * metadata_blocks_per_slice(type);
  }
  [[nodiscard]] constexpr int shared_bytes(Type type, int stages) const {
    return term_bytes(features, tokens) +
           std::max(stages * stage_bytes(type), depth() * staged_sum_bytes(features, tokens));
  }
};

inline constexpr std::array mma_tiles{
    MmaTile{32, 16, 2, 1}, MmaTile{32, 32, 2, 1},  MmaTile{32, 64, 1, 2},
    MmaTile{64, 64, 2, 2}, MmaTile{128, 64, 4, 1}, MmaTile{128, 128, 4, 2},
};

/// The CUDA-core kernel gives a lane a feature, and its 8 warps take turns at blocks of 64 k.
struct Fp32Tile {
  static constexpr int features = 32, warps = 8, block_cols = 64;

  int tokens;

  /// In floats. Four rows in a row must start in different banks.
  [[nodiscard]] constexpr int x_pitch() const { return tokens == 4 ? 4 : tokens + 4; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return term_bytes(features, tokens) +
           warps * std::max(4 * block_cols * x_pitch(), staged_sum_bytes(features, tokens));
  }
};

inline constexpr std::array fp32_tiles{Fp32Tile{4}, Fp32Tile{32}};

/// The tile that a configuration names, or null.
template <class Tile, std::size_t Count>
constexpr const Tile* find_tile(const std::array<Tile, Count>& tiles, const Config& config) {
  for (const Tile& tile : tiles) {
    if constexpr (requires { tile.variant; })
      if (tile.variant != (config.variant & 15)) continue;
    if (tile.features == config.tile_features && tile.tokens == config.tile_tokens) return &tile;
  }
  return nullptr;
}

}  // namespace spmul::cuda
