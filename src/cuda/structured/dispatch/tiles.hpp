// The tiles that the 2:4 kernels are compiled for, and the shared memory that each needs.
//
// k is counted in slices of 128 bytes of a dense row: two sparse instructions, and one row of TMA's widest swizzle.
// In these units every element type has the same geometry, but for the 8-bit types' double share of metadata.
#pragma once

#include <algorithm>
#include <array>

#include "core/structured/product.hpp"

namespace spmul::cuda {

inline constexpr int slice_bytes = 128;
inline constexpr int slice_value_bytes = slice_bytes / 2;

inline constexpr int slices_per_record = 2 * RecordLayout::cols / slice_bytes;

constexpr int metadata_blocks_per_slice(Type type) { return size_of(type) == 1 ? 2 : 1; }
constexpr std::int64_t slices_of(const PackedLayout& weight) {
  return ceil_div(weight.cols * size_of(weight.type), slice_bytes);
}

/// What the size of a weight's tile depends on.
struct Format {
  Type type{};
  int record_bytes = 0;  ///< Of a quantized weight.

  static constexpr Format of(const PackedLayout& weight) {
    return {weight.type, weight.is_quantized() ? weight.record().bytes() : 0};
  }

  [[nodiscard]] constexpr bool is_quantized() const { return record_bytes != 0; }

  /// The bytes that go with the values of some features and slices: their metadata, or their whole records.
  [[nodiscard]] constexpr int metadata_bytes(int features, int slices) const {
    if (is_quantized()) return features / RecordLayout::rows * (slices / slices_per_record) * record_bytes;
    return features * metadata::block_groups / 2 * slices * metadata_blocks_per_slice(type);
  }

  bool operator==(const Format&) const = default;
};

/// A scale and a bias for each feature and each token.
constexpr int term_bytes(int features, int tokens) { return 8 * (features + tokens); }

/// How warps divide a tile: into rows along the features, columns along the tokens, and shares of k.
struct WarpGrid {
  static constexpr int most_warps = 8;

  int features, tokens;
  int along_features, along_tokens = 1, along_k = 1;

  [[nodiscard]] constexpr int size() const { return along_features * along_tokens * along_k; }
  [[nodiscard]] constexpr int row_of(unsigned warp) const { return static_cast<int>(warp % along_features); }
  [[nodiscard]] constexpr int column_of(unsigned warp) const {
    return static_cast<int>(warp / along_features % along_tokens);
  }
  [[nodiscard]] constexpr int share_of(unsigned warp) const {
    return static_cast<int>(warp / along_features / along_tokens % along_k);
  }

  /// A warp's patch of the tile.
  [[nodiscard]] constexpr int patch_features() const { return features / along_features; }
  [[nodiscard]] constexpr int patch_tokens() const { return tokens / along_tokens; }
  [[nodiscard]] constexpr int sum_bytes() const { return 4 * patch_features() * patch_tokens(); }

  /// When `split` blocks share k, each adds up some of the rows, and needs room for the sums that it is sent.
  [[nodiscard]] constexpr int owned_rows(int split) const { return ceil_div(along_features, split); }
  [[nodiscard]] constexpr int inbox_bytes(int split) const {
    return owned_rows(split) * along_tokens * (split * along_k - 1) * sum_bytes();
  }
};

struct HopperTile {
  static constexpr int most_stages = 16;

  int features, tokens;
  /// Slices in a stage. With two, a row of values is 128 bytes; L2 serves one of 64 no faster.
  int depth;
  bool is_quantized = false;

  /// Warpgroups that multiply, and how many bands of 64 features each has.
  [[nodiscard]] constexpr int consumers() const { return features == 64 ? 1 : 2; }
  [[nodiscard]] constexpr int bands() const { return features / 64 / consumers(); }
  [[nodiscard]] constexpr int accumulators() const { return bands() * tokens / 2; }
  /// The warps that multiply. A patch is one run of features only with one band, as in the narrow kernel.
  [[nodiscard]] constexpr WarpGrid warps() const { return {features, tokens, 4 * consumers()}; }

  /// Few stages of a large tile fit, so their slices are handed over one at a time, each with its own barriers.
  [[nodiscard]] constexpr int handovers() const { return !is_quantized && accumulators() > 64 ? depth : 1; }

  /// fp8's partial sums need a second set of accumulators.
  [[nodiscard]] constexpr bool can_promote() const { return !is_quantized && accumulators() <= 96; }
  /// An x whose tokens are contiguous arrives in slabs of 64 tokens.
  [[nodiscard]] constexpr bool can_transpose() const { return !is_quantized && tokens % 64 == 0; }
  /// The general epilogue needs more registers than the largest tiles leave.
  [[nodiscard]] constexpr bool has_general_epilogue() const { return accumulators() <= 128; }

  /// How many blocks of the narrow kernel a multiprocessor's registers hold.
  [[nodiscard]] constexpr int blocks_by_registers() const {
    if (accumulators() > 32) return 2 / consumers();
    if (accumulators() > 16 || (is_quantized && consumers() == 2)) return 4 / consumers();
    return is_quantized ? 5 : 6 / consumers();
  }

  // The ring is a buffer of x for each stage, then the weight's buffers: values, then metadata.
  [[nodiscard]] constexpr int x_bytes() const { return depth * tokens * slice_bytes; }
  [[nodiscard]] constexpr int value_bytes() const { return is_quantized ? 0 : depth * features * slice_value_bytes; }
  [[nodiscard]] constexpr int metadata_block_bytes() const { return features * metadata::block_groups / 2; }
  [[nodiscard]] constexpr int weight_bytes(Format format) const {
    return value_bytes() + format.metadata_bytes(features, depth);
  }
  /// The swizzle repeats every 1024 bytes.
  [[nodiscard]] constexpr int weight_pitch(Format format) const { return round_up(weight_bytes(format), 1024); }

  /// A stage's weight is needed with its first slice and free only after its last. A spare buffer lets it load as early
  /// as that slice's x; the wider tiles have no room for one.
  [[nodiscard]] constexpr bool has_spare_weight() const { return handovers() > 1 && features == 128; }
  [[nodiscard]] constexpr int weight_buffers(int stages) const { return stages + (has_spare_weight() ? 1 : 0); }

  /// The barriers and the epilogue's terms, which precede the stages.
  [[nodiscard]] constexpr int header_bytes() const {
    return round_up(8 * (2 * most_stages + 2 + WarpGrid::most_warps) + term_bytes(features, tokens), 1024);
  }
  [[nodiscard]] constexpr int pipeline_bytes(Format format, int stages) const {
    return header_bytes() + stages * x_bytes() + weight_buffers(stages) * weight_pitch(format);
  }
};

inline constexpr std::array narrow_tiles{
    HopperTile{64, 16, 2},
    HopperTile{64, 32, 2},
    HopperTile{64, 64, 2},
    HopperTile{128, 32, 2},
    HopperTile{128, 64, 2},
    HopperTile{128, 96, 2},
    HopperTile{128, 128, 2},
    HopperTile{128, 256, 2},
    // For quantized weights.
    HopperTile{64, 8, 4, true},
    HopperTile{64, 16, 4, true},
    HopperTile{128, 16, 4, true},
    HopperTile{128, 32, 4, true},
    HopperTile{128, 64, 2, true},
    HopperTile{128, 128, 2, true},
};

inline constexpr std::array wide_tiles{
    HopperTile{128, 128, 2},
    HopperTile{128, 160, 2},
    HopperTile{128, 192, 2},
    HopperTile{128, 256, 2},
    HopperTile{256, 96, 2},
    HopperTile{256, 128, 2},
    HopperTile{256, 160, 2},
    HopperTile{256, 192, 2},
    HopperTile{384, 128, 2},
    // For quantized weights.
    HopperTile{128, 128, 2, true},
    HopperTile{256, 128, 2, true},
};

/// The inbox can reuse the stages.
constexpr int narrow_shared_bytes(HopperTile tile, Format format, const Config& config) {
  return std::max(tile.pipeline_bytes(format, config.stages),
                  tile.header_bytes() + tile.warps().inbox_bytes(config.split));
}

/// The wide kernel's results leave a warpgroup in chunks, each through a slot of the shared memory that the stages
/// leave. The other kernels' epilogues step by as many tokens.
namespace chunk {
inline constexpr int features = 64, tokens = 32;
inline constexpr int slot_bytes = features * tokens * 2;
inline constexpr int fewest_slots = 3, most_slots = 7;
}  // namespace chunk

constexpr int wide_slots(HopperTile tile, Format format, int stages, int shared_bytes) {
  return std::min((shared_bytes - tile.pipeline_bytes(format, stages)) / tile.consumers() / chunk::slot_bytes,
                  chunk::most_slots);
}

/// The mma.sp kernel's 8 warps divide a tile's features, its tokens and the slices of each stage.
struct MmaTile {
  static constexpr int threads = 256;

  int features, tokens;
  int feature_warps, token_warps;
  int stages;
  bool is_quantized = false;

  [[nodiscard]] constexpr int k_warps() const { return threads / 32 / feature_warps / token_warps; }
  /// Slices in a stage: one for each of those warps, or a record's.
  [[nodiscard]] constexpr int depth() const { return k_warps() * (is_quantized ? slices_per_record : 1); }
  [[nodiscard]] constexpr WarpGrid warps() const { return {features, tokens, feature_warps, token_warps, k_warps()}; }

  [[nodiscard]] constexpr int blocks_by_registers() const { return warps().sum_bytes() <= 2048 ? 3 : 2; }

  [[nodiscard]] constexpr int x_pitch() const { return depth() * slice_bytes; }
  [[nodiscard]] constexpr int value_pitch() const { return depth() * slice_value_bytes; }
  [[nodiscard]] constexpr int values_start() const { return tokens * x_pitch(); }
  [[nodiscard]] constexpr int metadata_start() const {
    return values_start() + (is_quantized ? 0 : features * value_pitch());
  }
  [[nodiscard]] constexpr int stage_bytes(Format format) const {
    return metadata_start() + format.metadata_bytes(features, depth());
  }
  [[nodiscard]] constexpr int header_bytes() const {
    return round_up(8 * WarpGrid::most_warps + term_bytes(features, tokens), 128);
  }
  [[nodiscard]] constexpr int shared_bytes(Format format, int split) const {
    return header_bytes() + std::max(stages * stage_bytes(format), warps().inbox_bytes(split));
  }
};

/// Unsplit, each fits the 99 KB that a block can have on the smallest cards.
inline constexpr std::array mma_tiles{
    MmaTile{32, 16, 2, 1, 4},
    MmaTile{32, 32, 2, 1, 3},
    MmaTile{64, 16, 4, 1, 6},
    MmaTile{64, 64, 2, 2, 3},
    MmaTile{128, 64, 4, 2, 4},
    MmaTile{128, 128, 4, 2, 3},
    // For quantized weights.
    MmaTile{64, 8, 4, 1, 4, true},
    MmaTile{64, 32, 4, 1, 3, true},
    MmaTile{128, 64, 4, 2, 3, true},
};

/// The CUDA-core kernel gives a lane a feature, and its 8 warps take turns at blocks of 64 k.
struct Fp32Tile {
  static constexpr int features = 32, warps = 8, block_cols = 64;

  static constexpr bool is_quantized = false;

  int tokens;

  /// In floats. Four rows in a row must start in different banks.
  [[nodiscard]] constexpr int x_pitch() const { return tokens == 4 ? 4 : tokens + 4; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return term_bytes(features, tokens) + warps * 4 * block_cols * x_pitch();
  }
};

inline constexpr std::array fp32_tiles{Fp32Tile{4}, Fp32Tile{32}};

/// The tile that a configuration names, or null.
template <class Tile, std::size_t Count>
constexpr const Tile* find_tile(const std::array<Tile, Count>& tiles, const Config& config, Format format) {
  for (const Tile& tile : tiles) {
    if (tile.features == config.tile_features && tile.tokens == config.tile_tokens &&
        tile.is_quantized == format.is_quantized())
      return &tile;
  }
  return nullptr;
}

/// The least that a block needs. The configuration names a tile.
constexpr int shared_bytes_of(const Config& config, Format format) {
  switch (config.family) {
    case Family::narrow: return narrow_shared_bytes(*find_tile(narrow_tiles, config, format), format, config);
    case Family::wide:
      return find_tile(wide_tiles, config, format)->pipeline_bytes(format, config.stages) +
             2 * chunk::fewest_slots * chunk::slot_bytes;
    case Family::mma: return find_tile(mma_tiles, config, format)->shared_bytes(format, config.split);
    default: return find_tile(fp32_tiles, config, format)->shared_bytes();
  }
}

}  // namespace spmul::cuda
